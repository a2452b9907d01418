"""Writes what a node sends into a local place, and never outside it, even by way of links."""

from __future__ import annotations

import itertools
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from sky_ext.agent.sync import blocks, signatures
from sky_ext.agent.sync.blocks import ROOT
from sky_ext.agent.sync.downloads import split_pattern
from sky_ext.errors import NodeError, SkyExtError
from sky_ext.events import Notice, Report
from sky_ext.remote.download_index import DownloadIndex, IndexEntry, checksum_of, signature_of

_NAMELESS = ("", ".", "..", "~")  # Of such a folder, only the contents are copied.


@dataclass(frozen=True)
class Fetched:
    matched: bool  # It is False if the node has nothing at that path or pattern.
    path: Path  # This is the copy, or the folder that holds a pattern's matches.
    unsettled: tuple[str, ...] = ()  # These kept changing on the node, and were not copied.


@dataclass(frozen=True)
class FromJob:
    """The managed job that a download is from, whose files must not mix with another job's."""

    id: int
    key: str  # Unlike the id, this is never used again.
    report: Report
    is_named: bool = True  # The user has named the path, and may mean it to replace their own.


@dataclass(frozen=True)
class Request:
    remote: str
    local: Path
    is_exact: bool  # `local` is the copy's own path, even if it is a folder already.
    names_folder: bool = False  # `local` was written with a final slash, which a Path forgets.
    job: FromJob | None = None

    @classmethod
    def of_download(
        cls, remote: str, local: str | os.PathLike[str], job: FromJob | None = None
    ) -> Request:
        return cls(remote, Path(local), False, os.fspath(local).endswith("/"), job)


class DownloadTarget:
    """The local place of one download.

    Names are relative to the thing copied, and a folder must come before what is in it.
    """

    def __init__(self, target: Path, is_folder: bool, index: DownloadIndex) -> None:
        self.path = target
        parent = os.path.realpath(target.parent)
        self._root = os.path.realpath(target) if is_folder else os.path.join(parent, target.name)
        self.partials = blocks.partial_folder(self._root, is_folder)
        self._index = index
        self._folders: dict[str, str] = {}  # No later link can redirect these real paths.
        self._new: dict[str, IndexEntry] = {}
        self._lock = threading.RLock()

    def folder(self, name: str, mode: int) -> None:
        if name == ROOT:
            if os.path.lexists(self._root) and not os.path.isdir(self._root):
                self._clear(self._root, "a folder")
            os.makedirs(self._root, exist_ok=True)
            self._folders[ROOT] = self._root
            return
        path = self._local_path(name)
        if self._is_ours(path):
            os.unlink(path)
        real = os.path.realpath(path) if os.path.islink(path) else path
        if not os.path.lexists(path):
            os.mkdir(path)
            with suppress(PermissionError):  # Some disks have no modes.
                os.chmod(path, mode & 0o777 | 0o700)
        elif os.path.commonpath([real, self._root]) != self._root:
            raise self._outside(name)
        elif not os.path.isdir(real):
            raise _clash(path, "a folder")
        self._folders[name] = real

    def has(self, name: str, signature: str) -> bool:
        """Tell whether an earlier download brought this version, and it is still as it was."""
        here = signature_of(path := self._local_path(name))
        entry = self._index.get(path) if here else None
        return bool(entry and (entry.there, entry.here) == (signature, here))

    def may_have(self, name: str, signature: str) -> bool:
        """Tell whether a file of this size is here, so that checksums are worth comparing."""
        here = signature_of(self._local_path(name)) or "?"
        return signatures.is_file(here) and signatures.size(here) == signatures.size(signature)

    def adopt(self, name: str, signature: str, checksum: str) -> bool:
        """Take the file here as the copy, if it has this content."""
        path = self._local_path(name)
        if checksum_of(path) != checksum:
            return False
        ours = self._is_ours(path)
        if signatures.is_file(signature):
            blocks.finish(path, signatures.mode(signature) & 0o777, signatures.mtime_ns(signature))
        self._record(path, signature, checksum, ours)
        return True

    def file(self, name: str, signature: str, partial: str, checksum: str) -> None:
        blocks.finish(partial, signatures.mode(signature) & 0o777, signatures.mtime_ns(signature))
        self._place(name, signature, partial, checksum)

    def link(self, name: str, signature: str, target: str) -> None:
        if name == ROOT:
            raise self._outside(name)
        os.makedirs(self.partials, mode=0o700, exist_ok=True)
        partial = f"{self.partials}/{os.urandom(8).hex()}"
        os.symlink(target, partial)
        self._place(name, signature, partial, blocks.link_checksum(target))

    def open(self, name: str) -> IO[bytes]:
        """Open the copy of a file that has already come, for a second name of it."""
        return os.fdopen(os.open(self._local_path(name), os.O_RDONLY | os.O_NOFOLLOW), "rb")

    def save(self) -> None:
        """Write what has arrived so far into the index of downloads."""
        with self._lock:
            self._index.add(self._new)
            self._new = {}

    def finish(self, unsettled: Sequence[str] = ()) -> Fetched:
        shutil.rmtree(self.partials, ignore_errors=True)
        return Fetched(True, self.path, tuple(unsettled))

    def _place(self, name: str, signature: str, partial: str, checksum: str) -> None:
        path = self._local_path(name)
        if signatures.is_folder(signature_of(path) or "?"):
            raise _clash(path, "a link" if signatures.is_link(signature) else "a file")
        blocks.move(partial, path)
        self._record(path, signature, checksum, True)

    def _local_path(self, name: str) -> str:
        """Return where a name goes, or raise if that could be outside the target."""
        if name == ROOT:
            return self._root
        parent, _, base = name.rpartition("/")
        plain = not {"", ".", ".."} & set(name.split("/")) and "\0" not in name
        if not plain or base.startswith(blocks.PARTIAL) or (parent or ROOT) not in self._folders:
            raise self._outside(name)
        return f"{self._folders[parent or ROOT]}/{base}"

    def _is_ours(self, path: str) -> bool:
        if entry := self._new.get(path):
            return entry.ours
        return self._index.is_ours(path)

    def _record(self, path: str, signature: str, checksum: str, ours: bool) -> None:
        with self._lock:
            self._new[path] = IndexEntry(signature, signature_of(path) or "", checksum, ours)

    def _clear(self, path: str, coming: str) -> None:
        if not self._is_ours(path):
            raise _clash(path, coming)
        os.unlink(path)

    def _outside(self, name: str) -> NodeError:
        cause = f"{name!r} would be written outside {self._root}."
        return NodeError(cause, "Copy into a new folder.")


@contextmanager
def open_target(
    request: Request, is_pattern: bool, is_folder: bool, is_empty: bool
) -> Iterator[DownloadTarget]:
    """Yield the target for what the node has found, and explain failures of the local disk."""
    with closing(DownloadIndex()) as index:
        try:
            target = request.local
            if not is_pattern:
                target = _target_path(request, is_folder, is_empty, index)
            if request.job and (is_folder or not request.job.is_named):
                target = _own_place(target, request.remote, is_pattern, request.job, index)
            target.parent.mkdir(parents=True, exist_ok=True)
            download = DownloadTarget(target, is_folder, index)
            try:
                yield download
            finally:
                download.save()
                with suppress(OSError):  # What is in it is for the next try.
                    os.rmdir(download.partials)
        except OSError as error:
            path = str(error.filename2 or error.filename or target)
            place = path[:200]
            if blocks.PARTIAL in path:
                place = str(target).partition(f"/{blocks.PARTIAL}")[0]
            hint = "Check the free space and permissions here, then download again."
            raise SkyExtError(f"Cannot write {place}: {error.strerror}.", hint) from error


def covers(pattern: Sequence[str], name: str) -> bool:
    """Tell whether the pattern's parts match this name or one of its folders."""
    reached = {0}
    for part in name.split("/"):
        for at in range(len(pattern)):
            if at in reached and pattern[at] == "**":
                reached.add(at + 1)
        if len(pattern) in reached:
            return True
        reached = {
            at if pattern[at] == "**" else at + 1
            for at in reached
            # As in a shell, a wildcard does not match the dot that starts a name.
            if fnmatchcase(part, pattern[at]) and (part[:1] != "." or pattern[at][0] == ".")
        }
    return len(pattern) in reached


def _target_path(request: Request, is_folder: bool, is_empty: bool, index: DownloadIndex) -> Path:
    """Return the copy's path. As with scp, it is inside `local` if that is a folder."""
    local, name = request.local, os.path.basename(os.path.normpath(request.remote))
    if request.is_exact or name in _NAMELESS:
        return local
    real = os.path.realpath(local)
    if not (local.is_dir() or (request.names_folder and not is_folder)):
        if is_folder:
            index.set_original_name(real, name)
        return local
    # Unlike scp, a second run does not nest the folder inside its own first copy.
    if is_folder and index.original_name(real) == name:
        if is_empty or os.listdir(local):
            return local
        index.set_original_name(real, "")
    if (local / name).is_symlink():
        cause = f"{local / name} is a link, which may lead outside."
        raise SkyExtError(cause, "Choose another folder.")
    return local / name


def _own_place(
    wanted: Path, remote: str, is_pattern: bool, job: FromJob, index: DownloadIndex
) -> Path:
    """Reserve the wanted place for a job's files or, if it has others, one named for the job."""
    pattern = split_pattern(remote)[1] if is_pattern else []
    is_inside = is_pattern or os.path.basename(os.path.normpath(remote)) in _NAMELESS
    own = f"{wanted}/job-{job.id}" if is_inside else f"{wanted}.job-{job.id}"
    others = itertools.chain([own], (f"{own}-{n}" for n in itertools.count(2)))
    for place in itertools.chain([wanted], map(Path, others)):
        real = os.path.realpath(place)
        reserved = "/".join([real, *pattern])
        fetched = {
            path: claim
            for path, claim in index.under(real).items()
            if covers(pattern, os.path.relpath(path, real)) and os.path.lexists(path)
        }
        is_own = index.owner_of(reserved) == job.key and not any(fetched.values())
        may_join = place is wanted and job.is_named and not fetched
        if is_own or may_join or not os.path.lexists(place):
            break
    index.set_owner(reserved, job.key)
    if place is not wanted:
        job.report(
            Notice(f"The files of job {job.id} go to {place}, apart from those in {wanted}.")
        )
    return place


def _clash(path: str, coming: str) -> SkyExtError:
    here = "a link" if os.path.islink(path) else "a folder" if os.path.isdir(path) else "a file"
    cause = f"{path} is {here} here, but {coming} on the node."
    return SkyExtError(cause, "Move it away, or download into another folder.")
