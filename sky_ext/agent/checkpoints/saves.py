"""The format of a save, and making a folder from one. Shared with the launcher.

A save has a *part* for each rank, which lists that rank's folder. Files are cut into chunks that
are named by their hash, so only what has changed moves, and whoever gets a chunk can check it.
A store writes a save's record after all of its chunks, so one that is cut off does not exist.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Dict, Literal, NamedTuple

from ..sync import blocks
from ..sync.blocks import ROOT
from ..wire import Refusal

FORMAT = 1
KEPT = 2  # A store keeps this many saves of a job.
CHUNK_SIZE = 4 << 20
FOLDER, FILE, LINK, TWIN = "folder", "file", "link", "twin"  # A twin is a hard link.
Choice = Literal["last", "previous", "unfinished"]  # A download may ask for any of these.
_HASH = re.compile(r"[0-9a-f]{64}")


class Damaged(Refusal):
    """A save is malformed, or one of its chunks is missing or has other content."""


class Entry(NamedTuple):
    """One name in a part. JSON holds it as a list."""

    kind: str
    mode: int
    mtime_ns: int
    size: int
    # A file has its chunks' hashes here, and a twin the name of its file. A link has its text and,
    # if that is an absolute path among the job's own files, the way there from the folder.
    data: list[str]


Part = Dict[str, Entry]  # Parents come first.


def part_of(listed: Any) -> Part:
    """Read a part. A node is a stranger's, so no name may lead out of the folder."""
    try:
        part = {name: Entry(*entry) for name, entry in listed.items()}
        if all(_is_sound(name, entry, part) for name, entry in part.items()):
            return part
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise Damaged("its list of files is malformed")


def parts_of(save: Any) -> list[Part]:
    """Return a save's parts, by rank."""
    if not (isinstance(save, dict) and isinstance(save.get("format"), int)):
        raise Damaged("its record cannot be read")
    if save["format"] > FORMAT:
        raise Refusal("A newer sky-ext has saved these checkpoints.", "Upgrade sky-ext.")
    return [part_of(each) for each in save.get("parts", ())]


def header(save: dict[str, Any]) -> dict[str, Any]:
    """Return a save's record without its lists of files."""
    return {key: value for key, value in save.items() if key != "parts"}


def is_unfinished(save: Any) -> bool:
    """Tell whether the job may have ended in the middle of this checkpoint.

    Such a save is kept beside the others until there is a new one, and is never restored.
    """
    return bool(isinstance(save, dict) and save.get("is_unfinished"))


def pieces(entry: Entry) -> Iterator[tuple[str, int, int]]:
    """Yield the hash, offset and length of each of a file's chunks."""
    for index, chunk in enumerate(entry.data if entry.kind == FILE else ()):
        yield chunk, index * CHUNK_SIZE, min(CHUNK_SIZE, entry.size - index * CHUNK_SIZE)


def chunks_of(parts: Iterable[Part]) -> dict[str, int]:
    """Return the length of each chunk that these parts need."""
    entries = (entry for part in parts for entry in part.values())
    return {chunk: length for entry in entries for chunk, _, length in pieces(entry)}


def chosen(found: Iterable[Any], choice: Choice) -> Any:
    """Return one of these saves, which come newest first, or None if there is no such one."""
    fitting = (each for each in found if each and is_unfinished(each) == (choice == "unfinished"))
    return next(itertools.islice(fitting, choice == "previous", None), None)


def to_keep(found: Iterable[Any], count: int = KEPT) -> list[bool]:
    """Tell for each of these saves, which come newest first, whether a store keeps it."""
    kept: list[bool] = []
    for save in found:
        kept.append(not kept if is_unfinished(save) else bool(save) and count > 0)
        count -= kept[-1] and not is_unfinished(save)
    return kept


def hash_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


class Chunks:
    """A folder of chunks."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def sizes(self) -> dict[str, int]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.folder) as listing:
            for each in listing:
                with suppress(FileNotFoundError):
                    found[each.name] = each.stat().st_size
        return found

    def lacking(self, needed: dict[str, int]) -> dict[str, int]:
        """Return those that are not here. A power loss leaves one short, if at all."""
        present = self.sizes()
        return {chunk: size for chunk, size in needed.items() if present.get(chunk) != size}

    def read(self, chunk: str) -> bytes:
        """Return a chunk. One with other content is removed, so that it is sent again."""
        with suppress(FileNotFoundError), open(f"{self.folder}/{chunk}", "rb") as file:
            if hash_of(data := file.read()) == chunk:
                return data
            self.remove([chunk])
        raise Damaged("a piece of it is missing or damaged")

    def write(self, chunk: str, data: bytes) -> None:
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        draft = f"{self.folder}/{chunk}.{os.urandom(4).hex()}"
        with open(draft, "wb") as file:
            file.write(data)
        os.replace(draft, f"{self.folder}/{chunk}")

    def receive(self, wanted: Iterable[str], frames: Iterable[bytes]) -> None:
        """Store chunks that arrive one to a frame. All frames are read, whatever fails."""
        left, failure = set(wanted), None
        for data in frames:
            if not failure and (chunk := hash_of(data)) in left:
                left.remove(chunk)
                try:
                    self.write(chunk, data)
                except OSError as error:
                    failure = error
        if failure or left:
            raise failure or Damaged("a file changed before it was copied")

    def remove(self, chunks: Iterable[str]) -> None:
        for chunk in chunks:
            with suppress(FileNotFoundError):
                os.unlink(f"{self.folder}/{chunk}")

    def keep_only(self, needed: Iterable[str]) -> None:
        self.remove(self.sizes().keys() - set(needed))


def write_files(
    part: Part, root: str, read: Callable[[str], bytes], used: Callable[[str], None] | None = None
) -> None:
    """Make a part's folders, and the files that `root` lacks. `finish` does the rest.

    `used` is told of each chunk that is needed no more, so that a restore takes no double room.
    """
    files = {}
    for name, entry in part.items():
        if entry.kind == FOLDER:
            os.makedirs(blocks.join(root, name), mode=0o700, exist_ok=True)
        elif entry.kind == FILE and not os.path.lexists(f"{root}/{name}"):
            files[name] = entry
    uses = Counter(chunk for entry in files.values() for chunk in entry.data)
    for name, entry in files.items():
        with open(f"{root}/{name}", "xb") as file:
            for chunk in entry.data:
                file.write(read(chunk))
                uses[chunk] -= 1
                if used and not uses[chunk]:
                    used(chunk)


def finish(part: Part, root: str, link_text: Callable[[str, Entry], str]) -> None:
    """Add the links, once nothing more is written that could pass through one. Set the modes."""
    for name, entry in part.items():
        if entry.kind == TWIN:
            os.link(f"{root}/{entry.data[0]}", f"{root}/{name}")
    for name, entry in part.items():
        if entry.kind == LINK:
            os.symlink(link_text(name, entry), f"{root}/{name}")
    for name, entry in reversed(list(part.items())):
        if entry.kind != LINK:
            blocks.finish(blocks.join(root, name), entry.mode, entry.mtime_ns)


def _is_sound(name: str, entry: Entry, part: Part) -> bool:
    parent, _, last = name.rpartition("/")
    numbers = (entry.mode, entry.mtime_ns, entry.size)
    if not all(isinstance(each, int) for each in numbers) or not 0 <= entry.mode <= 0o7777:
        return False
    if any(b"\0" in os.fsencode(text) for text in (name, *entry.data)):
        return False
    if name == ROOT:
        return entry.kind == FOLDER
    if last in ("", ".", "..") or name[0] == "/" or parent == ROOT:
        return False
    if part[parent or ROOT].kind != FOLDER:
        return False
    if entry.kind == FILE:
        is_whole = entry.size >= 0 and len(entry.data) == -(-entry.size // CHUNK_SIZE)
        return is_whole and all(map(_HASH.fullmatch, entry.data))
    if entry.kind == TWIN:
        return part[entry.data[0]].kind == FILE
    return entry.kind == FOLDER or (entry.kind == LINK and bool(entry.data[0]))
