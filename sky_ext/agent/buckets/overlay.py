"""What a mount shows: this node's changes, on its disk, laid over the bucket.

rclone's own mount deletes and renames in the bucket at once, object by object, and uploads later
in any order. A loss in between leaves no whole checkpoint. So rclone only reads, and every change
waits here for the write-back, which sends it as it does for a copy. A saved file then leaves the
disk.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import stat
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import filesystem, node
from . import mirror, outgoing
from .journal import EXECUTABLE, LINK
from .rclone import OURS

LISTING_SECONDS = 10  # rclone remembers for this long what a folder holds.

_SHOWN_SECONDS = LISTING_SECONDS + 5  # By then it shows what was saved.
_LARGE = 8 << 20
_LARGE_SECONDS = 3600  # A large file stays this long, since renaming it would fetch it again.
_DONE = ".done"
_TIMES = ("st_atime_ns", "st_mtime_ns", "st_ctime_ns")
_PASSED_FLAGS = os.O_ACCMODE | os.O_TRUNC | os.O_EXCL | os.O_CREAT


class Layer:
    """The changes, on the disk, where they outlast a restart and the write-back finds them.

    Each deleted name has a mark. A folder's name ends in a slash.
    """

    def __init__(self, folder: str) -> None:
        self.folder, self.files, self.marks = folder, f"{folder}/files", f"{folder}/deleted"
        self.manifest = f"{folder}/manifest.json"

    def deleted(self) -> list[str]:
        """Return the names that the bucket may still have."""
        return [name for mark, name in self.read_marks() if not mark.endswith(_DONE)]

    def note_deleted(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.replace(self.mark(name), self.mark(name) + _DONE)

    def mark(self, name: str) -> str:
        return f"{self.marks}/{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}"

    def read_marks(self) -> Iterator[tuple[str, str]]:
        for mark in filesystem.files_in(self.marks):
            with suppress(FileNotFoundError):
                yield f"{self.marks}/{mark}", os.readlink(f"{self.marks}/{mark}")


class Overlay:
    """A file system, by paths from its root. `below` is rclone's mount, which may be slow."""

    def __init__(self, layer: Layer, below: str, catch_up: Callable[[], None]) -> None:
        """Set up the layer. `catch_up` makes `below` show what the other nodes have written."""
        self._layer, self._below, self._catch_up = layer, below, catch_up
        self._drafts = f"{layer.folder}/drafts"
        shutil.rmtree(self._drafts, ignore_errors=True)
        for folder in (layer.files, layer.marks, self._drafts):
            os.makedirs(folder, exist_ok=True)
        self._lock = threading.RLock()  # It guards changes to the layer.
        self._deleted = {name for _, name in layer.read_marks()}
        self._in_use: Counter[str] = Counter()  # These paths' files must stay on the disk.
        self._open: dict[int, int] = {}  # This has the inode of each descriptor in the layer.
        self._saved_at: dict[tuple[str, int], float] = {}
        self._loaded: dict[str, tuple[int, Any]] = {}
        self._read_view()

    def stat(self, path: str) -> os.stat_result:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.lstat(self._upper(path))
        return self._stat_below(path)

    def listdir(self, path: str) -> dict[str, int]:
        """Return the type of each entry, as in a mode."""
        with self._pinned(path):
            found = self._list_below(path)
            with suppress(FileNotFoundError):
                found.update(_entries(self._upper(path)))
        return found

    def statvfs(self) -> os.statvfs_result:
        return os.statvfs(self._below)  # This fails once rclone has died.

    def readlink(self, path: str) -> str:
        with suppress(FileNotFoundError):
            return os.readlink(self._upper(path))
        return self._links[path]

    def open(self, path: str, flags: int, mode: int = 0o644) -> int:
        """Open a file.

        The descriptor has the job's own flags, by which the write-back knows a log.
        """
        appends = flags & os.O_APPEND and flags & os.O_WRONLY  # A mapped file writes anywhere.
        flags = flags & _PASSED_FLAGS | (os.O_APPEND if appends else 0)
        with self._pinned(path):
            if flags & os.O_CREAT:
                self._make_parent(path)
            elif flags & (os.O_ACCMODE | os.O_TRUNC):
                self._bring(path, is_emptied=bool(flags & os.O_TRUNC))
            elif not os.path.lexists(self._upper(path)):
                return os.open(self._lower(path), os.O_RDONLY)
            with self._lock:
                descriptor = os.open(self._upper(path), flags, mode | 0o600)
                self._open[descriptor] = os.fstat(descriptor).st_ino
                self._unmark(path)
        return descriptor

    def close(self, descriptor: int) -> None:
        with self._lock:
            self._open.pop(descriptor, None)
        os.close(descriptor)

    def mkdir(self, path: str) -> None:
        with self._lock:
            self._make_parent(path)
            os.mkdir(self._upper(path))
            self._unmark(f"{path}/")

    def symlink(self, path: str, target: str) -> None:
        with self._lock:
            self._make_parent(path)
            os.symlink(target, self._upper(path))

    def truncate(self, path: str, size: int) -> None:
        with self._pinned(path):
            self._bring(path, is_emptied=not size)
            os.truncate(self._upper(path), size)

    def change(self, path: str, mode: int | None, mtime_ns: int | None) -> None:
        """Set a file's mode or time.

        A large file that is only in the bucket stays as it is, since it would be sent anew.
        """
        with self._pinned(path):
            status, upper = self.stat(path), self._upper(path)
            is_far = status.st_size > _LARGE and not os.path.lexists(upper)
            if is_far or not stat.S_ISREG(status.st_mode):
                return
            self._bring(path)
            if mode is not None:
                os.chmod(upper, mode & 0o777 | 0o600)
            if mtime_ns is not None:
                os.utime(upper, ns=(mtime_ns, mtime_ns))

    def unlink(self, path: str) -> None:
        with self._lock:
            # This comes first, since a full disk has no room for the mark.
            with suppress(FileNotFoundError):
                os.unlink(self._upper(path))
            self._mark(path)
            self._make_parent(path)  # A bucket has no empty folders, so the disk must keep it.

    def rmdir(self, path: str) -> None:
        if self.listdir(path):
            raise _error(errno.ENOTEMPTY)
        with self._lock:
            with suppress(FileNotFoundError):
                os.rmdir(self._upper(path))
            self._mark(f"{path}/")
            self._make_parent(path)

    def rename(self, old: str, new: str) -> None:
        """Rename in one step on the disk, so that the write-back sees all of a folder or none."""
        with self._pinned(old):
            is_folder = stat.S_ISDIR(self.stat(old).st_mode)
            if is_folder and self.listdir(new):
                raise _error(errno.ENOTEMPTY)
            if is_folder:  # Other ranks' shards must move with it.
                self._catch_up()
            moved = dict(self._walk(old)) if is_folder else {old: self.stat(old).st_mode}
            far = [name for name in moved if not os.path.lexists(self._upper(name))]
            if sum(self.stat(name).st_size for name in far) > self._free() // 2:
                raise _error(errno.EXDEV)  # `mv` then copies.
            for name in far:
                self._bring(name)
            with self._lock:
                self._make_parent(new)
                os.rename(self._upper(old), self._upper(new))
                for name, mode in moved.items():
                    end = "/" if stat.S_ISDIR(mode) else ""
                    new_name = new + name[len(old) :] + end
                    if stat.S_ISLNK(mode):  # The object that a link replaces must go.
                        self._mark(new_name)
                    else:
                        self._unmark(new_name)
                    self._mark(name + end)
                self._make_parent(old)

    def tidy(self) -> None:
        """Forget the changes that rclone shows by now. Call it about every second."""
        saved = self._load(self._layer.manifest) or {}
        self._read_view()  # The view is written before the manifest, so it is read after it.
        for mark, name in self._layer.read_marks():
            with self._lock, suppress(FileNotFoundError):
                if mark.endswith(_DONE) and time.time() - os.lstat(mark).st_ctime > _SHOWN_SECONDS:
                    os.unlink(mark)
                    if not os.path.lexists(self._layer.mark(name)):
                        self._deleted.discard(name)
        now, before, self._saved_at = time.monotonic(), self._saved_at, {}
        room = self._free()
        for name in reversed(list(saved)):
            with self._lock, suppress(FileNotFoundError, NotADirectoryError):
                status = os.lstat(self._upper(name))
                if outgoing.fingerprint(self._upper(name)) not in saved[name]:
                    continue
                key = name, status.st_ctime_ns
                self._saved_at[key] = before.get(key, now)
                room -= 4 * status.st_size
                stays = _LARGE_SECONDS if status.st_size >= _LARGE and room > 0 else _SHOWN_SECONDS
                if now - self._saved_at[key] > stays:
                    self._evict(name, status)

    def _evict(self, name: str, status: os.stat_result) -> None:
        in_use = status.st_ino in self._open.values() or not stat.S_ISREG(status.st_mode)
        if in_use or any(f"{name}/".startswith(f"{path}/") or not path for path in self._in_use):
            return
        os.unlink(self._upper(name))
        with suppress(OSError):
            while name := os.path.dirname(name):
                os.rmdir(self._upper(name))

    @contextmanager
    def _pinned(self, path: str) -> Iterator[None]:
        with self._lock:
            self._in_use[path] += 1
        try:
            yield
        finally:
            with self._lock:
                self._in_use[path] -= 1
                if not self._in_use[path]:
                    del self._in_use[path]

    def _upper(self, path: str) -> str:
        return f"{self._layer.files}/{path}"

    def _lower(self, path: str) -> str:
        whole = f"{self._below}/{self._instead.get(path)}/{path}"
        # Its writer removes that copy on finishing.
        return (
            whole if self._instead.get(path) and os.path.exists(whole) else f"{self._below}/{path}"
        )

    def _stat_below(self, path: str) -> os.stat_result:
        if path in self._links and path not in self._deleted:
            root = os.stat(self._layer.files)
            size, times = len(os.fsencode(self._links[path])), dict.fromkeys(_TIMES, 0)
            return os.stat_result((stat.S_IFLNK | 0o777, *root[1:6], size, 0, 0, 0), times)
        try:
            status = os.stat(self._lower(path))
        except NotADirectoryError:
            raise _error(errno.ENOENT) from None
        if not self._is_shown(path, status.st_mode):
            raise _error(errno.ENOENT)
        return status

    def _list_below(self, path: str) -> dict[str, int]:
        found: dict[str, int] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            found = _entries(f"{self._below}/{path}")
        found.update(
            (os.path.basename(it), stat.S_IFLNK)
            for it in self._links
            if os.path.dirname(it) == path
        )
        return {
            name: mode
            for name, mode in found.items()
            if self._is_shown(os.path.join(path, name), mode)
        }

    def _is_shown(self, path: str, mode: int) -> bool:
        if not stat.S_ISDIR(mode):
            return path not in self._deleted and self._instead.get(path, "") is not None
        if f"{path}/" in self._deleted or os.path.basename(path) == OURS:
            return False
        return path not in self._unfinished or bool(self._list_below(path))

    def _walk(self, path: str) -> Iterator[tuple[str, int]]:
        yield path, stat.S_IFDIR
        for name, mode in self.listdir(path).items():
            if stat.S_ISDIR(mode):
                yield from self._walk(f"{path}/{name}")
            else:
                yield f"{path}/{name}", mode

    def _bring(self, path: str, is_emptied: bool = False) -> None:
        """Put on the disk what is only in the bucket."""
        if os.path.lexists(self._upper(path)):
            return
        status = self._stat_below(path)
        with tempfile.TemporaryDirectory(dir=self._drafts) as folder:
            draft = f"{folder}/draft"
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(draft)
            elif stat.S_ISLNK(status.st_mode):
                os.symlink(self._links[path], draft)
            else:
                shutil.copyfile(os.devnull if is_emptied else self._lower(path), draft)
                os.chmod(draft, 0o755 if self._kinds.get(path) == EXECUTABLE else 0o644)
                # The store counts in seconds, and two files must not look like the same one.
                os.utime(draft, ns=(0, status.st_mtime_ns + time.time_ns() % 10**9))
            with self._lock:
                if not os.path.lexists(self._upper(path)):
                    self._make_parent(path)
                    os.rename(draft, self._upper(path))

    def _make_parent(self, path: str) -> None:
        os.makedirs(os.path.dirname(self._upper(path)), exist_ok=True)

    def _mark(self, name: str) -> None:
        self._deleted.add(name)
        with suppress(FileExistsError):
            os.symlink(name, self._layer.mark(name))

    def _unmark(self, name: str) -> None:
        if name in self._deleted:
            self._deleted.remove(name)
            for mark in (self._layer.mark(name), self._layer.mark(name) + _DONE):
                with suppress(FileNotFoundError):
                    os.unlink(mark)

    def _free(self) -> int:
        return shutil.disk_usage(self._layer.files).free

    def _read_view(self) -> None:
        notes = self._load(mirror.notes_of(self._layer.manifest)) or {"kinds": {}, "instead": {}}
        self._kinds: dict[str, str] = notes["kinds"]
        self._links: dict[str, str] = {
            name: kind[len(LINK) :] for name, kind in self._kinds.items() if kind.startswith(LINK)
        }
        # A whole version that is outside the mounted folder cannot be shown.
        self._instead: dict[str, str | None] = {
            name: None if folder is None or ".." in folder.split("/") else folder
            for name, folder in notes["instead"].items()
        }
        self._unfinished = {
            name[:end] for name in self._instead for end in range(len(name)) if name[end] == "/"
        }

    def _load(self, path: str) -> Any:
        with suppress(FileNotFoundError):
            if self._loaded.get(path, (0,))[0] != (changed := os.stat(path).st_mtime_ns):
                self._loaded[path] = changed, node.load(path)
            return self._loaded[path][1]
        return None


def _entries(folder: str) -> dict[str, int]:
    def mode(entry: os.DirEntry[str]) -> int:
        if entry.is_symlink():
            return stat.S_IFLNK
        return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG

    with os.scandir(folder) as entries:
        return {entry.name: mode(entry) for entry in entries}


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
