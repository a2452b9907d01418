"""What the tests fetch or build once, and keep in the checkout's `.cache/`.

Nothing can be fetched from inside the fakes' network, so tests prepare in session fixtures, which
pytest sets up before a test enters that network.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / ".cache"


@contextlib.contextmanager
def locked(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(file, os.O_RDONLY | os.O_CREAT, 0o644)  # Root may have made it.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def build_if_stale(stamp, build, inputs):
    """Build, unless the stamp says that it was done from these inputs. The caller has a lock."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Preparing for the tests: {stamp.stem}", file=sys.stderr, flush=True)
    stamp.unlink(missing_ok=True)
    umask = os.umask(0o022)
    try:
        build()
    finally:
        os.umask(umask)
    stamp.write_text(digest)


def once(folder, build, *inputs):
    """Have `build` make this folder anew if its inputs have changed, and return the folder."""

    def rebuild():
        shutil.rmtree(folder, ignore_errors=True)
        build(folder)

    with locked(folder.with_name(f"{folder.name}.lock")):
        stamp = folder.with_name(f"{folder.name}.done")
        if not folder.exists():
            stamp.unlink(missing_ok=True)
        build_if_stale(stamp, rebuild, inputs)
    return folder


def make_virtualenv(folder, requirements):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--requirement", requirements], check=True)


def install_from_conda_forge(prefix, *packages):
    """Make a conda environment with rattler, conda's own library, so that no conda is needed."""
    import rattler

    async def install(downloads):
        gateway, host = rattler.Gateway(cache_dir=downloads), rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], packages, gateway, virtual_packages=host)
        await rattler.install(records, prefix, cache_dir=downloads, show_progress=False)

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=prefix.parent) as downloads:
        asyncio.run(install(Path(downloads)))
