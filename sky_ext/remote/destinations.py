"""Puts a job's results into a local folder, so that no two jobs' results overwrite or mix.

The results gather in a hidden folder there, and take their places once they are whole. The usual
places belong to the newest job that succeeded. Any other job has a folder of its own beside them.
A file that we did not write, or that has been changed since, is the user's and is never touched.

A managed job's results come with a *record* of the job, which moves when they do.
"""

from __future__ import annotations

import errno
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sky_ext.agent.buckets.result_upload import record_name
from sky_ext.agent.jobs import outputs
from sky_ext.agent.sync import blocks
from sky_ext.agent.sync.downloads import split_pattern
from sky_ext.errors import SkyExtError
from sky_ext.events import Notice, Report
from sky_ext.names import first_few
from sky_ext.remote import downloads
from sky_ext.remote.connection import Agent
from sky_ext.remote.download_index import (
    Claim,
    DownloadIndex,
    IndexEntry,
    Owner,
    checksum_of,
    signature_of,
)
from sky_ext.state import locks
from sky_ext.task.mounts import drive_of

_LOCK_SECONDS = 3600
# It owns what we fetched without noting a job, as `download` does.
_UNKNOWN = Owner("", "earlier", succeeded=True, ended=0)
_AS_RECORD = ""  # A record is claimed as this result, which no task can declare.
_LARGEST_RECORD = 1 << 20


def check(folder: Path, drives: Sequence[Path]) -> None:
    """Raise unless the folder can be written, and is still on the drive that it was on."""
    real = Path(os.path.realpath(folder))
    for drive in drives:
        if real.is_relative_to(drive) and drive_of(drive) != drive:
            raise SkyExtError(f"{folder} is on {drive}, which is not mounted.", "Mount it.")
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        what = "is not writable" if nearest.is_dir() else "is not a folder"
        raise SkyExtError(f"Cannot write {folder}: {nearest} {what}.", "Mend that.")


def bring(
    agent: Agent,
    trees: Mapping[str, str],
    folder: Path,
    owner: Owner,
    report: Report,
    any_names: bool = False,
    record: object = None,
) -> dict[str, Path]:
    """Fetch the node's trees, given by the path that each result was declared with.

    Returns the folder that each result is then in. It is safe to repeat after a cut. `any_names` is
    for trees whose names have been checked already, on a machine that is the user's own. Those
    have the job's `record` in them.
    """
    real = os.path.realpath(folder)
    parts = {path: gathering_place(folder, owner.key, path) for path in trees}
    gathering = os.path.dirname(gathering_place(folder, owner.key, ""))
    try:
        for path, tree in trees.items():
            names = names_of("." if any_names else path)
            downloads.fetch_result(agent, tree, Path(parts[path]), path, names, report)
            record = _take_record(parts[path], owner) if any_names else record
        with locks.exclusive("the results", _LOCK_SECONDS), closing(DownloadIndex()) as index:
            found = _Placer(real, owner, index, report).place(parts, record)
    except OSError as error:
        hint = "Check its free space and permissions."
        raise SkyExtError(f"Cannot write {folder}: {error.strerror}.", hint) from error
    finally:
        for empty in (*parts.values(), gathering):  # What is in them is for the next try.
            with suppress(OSError):
                os.rmdir(empty)
    shutil.rmtree(gathering, ignore_errors=True)
    return {path: folder / os.path.relpath(place, real) for path, place in found.items()}


def gathering_place(folder: Path, key: str, path: str) -> str:
    """Return the hidden folder in which a result of the job with this key gathers."""
    hidden = f"{blocks.PARTIAL}{blocks.key(key)[:12]}"
    return f"{os.path.realpath(folder)}/{hidden}/{blocks.key(path)[:8]}"


def note_arrivals(job_id: int, owner: Owner, folders: Mapping[str, Path]) -> dict[str, str]:
    """Return the real paths of a managed job's results, and follow them if they move aside."""
    real = {path: Path(os.path.realpath(folder)) for path, folder in folders.items()}
    paths = {path: str(real[path] / name_within(path)) for path in real}
    with closing(DownloadIndex()) as index:
        index.note_arrivals(job_id, owner, {paths[path]: str(real[path]) for path in paths})
    return paths


def name_within(path: str) -> str:
    """Return a result's name in the folder that it arrives in, or nothing if it fills that."""
    return "" if split_pattern(path)[1] else outputs.top_name(path)


def arrival(path: str, folder: Path, job_id: int) -> Notice:
    """Return a notice of where a result arrived, in the past tense since it may move later."""
    place = folder / name_within(path)
    return Notice(f"The result {path} of job {job_id} arrived in {place}.")


def names_of(path: str) -> list[list[str]]:
    """Return patterns for all that a result can bring, since a node must not choose the names."""
    if not (top := outputs.top_name(path)):
        return [[]]
    plain = [[re.sub(r"([*?[])", r"[\1]", top)], *filter(None, [split_pattern(path)[1]])]
    return [*plain, *([outputs.clash_folder(path), *each] for each in plain)]


def _take_record(part: str, owner: Owner) -> Any:
    """Take the job's record out from among its results, and return it."""
    file, record = Path(part, record_name(owner.label)), None
    with suppress(OSError, ValueError):
        record = json.loads(file.read_bytes())
        file.unlink()
        file.parent.rmdir()
    return record


class _Placer:
    """Moves one job's results into place.

    Each step only renames, and first notes what it is about to do, so a kill loses nothing.
    """

    def __init__(self, folder: str, owner: Owner, index: DownloadIndex, report: Report) -> None:
        self._folder, self._owner = folder, owner
        self._index, self._report = index, report
        self._own = ""

    def place(self, parts: Mapping[str, str], record: object) -> dict[str, str]:
        """Move each result out of its hidden folder, and return the folder that it is then in."""
        usual = {}
        for path, part in parts.items():
            if in_the_way := self._users_files(part):
                text = f"Kept your own {first_few(in_the_way)}, so the result {path} goes into"
                self._report(Notice(f"{text} {self._own_folder()}.", warning=True))
            else:
                usual[path] = part
        rivals = self._rivals(usual)
        if better := [owner for owner, _ in rivals if owner.rank > self._owner.rank]:
            why = "is newer" if better[0].succeeded == self._owner.succeeded else "succeeded"
            kept = f"those of {better[0].label}, which {why}" if better[0].key else "earlier ones"
            text = f"The results of {self._owner.label} go into {self._own_folder()}"
            self._report(Notice(f"{text}, and do not displace {kept}."))
            usual, rivals = {}, {}
        for (owner, folder), files in rivals.items():
            self._move_aside(owner, folder, files)
        found = {path: self._folder if path in usual else self._own_folder() for path in parts}
        for path, part in parts.items():
            self._move_in(part, found[path], Claim(self._owner, found[path], path))
        for folder in set(found.values()):
            self._drop_records(folder)
            if isinstance(record, dict):
                self._write_record(record, folder, next(iter(parts.values())))
        return found

    def _drop_records(self, folder: str) -> None:
        """Remove this job's old record, and any whose results the user has removed."""
        for file, claim in self._index.claimed_as(folder, [_AS_RECORD]).items():
            assert claim
            results = (each for each in self._index.claimed_by(claim.owner, folder) if each != file)
            if claim.owner.key == self._owner.key or not any(map(os.path.lexists, results)):
                if self._index.is_ours(file):
                    os.unlink(file)
                self._index.forget([file])

    def _write_record(self, record: dict[str, Any], folder: str, part: str) -> None:
        """Write the job's record beside its results, which are safe even if that fails."""
        names = (f"{folder}/{record_name(label)}" for label in _numbered(self._owner.label))
        file, draft = next(name for name in names if not os.path.lexists(name)), f"{part}.json"
        try:
            if len(text := json.dumps(record, indent=2, allow_nan=False)) > _LARGEST_RECORD:
                raise ValueError("it is too large")
            Path(draft).write_text(f"{text}\n", "utf-8")
            self._move({draft: file}, Claim(self._owner, folder, _AS_RECORD))
        except (OSError, ValueError) as error:
            self._report(Notice(f"Cannot write the job's record {file}: {error}.", warning=True))

    def _users_files(self, part: str) -> list[str]:
        """Return what is in the way of this part and was not put there by us."""
        found: list[str] = []
        for name, is_folder in _walk(part):
            here = f"{self._folder}/{name}"
            if not os.path.lexists(here) or any(here.startswith(f"{each}/") for each in found):
                continue
            if _is_folder(here):
                inside = () if is_folder else (n for n, folder in _walk(here) if not folder)
                if not all(self._index.is_ours(f"{here}/{each}") for each in inside):
                    found.append(here)
            elif not self._index.is_ours(here) and (is_folder or not _same(here, f"{part}/{name}")):
                found.append(here)
        return found

    def _rivals(self, parts: Mapping[str, str]) -> dict[tuple[Owner, str], list[str]]:
        """Return the files of other jobs that have these results' places, by job and folder."""
        tops = {f"{self._folder}/{name}" for part in parts.values() for name in os.listdir(part)}
        near = {file: claim for top in tops for file, claim in self._index.under(top).items()}
        near.update(self._index.claimed_as(self._folder, list(parts)))
        rivals: dict[tuple[Owner, str], list[str]] = {}
        unknown = []
        for file, claim in near.items():
            key = claim and (claim.owner, claim.folder)
            if (claim and claim.owner.key == self._owner.key) or key in rivals:
                continue
            if (claim and claim.declared == _AS_RECORD) or not self._index.is_ours(file):
                continue
            if key:
                rivals[key] = list(filter(self._index.is_ours, self._index.claimed_by(*key)))
            else:
                unknown.append(file)
        # Copies of these very results, as from a `download` during the job, are nobody's rivals.
        if not all(self._is_coming(file, parts) for file in unknown):
            rivals[_UNKNOWN, self._folder] = unknown
        return rivals

    def _is_coming(self, file: str, parts: Mapping[str, str]) -> bool:
        name = os.path.relpath(file, self._folder)
        return any(_same(file, f"{part}/{name}") for part in parts.values())

    def _move_aside(self, owner: Owner, folder: str, files: list[str]) -> None:
        aside = self._folder_of(owner, folder)
        moves = {file: aside + file[len(folder) :] for file in files}
        self._index.note_aside(owner, folder, aside)
        self._move(moves, None)
        for parent in sorted({p for file in files for p in Path(file).parents}, reverse=True):
            if parent.is_relative_to(folder) and parent != Path(folder):
                with suppress(OSError):
                    parent.rmdir()
        whose = f"results of {owner.label}" if owner.key else "results that were there before"
        self._report(Notice(f"The {whose} have moved to {aside}."))
        if edited := list(filter(os.path.lexists, self._index.claimed_by(owner, folder))):
            text = f"You have changed {first_few(edited)}, from {owner.label}, so that stays."
            self._report(Notice(text, warning=True))

    def _move_in(self, part: str, folder: str, claim: Claim) -> None:
        moves = {}
        for name, is_folder in _walk(part):
            source, target = f"{part}/{name}", f"{folder}/{name}"
            if is_folder:
                os.makedirs(target, os.stat(source).st_mode, exist_ok=True)
            elif _is_folder(target):  # Only empty folders are left in it.
                for inner, _ in reversed([("", True), *_walk(target)]):
                    os.rmdir(f"{target}/{inner}")
            if not is_folder and (not os.path.lexists(target) or self._index.is_ours(target)):
                moves[source] = target
            elif not (is_folder or _same(source, target)):
                raise OSError(errno.EEXIST, f"{target} is in the way")
        self._move(moves, claim)

    def _move(self, moves: Mapping[str, str], claim: Claim | None) -> None:
        sums = {source: self._index.checksum(source) for source in moves}
        self._index.add(
            {moves[each]: IndexEntry("", "", sums[each], True) for each in moves}, claim
        )
        for source, target in moves.items():
            os.makedirs(os.path.dirname(target), exist_ok=True)
            blocks.move(source, target)
        signed = {
            to: IndexEntry("", signature_of(to) or "", sums[s], True) for s, to in moves.items()
        }
        self._index.add(signed, claim)
        self._index.forget(list(moves))

    def _own_folder(self) -> str:
        self._own = self._own or self._folder_of(self._owner, self._folder)
        return self._own

    def _folder_of(self, owner: Owner, folder: str) -> str:
        """Return a job's own folder. Two jobs can have one label, so the name may get a number."""
        path = next(
            path
            for path in (f"{folder}/{name}" for name in _numbered(owner.label))
            if not os.path.lexists(path) or (owner.key and self._index.owner_of(path) == owner.key)
        )
        self._index.set_owner(path, owner.key)
        return path


def _numbered(label: str) -> Iterator[str]:
    return itertools.chain([label], (f"{label}-{n}" for n in itertools.count(2)))


def _walk(root: str, name: str = "") -> Iterator[tuple[str, bool]]:
    """Yield the names under a folder, parents first, and whether each is a folder."""
    for entry in sorted(os.scandir(f"{root}/{name}"), key=lambda each: each.name):
        if not entry.name.startswith(blocks.PARTIAL):
            inner, is_folder = os.path.join(name, entry.name), entry.is_dir(follow_symlinks=False)
            yield inner, is_folder
            if is_folder:
                yield from _walk(root, inner)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _same(one: str, other: str) -> bool:
    if not os.path.lexists(other) or os.lstat(one).st_size != os.lstat(other).st_size:
        return False
    return (checksum := checksum_of(one)) != "" and checksum == checksum_of(other)
