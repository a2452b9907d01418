"""Makes an upload of several files count as a whole or not at all, though they go to plain keys.

Each writer keeps one record in the bucket, and only while it has something to say. Before a batch
goes up, the record lists its files, and the objects that they replace are copied aside. A reader
that finds the batch incomplete leaves out its new files, and takes the copies for the others. It
changes none of them, so it need not know whether the writer is dead or only slow. An entry holds
only for an object of the size and time that it names, and so lapses when anybody replaces that.

The record also says what a store cannot: which files are executable, and which names are links.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .. import node
from . import rclone
from .rclone import OURS, Failure, Progress, Remote, Unreachable

EXECUTABLE = "executable"  # This is a kind of file. A plain file's kind is empty.
LINK = "link to "  # The target follows.

_VERSION = 1
_RECORDS = f"{OURS}/uploads"
_IN_PLACE = "."  # As an entry's `before`, this says that the replaced object was not copied aside.
_SPENT_SECONDS = 7 * 86400  # A record that says nothing any more is removed after this long.


class View(NamedTuple):
    """How a bucket, as a reader should see it, differs from its listing."""

    # This has the folder with each file's whole version, or None if it has none.
    instead: dict[str, str | None]
    kinds: dict[str, str]


class Journal:
    """One writer's record, of which `path` holds the copy on this node."""

    def __init__(self, remote: Remote, path: str) -> None:
        self.remote, self._path = remote, path
        self._record: dict[str, Any] = node.load(path) or {
            "version": _VERSION,
            "writer": os.urandom(8).hex(),
            "number": 0,  # This counts the batches.
            "batch": [],  # These names must all arrive.
            # Each name of this batch, and of those given up, has its `stamps` and `before`.
            "pending": {},
            "deleted": {},  # The objects with these names and stamps go once the batch is whole.
            "hidden": [],  # These deleted ones stay in the store.
            "kinds": {},  # Each name has its time and kind.
            "next_kinds": {},  # These count once the batch is whole.
            "is_in_bucket": False,
        }
        self._aside = _aside(self._record)

    def view(self) -> View:
        """Read what the writers have recorded, in this folder or in one that holds it."""
        own = {name: it for name, it in self._record["pending"].items() if it.get("stays")}
        instead: dict[str, str | None] = {
            name: None for name, it in self.remote.stamps(own).items() if it in own[name]["stamps"]
        }
        notes = list(self._record["kinds"].items())
        parts = self.remote.location.split("/")
        for depth in range(len(parts)):
            up, prefix = "../" * depth, "".join(f"{part}/" for part in parts[len(parts) - depth :])
            try:
                theirs, their_notes = self._read(self.remote.at(up))
            except Failure as error:  # A key may reach only its own folder.
                if not depth or isinstance(error, Unreachable):
                    raise
                continue
            for name, folder in _within(prefix, theirs.items()):
                instead[name] = folder and f"{up}{folder}/{prefix}"
            notes += _within(prefix, their_notes)
        notes.sort(key=lambda note: float(note[1][0]))
        return View(instead, {name: kind for name, (_, kind) in notes})

    def begin(
        self,
        stamps: dict[str, str],
        last: str | None,
        deleted: Collection[str],
        hidden: Collection[str],
        kinds: dict[str, str],
        held: dict[str, str],
        progress: Progress,
    ) -> list[str]:
        """Announce a batch. Return the names that an earlier try has not sent already.

        The arrival of `last` completes the batch. Then `deleted` go, and `hidden` are only left out
        by readers. `held` has the store's stamps for all these, and for those of `unfinished`.
        """
        record, pending = self._record, self._record["pending"]
        sent = {name for name in pending if held.get(name) == pending[name]["stamps"][0]}
        wanted = [name for name in stamps if name not in sent or held[name] != stamps[name]]
        if _is_whole(record, held):  # Only the word of it was lost.
            self._close_batch()
        for name in [name for name in pending if held.get(name) not in pending[name]["stamps"]]:
            del pending[name]
        now, copies = time.time(), self._enter(stamps, wanted, last, held)
        record.update(
            number=record["number"] + 1,
            batch=[name for name in stamps if name in pending],
            deleted={name: held[name] for name in (*deleted, *hidden) if name in held},
            hidden=list(hidden),
            next_kinds={name: [now, kind] for name, kind in kinds.items()},
        )
        changes = len(record["batch"]) + len(record["deleted"]) + len(kinds)
        record["is_in_bucket"] |= changes > 1
        self._publish()
        for folder, names in copies.items():
            self.remote.at(folder).copy_to(self.remote.at(self._aside), names, progress)
        return wanted

    def unfinished(self) -> list[str]:
        return list(self._record["pending"])

    def commit(self, still_here: Collection[str]) -> None:
        """Declare the batch whole, and remove what it outdates. `still_here` may yet be sent."""
        record, pending = self._record, self._record["pending"]
        copies = [name for name in record["batch"] if pending[name]["before"] == self._aside]
        self._close_batch()
        unwanted = [
            name
            for name in pending
            if pending[name]["before"] is None
            and not (name in still_here or pending[name].get("stays"))
        ]
        if self._delete([*unwanted, *(f"{self._aside}/{name}" for name in copies)]):
            for name in unwanted:
                del pending[name]
        if pending or record["kinds"]:
            record["is_in_bucket"] = True
        elif record["is_in_bucket"] and self._delete([f"{_RECORDS}/{record['writer']}.json"]):
            record["is_in_bucket"] = False
        self._publish()

    def _enter(
        self, stamps: dict[str, str], wanted: Sequence[str], last: str | None, held: dict[str, str]
    ) -> dict[str, list[str]]:
        """Add the entries. Return the names to copy aside, by the folder that has them whole."""
        pending = self._record["pending"]
        copies: dict[str, list[str]] = {}
        replaces = any(name in held and name != last for name in wanted)
        others = self.view().instead if replaces else {}
        for name in filter(rclone.can_be_listed, wanted):
            if name in pending:  # The store has what an earlier try sent.
                pending[name]["stamps"] = [stamps[name], held[name]]
                continue
            before = others.get(name, _IN_PLACE if name in held else None)
            if before and name != last:
                copies.setdefault(before, []).append(name)
                before = self._aside
            pending[name] = {"stamps": [stamps[name]], "before": before}
        return copies

    def _close_batch(self) -> None:
        record = self._record
        for name in record["batch"]:
            del record["pending"][name]
        # They are left out from now on, until they are gone.
        for name, stamp in record["deleted"].items():
            record["pending"][name] = {
                "stamps": [stamp],
                "before": None,
                "stays": name in record["hidden"],
            }
        record["kinds"].update(record["next_kinds"])
        record.update(batch=[], deleted={}, hidden=[], next_kinds={})

    def _publish(self) -> None:
        self._record["time"] = time.time()
        with suppress(OSError):  # A full disk must not keep its files from the bucket.
            node.save(self._path, self._record)
        if self._record["is_in_bucket"]:
            self.remote.write(f"{_RECORDS}/{self._record['writer']}.json", self._record)

    def _delete(self, names: Collection[str]) -> bool:
        """Delete these objects. Return False if the key may not."""
        try:
            self.remote.delete(names)
        except Unreachable:
            raise
        except Failure:
            return False
        return True

    def _read(self, remote: Remote) -> tuple[dict[str, str | None], list[tuple[str, Any]]]:
        instead: dict[str, str | None] = {}
        notes: list[tuple[str, Any]] = []
        found = remote.at(_RECORDS).read_all()
        for file, record in found.items():
            if not file.endswith(".json") or file == f"{self._record['writer']}.json":
                continue
            check_version(record, _VERSION, f"{remote.location}/{_RECORDS}/{file}")
            held = remote.stamps([*record["pending"], *record["deleted"]])
            proof = f"{record['writer']}.{record['number']}.whole"
            is_whole = proof in found or _is_whole(record, held)
            if is_whole and record["batch"] and proof not in found:
                # Without the proof, it would look cut once one of its files is replaced.
                with suppress(Failure):
                    remote.write(f"{_RECORDS}/{proof}", {})
            theirs = _left_out(record, held, is_whole)
            instead.update(theirs)
            notes += [*record["kinds"].items(), *(record["next_kinds"].items() if is_whole else ())]
            is_spent = not (theirs or record["kinds"] or record["next_kinds"])
            if is_spent and time.time() - record["time"] > _SPENT_SECONDS:
                with suppress(Failure):
                    copies = [f"{_aside(record)}/{name}" for name in record["pending"]]
                    remote.delete([*copies, f"{_RECORDS}/{file}", f"{_RECORDS}/{proof}"])
        return instead, notes


def check_version(record: Any, version: int, place: str) -> None:
    if not isinstance(record, dict) or record.get("version") != version:
        raise Failure(f"{place} is damaged, or is from a newer sky-ext. Upgrade, or remove it")


def _aside(record: dict[str, Any]) -> str:
    return f"{OURS}/previous/{record['writer']}"


def _is_whole(record: dict[str, Any], held: dict[str, str]) -> bool:
    return all(held.get(name) == record["pending"][name]["stamps"][0] for name in record["batch"])


def _left_out(
    record: dict[str, Any], held: dict[str, str], is_whole: bool
) -> dict[str, str | None]:
    arrived = set(record["batch"] if is_whole else ())
    found = {
        name: entry["before"]
        for name, entry in record["pending"].items()
        if name not in arrived
        and entry["before"] != _IN_PLACE
        # One that is still on its way may arrive while the reader is at work.
        and (held[name] in entry["stamps"] if name in held else entry["before"] is None)
    }
    if is_whole:
        found.update({name: None for name, it in record["deleted"].items() if held.get(name) == it})
    return found


def _within(prefix: str, pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Select the pairs whose names are under the prefix, and strip it.

    Anybody who can write to the bucket can write a record, so no name may lead elsewhere.
    """
    return [
        (name[len(prefix) :], value)
        for name, value in pairs
        if name.startswith(prefix) and not {"", ".", ".."} & set(name.split("/"))
    ]
