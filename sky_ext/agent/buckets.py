"""The buckets on this node. Every job imports this, so the rest loads only when there are some."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import activity, node
from .wire import Link, Refusal

if TYPE_CHECKING:
    from .attachment import Attachment

_WRITTEN_BACK = f"{node.LASTING}/buckets.json"  # by path; holds no credentials
_PROBLEMS = f"{node.MEMORY}/bucket-problems"  # of the latest try at each
_INTERVAL = f"{node.MEMORY}/bucket-interval"
_TICK = 1.0
_MOST_TICKS = 5  # for which a mount waits for a pause in the job's writing
_RETRY_TICKS = 10


def attach(
    link: Link,
    spec: dict[str, Any],
    options: dict[str, str],
    rclone_url: str | None,
    rclone_sha256: str | None,
    **how: Any,
) -> list[str]:
    """Put one bucket in its place, and stream the count of bytes moved. Returns warnings."""
    from . import rclone, rclone_version
    from .attachment import Attachment

    activity.hold()
    bucket = Attachment(spec)
    try:
        with node.locked("buckets"):
            network = rclone.network_variables(options)
            warnings = rclone_version.choose(rclone_url, rclone_sha256, network)
            bucket.reach(options)
            warnings += _place(bucket, link, **how)
    except rclone.Unreachable as error:
        raise Refusal(f"Copying {bucket.url} failed: {error}.", error.hint) from None
    except (rclone.Failure, OSError) as error:
        hint = "Check the credentials' rights and the node's free disk space, then launch again."
        if " a directory" in str(error):
            hint = "That name is both an object and a folder in the bucket. Remove one of them."
        raise Refusal(f"Copying {bucket.url} failed: {error}.", hint) from None
    link.send(b"")
    return warnings


def attached() -> bool:
    """Whether anything on this node is written back."""
    return os.path.exists(_WRITTEN_BACK)


def flush(final: bool = True) -> list[str]:
    """Write back what has changed. Returns a sentence for each bucket that is not saved.

    A file that is open for writing is sent only if this is the `final` chance.
    """
    if not attached():
        return []
    try:
        with node.locked("buckets"):
            return list(filter(None, [_note(it, it.flush(final)) for it in written_back()]))
    except Exception as error:  # a halt must go on, and must not take this for success
        node.log_exception()
        return [f"the buckets could not be saved: {error!r}"]


def unsaving() -> list[dict[str, Any]]:
    """The mounts whose changes are not reaching their buckets. `problem` is empty for those that
    only lack their credentials, which no restart keeps."""
    found = []
    with suppress(Refusal):
        problems = node.load(_PROBLEMS) or {}
        for bucket in written_back() if attached() else ():
            waits = not os.path.exists(bucket.remote.config)
            if waits or problems.get(bucket.key):
                problem = "" if waits else problems[bucket.key]
                found.append({"path": bucket.spec["path"], "url": bucket.url, "problem": problem})
    return found


def wake() -> None:
    """After a boot that wiped the disk, link the copies that have lasted back to their paths."""
    with suppress(Refusal, OSError):
        for bucket in written_back() if attached() else ():
            bucket.make_place()


def start_write_back() -> None:
    node.start_daemon("write-back", _write_back)


def _note(bucket: Attachment, problem: str) -> str:
    if problem != (known := node.load(_PROBLEMS) or {}).get(bucket.key, ""):
        with suppress(OSError):
            node.save(_PROBLEMS, {**known, bucket.key: problem})
    return problem


def _place(
    bucket: Attachment, link: Link, source: str | None, may_mount: bool, busy: bool, interval: float
) -> list[str]:
    def progress(done: int) -> None:
        link.send(str(done).encode())

    others = _make_way(bucket, busy)
    if source:
        bucket.upload_source(source, progress)
    if bucket.spec["mode"] == "COPY":
        return bucket.copy(progress)
    node.save(_WRITTEN_BACK, [*others, bucket.spec])
    node.save(_INTERVAL, interval)
    _note(bucket, "")
    try:
        return bucket.mount_or_copy(may_mount, busy, progress)
    finally:
        start_write_back()


def _make_way(bucket: Attachment, busy: bool) -> list[dict[str, Any]]:
    """Remove what an earlier launch put at this path. Returns the specs at other paths."""
    present = written_back()
    others = [each.spec for each in present if each.path != bucket.path]
    old = next((each for each in present if each.path == bucket.path), None)
    writes_back = bucket.spec["mode"] != "COPY"
    if old and old.url == bucket.url and writes_back:
        return others
    if old and busy:
        hint = "Wait for the jobs or cancel them, or choose another path."
        raise Refusal(f"{old.path} is {old.url} for a job that has not ended.", hint)
    if old:
        old.remove()
        node.save(_WRITTEN_BACK, others)
    if writes_back:
        bucket.check_is_empty()
    return others


def written_back() -> list[Attachment]:
    from .attachment import Attachment

    specs = node.load(_WRITTEN_BACK)
    if specs is None and attached():
        raise Refusal(f"{_WRITTEN_BACK} is damaged.", "Download your files, then remove it.")
    return [Attachment(spec) for spec in specs or ()]


def _write_back() -> None:
    """A failure here is tried again next time, and reported by the flush at the job's end."""
    last = time.monotonic()
    watches: dict[str, _Watch] = {}
    while (interval := node.load(_INTERVAL)) is not None:
        time.sleep(min(_TICK, interval))
        is_due = time.monotonic() - last >= interval
        try:
            with node.locked("buckets"):
                for bucket in written_back():
                    watches.setdefault(bucket.key, _Watch()).tick(bucket, is_due)
        except Exception:
            node.log_exception()
        if is_due:
            last = time.monotonic()


class _Watch:
    """Saves a copy at each interval, and a mount also once its job has paused in writing."""

    def __init__(self) -> None:
        self.seen: dict[str, str] = {}
        self.tried: dict[str, str] = {}
        self.ticks = 0  # since there is something to send

    def tick(self, bucket: Attachment, is_due: bool) -> None:
        before, self.seen = self.seen, bucket.closed_changes() if bucket.is_mount else {}
        self.ticks = self.ticks + 1 if self.seen else 0
        if self.seen == self.tried:  # it failed, or waits for another file
            is_ready = self.ticks >= _RETRY_TICKS
        else:
            is_ready = bool(self.seen) and (self.seen == before or self.ticks >= _MOST_TICKS)
        if is_due or is_ready:
            _note(bucket, bucket.flush(final=False, patient=False, logs=is_due))
            self.tried, self.ticks = self.seen, 0
