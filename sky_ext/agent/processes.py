"""The process table, for ending whole trees and for spotting logins."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_PF_EXITING = 0x4


def table() -> dict[int, tuple[int, str]]:
    """The parent and program name of each live process."""
    if sys.platform != "linux":  # the local provisioner, on a Mac
        import subprocess

        rows = subprocess.check_output(["ps", "-Ao", "pid=,ppid=,state="], text=True).splitlines()
        cells = map(str.split, rows)
        return {int(pid): (int(parent), "") for pid, parent, state in cells if state[0] != "Z"}
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            name, _, rest = file.read().partition(b"(")[2].rpartition(b")")
            state, parent = rest.split()[:2]
            if state != b"Z":
                found[int(pid)] = (int(parent), name.decode(errors="replace"))
    return found


def descendants(spared: Collection[int] = ()) -> list[int]:
    """Everything below this process, parents first, less the trees under `spared`."""
    found = _with_descendants([os.getpid()], table(), spared)
    return [pid for pid in found[1:] if sys.platform == "linux" or _exists(pid)]


def session(leader: int) -> list[int]:
    """The processes of a session, even if its leader has ended, and all that are below them."""
    everything, found = table(), []
    for pid in everything:
        with suppress(OSError):
            found += [pid] if os.getsid(pid) == leader else []
    return _with_descendants(found, everything, set(found))


def cpu_seconds(pids: Iterable[int]) -> float:
    """Return the processor time that these processes have used. It is zero on a Mac."""
    ticks = 0
    for pid in pids:
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
            ticks += sum(map(int, file.read().rpartition(b")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def is_exiting(pid: int) -> bool:
    """Tell whether Linux is taking a process apart. Raises OSError once it is gone."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return bool(int(file.read().rpartition(b")")[2].split()[6]) & _PF_EXITING)


def _with_descendants(
    roots: list[int], everything: dict[int, tuple[int, str]], spared: Collection[int]
) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, (parent, _) in everything.items():
        if pid not in spared:
            children.setdefault(parent, []).append(pid)
    found = list(roots)
    for pid in found:
        found += children.get(pid, ())
    return found


def signal_all(pids: Iterable[int], number: int) -> None:
    denied = []
    for pid in pids:
        try:
            os.kill(pid, number)
        except PermissionError:
            denied.append(str(pid))
        except ProcessLookupError:
            pass
    if denied:  # the job started them through sudo
        os.system(f"sudo -n sh -c 'kill -{int(number)} {' '.join(denied)}' >/dev/null 2>&1 <&-")


def adopt_orphans() -> None:
    """Keep daemons and `setsid` children below this process, where they can be found."""
    if sys.platform == "linux":
        with suppress(ImportError):  # minimal Python builds have no ctypes
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _exists(pid: int) -> bool:
    """`ps` lists itself, and has ended by now."""
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
