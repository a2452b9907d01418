"""Stands in for the makers' downloads, with conda-forge's builds: `python -m tests.fakes.releases`.

They are fetched once into `.cache/`, with rattler, conda's own library, so no conda is needed.
Tests ask for the fixture `served_rclone`.
"""

import asyncio
import contextlib
import functools
import hashlib
import http.server
import shutil
import sys
import tempfile
import threading
import zipfile
from pathlib import Path

from tests.fakes import network

CACHE = Path(__file__).resolve().parents[2] / ".cache" / "releases"
VERSIONS = {"rclone": "1.73.3", "caddy": "2.11.2"}


class Missing(RuntimeError):
    """Tests are in a network with no way out, so they cannot fetch a release themselves."""


def program(name):
    """The program itself, alone in its folder, for a node that is to have it installed."""
    return _folder(name) / "bin" / name


@contextlib.contextmanager
def served(name):
    """Serves its archive in the fakes' network, which the caller must be in."""
    folder = _folder(name)
    with serve_folder(folder, network.HUB) as server:
        checksum = (folder / "sha256").read_text()
        server.settings = {f"{name}_url": f"{server.url}/release.zip", f"{name}_sha256": checksum}
        yield server


@contextlib.contextmanager
def serve_folder(folder, address):
    """The server has its `url`, and the paths that were asked for in `requests`."""
    handler = functools.partial(_Handler, directory=folder)
    with http.server.ThreadingHTTPServer((address, 0), handler) as server:
        server.url, server.requests = f"http://{address}:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        super().do_GET()

    def log_message(self, *_):
        pass


def _folder(name):
    folder = CACHE / f"{name}-{VERSIONS[name]}"
    if not folder.exists():
        raise Missing(f"{folder} is missing: run `make dev`.")
    return folder


def _build(name, folder):
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        print(f"Fetching {folder.name} from conda-forge", file=sys.stderr, flush=True)
        draft, prefix = Path(scratch, "draft"), Path(scratch, "prefix")
        asyncio.run(_install(f"{name}=={VERSIONS[name]}", prefix, Path(scratch, "cache")))
        (draft / "bin").mkdir(parents=True)
        built = shutil.copy(prefix / "bin" / name, draft / "bin")
        # Laid out as the makers' is, but not compressed, which spares each node a second.
        with zipfile.ZipFile(draft / "release.zip", "w") as archive:
            archive.write(built, f"{folder.name}/{name}")
        checksum = hashlib.sha256((draft / "release.zip").read_bytes()).hexdigest()
        (draft / "sha256").write_text(checksum)
        draft.rename(folder)


async def _install(package, prefix, cache):
    import rattler

    gateway, host = rattler.Gateway(cache_dir=cache), rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], gateway, virtual_packages=host)
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    for each, version in VERSIONS.items():
        if not (place := CACHE / f"{each}-{version}").exists():
            _build(each, place)
