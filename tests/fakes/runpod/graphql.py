"""The part of RunPod's GraphQL API that the SDK uses. Errors come as HTTP 200.

It creates a Community pod, and answers SkyPilot's credential check and upload of an SSH key.
"""

import json
import re

from tests.fakes.runpod import bodies, market
from tests.fakes.runpod.model import problem
from tests.fakes.web import HttpError

CREATE = "podFindAndDeployOnDemand"
_TOKEN = re.compile(r'[\s,]*("(?:[^"\\\n]|\\["\\/bfnrtu])*"|\w+|[{}\[\]():])')
_INPUTS = {
    *("name", "imageName", "templateId", "cloudType", "startSsh", "supportPublicIp", "env"),
    *("gpuTypeId", "gpuCount", "minVcpuCount", "minMemoryInGb", "allowedCudaVersions", "ports"),
    *("dataCenterId", "countryCode", "dockerArgs"),
    *("containerDiskInGb", "volumeInGb", "volumeMountPath"),
}


def kind(request):
    return "create" if CREATE.encode() in request.body else "read"


def answer(cloud, account, request):
    if cloud.graphql_retired:
        raise problem(410, "The GraphQL API has been retired. Use REST v2.")
    try:
        tokens = _tokens(request.json["query"])
        given = _value(iter(tokens[tokens.index("input") + 2 :])) if "input" in tokens else {}
    except (ValueError, StopIteration) as error:
        return {"errors": [{"message": f"Syntax Error: {error}"}]}
    if "updateUserSettings" in tokens:
        account.public_keys = given["pubKey"]
        return {"data": {"updateUserSettings": _user(account)}}
    if "myself" in tokens:
        return {"data": {"myself": _user(account)}}
    if CREATE not in tokens:
        ids = [gpu_id for gpu_id in cloud.gpus if given.get("id") in (None, gpu_id)]
        return {"data": {"gpuTypes": [{"id": gpu_id} for gpu_id in ids]}}
    try:
        pod = _create(cloud, account, given)
    except HttpError as error:
        return {"errors": [{"message": error.response.body["detail"]}], "data": {CREATE: None}}
    return {"data": {CREATE: {"id": pod.id, "imageName": pod.body["image"], "machineId": "m1"}}}


def _user(account):
    pods = [
        {"id": pod.id, "name": pod.name, "desiredStatus": pod.status}
        for pod in account.pods.values()
    ]
    return {"id": "user_1", "pubKey": account.public_keys, "pods": pods}


def _create(cloud, account, given):
    if unknown := set(given) - _INPUTS:
        raise problem(400, f'Field "{unknown.pop()}" is not defined by the input type.')
    if given.get("countryCode") not in (None, *cloud.gpus[given["gpuTypeId"]].countries):
        raise problem(400, market.NO_CAPACITY)
    count = given["gpuCount"]
    gpu = {
        "id": given["gpuTypeId"],
        "count": count,
        "minVcpuCountPerGpu": given["minVcpuCount"] / count,
        "minRamPerGpu": given["minMemoryInGb"] / count,
    }
    body = {
        "name": given["name"],
        "image": given["imageName"],
        "cloud": given["cloudType"],
        "gpu": gpu | {key: given[key] for key in ["allowedCudaVersions"] if key in given},
        "args": given["dockerArgs"],
        "disk": given["containerDiskInGb"],
        "ports": given["ports"].split(","),
        "env": {pair["key"]: pair["value"] for pair in given.get("env", [])},
        "mounts": {"persistent": {"size": given["volumeInGb"], "path": given["volumeMountPath"]}},
    }
    body |= {key: given[key] for key in ["templateId"] if key in given}
    bodies.check_command(body)
    return cloud.hosts.create_pod(account, body, public_ip=given["supportPublicIp"])


def _tokens(query):
    tokens, position, query = [], 0, query.rstrip()
    while position < len(query):
        if not (match := _TOKEN.match(query, position)):
            raise ValueError(f"unexpected text at {position}")
        tokens.append(match[1])
        position = match.end()
    return tokens


def _value(tokens, first=None):
    token = first or next(tokens)
    if token == "[":
        return [_value(tokens, item) for item in iter(tokens.__next__, "]")]
    if token == "{":
        fields = {}
        for name in iter(tokens.__next__, "}"):
            if next(tokens) != ":":
                raise ValueError(f'expected ":" after {name}')
            fields[name] = _value(tokens)
        return fields
    return token if token.isupper() and token.isalpha() else json.loads(token)
