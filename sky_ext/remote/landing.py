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

from sky_ext import waiting
from sky_ext.agent import blocks, signatures
from sky_ext.agent.blocks import ROOT
from sky_ext.errors import NodeError, SkyExtError
from sky_ext.events import Notice, Report
from sky_ext.remote.receipts import Receipt, Receipts


@dataclass(frozen=True)
class Fetched:
    matched: bool  # False if the node has nothing at that path or pattern
    path: Path  # the copy, or the folder that holds a pattern's matches
    written: tuple[Path, ...] = ()  # the files that were new or had changed
    beside: tuple[tuple[Path, Path], ...] = ()  # a file of the user's, and the node's beside it
    unsettled: tuple[str, ...] = ()  # not copied, because they kept changing on the node


@dataclass(frozen=True)
class Request:
    remote: str
    local: Path
    as_results: bool  # always into `local`, and with care for the user's files in it
    names_folder: bool = False  # `local` was written with a final slash, which a Path forgets

    @classmethod
    def of_download(cls, remote: str, local: str | os.PathLike[str]) -> Request:
        return cls(remote, Path(local), False, os.fspath(local).endswith("/"))


class Landing:
    """Names are relative to the thing copied. A folder must come before what is in it."""

    def __init__(self, target: Path, is_folder: bool, careful: bool, receipts: Receipts) -> None:
        self.target = target
        parent = os.path.realpath(target.parent)
        self._root = os.path.realpath(target) if is_folder else os.path.join(parent, target.name)
        self.partials = blocks.partial_folder(self._root, is_folder)
        self._careful, self._receipts = careful, receipts
        self._folders: dict[str, str] = {}  # real paths, which no later link can redirect
        self._new: dict[str, Receipt] = {}
        self._written: list[Path] = []
        self._beside: dict[Path, Path] = {}
        self._lock = threading.RLock()

    def folder(self, name: str, mode: int) -> None:
        if name == ROOT:
            if os.path.lexists(self._root) and not os.path.isdir(self._root):
                self._clear(self._root, "a folder")
            os.makedirs(self._root, exist_ok=True)
            self._folders[ROOT] = self._root
            return
        for path in self._candidates(name):
            if os.path.lexists(path) and self._is_ours(path):
                os.unlink(path)
            real = os.path.realpath(path) if os.path.islink(path) else path
            inside = os.path.commonpath([real, self._root]) == self._root
            if not os.path.lexists(path):
                os.mkdir(path)
                with suppress(PermissionError):  # some disks have no modes
                    os.chmod(path, mode & 0o777 | 0o700)
            elif not (inside and os.path.isdir(real)):
                if self._careful:
                    continue
                if not inside:
                    raise self._outside(name)
                raise _clash(path, "a folder")
            self._folders[name] = real
            self._note_place(name, path)
            return

    def has(self, name: str, signature: str) -> bool:
        """Whether an earlier download brought this version, and it is still as it was."""
        for path in self._candidates(name):
            if (here := _signature(path)) is None:
                break
            receipt = self._receipts.get(path)
            if receipt and (receipt.there, receipt.here) == (signature, here):
                return True
        return False

    def may_have(self, name: str, signature: str) -> bool:
        here = _signature(self._path(name)) or "?"
        return signatures.is_file(here) and signatures.size(here) == signatures.size(signature)

    def adopt(self, name: str, signature: str, checksum: str) -> bool:
        """Take the file here as the copy, if it has this content."""
        path = self._path(name)
        if _checksum(path) != checksum:
            return False
        ours = self._is_ours(path)
        if signatures.is_file(signature) and (ours or not self._careful):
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
        """The copy of a file that has already come, for a second name of it."""
        path = self._path(name)
        copy = str(self._beside.get(Path(path), path))
        return os.fdopen(os.open(copy, os.O_RDONLY | os.O_NOFOLLOW), "rb")

    def save(self) -> None:
        with self._lock:
            self._receipts.add(self._new)
            self._new = {}

    def finish(self, report: Report, unsettled: Sequence[str] = ()) -> Fetched:
        shutil.rmtree(self.partials, ignore_errors=True)
        beside = tuple(self._beside.items())
        if beside:
            text = (
                f"Kept your own {some([str(yours) for yours, _ in beside])}. The node's copy is "
                f"beside it, as {some([copy.name for _, copy in beside])}."
            )
            report(Notice(text, warning=True))
        return Fetched(True, self.target, tuple(self._written), beside, tuple(unsettled))

    def _place(self, name: str, signature: str, partial: str, checksum: str) -> None:
        with self._lock:
            for path in self._candidates(name):
                here = _signature(path)
                if here and signatures.is_folder(here) and not self._careful:
                    raise _clash(path, "a link" if signatures.is_link(signature) else "a file")
                if not (here and self._careful) or self._is_ours(path):
                    blocks.move(partial, path)
                    self._record(path, signature, checksum, True)
                    self._written.append(Path(path))
                    self._note_place(name, path)
                    return
                if _checksum(path) == checksum:
                    self._record(path, signature, checksum, False)
                    return

    def _path(self, name: str) -> str:
        if name == ROOT:
            return self._root
        parent, _, base = name.rpartition("/")
        plain = not {"", ".", ".."} & set(name.split("/")) and "\0" not in name
        if not plain or base.startswith(blocks.PARTIAL) or (parent or ROOT) not in self._folders:
            raise self._outside(name)
        return f"{self._folders[parent or ROOT]}/{base}"

    def _candidates(self, name: str) -> Iterator[str]:
        yield (path := self._path(name))
        if self._careful:
            yield from blocks.names_beside(path)

    def _note_place(self, name: str, path: str) -> None:
        if path != self._path(name):
            self._beside[Path(self._path(name))] = Path(path)

    def _is_ours(self, path: str) -> bool:
        """We wrote it, and the user has not changed it since."""
        if os.path.isdir(path) and not os.path.islink(path):
            return False
        receipt = self._new.get(path) or self._receipts.get(path)
        if not (receipt and receipt.ours):
            return False
        return receipt.here == _signature(path) or receipt.checksum == _checksum(path)

    def _record(self, path: str, signature: str, checksum: str, ours: bool) -> None:
        with self._lock:
            self._new[path] = Receipt(signature, _signature(path) or "", checksum, ours)

    def _clear(self, path: str, coming: str) -> None:
        if not self._is_ours(path):
            raise _clash(path, coming)
        os.unlink(path)

    def _outside(self, name: str) -> NodeError:
        cause = f"{name!r} would be written outside {self._root}."
        return NodeError(cause, "Copy into a new folder.")


@contextmanager
def opened(
    request: Request, is_pattern: bool, is_folder: bool, is_empty: bool
) -> Iterator[Landing]:
    """The place for what the node has found, with local failures explained."""
    with closing(Receipts()) as receipts:
        try:
            target = request.local
            if not is_pattern:
                target = _target(request, is_folder, is_empty, receipts)
            target.parent.mkdir(parents=True, exist_ok=True)
            landing = Landing(target, is_folder, request.as_results, receipts)
            try:
                yield landing
            finally:
                landing.save()
                with suppress(OSError):  # what is in it is for the next try
                    os.rmdir(landing.partials)
        except OSError as error:
            path = str(error.filename2 or error.filename or target)
            place = target if blocks.PARTIAL in path else path[:200]
            hint = "Check the free space and permissions here, then download again."
            raise SkyExtError(f"Cannot write {place}: {error.strerror}.", hint) from error


def covers(pattern: Sequence[str], name: str) -> bool:
    """Whether the pattern's parts match this name or one of its folders."""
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


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:3])
    return f"{shown} and {len(names) - 3} more" if names[3:] else shown


def _target(request: Request, is_folder: bool, is_empty: bool, receipts: Receipts) -> Path:
    """As with scp: into `local` if that is a folder, else as `local`."""
    local, name = request.local, os.path.basename(os.path.normpath(request.remote))
    if name in ("", ".", "..", "~"):
        return local
    if request.as_results:
        target = local / name
        if not is_folder:
            return target
        places = map(Path, itertools.chain([str(target)], blocks.names_beside(str(target))))
        return next(at for at in places if not at.is_symlink() and (at.is_dir() or not at.exists()))
    real = os.path.realpath(local)
    if not (local.is_dir() or (request.names_folder and not is_folder)):
        if is_folder:
            receipts.set_original_name(real, name)
        return local
    # Unlike scp, a second run does not nest the folder inside its own first copy.
    if is_folder and receipts.original_name(real) == name:
        if is_empty or os.listdir(local):
            return local
        receipts.set_original_name(real, "")
    if (local / name).is_symlink():
        cause = f"{local / name} is a link, which may lead outside."
        raise SkyExtError(cause, "Choose another folder.")
    return local / name


def _signature(path: str) -> str | None:
    try:
        return signatures.of(os.lstat(path))
    except FileNotFoundError:
        return None


def _checksum(path: str) -> str:
    try:
        return blocks.checksum(path, os.lstat(path).st_size, waiting.checkpoint)
    except (FileNotFoundError, PermissionError):
        return ""


def _clash(path: str, coming: str) -> SkyExtError:
    here = "a link" if os.path.islink(path) else "a folder" if os.path.isdir(path) else "a file"
    cause = f"{path} is {here} here, but {coming} on the node."
    return SkyExtError(cause, "Move it away, or download into another folder.")
