"""Sends a job's staged results to a bucket, where they never overwrite or mix with another's.

A ledger beside the results says whose they are. The foremost job has the documented paths, and each
of the others a folder named for it. One machine at a time decides that, under a lock in the bucket.
Every step is safe to repeat, and nothing is deleted before the store is seen to hold its copy.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..jobs import outcomes
from ..sync import blocks
from ..wire import Refusal
from . import journal, rclone
from .rclone import OURS, Failure, Remote, Unreachable

_VERSION = 1
_RECORDS = f"{OURS}/results"
_LEDGER = "ledger.json"
_UNKNOWN = "earlier"  # This labels what no job in the ledger has put there.

_BEAT_SECONDS = 5.0
_SURE_SECONDS = 30.0  # A holder goes on for this long after its last beat.
_LOST_SECONDS = 45.0  # After this long, the others take it for lost.
_POLL_SECONDS = 0.5


class Sent(NamedTuple):
    remarks: list[str]
    folder: str  # The results are in this folder of the place, or with "" in the place itself.
    moved: list[dict[str, Any]]  # Each is a managed `job` whose `entries` are now in a `folder`.


def reach(
    place: dict[str, str], options: dict[str, str], rclone_url: str, rclone_sha256: str
) -> list[str]:
    """Take the credentials, before the job spends anything. Return warnings."""
    warnings = rclone.choose_program(rclone_url, rclone_sha256, rclone.network_variables(options))
    remote = _remote(place)
    remote.configure(options)
    try:
        remote.probe_or_create()
    except Failure as error:
        raise Refusal(f"Results cannot go to {place['url']}: {error}.", error.hint) from None
    return warnings


def upload(place: dict[str, str], folders: list[str], owner: dict[str, Any]) -> Sent:
    """Send trees that are laid out as the destination must have them."""
    files = {name: folder for folder in folders for name in _files_in(folder)}
    if not files:
        return Sent([], "", [])
    remote = _remote(place)
    with BucketLock(remote.at(f"{_RECORDS}/locks"), owner["key"], outcomes.note_fetch) as lock:
        return _Destination(remote, place["url"], lock).receive(files, owner)


def read_ledger(remote: Remote, url: str) -> dict[str, Any]:
    """Return the ledger of a place of results. `_Destination` describes its jobs."""
    ledger = remote.at(_RECORDS).read_all().get(_LEDGER, {"version": _VERSION, "jobs": {}})
    journal.check_version(ledger, _VERSION, f"{url}/{_RECORDS}/{_LEDGER}")
    return dict(ledger)


def record_name(label: str) -> str:
    """Return the file, in a folder of results, that tells of the job which made them."""
    return f"{OURS}/{label}.json"


class _Destination:
    """The place of results in a bucket, with its ledger.

    A job in the ledger has its `entries`, the top-level names of its results. They are at the
    documented paths if it `is_current`, and else in its `folder`. A managed job also has a
    `record`, which is the name of the file beside them that tells of it, and the `stage` of its
    pipeline that made them.
    """

    def __init__(self, remote: Remote, url: str, lock: BucketLock) -> None:
        self.remote, self.url, self.lock = remote, url, lock
        self.ledger = read_ledger(remote, url)
        self.jobs: dict[str, dict[str, Any]] = self.ledger["jobs"]
        self.top = remote.entries()
        self.remarks: list[str] = []
        self.moved: list[dict[str, Any]] = []

    def receive(self, files: dict[str, str], owner: dict[str, Any]) -> Sent:
        entries = {name.partition("/")[0] for name in files}
        is_retry = owner["key"] in self.jobs
        new = _new_job(owner["label"], owner["succeeded"], owner["ended"])
        job = self.jobs.setdefault(owner["key"], new)
        if job["is_current"] or not job["folder"]:
            self._place(job, files, entries)
        job["entries"] = sorted({*job["entries"], *entries})
        self._drop_records()
        if record := owner.get("record"):
            job.setdefault("record", self._free_record_name(job["label"]))
            job.update(job=[record["job"], record["submitted"]], has_top_record=job["is_current"])
            job["stage"] = owner.get("stage", 0)
        self._save()
        target = self.remote if job["is_current"] else self.remote.at(job["folder"])
        held = target.stamps(files) if is_retry else {}
        for folder in sorted(set(files.values())):
            names = [name for name in files if files[name] == folder]
            names = [it for it in names if held.get(it) != rclone.stamp(f"{folder}/{it}")]
            target.upload(folder, names, self.lock.check)
        if record:
            target.write(job["record"], record)
        return Sent(self.remarks, "" if job["is_current"] else job["folder"], self.moved)

    def _free_record_name(self, label: str) -> str:
        taken = {each["record"] for each in self.jobs.values() if each.get("has_top_record")}
        labels = (label, *(f"{label}-{n}" for n in range(2, len(taken) + 3)))
        return next(name for name in map(record_name, labels) if name not in taken)

    def _drop_records(self) -> None:
        """Take away the records of the jobs whose results no longer have the documented paths."""
        for other in self.jobs.values():
            if other.get("has_top_record") and not other["is_current"]:
                if not self._delete([other["record"]]):
                    self.remote.write(other["record"], {"version": 1, "moved_to": other["folder"]})
                other["has_top_record"] = False

    def _place(self, job: dict[str, Any], files: Collection[str], entries: set[str]) -> None:
        """Give the job the documented paths, or else a folder of its own."""
        others = self._in_the_way(job, entries)
        if ahead := [other for other in others if _rank(other) > _rank(job)]:
            why = "ended later" if job["succeeded"] == ahead[0]["succeeded"] else "succeeded"
            reason = f"{self.url} has those of {ahead[0]['label']}, which {why}"
            if ahead[0]["label"] == _UNKNOWN:
                reason = f"the job failed, and {self.url} has earlier files of those names"
        elif all(self._make_way(other, files, entries) for other in others):
            job["is_current"] = True
            return
        else:
            reason = f"the key may not move the earlier ones at {self.url}"
        if job["is_current"]:  # An earlier try sent other paths, which stay where they are.
            self.jobs[os.urandom(8).hex()] = dict(job)
            job.update(_new_job(job["label"], job["succeeded"], job["ended"]))
        self._name_folder(job, entries)
        self.remarks.append(f"the results are in {self.url}/{job['folder']}, since {reason}")

    def _in_the_way(self, job: dict[str, Any], entries: set[str]) -> list[dict[str, Any]]:
        current = [other for other in self.jobs.values() if other["is_current"]]
        explained = {entry for other in current for entry in other["entries"]}
        if unknown := (entries & self.top.keys()) - explained:
            stranger = {**_new_job(_UNKNOWN, True, 0), "entries": sorted(unknown)}
            current.append({**stranger, "is_current": True})
            self.jobs[os.urandom(8).hex()] = current[-1]
        found = []
        for other in current:
            if other is not job and entries & set(other["entries"]):
                # It may have been deleted since, or never have arrived.
                other["is_current"] = bool(self.top.keys() & other["entries"])
                if other["is_current"]:
                    found.append(other)
        return found

    def _make_way(self, other: dict[str, Any], files: Collection[str], entries: set[str]) -> bool:
        """Move a job's results to its folder. False if the key may not, and they stay."""
        sizes = self._objects(other["entries"])
        # Where nothing can be deleted, only a file of the same name takes an old one's place.
        if not (sizes.keys() <= set(files) or self._may_delete()):
            return False
        if not other["folder"]:
            self._name_folder(other, entries)
            self._save()
        folder = self.remote.at(other["folder"])
        record = [other["record"]] if other.get("has_top_record") else []
        self.remote.copy_to(folder, [*sizes, *record], self.lock.check)
        if not sizes.items() <= folder.sizes().items():
            return False
        if not (self._delete(sizes) or sizes.keys() <= set(files)):
            return False
        other["is_current"] = False
        if "job" in other:
            self.moved.append({key: other[key] for key in ("job", "folder", "entries")})
        whose = "earlier files" if other["label"] == _UNKNOWN else f"results of {other['label']}"
        self.remarks.append(f"the {whose} at {self.url} moved to {self.url}/{other['folder']}")
        return True

    def _objects(self, entries: Collection[str]) -> dict[str, int]:
        found = {}
        for entry in self.top.keys() & entries:
            if (size := self.top[entry]) is not None:
                found[entry] = size
            else:
                below = self.remote.at(entry).sizes()
                found.update({f"{entry}/{name}": size for name, size in below.items()})
        return found

    def _name_folder(self, job: dict[str, Any], entries: set[str]) -> None:
        """Give the job a folder with an unused name.

        Two clusters of one name give their jobs the same labels.
        """
        taken = {*self.top, *entries}
        for other in self.jobs.values():
            taken.update([other["folder"], *other["entries"]])
        names = (job["label"], *(f"{job['label']}-{n}" for n in range(2, len(taken) + 3)))
        job["folder"] = next(name for name in names if name not in taken)

    def _may_delete(self) -> bool:
        self.remote.write(f"{_RECORDS}/probe", {})
        return self._delete([f"{_RECORDS}/probe"])

    def _delete(self, names: Collection[str]) -> bool:
        self.lock.check()
        try:
            self.remote.delete(names)
        except Unreachable:
            raise
        except Failure:
            self._save()  # This raises if the store refuses everything, and so may yet relent.
            return False
        return True

    def _save(self) -> None:
        self.lock.check()
        self.remote.write(f"{_RECORDS}/{_LEDGER}", self.ledger)


class BucketLock:
    """A lock among machines that share nothing but a bucket.

    Not every store has conditional writes, but each lists what was just written. So a machine
    raises a flag, and has the lock if it then sees no other. Of two that see each other, the one
    with the later name steps back. A flag that has stopped changing is a lost machine's, so no
    clocks are compared.

    `holder` takes over a flag that it left before. `alive` is called while all is well.
    """

    def __init__(self, folder: Remote, holder: str, alive: Callable[[], None]) -> None:
        self._folder, self._alive = folder, alive
        self._name = f"{hashlib.sha256(holder.encode()).hexdigest()[:16]}.json"
        # This has when each beat of another holder was first seen.
        self._seen: dict[tuple[str, str], float] = {}
        self._lost: list[str] = []
        self._beaten = 0.0
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> BucketLock:
        self._beat()
        while others := self._others():
            if min(others) < self._name:
                self._lower(self._name)
                while any(name < self._name for name in self._others()):
                    time.sleep(_POLL_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)
            self._beat()
        for name in self._lost:
            self._lower(name)
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._beating.join()
        with suppress(Failure):  # It lapses by itself.
            self._lower(self._name)

    def check(self, _: int = 0) -> None:
        """Raise if another may soon take the lock. It also serves as a copy's `Progress`."""
        if time.monotonic() - self._beaten > _SURE_SECONDS:
            raise Failure(f"the store took no write in {_SURE_SECONDS:.0f} s")
        self._alive()

    def _beat(self) -> None:
        began = time.monotonic()
        self._folder.write(self._name, {"version": 1, "beat": os.urandom(8).hex()})
        # A beat that comes too late does not bring the lock back.
        if not self._beating.is_alive() or time.monotonic() - self._beaten < _LOST_SECONDS:
            self._beaten = began

    def _keep_beating(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(Failure):
                self._beat()

    def _lower(self, name: str) -> None:
        try:
            self._folder.delete([name])
        except Failure:  # The key may not delete.
            self._folder.write(name, {"version": 1, "beat": ""})

    def _others(self) -> list[str]:
        self._alive()
        asked, flags = time.monotonic(), self._folder.read_all()
        ages = {
            name: asked - self._seen.setdefault((name, flag["beat"]), time.monotonic())
            for name, flag in flags.items()
            if name != self._name and isinstance(flag, dict) and flag.get("beat")
        }
        self._lost = [name for name, age in ages.items() if age > _LOST_SECONDS]
        return [name for name in ages if name not in self._lost]


def _new_job(label: str, succeeded: bool, ended: float) -> dict[str, Any]:
    state = {"folder": "", "is_current": False, "entries": []}
    return {"label": label, "succeeded": succeeded, "ended": ended, **state}


def _rank(job: dict[str, Any]) -> tuple[bool, float]:
    return job["succeeded"], job["ended"]


def _files_in(folder: str, name: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """List the files in a folder.

    Links are followed, except one that leads back to a folder that holds it.
    """
    path = os.path.join(folder, name)
    if os.path.isfile(path):
        yield name
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in above:
        for entry in os.listdir(path):
            yield from _files_in(folder, os.path.join(name, entry), (*above, real))


def _remote(place: dict[str, str]) -> Remote:
    return Remote(f"results-{blocks.key(place['url'])[:16]}", place["location"])
