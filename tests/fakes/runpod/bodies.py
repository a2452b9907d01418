"""The request bodies that RunPod accepts. It refuses any other field."""

from tests.fakes.runpod.model import problem, stored_command

LARGEST = 102_400
LONGEST_COMMAND = 4000  # reported for the console and templates; the reply is our guess

# A type, a range, a tuple of words, a list of one shape, or an object. `!` marks what is required.
_CONTAINER = {
    "name!": str,
    "image": str,
    "args": str,
    "entrypoint": [str],
    "cmd": [str],
    "disk": range(1, 10**6),
    "env": dict,
    "ports": [str],
    "startSsh": bool,
    "startJupyter": bool,
    "mounts": {
        "persistent": {"size!": range(10, 10**6), "path!": str},
        "network": [{"volumeId!": str, "path!": str}],
    },
}
_PLACED = {**_CONTAINER, "dataCenterIds": [str], "templateId": str}
POD = {
    **_PLACED,
    "registry": str,
    "cloud": ("SECURE", "COMMUNITY"),
    "globalNetworking": bool,
    "cpu": {"id!": str, "vcpuCount!": range(2, 1025)},
    "gpu": {
        "id!": str,
        "count": range(1, 1025),
        "minCudaVersion": str,
        "allowedCudaVersions": [str],
        "minVcpuCountPerGpu": range(1, 10**4),
        "minRamPerGpu": range(1, 10**5),
    },
}
CLUSTER = {
    **_PLACED,
    "type!": ("TRAINING", "APPLICATION", "SLURM", "RAY"),
    "compute!": {"gpuTypeId!": str, "gpuCountPerPod!": range(1, 1025), "podCount!": range(2, 251)},
}
_NO_VOLUMES = {"persistent": _CONTAINER["mounts"]["persistent"]}
TEMPLATE = {**_CONTAINER, "image!": str, "registry": str, "mounts": _NO_VOLUMES}
# A pod's create lays these over its template. A cluster's takes them from one or the other.
CONTAINER_SETTINGS = {"image", "args", "entrypoint", "cmd", "disk", "env", "ports", "mounts"}
REGISTRY = {"name!": str, "username!": str, "password!": str}
VOLUME = {
    "name!": str,
    "size!": range(10, 4097),
    "dataCenter!": str,
    "type": ("STANDARD", "HIGH_PERFORMANCE"),
}
ACTION = {"action!": ("start", "stop", "restart", "terminate")}


def read(request, shape):
    if len(request.body) > LARGEST:
        raise problem(413, "request body too large")
    if errors := list(_errors(request.json, shape, "$")):
        raise problem(422, "Request validation failed.", errors)
    check_command(request.json)
    return request.json


def check_command(body):
    if len(stored_command(body)) > LONGEST_COMMAND:
        raise problem(422, f"The start command exceeds {LONGEST_COMMAND} characters.")


def _errors(value, shape, path):
    kinds = {dict: dict, list: list, range: int, tuple: str}
    kind = kinds.get(type(shape), shape)
    if type(value) is not kind:
        yield f"{path}: expected {kind.__name__}"
    elif isinstance(shape, range | tuple) and value not in shape:
        yield f"{path}: value is not allowed"
    elif isinstance(shape, list):
        for index, item in enumerate(value):
            yield from _errors(item, shape[0], f"{path}[{index}]")
    elif isinstance(shape, dict):
        for key in shape:
            if key.endswith("!") and key[:-1] not in value:
                yield f"{path}: missing property '{key[:-1]}'"
        for key, item in value.items():
            if inner := shape.get(key) or shape.get(f"{key}!"):
                yield from _errors(item, inner, f"{path}.{key}")
            else:
                yield f"{path}: additional properties '{key}' not allowed"
