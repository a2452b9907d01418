"""Comparing paths, and copying and removing files, for the workdir's copies and for results."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import BinaryIO

from . import node
from .sync import blocks
from .wire import CHUNK

_LEAST_FREE = 16 << 20  # A copy leaves this much to the jobs that are running.
_FICLONE = 0x40049409


def is_pattern(path: str) -> bool:
    return bool(set(path) & set("*?["))


def overlap(one: str, other: str) -> bool:
    """Tell whether a file could belong to both of these paths or patterns."""
    for a, b in zip(one.rstrip("/").split("/"), other.rstrip("/").split("/")):
        if "**" in (a, b):
            return True
        if not _names_overlap(a, b):
            return False
    return True


def _names_overlap(a: str, b: str) -> bool:
    if not (is_pattern(a) and is_pattern(b)):
        return a == b or fnmatchcase(a, b) or fnmatchcase(b, a)
    (start, *_, end), (other_start, *_, other_end) = (re.split(r"[][*?]", each) for each in (a, b))
    same_start = start.startswith(other_start) or other_start.startswith(start)
    return same_start and (end.endswith(other_end) or other_end.endswith(end))


def is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def mount_points() -> list[str]:
    """List the mount points.

    Unlike `os.path.ismount`, this knows of bind mounts, and of mounts that no longer answer.
    """
    if not os.path.exists("/proc/mounts"):
        return []
    with open("/proc/mounts", "rb") as file:
        escaped = [line.split(b" ")[1] for line in file]
    plain = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), p) for p in escaped)
    return [os.fsdecode(path) for path in plain]


def is_in_use(folder: str) -> bool:
    """Tell whether a mount or a process is in the folder.

    Without /proc, that cannot be ruled out.
    """
    folder = os.path.realpath(folder)
    if not os.path.isdir("/proc/self") or any(is_inside(p, folder) for p in mount_points()):
        return True
    for process in (f"/proc/{pid}" for pid in os.listdir("/proc") if pid.isdigit()):
        with suppress(OSError):
            for link in ("cwd", *(f"fd/{name}" for name in os.listdir(f"{process}/fd"))):
                with suppress(OSError):
                    if is_inside(os.readlink(f"{process}/{link}"), folder):
                        return True
            with open(f"{process}/maps", "rb") as file:
                if os.fsencode(f"{folder}/") in file.read():
                    return True
    return False


def remove(path: str) -> None:
    """Remove a file or a tree, even one that the job made read-only. Links are not followed."""
    if os.path.islink(path) or not os.path.isdir(path):
        with suppress(FileNotFoundError):
            os.unlink(path)
        return
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(path, stat.S_IRWXU)
    for name in os.listdir(path):
        remove(f"{path}/{name}")
    os.rmdir(path)


def copy_file(source: str, copy: str, status: os.stat_result) -> None:
    with open(source, "rb", buffering=0) as reader, open(copy, "xb") as writer:
        if not _reflink(reader, writer):
            size = min(status.st_size, status.st_blocks * 512)
            if size > CHUNK and shutil.disk_usage(copy).free < size + _LEAST_FREE:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            _copy_content(reader, writer, has_holes=size < status.st_size)
    copy_rights(status, copy)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


def copy_rights(status: os.stat_result, copy: str, added: int = 0) -> None:
    now = os.lstat(copy)
    if (now.st_uid, now.st_gid) != (status.st_uid, status.st_gid):
        with suppress(OSError):  # Only root may give a file away.
            os.chown(copy, status.st_uid, status.st_gid)
    if now.st_mode != status.st_mode | added:
        with suppress(PermissionError):  # Some volumes have no modes.
            os.chmod(copy, stat.S_IMODE(status.st_mode) | added)


def _reflink(reader: BinaryIO, writer: BinaryIO) -> bool:
    """Share the blocks until either side writes, on the file systems that can."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.ioctl(writer.fileno(), _FICLONE, reader.fileno())
            return True
    return False


def _copy_content(reader: BinaryIO, writer: BinaryIO, has_holes: bool) -> None:
    while data := reader.read(CHUNK):
        if has_holes and data == bytes(len(data)):
            writer.seek(len(data), os.SEEK_CUR)
        else:
            writer.write(data)
    if has_holes:
        writer.truncate()


def copy_over(source: str, path: str) -> bool:
    """Replace `path` in one step. Return False when there is no room, or no right to read."""
    draft = f"{os.path.dirname(path)}/{blocks.PARTIAL}{os.urandom(4).hex()}"
    try:
        copy_file(source, draft, os.stat(source))
        os.replace(draft, path)
    except OSError:
        node.remove(draft)
        return False
    return True


def files_in(folder: str, folder_links: bool = False, skipped: str = "") -> Iterator[str]:
    """Yield the relative names of the files in a folder.

    A link to a folder is not followed, and an unreadable folder raises.
    """

    def fail(error: OSError) -> None:
        if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
            raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        if skipped in folders:
            folders.remove(skipped)
        if folder_links:
            files += [name for name in folders if os.path.islink(f"{parent}/{name}")]
        yield from (f"{parent}/{name}"[len(folder) + 1 :] for name in files)
