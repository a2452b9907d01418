"""A job's own copy of the workdir, which later syncs and other jobs leave alone.

No file of a copy is a hard link, so no write can reach another job. To keep that cheap, the next
job reuses a finished job's copy, with only the differences copied again. A job's mentions of the
workdir are redirected into its copy, so that it works as it does alone.
"""

from __future__ import annotations

import errno
import mmap
import os
import re
import shutil
import stat
from contextlib import suppress

from .. import filesystem, node, waiting
from ..buckets import attachments
from ..sync import signatures
from ..wire import CHUNK, Refusal

_REUSABLE = f"{node.PERSISTENT_DIR}/spare_workdirs"
_MOST_REUSABLE = 8
_VERSION = 1
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
_FULL = (errno.ENOSPC, errno.EDQUOT)

_HOMES = r"~|\$HOME|\$\{HOME\}"
_FORM = r"""(?<![\w./~])((?:{})["']?)/sky_workdir(?![\w.-])"""
# For the launcher, which does not know the node's home.
ORIGINAL = re.compile(_FORM.format(_HOMES + r"|/root|/home/[\w.-]+"))
_PROJECTS = ("pyproject.toml", "setup.py")
_HOOK = f"{node.PERSISTENT_DIR}/editable"


def isolate(folder: str) -> None:
    """Make `folder` a copy of the workdir as it is now, unless it exists.

    Mounts, buckets that are written back and Python environments are linked, and so stay shared.
    """
    if os.path.isdir(target := os.path.realpath(node.resolve(folder))):
        return
    with node.locked("copies"):
        if os.path.isdir(target):
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        draft = f"{target}.part"
        _discard(draft)
        try:
            if reusable := next(
                (each for each in _reusable_copies() if not filesystem.is_in_use(each)), None
            ):
                os.rename(reusable, draft)
                with suppress(OSError):  # The last job may have left what we cannot remove.
                    _complete(draft, target)
                    return
                for each in (draft, *_reusable_copies()):
                    _discard(each)
            _complete(draft, target)
        except OSError as error:
            if error.errno not in _FULL:
                raise
            raise Refusal(
                "The disk has no room for this job's own copy of the workdir.",
                "Raise disk_size, run fewer jobs at once, or keep large data outside the workdir.",
            ) from None
        finally:
            _discard(draft)


def release(folder: str) -> None:
    """Take a finished job's copy away, to be reused. One that is still in use stays as it is."""
    target = os.path.realpath(node.resolve(folder))
    with node.locked("copies"):
        known, draft = _recorded(f"{target}.json"), f"{target}.part"
        _discard(draft)
        if os.path.isdir(target) and not filesystem.is_in_use(target):
            with suppress(OSError):  # Without one to reuse, the next job only waits longer.
                if known and len(_reusable_copies()) < _MOST_REUSABLE:
                    os.makedirs(_REUSABLE, exist_ok=True)
                    os.mkdir(draft)
                    os.rename(target, f"{draft}/files")
                    os.rename(f"{target}.json", f"{draft}/record.json")
                    _prune(f"{draft}/files", "", known)
                    os.rename(draft, f"{_REUSABLE}/{os.urandom(6).hex()}")
            _discard(draft)
            _discard(target)
        node.remove(f"{target}.json")


def is_due_for_release(folder: str) -> bool:
    """Tell whether `release` has been called for a copy, and found it in use."""
    target = os.path.realpath(node.resolve(folder))
    with node.locked("copies"):
        return os.path.isdir(target) and not os.path.exists(f"{target}.json")


def save_to_mounts(folder: str) -> list[str]:
    """Save what a job wrote in a folder that it made in place of a mount's link.

    That is what `rm -rf out; mkdir out` leads to. Return a sentence for each that is not saved.
    """
    source, copy = os.path.realpath(node.WORKDIR), os.path.realpath(node.resolve(folder))
    problems = []
    mounts = set(filesystem.mount_points())
    with suppress(Refusal):  # The flush that follows reports a damaged list of buckets.
        mounts |= _buckets()
    for mount in mounts:
        own = copy + mount[len(source) :]
        is_replaced = own != copy and os.path.isdir(own) and os.path.realpath(own) == own
        if filesystem.is_inside(mount, source) and is_replaced and not os.path.ismount(own):
            try:
                _merge(own, mount)
            except OSError as error:
                problems.append(f"{own} is not saved to the mount at {mount}: {error}")
    return problems


def redirect_text(folder: str, given: str) -> str:
    """Return a script or path with `folder` wherever it names the workdir.

    Only the part after the home changes, and that needs no quotes, so the quoting around it holds.
    """
    tail = os.path.relpath(node.resolve(folder), node.HOME)
    pattern = _FORM.format(f"{_HOMES}|{re.escape(node.HOME)}")
    return re.sub(pattern, lambda found: f"{found[1]}/{tail}", given)


def redirect_variables(folder: str, env: dict[str, str]) -> dict[str, str]:
    """Return the job's variables, redirected to its copy, and with what editable.py needs."""
    env = {name: redirect_text(folder, value) for name, value in env.items()}
    copy = node.resolve(folder)
    if _has_project(copy, depth=2):
        _install_hook()
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (_HOOK, env.get("PYTHONPATH"))))
        env["SKY_EXT_WORKDIRS"] = os.pathsep.join((copy, node.WORKDIR))
    return env


class _Copier:
    """Brings one copy level with the workdir.

    For each file, the record holds the signatures of the original and of the copy from when the two
    were the same. It names folders too, with an empty text.
    """

    def __init__(self, draft: str) -> None:
        self.source, self.copy = os.path.realpath(node.WORKDIR), f"{draft}/files"
        self.known = _recorded(f"{draft}/record.json")
        self.record: dict[str, str] = {}
        self.written_back = _buckets()
        self.shared = {*self.written_back, *filesystem.mount_points()}
        self.began = _clock(draft)
        self.last_write = 0
        self.shows_writes, self.shows_reads = _probe_mapping(draft) if self.known else (True, True)

    def run(self) -> None:
        if any(filesystem.is_inside(self.source, path) for path in self.written_back):
            raise Refusal(
                "The workdir is a bucket, so what a job wrote in its own copy would not be saved.",
                "Mount the bucket at a folder inside the workdir, or outside it.",
            )
        os.makedirs(self.source, exist_ok=True)
        todo = [""]
        while todo:
            todo += self._level_folder(todo.pop())

    def _level_folder(self, name: str) -> list[str]:
        """Bring one folder level, and return the folders in it that are still to do."""
        source, copy, folders = self.source + name, self.copy + name, []
        try:
            status, names = os.lstat(source), os.listdir(source)
        except FileNotFoundError:  # A job that works in the original has just removed it.
            filesystem.remove(copy)
            return []
        if os.path.islink(copy) or not os.path.isdir(copy):
            filesystem.remove(copy)
            os.mkdir(copy)
        filesystem.copy_rights(status, copy, stat.S_IRWXU)
        self.record[name] = ""
        for extra in set(os.listdir(copy)).difference(names):
            filesystem.remove(f"{copy}/{extra}")
        for each in (f"{name}/{each}" for each in names):
            try:
                folders += self._level(each)
            except FileNotFoundError:
                filesystem.remove(self.copy + each)
        return folders

    def _level(self, name: str) -> list[str]:
        source, copy = self.source + name, self.copy + name
        status = None if source in self.shared else os.lstat(source)
        if status and stat.S_ISLNK(status.st_mode):
            _link(self._retargeted(source), copy)
        elif status and stat.S_ISREG(status.st_mode):
            self._level_file(name, status)
        elif status and stat.S_ISDIR(status.st_mode) and _can_be_copied(source):
            return [name]
        else:
            _link(source, copy)
        return []

    def _level_file(self, name: str, status: os.stat_result) -> None:
        source, copy, original = self.source + name, self.copy + name, _signature(status)
        with suppress(FileNotFoundError):
            now = os.lstat(copy)
            if now.st_nlink == 1 and self.known.get(name) == f"{original} {_signature(now)}":
                was_read = now.st_atime_ns != now.st_mtime_ns or not self.shows_reads
                if self.shows_writes or not was_read:
                    self.record[name] = self.known[name]
                    return
                if _has_same_content(source, copy):
                    self._stamp(name, status)
                    return
        # Never write in place: the last job's results may be links to this file.
        filesystem.remove(copy)
        if not os.access(source, os.R_OK):
            os.symlink(source, copy)
            return
        filesystem.copy_file(source, copy, status)
        self._stamp(name, status)

    def _stamp(self, name: str, status: os.stat_result) -> None:
        """Record that the copy is the same as the original, and has not been read."""
        os.utime(self.copy + name, ns=(status.st_mtime_ns, status.st_mtime_ns))
        now = os.lstat(self.copy + name)
        self.last_write = now.st_ctime_ns
        if status.st_ctime_ns < self.began:  # Otherwise a write in the same tick would not show.
            self.record[name] = f"{_signature(status)} {_signature(now)}"

    def _retargeted(self, link: str) -> str:
        """Return the text for a link's copy: what led into the workdir must lead into the copy."""
        parent, text = os.path.dirname(link), os.readlink(link)
        folder, last = os.path.split(os.path.join(parent, text).rstrip("/") or "/")
        step = os.path.normpath(os.path.join(os.path.realpath(folder), last))
        for place in (step, os.path.realpath(link)):
            if filesystem.is_inside(place, self.source):
                return os.path.relpath(place, parent)
        return text if os.path.isabs(text) else step


def _buckets() -> set[str]:
    return {os.path.realpath(each.path) for each in attachments.written_back()}


def _merge(folder: str, mount: str) -> None:
    """Copy the files oldest first, so that a pointer never arrives ahead of its data."""
    files = [f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names]
    for file in sorted(filter(os.path.isfile, files), key=lambda each: os.lstat(each).st_ctime_ns):
        target = mount + file[len(folder) :]
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copyfile(file, target)
        filesystem.copy_rights(os.stat(file), target)


def _complete(draft: str, target: str) -> None:
    os.makedirs(draft, exist_ok=True)
    copier = _Copier(draft)
    copier.run()
    _link_neighbours(os.path.dirname(target))
    # The job's first write must get a later time than our last.
    waiting.until(lambda: _clock(draft) > copier.last_write, 2, 0.002)
    node.save(f"{target}.json", {"version": _VERSION, "boot": _boot(), "files": copier.record})
    os.rename(copier.copy, target)


def _link_neighbours(parent: str) -> None:
    """Let `../data` lead from a copy to where it leads from the workdir."""
    for link in (f"{parent}/{name}" for name in os.listdir(parent)):
        if os.path.islink(link) and not os.path.exists(link):
            os.unlink(link)
    around, own = os.path.split(os.path.realpath(node.WORKDIR))
    for name in os.listdir(around):
        is_ours = name == own or filesystem.is_inside(parent, f"{around}/{name}")
        if not (is_ours or name.startswith(".") or os.path.lexists(f"{parent}/{name}")):
            os.symlink(f"{around}/{name}", f"{parent}/{name}")


def _recorded(path: str) -> dict[str, str]:
    """Read a copy's record.

    One of an earlier boot is void, since a power loss keeps times and loses content.
    """
    stored = node.load(path) or {}
    is_valid = (stored.get("version"), stored.get("boot")) == (_VERSION, _boot())
    return dict(stored["files"]) if is_valid else {}


def _boot() -> object:
    return node.load(f"{node.MEMORY}/boot")


def _clock(folder: str) -> int:
    """Return the time by the clock of the folder's file system, which ticks coarsely."""
    os.utime(folder)
    return os.stat(folder).st_ctime_ns


def _probe_mapping(folder: str) -> tuple[bool, bool]:
    """Tell whether a file's times show a write, and a read, through a memory mapping.

    On tmpfs a write does not show if its page was read first, so content must be compared.
    """
    with open(path := f"{folder}/probe", "w+b", buffering=0) as file:
        file.write(b"0")
        os.utime(path, ns=(0, 0))
        with suppress(OSError), mmap.mmap(file.fileno(), 0) as mapping:
            mapping[0] += 1
    status = os.stat(path)
    return status.st_mtime_ns != 0, status.st_atime_ns != 0


def _has_same_content(one: str, other: str) -> bool:
    with open(one, "rb", buffering=0) as first, open(other, "rb", buffering=0) as second:
        while (data := first.read(CHUNK)) == second.read(CHUNK):
            if not data:
                return True
    return False


def _signature(status: os.stat_result) -> str:
    return f"{status.st_ino}:{signatures.of(status)}"


def _reusable_copies() -> list[str]:
    return (
        [f"{_REUSABLE}/{name}" for name in os.listdir(_REUSABLE)]
        if os.path.isdir(_REUSABLE)
        else []
    )


def _can_be_copied(folder: str) -> bool:
    """Tell whether a folder can be copied.

    A Python environment cannot, since its scripts hold its path.
    """
    if any(os.path.exists(f"{folder}/{mark}") for mark in _ENVIRONMENTS):
        return False
    return os.access(folder, os.R_OK | os.X_OK) and not os.path.ismount(folder)


def _link(text: str, path: str) -> None:
    if not (os.path.islink(path) and os.readlink(path) == text and os.lstat(path).st_nlink == 1):
        filesystem.remove(path)
        os.symlink(text, path)


def _prune(root: str, name: str, known: dict[str, str]) -> None:
    """Remove what the job made, so that a reusable copy takes no more room than the workdir."""
    os.chmod(root + name, stat.S_IRWXU)
    with os.scandir(root + name) as listing:
        entries = list(listing)
    for entry in entries:
        if (inner := f"{name}/{entry.name}") not in known:
            filesystem.remove(entry.path)
        elif entry.is_dir(follow_symlinks=False):
            _prune(root, inner, known)


def _discard(path: str) -> None:
    """Remove a tree.

    What cannot be removed, such as files that a job made as root, is moved out of the way.
    """
    try:
        filesystem.remove(path)
    except OSError:
        os.rename(path, f"{node.PERSISTENT_DIR}/undeletable-{os.urandom(4).hex()}")


def _has_project(folder: str, depth: int) -> bool:
    """Tell whether pip could have installed it as editable, or a folder up to `depth` below it."""
    if any(os.path.exists(f"{folder}/{name}") for name in _PROJECTS):
        return True
    if not depth:
        return False
    inner = next(os.walk(folder), ("", [], []))[1]
    paths = (f"{folder}/{name}" for name in inner)
    return any(_has_project(path, depth - 1) for path in paths if not os.path.islink(path))


def _install_hook() -> None:
    os.makedirs(_HOOK, exist_ok=True)
    with open(f"{os.path.dirname(__file__)}/editable.py", encoding="utf-8") as file:
        node.write(f"{_HOOK}/sitecustomize.py", file.read(), 0o644)
