"""Hands a job's outcome and log to the launcher, and holds a halt back until it has them."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from .. import node
from ..wire import CHUNK, Link
from . import log_times, logs, records
from .log_times import Timed

STAGED = f"{node.PERSISTENT_DIR}/results"  # results.py keeps a folder here for each job.
# Jobs whose results are not safe yet. It lasts, so that no later autodown takes them either.
UNCOLLECTED = f"{records.FOLDER}/uncollected"
# Each job's file is touched when a launcher asks for its outcome.
_AWAITED = f"{node.MEMORY}/awaited"
_FETCHING = f"{node.MEMORY}/fetching"
_LISTENING_SECONDS = 60  # A launcher that has not asked for this long is away.
_OUTCOME_SECONDS = 10
_LONGEST_FETCH = 3600

is_passive = False  # This process serves a collector, whose downloads are not activity.


def expect(job_id: int, spec: dict[str, Any]) -> None:
    if spec["local_results"] or spec["bucket_results"]:
        os.makedirs(UNCOLLECTED, exist_ok=True)
        left = {"local": spec["local_results"], "buckets": spec["bucket_results"]}
        node.save(f"{UNCOLLECTED}/{job_id}", left)
    if spec["awaited"]:
        _touch(f"{_AWAITED}/{job_id}")


def by_keys(keys: list[str]) -> dict[str, Any]:
    """Return the jobs that these keys of a submit have made."""
    found = {}
    for key in keys:
        if job_id := node.load(f"{records.KEYS}/{key}"):
            _touch(f"{_AWAITED}/{job_id}")
            job, left = records.get(job_id), node.load(f"{UNCOLLECTED}/{job_id}") or {}
            unsaved = bool(left.get("buckets"))
            found[key] = {**job, "log_size": _log_size(job_id), "unsaved": unsaved}
    return found


def note_secrets(job_id: int, spec: dict[str, Any]) -> None:
    """Record where the secrets are in a job's log, since they are forgotten when it ends."""
    if spec.get("secret_names"):
        with suppress(OSError):
            node.save(_spans_path(job_id), _secrets(spec).spans(records.log_path(job_id)))


def copy_log(link: Link, job_id: int, offset: int, most: int) -> int:
    """Stream the log from `offset`, or only its last `most` bytes. Return where that ended."""
    job, spec = records.get(job_id), node.load(records.spec_path(job_id))
    spans, size = node.load(_spans_path(job_id)), _log_size(job_id)
    secrets = _secrets(spec) if spec and "secret_names" in spec else None
    can_mask = secrets or spans is not None or not job["has_secrets"]
    if can_mask and offset < size:
        with open(records.log_path(job_id), "rb") as file:
            if size - offset > most:
                skipped = file.seek(size - most) + len(file.readline(most // 2)) - offset
                offset += skipped
                note = b"\nsky-ext: %d bytes of the log are not in this copy\n" % skipped
                link.send(Timed(note, log_times.read(file.name, offset, 1)).pack())
            while offset < size:
                file.seek(offset)
                data = file.read(min(16 * CHUNK, size - offset))
                piece = Timed(data, log_times.read(file.name, offset, len(data)))
                if secrets:
                    text, taken = secrets.mask_timed(piece, final=False)
                else:
                    here = [(start - offset, end - offset) for start, end in spans or ()]
                    text, taken = logs.hide(piece, here, len(data))
                if not taken:
                    break
                link.send(text.pack())
                offset += taken
    link.send(b"")
    return offset


def stay_passive() -> None:
    global is_passive
    is_passive = True


def note_fetch() -> None:
    _touch(_FETCHING)


def note_failed_fetch() -> None:
    """Keep a fetch that fails from holding a halt back, however much each try moves."""
    node.remove(_FETCHING)


def collected(job_id: int) -> None:
    """Record that the launcher has the job's outcome, log and local results."""
    with _changing(job_id) as left:
        left["local"] = []
    node.remove(f"{_AWAITED}/{job_id}")


def uploaded(job_id: int, url: str) -> None:
    with _changing(job_id) as left:
        left["buckets"] = [place for place in left["buckets"] if place["url"] != url]


def forget(job_id: int) -> None:
    """Expect nothing of a job that will never run."""
    with _changing(job_id) as left:
        left.update(local=[], buckets=[])
    node.remove(f"{_AWAITED}/{job_id}")


def protect_disk(job_id: int) -> None:
    """Keep limits from deleting the disk, since the job's work may not be where it declared."""
    with _changing(job_id) as left:
        left["misplaced"] = True


def uncollected() -> dict[int, dict[str, Any]]:
    found = {job_id: node.load(f"{UNCOLLECTED}/{job_id}") for job_id in numbered(UNCOLLECTED)}
    return {job_id: left for job_id, left in found.items() if left}


def was_delivered(job_id: int) -> bool:
    return os.path.exists(_done_path(job_id))


def holds_results() -> bool:
    return bool(numbered(UNCOLLECTED) or numbered(STAGED))


def staging(job_id: int) -> AbstractContextManager[object]:
    """Hold this lock to change a job's staged results."""
    return node.locked(f"results-{job_id}")


def numbered(folder: str) -> list[int]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [int(name) for name in names if name.isdigit()]


def wait(patience: float, may_take_long: bool) -> bool:
    """Hold a halt back for the launcher, and return whether all declared results are safe.

    With `may_take_long`, the patience counts from the last sign of a fetch that is under way.
    """
    began = last_sign = time.monotonic()
    stamp = _changed(_FETCHING)
    listening = [
        path
        for path in (f"{_AWAITED}/{name}" for name in numbered(_AWAITED))
        if time.time() - _changed(path) < _LISTENING_SECONDS
    ]
    while (now := time.monotonic()) - began < _LONGEST_FETCH and os.path.exists(records.HALTING):
        if may_take_long and stamp != (stamp := _changed(_FETCHING)):
            last_sign = now if stamp else began
        awaited = now - began < min(_OUTCOME_SECONDS, patience) and any(map(_changed, listening))
        to_fetch = any(left["local"] for left in uncollected().values())
        if not (awaited or (to_fetch and now - last_sign < patience)):
            break
        time.sleep(0.1)
    return not numbered(UNCOLLECTED)


@contextmanager
def _changing(job_id: int) -> Iterator[dict[str, Any]]:
    """Change what a job has left to do. Its staged results go once they are all safe."""
    path = f"{UNCOLLECTED}/{job_id}"
    with node.locked("results"):
        yield (left := node.load(path) or {"local": [], "buckets": []})
        if any(left.values()):
            os.makedirs(UNCOLLECTED, exist_ok=True)
            node.save(path, left)
        else:
            node.remove(path)
    if not (left["local"] or left["buckets"]) and os.path.isdir(f"{STAGED}/{job_id}"):
        with staging(job_id):
            _touch(_done_path(job_id))
            shutil.rmtree(f"{STAGED}/{job_id}", ignore_errors=True)


def _secrets(spec: dict[str, Any]) -> logs.Secrets:
    return logs.Secrets(spec["env"][name] for name in spec["secret_names"])


def _done_path(job_id: int) -> str:
    return f"{records.FOLDER}/{job_id}.handed-over"


def _spans_path(job_id: int) -> str:
    return f"{records.FOLDER}/{job_id}.secret-spans"


def _log_size(job_id: int) -> int:
    path = records.log_path(job_id)
    return os.path.getsize(path) if os.path.exists(path) else 0


def _changed(path: str) -> float:
    with suppress(OSError):
        return os.stat(path).st_mtime
    return 0.0


def _touch(path: str) -> None:
    with suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        node.write(path, "")
