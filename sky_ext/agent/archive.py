"""Tar streams over a link, in both directions. Shared with the launcher."""

from __future__ import annotations

import io
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from .wire import CHUNK, Refusal

ROOT = "."  # the name in a stream of the file or folder that is being copied


def join(root: str, name: str) -> str:
    return root if name == ROOT else f"{root}/{name}"


def pack(root: str, names: Iterable[str]) -> Iterator[bytes]:
    """The tar of these files, links and folders, in pieces of bounded size."""
    pending = bytearray()
    for name in names:
        with suppress(FileNotFoundError):  # it went away while we were reading others
            for piece in _member(join(root, name), name):
                pending += piece
                if len(pending) >= CHUNK:
                    yield bytes(pending)
                    pending.clear()
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def _member(path: str, name: str) -> Iterator[bytes]:
    status = os.stat(path) if name == ROOT else os.lstat(path)
    info = tarfile.TarInfo(name)
    info.mode, info.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    if stat.S_ISLNK(status.st_mode):
        info.type, info.linkname = tarfile.SYMTYPE, os.readlink(path)
        yield info.tobuf()
    elif stat.S_ISDIR(status.st_mode):
        info.type = tarfile.DIRTYPE
        yield info.tobuf()
    elif stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            left = info.size = os.fstat(file.fileno()).st_size
            yield info.tobuf()
            while left:
                if not (data := file.read(min(left, 4 * CHUNK))):
                    raise Refusal(f"{path} shrank while it was being copied.", "Try again.")
                left -= len(data)
                yield data
        yield bytes(-info.size % tarfile.BLOCKSIZE)


class _Reader(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def unpack(
    pieces: Iterator[bytes],
    root: str,
    trusted: bool,
    done: Callable[[str], None],
    skipped: Collection[str] = (),
) -> None:
    """Write a stream under `root`. An untrusted one cannot reach outside it, even by links."""
    inside = os.path.realpath(root)
    with tarfile.open(fileobj=_Reader(pieces), mode="r|", bufsize=CHUNK) as tar:
        for member in tar:
            path = join(root, member.name)
            if not trusted:
                _check(member, path, inside)
            if member.name not in skipped:
                _write(tar, member, path, trusted)
            done(member.name)
    for _ in pieces:
        pass


def _check(member: tarfile.TarInfo, path: str, inside: str) -> None:
    if member.name == ROOT:
        safe = not member.issym()
    else:
        # A folder is entered, and so is followed if it is a link. Anything else is replaced.
        real = os.path.realpath(path if member.isdir() else os.path.dirname(path))
        plain = not {"", ".", ".."} & set(member.name.split("/"))
        safe = plain and os.path.commonpath([real, inside]) == inside
    if not safe:
        raise Refusal(
            f"{member.name!r} would be written outside {inside}.", "Copy into a new folder."
        )


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, path: str, trusted: bool) -> None:
    mode = member.mode & (0o7777 if trusted else 0o777)
    if member.isdir():
        os.makedirs(path, exist_ok=True)
        if member.name != ROOT:
            with suppress(PermissionError):  # some volumes have no modes
                os.chmod(path, mode | 0o700)
        return
    # Replacing in one step keeps a running script, or the last good copy, whole.
    draft = os.path.join(os.path.dirname(path), f".sky-ext-{os.urandom(4).hex()}")
    try:
        if member.issym():
            os.symlink(member.linkname, draft)
        elif member.isreg() and (source := tar.extractfile(member)):
            with open(draft, "xb") as file:
                shutil.copyfileobj(source, file, CHUNK)
            with suppress(PermissionError):
                os.chmod(draft, mode)
                os.utime(draft, (member.mtime, member.mtime))
        else:
            return
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
