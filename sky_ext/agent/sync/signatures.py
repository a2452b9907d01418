"""A file's status as a short text, which changes whenever the file does. Shared with the launcher.

A folder's is `d:MODE`. A file's is `f:SIZE:MTIME:CTIME:MODE`, in nanoseconds, and a link's has `l`.
They are texts because a sync compares and stores tens of thousands of them.
"""

from __future__ import annotations

import os
import stat


def of(status: os.stat_result) -> str:
    """Return a file's signature. It starts with `?` for what cannot be copied, like a socket."""
    mode = status.st_mode
    if stat.S_ISDIR(mode):
        return f"d:{mode:o}"
    kind = "f" if stat.S_ISREG(mode) else "l" if stat.S_ISLNK(mode) else "?"
    return f"{kind}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{mode:o}"


def is_folder(signature: str) -> bool:
    return signature[0] == "d"


def is_file(signature: str) -> bool:
    return signature[0] == "f"


def is_link(signature: str) -> bool:
    return signature[0] == "l"


def size(signature: str) -> int:
    return int(signature.split(":")[1]) if is_file(signature) else 0


def mtime_ns(signature: str) -> int:
    return int(signature.split(":")[2])


def ctime_ns(signature: str) -> int:
    return int(signature.split(":")[3])


def mode(signature: str) -> int:
    return int(signature.rpartition(":")[2], 8) & 0o7777
