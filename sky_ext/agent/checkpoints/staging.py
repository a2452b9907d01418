"""One rank's share of a save: holds its folder's content still until a store has it.

The job may replace a file at any time, and a store may be hours away. So the chunks that no store
has yet are copied aside, on the disk that survives a stop. Without room for that, they are read
from the job's own files, and a save whose hashes no longer match is dropped.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

from .. import filesystem, node
from ..sync import blocks
from . import saves, watch
from .saves import Chunks, Entry, Part
from .watch import Scan, Status, Watch

FOLDER = f"{node.PERSISTENT_DIR}/checkpoints"
_MOST_OPEN = 200
_LEAST_FREE = 64 << 20


class Changed(Exception):
    """The job has changed the folder while it was being read."""


class Staging:
    """The checkpoints of one job on this node."""

    def __init__(self, series: str) -> None:
        self.series, self.folder = series, f"{FOLDER}/{series}"
        self.chunks = Chunks(f"{self.folder}/chunks")
        self._index_path, self._links = f"{self.folder}/index.json", f"{self.folder}/links"
        self._watch: Watch | None = None
        self._known: Scan = {}  # The folder was like this at the last save, or as the job began.
        self._pinned: _Pinned | None = None
        self._sources: tuple[int, dict[str, tuple[str, int, int]]] = (0, {})

    def index(self) -> dict[str, Any]:
        """Return what is known of the folder: its place, its last scan, and that scan's part."""
        return dict(node.load(self._index_path) or {})

    def begin(self, place: dict[str, Any], part: Part) -> None:
        """Record the folder as a job finds it, and the `part` from which it was made, if any."""
        os.makedirs(self.folder, exist_ok=True)
        known = {"scan": watch.scan(place["root"]), "part": part, "id": None}
        node.save(self._index_path, {**place, **known, "stored": list(saves.chunks_of([part]))})
        self._drop_staged()

    def has_begun(self, key: str) -> bool:
        """Tell whether the attempt with this key has got its folder, and if so watch that."""
        if not self._watch and os.path.exists(began_path(key)):
            self._open()
        return bool(self._watch)

    def look(self, key: str) -> dict[str, Any] | None:
        """Look at the folder of the attempt with this key. Return None until its `run` begins."""
        if not self.has_begun(key):
            return None
        found = self._watched
        found.look()
        changed = watch.differences(self._known, found.scan)
        others = {*changed} - found.logs
        return {
            "settled": found.is_settled,
            "changed": bool(changed),
            "advanced": bool(others),
            "minor": not others or (len(others) == 1 and others == found.restless),
            "gap": found.gap,
        }

    def mark(self) -> list[Any]:
        """Return what tells, after a restart, that the folder is still as at the last look."""
        return [_digest(self._watched.scan, self._watched.logs), sorted(self._watched.logs)]

    def matches(self, mark: list[Any]) -> bool:
        """Tell whether the folder of a job that has died is as it was at that mark."""
        self._open()
        self._watched.scan, self._watched.logs = watch.scan(self._watched.root), set(mark[1])
        return self.mark() == mark

    def note_signal(self, seconds_ago: float) -> None:
        self._watched.note_signal(seconds_ago)

    def is_whole_at_end(self, has_exited: bool, was_killed: bool) -> bool:
        return self._watched.is_whole_at_end(has_exited, was_killed)

    def pin(self, is_last: bool) -> bool:
        """Secure the content that the last look has listed. Return False if it has changed."""
        self.unpin()
        self._pinned = _Pinned(self, self._watched, is_last)
        return _unless_changed(self._pinned.begin)

    def check(self) -> bool:
        """Tell whether the folder has stayed the same since that look, but for its logs' growth."""
        found = self._watched
        return not watch.differences(found.scan, watch.scan(found.root), found.logs)

    def hold(self) -> Part | None:
        """Copy the rest, and return the part. Return None if a file was written meanwhile."""
        assert self._pinned
        return self._pinned.part() if _unless_changed(self._pinned.complete) else None

    def commit(self, save_id: str, keeps_earlier: bool) -> None:
        """Make the held part this rank's share of the newest save."""
        assert self._pinned
        part, self._known = self._pinned.part(), self._pinned.scan
        held = {"scan": self._known, "part": part, "id": save_id, "linked": self._pinned.linked}
        node.save(self._index_path, {**self.index(), **held})
        self._pinned.close()
        self._pinned = None
        if not keeps_earlier:
            self.chunks.keep_only(saves.chunks_of([part]))

    def unpin(self) -> None:
        """Give up a save that was not committed, and free the room that it took."""
        if self._pinned:
            self._pinned.close()
            self.chunks.remove(self._pinned.staged)
            self._pinned = None

    def stored(self, save_id: str) -> None:
        """Free the room of a save that a store now has."""
        if (index := self.index()).get("id") == save_id:
            chunks = saves.chunks_of([saves.part_of(index["part"])])
            node.save(self._index_path, {**index, "stored": list(chunks)})
            self._drop_staged()

    def forget(self) -> None:
        """Have the next save read and stage everything, since the last could not be delivered."""
        if index := self.index():
            node.save(self._index_path, {**index, "scan": {}, "part": {}, "stored": []})
        self._known = {}

    def read(self, chunks: Iterable[str]) -> Iterator[bytes]:
        """Yield those of these chunks that are here, aside or in the job's files."""
        for chunk in chunks:
            try:
                with open(f"{self.chunks.folder}/{chunk}", "rb") as file:
                    data = file.read()
            except FileNotFoundError:
                data = self._read_original(chunk)
            if data:
                yield data

    def clear(self) -> None:
        filesystem.remove(self.folder)

    def _read_original(self, chunk: str) -> bytes:
        with suppress(OSError, KeyError):
            if self._sources[0] != (version := os.stat(self._index_path).st_mtime_ns):
                self._sources = (version, self._find_sources())
            path, offset, length = self._sources[1][chunk]
            with _opened(path) as file:
                return os.pread(file.fileno(), length, offset)
        return b""

    def _find_sources(self) -> dict[str, tuple[str, int, int]]:
        index = self.index()
        linked = index.get("linked", {})
        return {
            chunk: (linked.get(name, f"{index['root']}/{name}"), offset, length)
            for name, entry in saves.part_of(index["part"]).items()
            for chunk, offset, length in saves.pieces(entry)
        }

    def _drop_staged(self) -> None:
        self.chunks.keep_only(())
        filesystem.remove(self._links)

    def _open(self) -> None:
        index = self.index()
        self._known = {name: Status(*each) for name, each in index["scan"].items()}
        self._watch = Watch(index["root"], self._known)

    @property
    def _watched(self) -> Watch:
        assert self._watch
        return self._watch


class _Pinned:
    """The content of one scan, on its way into chunks.

    Large files take long to copy, so they are only opened before the folder is checked again.
    From then on, the job may delete or replace them.
    """

    def __init__(self, staging: Staging, found: Watch, is_last: bool) -> None:
        self.scan, self._root, self._logs = found.scan, found.root, set(found.logs)
        self._staging, self._is_last, self._index = staging, is_last, staging.index()
        self._held = set(found.held)
        self.staged: list[str] = []
        self.linked: dict[str, str] = {}  # These files of a job that has ended are kept as links.
        self._entries: Part = {}
        self._open: dict[str, BinaryIO] = {}
        self._closing = ExitStack()
        self._present = {*self._index["stored"], *staging.chunks.sizes()}
        self._has_room = True

    def begin(self) -> None:
        changed = sorted(self._list_unchanged(), key=lambda name: -self.scan[name].size)
        # The job's next checkpoint needs as much room again, and that comes first.
        needed = sum(self.scan[name].size for name in changed) * (1 if self._is_last else 2)
        self._has_room = shutil.disk_usage(self._staging.folder).free > needed + _LEAST_FREE
        for name in changed[:_MOST_OPEN]:
            self._open[name] = self._closing.enter_context(_opened(f"{self._root}/{name}"))
        for name in [name for name in changed if name not in self._open]:
            with _opened(f"{self._root}/{name}") as file:
                self._copy(name, file)
        # A small file is the likeliest to be written in place soon, and takes no time.
        for name in [name for name in self._open if self.scan[name].size <= saves.CHUNK_SIZE]:
            self._copy(name, self._open.pop(name))

    def complete(self) -> None:
        while self._open:
            self._copy(*self._open.popitem())

    def part(self) -> Part:
        return {name: self._entries[name] for name in self.scan}

    def close(self) -> None:
        self._closing.close()

    def _list_unchanged(self) -> list[str]:
        """Make the entries that need no reading, and return the names of the others."""
        earlier, changed = self._index["part"], []
        first_names: dict[Status, str] = {}
        for name, status in self.scan.items():
            facts = (stat.S_IMODE(status.mode), status.mtime_ns)
            if stat.S_ISDIR(status.mode):
                self._entries[name] = Entry(saves.FOLDER, *facts, 0, [])
            elif not status.is_file:
                self._entries[name] = Entry(saves.LINK, *facts, 0, self._link_data(name))
            elif (first := first_names.setdefault(status, name)) != name:
                self._entries[name] = Entry(saves.TWIN, *facts, 0, [first])
            elif name in self._held:  # A write through a mapping need not show in its times.
                changed.append(name)
            elif self._index["scan"].get(name) == list(status) and _is_file(earlier.get(name)):
                self._entries[name] = Entry(*earlier[name])
            else:
                changed.append(name)
        return changed

    def _link_data(self, name: str) -> list[str]:
        """Return a link's text, and the way to it if the next attempt will have it elsewhere."""
        text = os.readlink(f"{self._root}/{name}")
        for place, root in self._index["bases"] if os.path.isabs(text) else ():
            if filesystem.is_inside(os.path.normpath(text), place):
                return [text, os.path.relpath(text, root)]
        return [text]

    def _copy(self, name: str, file: BinaryIO) -> None:
        status, hashes = self.scan[name], []
        for offset in range(0, status.size, saves.CHUNK_SIZE):
            length = min(saves.CHUNK_SIZE, status.size - offset)
            if len(data := file.read(length)) != length:
                raise Changed
            hashes.append(saves.hash_of(data))
            self._stage(hashes[-1], data)
        now = Status.of(os.fstat(file.fileno()))
        is_log = name in self._logs and now.size > status.size
        if now.inode != status.inode or not (is_log or now[2:4] == status[2:4]):
            raise Changed
        if self._is_last and not self._has_room:
            self._link(name)
        facts = (stat.S_IMODE(status.mode), status.mtime_ns, status.size)
        self._entries[name] = Entry(saves.FILE, *facts, hashes)

    def _stage(self, chunk: str, data: bytes) -> None:
        if chunk in self._present or not self._has_room:
            return
        try:
            self._staging.chunks.write(chunk, data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._has_room = False  # A quota does not show as used room.
            self._present.difference_update(self.staged)
            self._staging.chunks.keep_only(self._present)
        else:
            self._present.add(chunk)
            self.staged.append(chunk)

    def _link(self, name: str) -> None:
        """Keep a file past the removal of the job's folder, in no room at all."""
        path = f"{self._staging.folder}/links/{os.urandom(8).hex()}"
        with suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.link(f"{self._root}/{name}", path)
            self.linked[name] = path


def began_path(key: str) -> str:
    """Return the file that tells that an attempt's folder is in place on this node."""
    return f"{node.MEMORY}/checkpoints-{key}.began"


def _unless_changed(work: Callable[[], None]) -> bool:
    try:
        work()
    except (Changed, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False
    return True


def _opened(path: str) -> BinaryIO:
    """Open a file without waiting, in case it has become a pipe."""
    return open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")


def _is_file(entry: list[Any] | None) -> bool:
    return bool(entry and entry[0] == saves.FILE)


def _digest(found: Scan, logs: set[str]) -> str:
    """Sum up a scan, without what a restart may change."""
    files = {n: each[1:4] for n, each in found.items() if not stat.S_ISDIR(each.mode)}
    return blocks.key(repr(sorted(pair for pair in files.items() if pair[0] not in logs)))
