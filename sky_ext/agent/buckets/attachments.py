"""The buckets on this node: attaching them, and writing their changes back.

An attachment is one bucket at one path. It is copied, copied and written back, or mounted.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .. import internet, links, node, processes, programs, waiting
from ..limits import activity
from ..sync import blocks
from ..takeover import old_mounts
from ..wire import Link, Refusal
from . import mirror, rclone, result_copies
from .mount import Mount
from .rclone import Failure, Progress

# It has each path's spec, and no credentials.
WRITTEN_BACK = f"{node.PERSISTENT_DIR}/buckets.json"
_PROBLEMS = f"{node.MEMORY}/bucket-problems"  # It has the problem of the latest try at each.
_INTERVAL = f"{node.MEMORY}/bucket-interval"
_TICK = 1.0
_MOST_TICKS = 5  # A mount waits this long for a pause in the job's writing.
_RETRY_TICKS = 10

_FOLDER = f"{node.PERSISTENT_DIR}/buckets"
_PERSISTENT_COPIES = f"{node.PERSISTENT_DIR}/bucket_files"
_FLUSH_TRIES = 3  # rclone retries each request as well.


def attach(
    link: Link,
    spec: dict[str, Any],
    options: dict[str, str],
    rclone_url: str | None,
    rclone_sha256: str | None,
    **how: Any,
) -> list[str]:
    """Put one bucket in its place, and stream the count of bytes moved. Return warnings."""
    activity.hold()
    bucket = Attachment(spec)
    try:
        with node.locked("buckets"):
            network = rclone.network_variables(options)
            warnings = rclone.choose_program(rclone_url, rclone_sha256, network)
            bucket.reach(options)
            warnings += _place(bucket, link, **how)
    except rclone.Unreachable as error:
        note = internet.note_on_fetch(str(error), str(error))
        raise Refusal(f"Copying {bucket.url} failed: {error}.{note}", error.hint) from None
    except (rclone.Failure, OSError) as error:
        hint = "Check the credentials' rights and the node's free disk space, then launch again."
        if " a directory" in str(error):
            hint = "That name is both an object and a folder in the bucket. Remove one of them."
        raise Refusal(f"Copying {bucket.url} failed: {error}.", hint) from None
    link.send(b"")
    return warnings


def attached() -> bool:
    """Tell whether anything on this node is written back."""
    return os.path.exists(WRITTEN_BACK)


def flush(final: bool = True) -> list[str]:
    """Write back what has changed. Return a sentence for each bucket that is not saved.

    A file that is open for writing is sent only if this is the `final` chance.
    """
    if not attached():
        return []
    try:
        with node.locked("buckets"):
            return list(filter(None, [_note(it, it.flush(final)) for it in written_back()]))
    except Exception as error:  # A halt must go on, and must not take this for success.
        node.log_exception()
        return [f"the buckets could not be saved: {error!r}"]


def unsaving() -> list[dict[str, Any]]:
    """Return the mounts whose changes are not reaching their buckets.

    `problem` is empty for those that only lack their credentials, which no restart keeps.
    """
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
    """Link the persisted copies back to their paths, after a boot that wiped the disk."""
    with suppress(Refusal, OSError):
        for bucket in written_back() if attached() else ():
            bucket.make_place()


def start_write_back() -> None:
    node.start_daemon("write-back", _write_back)


def written_back() -> list[Attachment]:
    specs = node.load(WRITTEN_BACK)
    if specs is None and attached():
        raise Refusal(f"{WRITTEN_BACK} is damaged.", "Download your files, then remove it.")
    return [Attachment(spec) for spec in specs or ()]


class _WriteBack:
    """Saves a copy at each interval, and a mount also once its job has paused in writing."""

    def __init__(self) -> None:
        self.seen: dict[str, str] = {}
        self.tried: dict[str, str] = {}
        self.ticks = 0  # They count from when there is something to send.

    def tick(self, bucket: Attachment, is_due: bool) -> None:
        before, self.seen = self.seen, bucket.closed_changes() if bucket.is_mount else {}
        self.ticks = self.ticks + 1 if self.seen else 0
        if self.seen == self.tried:  # It failed, or waits for another file.
            is_ready = self.ticks >= _RETRY_TICKS
        else:
            is_ready = bool(self.seen) and (self.seen == before or self.ticks >= _MOST_TICKS)
        if is_due or is_ready:
            _note(bucket, bucket.flush(final=False, patient=False, logs=is_due))
            self.tried, self.ticks = self.seen, 0


class Attachment:
    """One bucket at one path on this node.

    `spec` is what the launcher sent, less the credentials. Use it with the buckets locked. Call
    with the buckets locked.
    """

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.url: str = spec["url"]
        self.path = node.resolve(spec["path"])
        self.key = hashlib.sha256(os.fsencode(f"{self.url} {self.path}")).hexdigest()[:16]
        self.home = f"{_FOLDER}/{self.key}"
        self.remote = rclone.Remote(self.key, spec["location"])
        self.mount = Mount(self.path, self.remote, self.home)
        self.is_reconfigured = False
        self.version = ""  # It is set only if the URL names one object.

    @property
    def is_mount(self) -> bool:
        return os.path.isdir(self.mount.cache)

    def reach(self, options: dict[str, str]) -> None:
        """Take the credentials, and see that they work."""
        os.makedirs(self.home, exist_ok=True)
        self.is_reconfigured = self.remote.configure(options)
        self.version = self.remote.object_version()
        if self.version and self.spec["mode"] != "COPY":
            raise Refusal(f"{self.url} is one object, which cannot be mounted.", "Use mode: COPY.")
        try:
            self._find_or_create()
        except rclone.Missing:
            hint = "Check its name. A bucket that is given by `name` is made when it is missing."
            raise Refusal(f"The bucket of {self.url} does not exist.", hint) from None
        except Failure as error:
            is_refused = not isinstance(error, rclone.Unreachable)
            hint = (is_refused and self.spec["access_hint"]) or error.hint
            raise Refusal(f"{self.url} cannot be reached: {error}.", hint) from None

    def upload_source(self, folder: str, progress: Progress) -> None:
        source = mirror.Mirror(node.resolve(folder), self.remote, f"{self.home}/source.json")
        source.push(progress)

    def copy(self, progress: Progress) -> list[str]:
        """Copy the bucket to its path, and return warnings."""
        if self.version or self._is_moved_object():
            inside = f"{self.path}/{self.spec['location'].rpartition('/')[2]}"
            folder, name = os.path.split(inside if os.path.isdir(self.path) else self.path)
            programs.make_folder(folder)
            if self.version:
                self._mirror(folder).pull_object(name, self.version, progress)
            for fault in self._faults():
                self._mirror(folder).exchange(name, fault.source, fault.is_foreign, progress)
            return []
        self.make_place()
        self._mirror().pull(True, progress)
        for fault in self._faults():
            self._mirror().exchange(fault.name, fault.source, fault.is_foreign, progress)
        return [] if os.listdir(self.path) else [f"There is nothing at {self.url}."]

    def mount_or_copy(self, may_mount: bool, busy: bool, progress: Progress) -> list[str]:
        """Mount the bucket or, where that is not possible, copy it. Return warnings."""
        warnings = []
        if self.is_mount:
            return self._mount_again(busy)
        self.make_place()
        if may_mount and self.spec.get("inputs"):
            warnings.append(
                f"{self.url} is copied to the disk, and changes are written back, since another "
                "job's results could replace those that this one reads there."
            )
        elif may_mount and not os.listdir(self.path):
            try:
                self._start_mount()
                return []
            except Refusal as refusal:
                self.mount.discard()
                warnings.append(
                    f"{self.url} cannot be mounted ({refusal.args[0].rstrip('.')}), so it is "
                    "copied to the disk, and changes are written back."
                )
        warnings += filter(None, [self.flush(final=False)])
        self._mirror().pull(False, progress)
        if fault := next(self._faults(), None):
            raise result_copies.refusal(fault, self.spec["path"])
        return warnings

    def make_place(self) -> None:
        """Make the folder. Where a stop wipes the disk, make it a link into persistent storage."""
        if os.path.islink(node.PERSISTENT_DIR) and _is_free(self.path) and _on_root_disk(self.path):
            persistent = f"{_PERSISTENT_COPIES}/{self.key}"
            os.makedirs(persistent, exist_ok=True)
            with suppress(OSError):  # A login that is not root gets a plain folder below.
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                with suppress(FileNotFoundError):
                    os.rmdir(self.path)
                os.symlink(os.path.realpath(persistent), self.path)
        programs.make_folder(self.path)

    def check_is_empty(self) -> None:
        if not _is_free(self.path):
            raise Refusal(
                f"A bucket cannot be mounted at {self.path}, which is not an empty folder.",
                "Choose another path, or remove what is there.",
            )

    def flush(self, final: bool, patient: bool = True, logs: bool = True) -> str:
        """Save the changes, and return a sentence about what is not saved, if anything.

        Unless `final`, open files wait for later. One that is not `patient` is a turn of the
        write-back, which has another turn soon.
        """
        for failures in range(_FLUSH_TRIES if patient else 1):
            if failures:
                time.sleep(waiting.backoff(failures, 1, 2))
            try:
                if not os.path.exists(self.remote.config):
                    return self._unsaved_since_restart()
                if self.is_mount:
                    self._push_mount(final, patient, logs)
                else:
                    self._mirror().push(_quiet, final=final, may_wait=not patient)
                return ""
            except (Refusal, OSError) as error:
                reason = error.args[0] if isinstance(error, Refusal) else str(error)
        names = []
        with suppress(OSError):
            names = self._unsaved()
        return self._sentence(names, reason)

    def closed_changes(self) -> dict[str, str]:
        """Return what a mount could send now.

        It stays the same once the job pauses in its writing.
        """
        found = self.mount.changes().changed()
        for name in processes.being_written(self.mount.layer.files) if found else ():
            found.pop(name, None)
        return {**dict.fromkeys(self.mount.layer.deleted(), ""), **found}

    def remove(self) -> None:
        """Make way for another bucket. Only a saved copy is deleted, and nothing in the bucket."""
        if problem := self.flush(final=True):
            raise Refusal(f"{problem}.", "Launch with that bucket to save them, or remove them.")
        if self.is_mount and not self.mount.stop():
            raise Refusal(f"The mount at {self.path} is in use.", "End what uses it.")
        self._mirror().discard_saved()
        self.check_is_empty()
        if os.path.islink(self.path) and os.path.isdir(f"{_PERSISTENT_COPIES}/{self.key}"):
            os.unlink(self.path)
        self._mirror().forget()
        self.mount.discard()

    def _find_or_create(self) -> None:
        try:
            if not self.version:
                self.remote.probe()
        except rclone.Missing:
            if not self.spec["create"]:
                raise
            self.remote.create()

    def _faults(self) -> Iterator[result_copies.Fault]:
        return result_copies.faults(self.remote, self.spec.get("inputs", []))

    def _is_moved_object(self) -> bool:
        """Tell whether the URL names one file of a result, and that has moved aside."""
        whole = (each.source for each in self._faults() if each.name == ".")
        return any(source and source.object_version() for source in whole)

    def _mirror(self, folder: str | None = None) -> mirror.Mirror:
        return mirror.Mirror(folder or self.path, self.remote, f"{self.home}/manifest.json")

    def _push_mount(self, final: bool, patient: bool, logs: bool) -> None:
        mount = self.mount
        self._mount_again(busy=True)
        if patient:
            old_mounts.flush(mount, final)
            mount.wait_for_closes()
        # This comes first, so that what was written before is in the batch.
        deleted = mount.layer.deleted()
        changes = mount.changes()
        if changes.push(_quiet, final=final, may_wait=not patient, logs=logs, deleted=deleted):
            mount.layer.note_deleted(deleted)
        if logs:  # Another writer's upload may have ended.
            changes.look_at_bucket(again=True)

    def _start_mount(self) -> None:
        self.mount.start(self.spec["mode"] == "MOUNT_CACHED", self.spec["public"])

    def _mount_again(self, busy: bool) -> list[str]:
        """Mount it again after a restart, after rclone's death, or for new credentials.

        Return warnings.
        """
        is_outdated = self.is_reconfigured or not self.mount.has_overlay()
        if self.mount.is_live() and (busy or not is_outdated):
            return []
        rclone.check_can_mount()  # This comes before a working mount is ended.
        if self.mount.is_live() and not self.mount.stop():
            return []
        if not self.mount.stop(lazily=True):  # What follows would then delete from the bucket.
            raise Refusal(f"The mount at {self.path} is broken, and cannot be unmounted.")
        programs.make_folder(self.path)
        # What a job wrote while nothing was mounted goes to the bucket, and then out of the way.
        warnings = self._set_strays_aside()
        self._mirror().push(_quiet, final=True)
        self._mirror().discard_saved()
        self._start_mount()
        return warnings

    def _set_strays_aside(self) -> list[str]:
        """Rename what a job wrote while nothing was mounted, so that it replaces no object.

        Return warnings.
        """
        warnings = []
        for name, stamp in self.remote.stamps(self._mirror().changed()).items():
            if os.path.isfile(path := f"{self.path}/{name}") and rclone.stamp(path) != stamp:
                free = (
                    each for each in blocks.names_beside(name) if not self.remote.stamps([each])
                )
                os.rename(path, f"{self.path}/{(beside := next(free))}")
                warnings.append(
                    f"{path} was written while the bucket was not mounted. The bucket keeps its "
                    f"own, and the node's is saved as {beside}."
                )
        return warnings

    def _unsaved(self) -> list[str]:
        names = {*self.mount.changes().changed(), *old_mounts.unsent(self.mount)}
        return sorted(names if self.mount.is_live() else {*names, *self._mirror().changed()})

    def _unsaved_since_restart(self) -> str:
        names = self._unsaved()
        return self._sentence(names, rclone.RESTARTED) if names else ""

    def _sentence(self, names: list[str], reason: str) -> str:
        more = f" and {len(names) - 1} more are" if len(names) > 1 else " is"
        what = f"{self.path}/{names[0]}{more}" if names else f"{self.path} is"
        return f"{what} not saved to {self.url}: {reason.rstrip('.')}"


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
    node.save(WRITTEN_BACK, [*others, bucket.spec])
    node.save(_INTERVAL, interval)
    _note(bucket, "")
    try:
        return bucket.mount_or_copy(may_mount, busy, progress)
    finally:
        start_write_back()


def _make_way(bucket: Attachment, busy: bool) -> list[dict[str, Any]]:
    """Remove what an earlier launch put at this path. Return the specs at other paths."""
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
        node.save(WRITTEN_BACK, others)
    links.make_room(bucket.path)
    if writes_back:
        bucket.check_is_empty()
    return others


def _write_back() -> None:
    """Save the buckets from time to time.

    After a failure the next turn tries again, and the flush at the job's end reports it.
    """
    last = time.monotonic()
    watches: dict[str, _WriteBack] = {}
    while (interval := node.load(_INTERVAL)) is not None:
        time.sleep(min(_TICK, interval))
        is_due = time.monotonic() - last >= interval
        try:
            with node.locked("buckets"):
                for bucket in written_back():
                    watches.setdefault(bucket.key, _WriteBack()).tick(bucket, is_due)
        except Exception:
            node.log_exception()
        if is_due:
            last = time.monotonic()


def _quiet(_: int) -> None:
    """Ignore progress, since nobody follows that of a write-back."""


def _is_free(path: str) -> bool:
    return not os.path.lexists(path) or (os.path.isdir(path) and not os.listdir(path))


def _on_root_disk(path: str) -> bool:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.stat(path).st_dev == os.stat("/").st_dev
