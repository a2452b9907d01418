"""This node's files, locks and background processes."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

HOME = os.path.expanduser("~")
WORKDIR = f"{HOME}/sky_workdir"
LASTING = f"{HOME}/.sky_ext"  # survives stops and restarts
MEMORY_LINK = f"{LASTING}/memory"  # the name to write into files that last
MEMORY = os.path.realpath(MEMORY_LINK)  # owner-only, and empty after each boot
SPARE = f"{MEMORY}/spare"  # see spare.py
SETTINGS = f"{LASTING}/node.json"
PROFILE = f"{MEMORY_LINK}/profile"  # POSIX sh that every login and job reads
DISK_RESERVE = f"{LASTING}/reserve"
_RESERVE = f"{MEMORY}/reserve"
_FULL = (errno.ENOSPC, errno.EDQUOT)
_BLOCK = 4096


def settings() -> dict[str, Any]:
    """What the launcher said about this node and its cluster when it claimed it."""
    return dict(load(SETTINGS) or {})


def label(rank: int) -> str:
    return "head" if rank == 0 else f"worker{rank}"


def resolve(path: str) -> str:
    """A user's path: `~` is the home, and a relative one starts in the workdir."""
    return os.path.normpath(os.path.join(WORKDIR, os.path.expanduser(path)))


def spare_of(path: str) -> str:
    """Empty for a path that cannot have a spare copy."""
    lasts = path.startswith(f"{LASTING}/") and not path.startswith(MEMORY_LINK)
    return SPARE + path[len(LASTING) :] if lasts else ""


def load(path: str) -> Any:
    """None when the file is missing, or was cut short by a power loss."""
    try:
        with open(path, encoding="utf-8") as file:
            return json.load(file)
    except (FileNotFoundError, ValueError):
        return load(spare_of(path)) if spare_of(path) else None


def save(path: str, data: Any) -> None:
    write(path, json.dumps(data), may_pad=True)


def write(path: str, text: str, mode: int = 0o600, may_pad: bool = False) -> None:
    if has_spare := os.path.exists(spare_of(path)):
        write(spare_of(path), text, mode)
    while True:
        try:
            return _write(path, text, mode)
        except OSError as error:
            if error.errno == errno.ENOENT and has_spare:  # the folder is restored from there
                return None
            if error.errno not in _FULL:
                raise
            if may_pad and _overwrite(path, text):
                return None
            if os.path.realpath(path).startswith(MEMORY) and os.path.exists(_RESERVE):
                remove(_RESERVE)
            elif not (spare_of(path) and use_reserve()):
                raise


def use_reserve() -> bool:
    """Free a part of the room that was set aside on the disk. False if none is left."""
    with suppress(OSError):
        if size := os.path.getsize(DISK_RESERVE):
            os.truncate(DISK_RESERVE, max(0, size - 8 * _BLOCK))
            return True
    return False


def stamp(name: str) -> None:
    """Note the time, on a clock that cannot jump."""
    save(f"{MEMORY}/{name}", time.monotonic())


def age(name: str) -> float:
    """Seconds since that stamp; infinite if there is none."""
    try:
        if (when := load(f"{MEMORY}/{name}")) is None:  # the first release left it empty
            return time.time() - os.stat(f"{MEMORY}/{name}").st_mtime
    except FileNotFoundError:
        return float("inf")
    return time.monotonic() - float(when)


def reserve_memory() -> None:
    """Our memory folder may share /dev/shm with jobs, which may fill it."""
    with suppress(OSError):
        _write(_RESERVE, " " * (1 << 17), 0o600)


def _write(path: str, text: str, mode: int) -> None:
    draft = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
        os.replace(draft, path)
    finally:
        remove(draft)


def _overwrite(path: str, text: str) -> bool:
    """Within the blocks that the file has already, which takes no free room."""
    with suppress(OSError), open(path, "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if len(text) <= -(-size // _BLOCK) * _BLOCK:
            file.write(text.encode().ljust(size))
            return True
    return False


def remove(path: str) -> None:
    for each in filter(None, (spare_of(path), path)):
        with suppress(FileNotFoundError):
            os.unlink(each)


def lock(name: str, how: int = fcntl.LOCK_EX) -> int:
    """Held until every copy of the descriptor is closed, so it dies with its process."""
    descriptor = os.open(f"{MEMORY}/{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextmanager
def locked(name: str) -> Iterator[None]:
    descriptor = lock(name)
    try:
        yield
    finally:
        os.close(descriptor)


def is_held(name: str) -> bool:
    try:
        os.close(lock(name, fcntl.LOCK_EX | fcntl.LOCK_NB))
    except BlockingIOError:
        return True
    return False


def close_other_files(*kept: int) -> None:
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2 and descriptor not in kept:
            with suppress(OSError):
                os.close(descriptor)


def detach(work: Callable[[], object], *kept: int) -> None:
    """Run `work` in a process that outlives this one and its SSH session."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            os.chdir("/")
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in (0, 1, 2):
                os.dup2(nothing, descriptor)
            close_other_files(*kept)
            work()
    except BaseException:
        log_exception()
    finally:
        os._exit(0)


def start_daemon(name: str, work: Callable[[], object]) -> None:
    """Detach `work`, unless a daemon of this name is running."""
    with suppress(BlockingIOError), locked("daemons"):
        descriptor = lock(name, fcntl.LOCK_EX | fcntl.LOCK_NB)
        detach(work, descriptor)
        os.close(descriptor)


def daemon_runs(name: str) -> bool:
    with locked("daemons"):  # or this look could make `start_daemon` think that it runs
        return is_held(name)


def log_exception() -> None:
    import traceback

    path = f"{LASTING}/agent.log"
    with suppress(OSError), open(path, "a", encoding="utf-8") as file:
        if file.tell() < 1 << 20:
            file.write(f"{time.ctime()} {sys.argv[1:2]}\n{traceback.format_exc()}")
