"""The system calls behind namespaces, which Python 3.10 does not wrap."""

import ctypes
import os
import sys

NEW_MOUNTS, NEW_UTS, NEW_IPC = 0x20000, 0x4000000, 0x8000000
NEW_PIDS, NEW_NETWORK = 0x20000000, 0x40000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE, SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 18, 1 << 19
DIE_WITH_PARENT, DROP_CAPABILITY, ADOPT_ORPHANS = 1, 24, 36

_libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    encoded = [os.fsencode(a) if isinstance(a, str | os.PathLike) else a for a in arguments]
    if getattr(_libc, name)(*encoded) == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}{arguments}: {os.strerror(number)}")


def mount(source, target, kind=None, flags=0, options=None):
    call("mount", source, target, kind, ctypes.c_ulong(flags), options)


def unmount(target):
    call("umount2", target, 2)  # detach now, free when the last user has gone


def prctl(option, value):
    call("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def require_root():
    if sys.platform != "linux" or os.geteuid():
        raise RuntimeError(
            "The fake clouds' machines are Linux namespaces, which need root. "
            "Run `make test`, which uses sudo, or put sudo before this command."
        )
