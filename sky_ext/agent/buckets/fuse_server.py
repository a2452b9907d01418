"""Serves an overlay to the kernel, by version 7.28 of the protocol in Linux's `linux/fuse.h`.

A node has no library for this. The kernel handles locks and a request that we do not know.
"""

from __future__ import annotations

import array
import errno
import itertools
import mmap
import os
import signal
import socket
import stat
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from .. import node, processes
from ..environment import profile
from ..wire import Refusal
from .overlay import Overlay

_THREADS = 32  # Each may wait for the store.
_PAGES = 256  # One request has at most this many.
_VALID_SECONDS = 1
_ROOT = 1
_REQUEST = struct.Struct("=IIQQ16x")  # It has the length, the operation, its number and the inode.
_REPLY = struct.Struct("=IiQ")  # It has the length, the error and the operation's number.
_ATTRIBUTES = struct.Struct("=3Q3q10I")
_ATOMIC_TRUNCATE, _BIG_WRITES, _INVALIDATE_DATA = 1 << 3, 1 << 5, 1 << 12
_PARALLEL_FOLDERS, _MAX_PAGES = 1 << 18, 1 << 22
_SETS_MODE, _SETS_SIZE, _SETS_MTIME, _MTIME_IS_NOW = 1 << 0, 1 << 3, 1 << 5, 1 << 8
_NO_REPLACE = 1
_UNKNOWN_INODE = 0xFFFFFFFF


def mount(program: str, path: str, options: Sequence[str]) -> int:
    """Have fusermount mount it, which needs no root. Return the device to serve."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        done = subprocess.run(
            [program, "-o", ",".join(options), "--", os.path.realpath(path)],
            env={**os.environ, "_FUSE_COMMFD": str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if done.returncode:
            raise Refusal(done.stderr.decode(errors="replace").strip())
        (_, _, data), *_ = ours.recvmsg(1, socket.CMSG_SPACE(4))[1]
    return array.array("i", data[:4])[0]


def serve(device: int, files: Overlay, revive: Callable[[], None]) -> None:
    """Answer the kernel's requests until the overlay is unmounted.

    `revive` brings back the mount below, if that has died. A shutdown signals every process, and a
    job must still be able to write its last checkpoint.
    """
    os.umask(0o022)
    profile.raise_file_limit()
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda heard, _: signals.append(heard))
    server = _Server(device, files, revive)
    for _ in range(_THREADS):
        threading.Thread(target=server.work, daemon=True).start()
    while not server.has_ended.wait(1):
        with suppress(OSError):
            if signals and not processes.any_job_lives():
                return
            files.tidy()


class _Inode:
    """A file that the kernel knows. It has no parent once it is deleted."""

    def __init__(self, number: int, parent: _Inode | None, name: str) -> None:
        self.number, self.parent, self.name = number, parent, name
        self.lookups = 0
        self.descriptors: list[int] = []


class _Server:
    def __init__(self, device: int, files: Overlay, revive: Callable[[], None]) -> None:
        self.device, self.files, self.revive = device, files, revive
        self.reviving = threading.Lock()
        self.has_ended = threading.Event()
        self.lock = threading.Lock()  # It guards the tables.
        self.numbers = itertools.count(_ROOT + 1)
        self.inodes = {_ROOT: _Inode(_ROOT, None, "")}
        self.children: dict[tuple[_Inode | None, str], _Inode] = {}
        self.listings: dict[int, list[tuple[str, int]]] = {}
        self.operations: dict[int, Any] = {
            1: self.lookup,
            2: self.forget,
            3: self.getattr,
            4: self.setattr,
            5: self.readlink,
            6: self.symlink,
            9: self.mkdir,
            10: self.unlink,
            11: self.rmdir,
            12: self.rename,
            14: self.open,
            15: self.read,
            16: self.write,
            17: self.statfs,
            18: self.release,
            20: self.fsync,
            26: self.init,
            27: self.opendir,
            28: self.readdir,
            29: self.releasedir,
            35: self.create,
            42: self.forget_many,
            45: self.rename_with_flags,
        }

    def work(self) -> None:
        buffer = memoryview(mmap.mmap(-1, (_PAGES + 1) * mmap.PAGESIZE, mmap.MAP_PRIVATE))
        while True:
            try:
                self.answer(buffer[: os.readv(self.device, [buffer])])
            except OSError as error:
                if error.errno != errno.ENOENT:  # ENOENT only says that the request was withdrawn.
                    return self.has_ended.set()

    def answer(self, request: memoryview) -> None:
        _, code, number, inode = _REQUEST.unpack_from(request)
        error, reply = errno.ENOSYS, b""
        try:
            if operation := self.operations.get(code):
                data = request[_REQUEST.size :]
                error, reply = 0, self.run(operation, self.inodes.get(inode), data)
        except OSError as failure:
            error = failure.errno or errno.EIO
        except Exception:
            node.log_exception()
            error = errno.EIO
        if reply is not None:
            os.writev(self.device, [_REPLY.pack(_REPLY.size + len(reply), -error, number), reply])

    def run(self, operation: Any, inode: _Inode | None, data: memoryview) -> Any:
        """Run an operation, and repeat it once if the mount below had died.

        Each operation reads what it needs below before it changes anything, so that is safe.
        """
        try:
            return operation(inode, data)
        except OSError as error:
            if error.errno not in (errno.ENOTCONN, errno.ECONNABORTED):
                raise
        with self.reviving:
            self.revive()
        return operation(inode, data)

    def init(self, _: None, data: memoryview) -> bytes:
        """Agree on the protocol.

        Reads are not asynchronous, since one out of order makes rclone ask the store again.
        """
        readahead, offered = struct.unpack_from("=8x2I", data)
        flags = _ATOMIC_TRUNCATE | _BIG_WRITES | _INVALIDATE_DATA | _PARALLEL_FOLDERS | _MAX_PAGES
        limits = (_THREADS, _THREADS, _PAGES * mmap.PAGESIZE, 1, _PAGES)
        return struct.pack("=4I2H2IH34x", 7, 28, readahead, flags & offered, *limits)

    def lookup(self, parent: _Inode, data: memoryview) -> bytes:
        return self.entry(parent, _names(data)[0])[1]

    def forget(self, inode: _Inode, data: memoryview) -> None:
        self.drop(inode.number, *struct.unpack_from("=Q", data))

    def forget_many(self, _: None, data: memoryview) -> None:
        for number, lookups in struct.iter_unpack("=2Q", data[8:]):
            self.drop(number, lookups)

    def getattr(self, inode: _Inode, _: object) -> bytes:
        is_deleted = not inode.parent and inode.descriptors and inode.number != _ROOT
        status = (
            os.fstat(inode.descriptors[-1]) if is_deleted else self.files.stat(self.path(inode))
        )
        return struct.pack("=Q8x", _VALID_SECONDS) + _attributes(inode, status)

    def setattr(self, inode: _Inode, data: memoryview) -> bytes:
        sets, descriptor, size, seconds, nanos, mode = struct.unpack_from("=I4x2Q16xq12xI4xI", data)
        if not inode.parent:  # It is the root, or a deleted file that is still open.
            if sets & _SETS_SIZE:
                os.ftruncate(descriptor, size)
        elif sets & _SETS_SIZE:
            self.files.truncate(self.path(inode), size)
        elif sets & (_SETS_MODE | _SETS_MTIME):
            mtime = time.time_ns() if sets & _MTIME_IS_NOW else seconds * 10**9 + nanos
            self.files.change(
                self.path(inode),
                mode if sets & _SETS_MODE else None,
                mtime if sets & _SETS_MTIME else None,
            )
        return self.getattr(inode, data)

    def readlink(self, inode: _Inode, _: object) -> bytes:
        return os.fsencode(self.files.readlink(self.path(inode)))

    def symlink(self, parent: _Inode, data: memoryview) -> bytes:
        name, target = _names(data)[:2]
        self.files.symlink(self.path(parent, name), target)
        return self.entry(parent, name)[1]

    def mkdir(self, parent: _Inode, data: memoryview) -> bytes:
        name = _names(data[8:])[0]
        self.files.mkdir(self.path(parent, name))
        return self.entry(parent, name)[1]

    def unlink(self, parent: _Inode, data: memoryview) -> bytes:
        self.files.unlink(self.path(parent, _names(data)[0]))
        with self.lock:
            self.detach(parent, _names(data)[0])
        return b""

    def rmdir(self, parent: _Inode, data: memoryview) -> bytes:
        self.files.rmdir(self.path(parent, _names(data)[0]))
        with self.lock:
            self.detach(parent, _names(data)[0])
        return b""

    def rename(self, parent: _Inode, data: memoryview, start: int = 8) -> bytes:
        new_parent = self.inodes[struct.unpack_from("=Q", data)[0]]
        name, new_name = _names(data[start:])[:2]
        self.files.rename(self.path(parent, name), self.path(new_parent, new_name))
        with self.lock:
            self.detach(new_parent, new_name)
            if inode := self.children.pop((parent, name), None):
                inode.parent, inode.name = new_parent, new_name
                self.children[new_parent, new_name] = inode
        return b""

    def rename_with_flags(self, parent: _Inode, data: memoryview) -> bytes:
        if struct.unpack_from("=I", data, 8)[0] & ~_NO_REPLACE:  # The kernel has checked that flag.
            raise OSError(errno.EINVAL, "")
        return self.rename(parent, data, 16)

    def open(self, inode: _Inode, data: memoryview) -> bytes:
        (flags,) = struct.unpack_from("=I", data)
        return _opened(inode, self.files.open(self.path(inode), flags))

    def create(self, parent: _Inode, data: memoryview) -> bytes:
        (flags, mode), name = struct.unpack_from("=2I", data), _names(data[16:])[0]
        descriptor = self.files.open(self.path(parent, name), flags | os.O_CREAT, mode & 0o777)
        inode, entry = self.entry(parent, name)
        return entry + _opened(inode, descriptor)

    def read(self, _: object, data: memoryview) -> bytes:
        descriptor, offset, size = struct.unpack_from("=2QI", data)
        return os.pread(descriptor, size, offset)

    def write(self, _: object, data: memoryview) -> bytes:
        descriptor, offset, size = struct.unpack_from("=2QI", data)
        return struct.pack("=I4x", os.pwrite(descriptor, data[40 : 40 + size], offset))

    def fsync(self, _: object, data: memoryview) -> bytes:
        os.fsync(struct.unpack_from("=Q", data)[0])
        return b""

    def release(self, inode: _Inode, data: memoryview) -> bytes:
        (descriptor,) = struct.unpack_from("=Q", data)
        inode.descriptors.remove(descriptor)
        self.files.close(descriptor)
        return b""

    def statfs(self, *_: object) -> bytes:
        it = self.files.statvfs()
        counts = (it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree)
        return struct.pack("=5Q3I28x", *counts, it.f_bsize, 255, it.f_frsize)

    def opendir(self, *_: object) -> bytes:
        return struct.pack("=Q8x", next(self.numbers))

    def readdir(self, inode: _Inode, data: memoryview) -> bytes:
        handle, offset, size = struct.unpack_from("=2QI", data)
        if not offset or handle not in self.listings:
            found = sorted(self.files.listdir(self.path(inode)).items())
            self.listings[handle] = [(".", stat.S_IFDIR), ("..", stat.S_IFDIR), *found]
        reply, listing = bytearray(), self.listings[handle]
        for index in range(offset, len(listing)):
            name, mode = os.fsencode(listing[index][0]), listing[index][1]
            entry = struct.pack("=2Q2I", _UNKNOWN_INODE, index + 1, len(name), mode >> 12) + name
            entry += bytes(-len(entry) % 8)
            if len(reply) + len(entry) > size:
                break
            reply += entry
        return bytes(reply)

    def releasedir(self, _: object, data: memoryview) -> bytes:
        self.listings.pop(struct.unpack_from("=Q", data)[0], None)
        return b""

    def path(self, inode: _Inode, *below: str) -> str:
        names = list(below)
        with self.lock:
            while inode.parent:
                names.insert(0, inode.name)
                inode = inode.parent
        if inode.number != _ROOT:
            raise OSError(errno.ENOENT, "")
        return "/".join(names)

    def entry(self, parent: _Inode, name: str) -> tuple[_Inode, bytes]:
        status = self.files.stat(self.path(parent, name))
        with self.lock:
            if not (inode := self.children.get((parent, name))):
                inode = _Inode(next(self.numbers), parent, name)
                self.children[parent, name] = self.inodes[inode.number] = inode
            inode.lookups += 1
        valid = struct.pack("=4Q8x", inode.number, 0, _VALID_SECONDS, _VALID_SECONDS)
        return inode, valid + _attributes(inode, status)

    def detach(self, parent: _Inode | None, name: str) -> None:
        if inode := self.children.pop((parent, name), None):
            inode.parent = None

    def drop(self, number: int, lookups: int) -> None:
        with self.lock:
            inode = self.inodes[number]
            inode.lookups -= lookups
            if inode.lookups <= 0 and number != _ROOT:
                del self.inodes[number]
                self.detach(inode.parent, inode.name)


def _names(data: memoryview) -> list[str]:
    return [os.fsdecode(name) for name in bytes(data).split(b"\0")]


def _opened(inode: _Inode, descriptor: int) -> bytes:
    inode.descriptors.append(descriptor)
    return struct.pack("=Q8x", descriptor)


def _attributes(inode: _Inode, status: os.stat_result) -> bytes:
    """Pack a file's status.

    Every file may be run, since what other tools put in a bucket has no mode.
    """
    seconds, nanos = divmod(status.st_mtime_ns, 10**9)
    sizes = (status.st_size, -(-status.st_size // 512))
    kind = (stat.S_IFMT(status.st_mode) | 0o755, 1, os.getuid(), os.getgid(), 0, 1 << 17, 0)
    return _ATTRIBUTES.pack(inode.number, *sizes, *[seconds] * 3, *[nanos] * 3, *kind)
