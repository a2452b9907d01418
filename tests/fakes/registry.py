"""A Docker registry that serves the stand-in images to the podman on VMs, and to Kubernetes.

Each image is its root, which every VM already has, under a small layer of its own.
"""

import base64
import functools
import hashlib
import io
import json
import platform
import re
import tarfile
from pathlib import PurePosixPath

from tests.fakes import images, network, prepare, web

# On a VM, these names lead here.
HOSTS = ("docker.io", "index.docker.io", "registry-1.docker.io", "registry.example.com")
TYPES = "application/vnd.oci.image"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_blobs = {}


@functools.cache
def start():
    with network.inside():
        return web.Server(_respond, crashes=[], port=80)


def start_for_containerd(describe):
    """Another registry, with the manifests that `describe(name)` gives. The caller closes it."""

    def respond(request):
        response = _respond(request, describe)
        if response.status == 403:  # containerd offers a login only when it is challenged.
            response.status = 401
        return response

    return web.Server(respond, crashes=[])


def _respond(request, describe=None):
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    login = base64.b64decode(token).decode().split(":", 1) if scheme == "Basic" else []
    if request.path == "/v2/":
        return web.Response() if tuple(login) == images.LOGIN else _refuse(401, "UNAUTHORIZED")
    match = re.fullmatch(r"/v2/(.+)/(manifests|blobs)/(.+)", request.path)
    if not match:
        return _refuse(404, "UNSUPPORTED")
    repository, kind, reference = match.groups()
    if kind == "blobs":
        return web.Response(200, _blobs[reference], {"Content-Type": "application/octet-stream"})
    name = f"{repository}:{reference}"
    if error := images.pull_error(name, login):
        return _refuse(403, "DENIED") if "denied" in error else _refuse(404, "MANIFEST_UNKNOWN")
    if reference not in _blobs:  # A client may look up a tag, and then ask by the digest.
        reference = _store(json.dumps((describe or _manifest)(name)).encode())["digest"]
    headers = {"Content-Type": f"{TYPES}.manifest.v1+json", "Docker-Content-Digest": reference}
    return web.Response(200, _blobs[reference], headers)


def _refuse(status, code):
    message = "requested access to the resource is denied" if code == "DENIED" else code.lower()
    body = {"errors": [{"code": code, "message": message.replace("_", " ")}]}
    return web.Response(status, body, {"WWW-Authenticate": 'Basic realm="fakes"'})


@functools.cache
def _manifest(name):
    image = images.find(name)
    return manifest(image, [prepare.layer(image.root), _own_layer(image)])


def manifest(image, layers):
    """Each layer, from the bottom up, is a tar file, or the digest and size of one."""
    layers = [_store(layer) if isinstance(layer, bytes) else layer for layer in layers]
    environment = {"PATH": prepare.SYSTEM_PATH, **image.env}
    config = {
        "os": "linux",
        "architecture": ARCHITECTURES[platform.machine()],
        "config": {
            "Env": [f"{name}={value}" for name, value in environment.items()],
            "Cmd": image.command,
            "User": image.user,
        },
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
    }
    return {
        "schemaVersion": 2,
        "config": {"mediaType": f"{TYPES}.config.v1+json", **_store(json.dumps(config).encode())},
        "layers": [{"mediaType": f"{TYPES}.layer.v1.tar", **layer} for layer in layers],
    }


def _own_layer(image):
    with io.BytesIO() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for target, source in image.binds.items():
                tar.add(source, target)
            shipped = {path: text for path, text in image.shipped.items() if isinstance(text, str)}
            for target, text in {"/etc/image": "", **shipped, **image.files}.items():
                path, data = PurePosixPath(target), (text or "").encode()
                path = path.with_name(f".wh.{path.name}") if text is None else path
                entry = tarfile.TarInfo(str(path).lstrip("/"))
                entry.size, entry.mode = len(data), 0o755
                tar.addfile(entry, io.BytesIO(data))
        return buffer.getvalue()


def _store(data):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    _blobs[digest] = data
    return {"digest": digest, "size": len(data)}
