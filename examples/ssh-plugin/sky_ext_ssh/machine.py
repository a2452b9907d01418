"""Runs on the user's machine: makes it a node, and undoes that. Python 3.8, standard library only.

All that a node has lies in ROOT, in a folder in memory, and in one line of authorized_keys. That
line sends the cluster's key through `enter`, which gives each login the node's own home.

Also the node's halt script, run as `machine.py CLUSTER stop|down`.
"""

from __future__ import annotations

import fcntl
import json
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ACCOUNT = Path(pwd.getpwuid(os.getuid()).pw_dir)  # not $HOME, which `enter` changes
ROOT = ACCOUNT / ".sky-ext-node"
CLAIM = ROOT / "claim.json"  # written first and deleted last, so that `down` can always finish
KEYS = ACCOUNT / ".ssh/authorized_keys"
MARK = "SKY_EXT_SSH_CLUSTER"

_ENTER = """\
export HOME={home} {mark}={cluster}
cd || exit
[ -r .sky_ext/memory/env ] && . .sky_ext/memory/env
case $SSH_ORIGINAL_COMMAND in
  "") exec bash ;;
  internal-sftp*) PATH=$PATH:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh; exec sftp-server ;;
esac
exec bash -c "$SSH_ORIGINAL_COMMAND"
"""
_ENV = """\
export VIRTUAL_ENV="$HOME/.venv" PATH="$HOME/.venv/bin:$PATH"
"""


class Taken(Exception):
    """Another node has this machine."""


def answer(request: dict[str, Any]) -> None:
    """Carry out one request from the plugin, and print the reply."""
    try:
        if request["action"] != "look":
            _lock()
        if request["action"] == "start":
            start(request["cluster"], request["rank"], request["key"], request["source"])
        elif request["action"] != "look":
            halt(request["cluster"], request["action"])
        reply = look()
    except Taken as error:
        reply = {"taken": str(error)}
    except (OSError, ValueError) as error:
        reply = {"error": str(error)}
    print("\nsky-ext-ssh", json.dumps(reply))


def look() -> dict[str, Any]:
    claim = _claim()
    lasting = ROOT / claim.get("cluster", "none") / ".sky_ext"
    address, port = os.environ["SSH_CONNECTION"].split()[2:]
    return {
        "cluster": claim.get("cluster", ""),
        "rank": claim.get("rank", 0),
        "started": _read(lasting / "memory/ready").decode() or None,
        "console": _read(lasting / "console")[-4000:].decode(errors="replace"),
        "address": address,
        "port": int(port),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_gb": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "disk_gb": shutil.disk_usage(ACCOUNT).free >> 30,
    }


def start(cluster: str, rank: int, key: str, source: str) -> None:
    claim = _claim() or _reserve(cluster, rank, key)
    if claim["cluster"] != cluster:
        raise Taken(f"has just been taken by {claim['cluster']}")
    if claim["rank"] != rank:
        raise Taken("has the same home folder as another listed host, so they cannot both be nodes")
    home = ROOT / cluster
    for folder in (home / ".sky_ext", home / "sky_workdir"):
        folder.mkdir(parents=True, exist_ok=True)
    (ROOT / "machine.py").write_text(source, encoding="utf-8")
    enter = _ENTER.format(home=shlex.quote(str(home)), mark=MARK, cluster=shlex.quote(cluster))
    (ROOT / "enter").write_text(enter, encoding="utf-8")
    _make_environment(home / ".venv")
    _authorise(claim)
    _boot(cluster)


def halt(cluster: str, action: str) -> None:
    _end_processes(cluster)
    claim = _claim()
    if claim.get("cluster", cluster) != cluster or not ROOT.exists():
        return
    _drop_memory(cluster)
    if action == "down":
        if claim:
            _revoke(claim)
        _delete(ROOT / cluster)
        _delete(ROOT)


def _lock() -> None:
    """Lock the home folder until this process ends, which leaves no file behind."""
    fcntl.flock(os.open(ACCOUNT, os.O_RDONLY), fcntl.LOCK_EX)


def _claim() -> dict[str, Any]:
    return dict(json.loads(_read(CLAIM) or "{}"))


def _reserve(cluster: str, rank: int, key: str) -> dict[str, Any]:
    """Reserve the machine, and note how it was found."""
    claim = {
        "cluster": cluster,
        "rank": rank,
        "line": f'command="exec sh ~/{ROOT.name}/enter" {key} {cluster}\n',
        "unended": _read(KEYS)[-1:] not in (b"", b"\n"),
        "absent": [str(path) for path in (KEYS, KEYS.parent) if not path.exists()],
    }
    ROOT.mkdir(mode=0o700, exist_ok=True)
    _replace(CLAIM, json.dumps(claim).encode(), 0o600)
    return claim


def _authorise(claim: dict[str, Any]) -> None:
    keys, line = _read(KEYS), claim["line"].encode()
    if line not in keys:
        KEYS.parent.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(KEYS, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            file.write(line if keys[-1:] in (b"", b"\n") else b"\n" + line)


def _revoke(claim: dict[str, Any]) -> None:
    """Take our line out, and keep whatever the user has changed meanwhile."""
    keys, line = _read(KEYS), claim["line"].encode()
    if keys.endswith(added := b"\n" * claim["unended"] + line):
        os.truncate(KEYS, len(keys) - len(added))  # This works on a full disk.
    elif line.strip() in keys:
        kept = [each for each in keys.splitlines(keepends=True) if line.strip() not in each]
        _replace(KEYS.resolve(), b"".join(kept), KEYS.stat().st_mode & 0o777)
    if str(KEYS) in claim["absent"] and KEYS.exists() and not _read(KEYS):
        KEYS.unlink()
    if str(KEYS.parent) in claim["absent"]:
        with suppress(OSError):  # It holds something of the user's by now.
            KEYS.parent.rmdir()


def _make_environment(folder: Path) -> None:
    """Make a venv in which a task sees the machine's packages, and pip changes none."""
    import venv

    if not (folder / "bin/pip3").exists():
        venv.EnvBuilder(system_site_packages=True, symlinks=True).create(folder)
        script = f'#!/bin/sh\nexec {shlex.quote(str(folder / "bin/python"))} -m pip "$@"\n'
        for name in ("pip", "pip3"):
            _replace(folder / "bin" / name, script.encode(), 0o755)


def _boot(cluster: str) -> None:
    """Do what the agent expects of a boot script. A reboot undoes it, which reads as a stop."""
    lasting, name = ROOT / cluster / ".sky_ext", os.urandom(8).hex()
    memory = Path("/dev/shm", f"sky-ext-{name}")
    _drop_memory(cluster)
    (lasting / "memory").symlink_to(memory)
    memory.mkdir(mode=0o700)
    (memory / "python").symlink_to(os.path.realpath(sys.executable))
    (memory / "console").symlink_to(lasting / "console")
    (memory / "env").write_text(_ENV, encoding="utf-8")
    command = shlex.join([str(memory / "python"), "-I", str(ROOT / "machine.py"), cluster])
    (memory / "halt").write_text(f'exec {command} "$@"\n', encoding="utf-8")
    # systemd deletes a user's files in /dev/shm once their last process has ended.
    nothing = subprocess.DEVNULL
    subprocess.Popen(
        ["sleep", str(2**31 - 1)],
        env={**os.environ, MARK: cluster},
        stdin=nothing,
        stdout=nothing,
        stderr=nothing,
        start_new_session=True,
    )
    (memory / "ready").write_text(name, encoding="utf-8")


def _drop_memory(cluster: str) -> None:
    link = ROOT / cluster / ".sky_ext/memory"
    if link.is_symlink():
        _delete(link.resolve())
        link.unlink()


def _end_processes(cluster: str) -> None:
    deadline = time.monotonic() + 20
    while pids := _processes(cluster):
        if time.monotonic() > deadline:
            raise OSError(f"the processes {', '.join(map(str, pids))} cannot be ended")
        for pid in pids:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _processes(cluster: str) -> list[int]:
    """List the processes that inherited the node's mark or its home, and all below them."""
    marks = {os.fsencode(f"{MARK}={cluster}"), os.fsencode(f"HOME={ROOT / cluster}")}
    found: list[int] = []
    children: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(process.name))
                if marks.intersection((process / "environ").read_bytes().split(b"\0")):
                    found.append(int(process.name))
    for pid in found:
        found += [child for child in children.get(pid, ()) if child not in found]
    return [pid for pid in found if pid != os.getpid()]


def _delete(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Some tools make their caches read-only.
        subprocess.run(["chmod", "-R", "u+rwX", folder], check=False, capture_output=True)
        shutil.rmtree(folder)


def _replace(path: Path, data: bytes, mode: int) -> None:
    draft = path.with_name(f"{path.name}.sky-ext")
    try:
        draft.touch(mode=0o600)
        draft.write_bytes(data)
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


if __name__ == "__main__":
    _lock()
    halt(sys.argv[1], sys.argv[2])
