"""Programs that must be recent: the installed one if it is, or else the makers' pinned release.

The launcher may use this too, so it knows nothing of a node's folders.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import IO, TYPE_CHECKING, NamedTuple

from .wire import Refusal

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

_SYSTEMS = {"darwin": "mac"}
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_SILENT_SECONDS = 20
_DOWNLOAD_SECONDS = 600
_PAUSES = (0.5, 1.5)


class Release(NamedTuple):
    name: str  # of the program, which answers `NAME version`, and of its file in the archive
    oldest: tuple[int, ...]  # an installed one from this version on will do
    url: str  # of a .zip or .tar.gz; {os} is linux or mac, and {arch} is amd64 or arm64
    sha256: dict[str, str]  # by "OS-ARCH"


class Unavailable(Refusal):
    """The release cannot be had here. A download that is not the release is a plain refusal."""


def ensure(
    release: Release,
    folder: str,
    url: str | None = None,
    sha256: str | None = None,
    *,
    network: dict[str, str] | None = None,
) -> str:
    """The program's path. A fetched one is kept under `folder`.

    `url` and `sha256` are the user's settings NAME_url and NAME_sha256, which replace the pins.
    `network` has variables for proxies and certificates, which count over this process's own.
    """
    if (found := shutil.which(release.name)) and version(found) >= release.oldest:
        return found
    system = _SYSTEMS.get(sys.platform, sys.platform)
    arch = _ARCHITECTURES.get(os.uname().machine, os.uname().machine)
    if not (sha256 := sha256 or release.sha256.get(f"{system}-{arch}")):
        raise Unavailable(f"No {release.name} is pinned for {system} on {arch}.", _hint(release))
    path = f"{folder}/{release.name}-{sha256[:16]}/{release.name}"
    if version(path) < release.oldest:  # missing, or cut short by a power loss
        url = (url or release.url).replace("{os}", system).replace("{arch}", arch)
        _fetch(release, url, sha256, path, network or {})
    return path


def version(program: str) -> tuple[int, ...]:
    """Empty, and so older than any, if the program does not run."""
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.check_output(
            [program, "version"], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=60
        )
        if found := re.search(rb"\d+(\.\d+)+", said.partition(b"\n")[0]):
            return tuple(map(int, found[0].split(b".")))
    return ()


def _fetch(release: Release, url: str, sha256: str, path: str, network: dict[str, str]) -> None:
    """Several may do this at once: each has drafts of its own, and the last move wins."""
    name, folder = release.name, os.path.dirname(path)
    shown = re.sub(r"(?<=//)[^/]*@|\?.*", "", url)  # a mirror's address may carry a token
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        archive, program = f"{drafts}/archive", f"{drafts}/{name}"
        try:
            actual = _download(url, archive, network)
        except OSError as error:
            cause = f"{name} could not be fetched from {shown}: {getattr(error, 'reason', error)}."
            raise Unavailable(cause, _hint(release)) from None
        if actual != sha256:
            raise Refusal(
                f"{shown} has the SHA-256 checksum {actual}, not {sha256}, so it was not used.",
                f"Try again, or check {name}_url and {name}_sha256 in config.yaml.",
            )
        with open(os.open(program, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
            _unpack(archive, name, file)
        if version(program) < release.oldest:
            cause = f"{shown} holds no {name} that runs here and is new enough."
            raise Refusal(cause, _hint(release))
        os.replace(program, path)


def _download(url: str, path: str, network: dict[str, str]) -> str:
    """Returns the checksum."""
    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    for pause in _PAUSES:
        with suppress(OSError):
            return _download_once(url, path, network, deadline)
        time.sleep(pause)
    return _download_once(url, path, network, deadline)


def _opener(url: str, network: dict[str, str]) -> OpenerDirector:
    import ssl  # slow, and seldom needed
    from urllib import parse, request

    proxies = request.getproxies()
    proxies.update({name[:-6]: value for name, value in network.items() if name[-6:] == "_proxy"})
    if request.proxy_bypass_environment(parse.urlsplit(url).netloc, proxies):  # type: ignore[attr-defined]
        proxies = {}
    context = ssl.create_default_context()
    file, folder = network.get("SSL_CERT_FILE"), network.get("SSL_CERT_DIR")
    if file or folder:
        with suppress(FileNotFoundError):  # the task's setup may be what makes it
            context.load_verify_locations(file, folder)
    return request.build_opener(
        request.ProxyHandler(proxies), request.HTTPSHandler(context=context)
    )


def _download_once(url: str, path: str, network: dict[str, str], deadline: float) -> str:
    import http.client

    digest = hashlib.sha256()
    try:
        reply = _opener(url, network).open(url, timeout=_SILENT_SECONDS)
        with reply, open(path, "wb") as file:
            while chunk := reply.read1(1 << 20):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {_DOWNLOAD_SECONDS} s")
                digest.update(chunk)
                file.write(chunk)
            if getattr(reply, "length", None):
                raise ConnectionError("the download was cut short")
    except (http.client.HTTPException, ValueError) as error:
        raise ConnectionError(type(error).__name__) from None
    return digest.hexdigest()


def _unpack(archive: str, name: str, program: IO[bytes]) -> None:
    """Copies the file of this name, if there is one. No path in the archive is ever written to."""
    import tarfile
    import zipfile

    if tarfile.is_tarfile(archive):
        with tarfile.open(archive) as tar:
            for member in tar:
                if os.path.basename(member.name) == name and (file := tar.extractfile(member)):
                    return shutil.copyfileobj(file, program)
    elif zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.namelist():
                if os.path.basename(entry) == name:
                    return shutil.copyfileobj(zipped.open(entry), program)
    return None


def _hint(release: Release) -> str:
    name, oldest = release.name, ".".join(map(str, release.oldest))
    settings = f"{name}_url and {name}_sha256"
    return f"Install {name} {oldest} or newer there, or set {settings} in config.yaml."
