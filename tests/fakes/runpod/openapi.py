"""Checks requests and replies against RunPod's OpenAPI file, when SKY_EXT_RUNPOD_OPENAPI names it.

The published file lags behind the service. `_catch_up` adds what RunPod has accepted since.
"""

import functools
import json
import os

VARIABLE = "SKY_EXT_RUNPOD_OPENAPI"
_PAGING = ("limit", "cursor")
_JSON = "application/json"


def violations(method, path, request, response):
    """How one exchange departs from the file; nothing when no file is named."""
    if not (file := os.environ.get(VARIABLE)):
        return []
    operation = _load(file)["paths"].get(path, {}).get(method.lower())
    if operation is None:
        return [f"{method} {path} is not in the file"]
    found = [
        *_query_errors(file, operation, request.query),
        *_reply_errors(file, operation, response),
    ]
    # Tests send bad bodies on purpose, and the fake must then refuse them.
    if "requestBody" in operation and response.status not in (413, 422):
        found += _errors(file, operation["requestBody"]["content"][_JSON]["schema"], request.json)
    return [f"{method} {path}: {error}" for error in found]


def _query_errors(file, operation, query):
    declared = [_follow(file, each) for each in operation.get("parameters", [])]
    schemas = {each["name"]: each["schema"] for each in declared}
    for name, text in query.items():
        if name in schemas:
            reader = {"array": lambda text: text.split(","), "integer": int, "boolean": json.loads}
            yield from _errors(
                file, schemas[name], reader.get(schemas[name].get("type"), str)(text)
            )
        elif name not in _PAGING:
            yield f"unknown parameter {name}"


def _reply_errors(file, operation, response):
    replies = operation["responses"]
    reply = replies.get(str(response.status)) or (response.status >= 400 and replies["default"])
    if not reply:
        return [f"undeclared status {response.status}"]
    content = _follow(file, reply).get("content", {})
    media = content.get(_JSON) or content.get("application/problem+json")
    return _errors(file, media["schema"], response.body) if media else []


def _errors(file, schema, value):
    from jsonschema import Draft202012Validator

    validator = Draft202012Validator({"allOf": [schema], "components": _load(file)["components"]})
    return [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]


def _follow(file, item):
    if "$ref" not in item:
        return item
    return functools.reduce(dict.get, item["$ref"].split("/")[1:], _load(file))


@functools.cache
def _load(file):
    with open(file, encoding="utf-8") as text:
        spec = json.load(text)
    _catch_up(spec["components"]["schemas"])
    return spec


def _catch_up(schemas):
    words = {"type": "array", "items": {"type": "string"}}
    least = {"type": "integer", "minimum": 1}
    schemas["BaseContainerConfig"]["properties"] |= {"entrypoint": words, "cmd": words}
    host_filters = {"minRamPerGpu": least, "minVcpuCountPerGpu": least}
    schemas["CreateGpuConfig"]["allOf"].append({"properties": host_filters})
    template = {"templateId": {"type": "string"}}
    schemas["CreateClusterRequest"]["allOf"].append({"properties": template})
    schemas["Mounts"]["properties"]["network"]["maxItems"] = 4
