"""One local node: a home folder, and the processes that carry its mark.

Also the node's halt script, run as `machine.py FOLDER stop|down`, so it imports nothing of ours.
"""

from __future__ import annotations

import glob
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_MARK = "SKY_EXT_LOCAL_NODE"
# Installing pip takes seconds, so it waits for the first call.
_LAZY_PIP = '#!/bin/sh\nrm -f "$0"\n{python} -m ensurepip --default-pip >&2 && exec "$0" "$@"\n'


def is_running(folder: Path) -> bool:
    return (folder / ".sky_ext/memory/ready").exists()


def start(folder: Path) -> None:
    """Set a node's folder up as the boot script sets up a rented node."""
    persistent, environment = folder / ".sky_ext", folder / ".venv"
    for path in (persistent, folder / "sky_workdir"):
        path.mkdir(parents=True, exist_ok=True)
    if not environment.exists():
        _make_environment(environment)
    _drop_memory(folder)
    memory = Path(tempfile.mkdtemp(".node", ".sky-ext-", _in_memory()))
    (persistent / "memory").symlink_to(memory)
    (memory / "python").symlink_to(os.path.realpath(sys.executable))
    (memory / "console").symlink_to(persistent / "console")
    halt = shlex.join([str(memory / "python"), "-I", __file__, str(folder)])
    (memory / "halt").write_text(f'exec {halt} "$@"\n', encoding="utf-8")
    variables = {_MARK: str(folder), "VIRTUAL_ENV": str(environment)}
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines.append("PATH=$VIRTUAL_ENV/bin:$PATH\n")
    (memory / "env").write_text("\n".join(lines), encoding="utf-8")
    (persistent / "started").write_text(memory.name, encoding="utf-8")
    (memory / "ready").touch()


def stop(folder: Path) -> None:
    """Kill the node's processes, and wipe what it keeps in memory."""
    with suppress(FileNotFoundError):
        (folder / ".sky_ext/memory/ready").unlink()
    deadline = time.monotonic() + 10
    while (pids := _processes(folder)) and time.monotonic() < deadline:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    _drop_memory(folder)


def delete(folder: Path) -> None:
    """Stop the node, and delete its folder."""
    stop(folder)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Some tools make their caches read-only.
        subprocess.run(["chmod", "-R", "u+rwX", folder], check=False, capture_output=True)
        shutil.rmtree(folder)
    # The last node takes the parent along. Unlike `Path.glob`, this copes with that going on.
    if not glob.glob("*/", root_dir=folder.parent):
        shutil.rmtree(folder.parent, ignore_errors=True)


def _make_environment(environment: Path) -> None:
    import venv

    venv.EnvBuilder(symlinks=True).create(environment)
    for name in ("pip", "pip3"):
        script = environment / "bin" / name
        python = shlex.quote(str(environment / "bin/python"))
        script.write_text(_LAZY_PIP.format(python=python), encoding="utf-8")
        script.chmod(0o755)


def _in_memory() -> str | None:
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def _drop_memory(folder: Path) -> None:
    link = folder / ".sky_ext/memory"
    if link.is_symlink():
        shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink(missing_ok=True)


def _processes(folder: Path) -> list[int]:
    """List the processes that inherited this node's mark, and so were started by it."""
    mark, found = os.fsencode(f"{_MARK}={folder}"), []
    if sys.platform == "linux":
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    found.append(int(pid))
    else:
        listing = subprocess.check_output(["/bin/ps", "-AEwwo", "pid=,command="], env={})
        found = [int(row.split()[0]) for row in listing.splitlines() if mark + b" " in row + b" "]
    return [pid for pid in found if pid != os.getpid()]


if __name__ == "__main__":
    (delete if sys.argv[2] == "down" else stop)(Path(sys.argv[1]))
