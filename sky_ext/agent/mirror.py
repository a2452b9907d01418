"""A folder that follows a bucket, and knows which of its files have changed since.

For each file, the manifest holds the sizes and times at which it was the same as in the bucket.
Any other file is this node's own work: it is uploaded, and never overwritten.
"""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from . import node
from .rclone import Progress, Remote

# Downloads land here first, so a file that is cut short is never taken for the node's own.
_PARTIAL = ".sky-ext-partial"


class Mirror:
    def __init__(self, folder: str, remote: Remote, manifest: str) -> None:
        self.folder, self.remote, self._manifest = folder, remote, manifest
        self._same: dict[str, list[str]] = node.load(manifest) or {}

    def changed(self, among: Iterable[str] | None = None) -> dict[str, str]:
        """The fingerprints of the files that the bucket lacks in their present form."""
        names = files_in(self.folder) if among is None else among
        found = {name: _fingerprint(f"{self.folder}/{name}") for name in names}
        return {name: now for name, now in found.items() if now and not self._is_same(name, now)}

    def push(self, changed: dict[str, str], as_they_are: bool, progress: Progress) -> None:
        try:
            for name in self.remote.upload(self.folder, list(changed), as_they_are, progress):
                self._same[name] = [changed[name]]  # from before, so a later write still counts
        finally:
            with suppress(OSError):  # on a full disk they are only sent once more
                node.save(self._manifest, self._same)

    def pull(self, replace_unknown: bool, progress: Progress) -> None:
        """`replace_unknown` overwrites a file that did not come from the bucket, as `cp` would."""
        partial = f"{self.folder}/{_PARTIAL}"
        self.remote.download(partial, os.path.realpath(self.folder), progress)
        self._move_in(partial, {name: name for name in files_in(partial)}, replace_unknown)

    def pull_object(self, name: str, version: str, progress: Progress) -> None:
        """Fetch the one object that the remote names, as `name`."""
        if self._same.get("/") == [version] and os.path.exists(f"{self.folder}/{name}"):
            return
        partial = f"{self.folder}/{_PARTIAL}"
        self.remote.download(partial, None, progress)
        self._move_in(partial, {self.remote.location.rpartition("/")[2]: name}, True)
        node.save(self._manifest, {**self._same, "/": [version]})  # no file has that name

    def discard_saved(self) -> None:
        """Delete the files that the bucket has too, and the links and folders around them."""
        open_now = being_written(self.folder)
        shutil.rmtree(f"{self.folder}/{_PARTIAL}", ignore_errors=True)
        for parent, folders, files in os.walk(self.folder, topdown=False):
            for path in (f"{parent}/{name}" for name in (*files, *folders)):
                name, now = path[len(self.folder) + 1 :], _fingerprint(path)
                if os.path.isdir(path) and not os.path.islink(path):
                    with suppress(OSError):
                        os.rmdir(path)
                elif (not now or self._is_same(name, now)) and name not in open_now:
                    os.unlink(path)

    def _move_in(self, partial: str, names: dict[str, str], replace_unknown: bool) -> None:
        def may_replace(name: str) -> bool:
            now = _fingerprint(f"{self.folder}/{name}")
            unknown = name not in self._same
            return not now or self._is_same(name, now) or (unknown and replace_unknown)

        names = {source: name for source, name in names.items() if may_replace(name)}
        # Both forms count until the move is made, wherever it is interrupted.
        for source, name in names.items():
            forms = (_fingerprint(f"{self.folder}/{name}"), _fingerprint(f"{partial}/{source}"))
            self._same[name] = list(filter(None, forms))
        node.save(self._manifest, self._same)
        for source, name in names.items():
            if may_replace(name):  # a running job may have written it by now
                os.makedirs(os.path.dirname(f"{self.folder}/{name}"), exist_ok=True)
                os.replace(f"{partial}/{source}", f"{self.folder}/{name}")
        shutil.rmtree(partial, ignore_errors=True)

    def _is_same(self, name: str, fingerprint: str) -> bool:
        return fingerprint in self._same.get(name, ())


def files_in(folder: str) -> Iterator[str]:
    """Relative names. A link to a folder is not followed, and an unreadable folder raises."""

    def fail(error: OSError) -> None:
        if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
            raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        if _PARTIAL in folders:
            folders.remove(_PARTIAL)
        yield from (f"{parent}/{name}"[len(folder) + 1 :] for name in files)


def being_written(folder: str) -> set[str]:
    """The files in a folder that some process has open for writing. None without /proc."""
    inside, found = os.path.realpath(folder) + "/", set()
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError):
            for entry in os.scandir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    path = os.readlink(entry.path)
                    if path.startswith(inside) and os.lstat(entry.path).st_mode & stat.S_IWUSR:
                        found.add(path[len(inside) :])
    return found


def _fingerprint(path: str) -> str:
    """Empty for all but a file, or a link to one."""
    try:
        status = os.stat(path)
    except PermissionError:
        raise
    except OSError:
        if os.path.islink(path) or not os.path.lexists(path):
            return ""
        raise
    return f"{status.st_size}:{status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else ""
