"""Files in transit, as blocks that may arrive in any order and over several connections.

They gather in a folder of partial files beside their destination, which is what lets a transfer
resume. The receiver knows which blocks to expect, so a sender never names a path.
Shared with the launcher.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from ..wire import CHUNK

SIZE = 1 << 20
ROOT = "."  # Among the names inside it, this names the file or folder that is being copied.
PARTIAL = ".sky-ext-partial-"  # This starts the name of a folder of partial files.
_VANISHED = b"\xff" * 4  # This is sent in place of a block's length.


class Block(NamedTuple):
    file: str  # This is a path for `read`, and a partial file's name for `write`.
    offset: int
    length: int


def join(root: str, name: str) -> str:
    return root if name == ROOT else f"{root}/{name}"


def names_beside(path: str) -> Iterator[str]:
    """Yield names for a node's copy of a file that both sides have.

    No `*.py` or `*.pt` matches them.
    """
    yield f"{path}.from-node"
    yield from (f"{path}.from-node-{number}" for number in count(2))


def key(*parts: str) -> str:

    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:32]


def partial_folder(root: str, is_folder: bool) -> str:
    """Return the folder of partial files.

    It is on the same disk as `root`, so that a finished file only has to be renamed.
    """
    parent, name = os.path.split(root)
    return f"{root if is_folder else parent}/{PARTIAL}{key(name)[:8]}"


def checksum(path: str, size: int, between: Callable[[], object] = lambda: None) -> str:
    """Return the checksum of a link's target, or of a file's first `size` bytes.

    So a log may go on growing.
    """

    mode = os.lstat(path).st_mode
    if not stat.S_ISREG(mode):
        return link_checksum(os.readlink(path)) if stat.S_ISLNK(mode) else ""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while size > 0 and (data := file.read(min(size, SIZE))):
            digest.update(data)
            size -= len(data)
            between()
    return digest.hexdigest()[:32]


def link_checksum(target: str) -> str:
    return f"link:{target}"


def offsets(size: int) -> range:
    return range(0, size or 1, SIZE)


def missing(partial: str, size: int) -> list[int]:
    """Return the offsets of the blocks that this partial file still lacks."""
    with suppress(FileNotFoundError):
        present = os.stat(partial).st_size
        if size < SIZE:
            return [] if present == size else [0]
        with open(f"{partial}.have", "rb") as file:
            have = file.read()
        return [at for at in offsets(size) if have[at // SIZE : at // SIZE + 1] != b"\1"]
    return list(offsets(size))


def discard(partial: str) -> None:
    for path in (f"{partial}.have", partial):
        with suppress(FileNotFoundError):
            os.unlink(path)


def read(blocks: Iterable[Block]) -> Iterator[bytes]:
    """Yield frames of whole blocks, each after its length, which is less if the file has shrunk."""
    frame = bytearray()
    for path, offset, length in blocks:
        try:
            # Not blocking, in case it has become a pipe.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            frame += _VANISHED
            continue
        with open(descriptor, "rb") as file:
            file.seek(offset)
            data = file.read(length)
        frame += len(data).to_bytes(4, "big")
        if len(frame) + len(data) < CHUNK:
            frame += data
        else:
            yield bytes(frame) + data
            frame.clear()
    if frame:
        yield bytes(frame)


def write(folder: str, blocks: Sequence[Block], frames: Iterable[bytes]) -> None:
    """Put what `read` gave into the partial files of `folder`."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    expected = iter(blocks)
    for frame in frames:
        rest = memoryview(frame)
        while rest and (block := next(expected, None)):
            length, rest = rest[:4], rest[4:]
            if length != _VANISHED:
                size = int.from_bytes(length, "big")
                _store(f"{folder}/{block.file}", block.offset, rest[: min(size, SIZE)])
                rest = rest[size:]


def _store(partial: str, offset: int, data: memoryview) -> None:
    whole = offset == 0 and len(data) < SIZE
    _write_at(partial, offset, data, os.O_TRUNC if whole else 0)
    if not whole:
        _write_at(f"{partial}.have", offset // SIZE, memoryview(b"\1"), 0)


def _write_at(path: str, offset: int, data: memoryview, flags: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    finally:
        os.close(descriptor)


def move(partial: str, path: str) -> None:
    """Put a file in place in one step, which keeps a running script or the last good copy whole."""

    try:
        os.replace(partial, path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # The destination is on another disk.
        draft = f"{os.path.dirname(path)}/{PARTIAL}{os.urandom(4).hex()}"
        try:
            shutil.move(partial, draft)
            os.replace(draft, path)
        finally:
            discard(draft)


def finish(partial: str, mode: int, mtime_ns: int) -> None:
    with suppress(PermissionError):  # Some volumes have no modes.
        os.chmod(partial, mode)
    with suppress(OSError, OverflowError):  # Some have no dates, or no room for a far one.
        os.utime(partial, ns=(mtime_ns, mtime_ns))
