"""One bucket at one path on this node: copied, copied and written back, or mounted."""

from __future__ import annotations

import hashlib
import os
import shutil
import time
from contextlib import suppress
from typing import Any

from . import mirror, node, rclone, rclone_version, shell
from .fuse import Mount
from .rclone import Failure, Progress
from .wire import Refusal

FOLDER = f"{node.LASTING}/buckets"
_KEPT_COPIES = f"{node.LASTING}/bucket_files"
_PAUSES = (1, 2)  # between the tries of a flush; rclone retries each request as well
_ACCESS_HINT = "Check the bucket's name, the endpoint and the credentials in the task's secrets."


class Attachment:
    """`spec` is what the launcher sent, less the credentials. Call with the buckets locked."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.url: str = spec["url"]
        self.path = node.resolve(spec["path"])
        self.key = hashlib.sha256(os.fsencode(f"{self.url} {self.path}")).hexdigest()[:16]
        self.home = f"{FOLDER}/{self.key}"
        self.remote = rclone.Remote(self.key, spec["location"])
        self.mount = Mount(self.path, self.remote, f"{self.home}/cache")
        self.is_reconfigured = False
        self.version = ""  # of the one object that the URL names, if it does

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
            hint = self.spec["access_hint"] or _ACCESS_HINT
            raise Refusal(f"{self.url} cannot be reached: {error}.", hint) from None

    def upload_source(self, folder: str, progress: Progress) -> None:
        source = mirror.Mirror(node.resolve(folder), self.remote, f"{self.home}/source.json")
        if changed := source.changed():
            source.push(changed, False, progress)

    def copy(self, progress: Progress) -> list[str]:
        """Returns warnings."""
        if self.version:
            inside = f"{self.path}/{self.spec['location'].rpartition('/')[2]}"
            folder, name = os.path.split(inside if os.path.isdir(self.path) else self.path)
            shell.make_folder(folder)
            self._mirror(folder).pull_object(name, self.version, progress)
            return []
        self.make_place()
        self._mirror().pull(True, progress)
        return [] if os.listdir(self.path) else [f"There is nothing at {self.url}."]

    def mount_or_copy(self, may_mount: bool, busy: bool, progress: Progress) -> list[str]:
        """Returns warnings."""
        warnings = []
        if self.is_mount:
            self._mount_again(busy)
            return []
        self.make_place()
        if may_mount and not os.listdir(self.path):
            try:
                self._start_mount()
                return []
            except Refusal as refusal:
                shutil.rmtree(self.mount.cache, ignore_errors=True)
                warnings.append(
                    f"{self.url} cannot be mounted ({refusal.args[0].rstrip('.')}), so it is "
                    "copied to the disk, and changes are written back."
                )
        warnings += filter(None, [self.flush(final=False)])
        self._mirror().pull(False, progress)
        return warnings

    def make_place(self) -> None:
        """Where a stop wipes the disk, the path becomes a link into the storage that lasts."""
        if os.path.islink(node.LASTING) and _is_free(self.path) and _on_root_disk(self.path):
            kept = f"{_KEPT_COPIES}/{self.key}"
            os.makedirs(kept, exist_ok=True)
            with suppress(OSError):  # a login that is not root gets a plain folder below
                os.makedirs(os.path.dirname(self.path), exist_ok=True)
                with suppress(FileNotFoundError):
                    os.rmdir(self.path)
                os.symlink(os.path.realpath(kept), self.path)
        shell.make_folder(self.path)

    def check_is_empty(self) -> None:
        if not _is_free(self.path):
            raise Refusal(
                f"A bucket cannot be mounted at {self.path}, which is not an empty folder.",
                "Choose another path, or remove what is there.",
            )

    def flush(self, final: bool, patient: bool = True) -> str:
        """Says what is not saved, if anything. Unless `final`, open files wait for later."""
        unsaved: dict[str, str] = {}
        for pause in (*(_PAUSES if patient else ()), None):
            try:
                if not os.path.exists(self.remote.config):
                    return self._unsaved_since_restart()
                if unsaved := self._changed(final):
                    # Reading a file through a mount moves its time, which looks like a write.
                    self._mirror().push(unsaved, final or self.is_mount, lambda _: None)
                return ""
            except (Refusal, OSError) as error:
                reason = error.args[0] if isinstance(error, Refusal) else str(error)
            if pause:
                time.sleep(pause)
        with suppress(OSError):
            unsaved = self._mirror().changed(unsaved)
        return self._sentence(sorted(unsaved), reason)

    def remove(self) -> None:
        """Make way for another bucket. Only a saved copy is deleted, and nothing in the bucket."""
        if problem := self.flush(final=True):
            raise Refusal(f"{problem}.", "Launch with that bucket to save them, or remove them.")
        if self.is_mount and not self.mount.stop():
            raise Refusal(f"The mount at {self.path} is in use.", "End what uses it.")
        self._mirror().discard_saved()
        self.check_is_empty()
        if os.path.islink(self.path) and os.path.isdir(f"{_KEPT_COPIES}/{self.key}"):
            os.unlink(self.path)
        node.remove(f"{self.home}/manifest.json")
        shutil.rmtree(self.mount.cache, ignore_errors=True)

    def _find_or_create(self) -> None:
        try:
            if not self.version:
                self.remote.probe()
        except rclone.Missing:
            if not self.spec["create"]:
                raise
            self.remote.create()

    def _mirror(self, folder: str | None = None) -> mirror.Mirror:
        return mirror.Mirror(folder or self.path, self.remote, f"{self.home}/manifest.json")

    def _changed(self, final: bool) -> dict[str, str]:
        among = None
        if self.is_mount:
            self._mount_again(busy=True)
            self.mount.wait()
            among = self.mount.pending()  # rclone may wait minutes to try these again
        changed = self._mirror().changed(among)
        # Half a checkpoint must not replace the whole one in the bucket.
        open_now = mirror.being_written(self.path) if changed and not final else ()
        return {name: form for name, form in changed.items() if name not in open_now}

    def _start_mount(self) -> None:
        self.mount.start(self.spec["mode"] == "MOUNT_CACHED", self.spec["public"])

    def _mount_again(self, busy: bool) -> None:
        """After a restart, after rclone's death, or for new credentials."""
        if self.mount.is_live() and (busy or not self.is_reconfigured):
            return
        rclone_version.check_can_mount()  # before a mount that an earlier release made is ended
        if self.mount.is_live() and not self.mount.stop():
            return
        if not self.mount.stop(lazily=True):  # what follows would then delete from the bucket
            raise Refusal(f"The mount at {self.path} is broken, and cannot be unmounted.")
        shell.make_folder(self.path)
        # What a job wrote while nothing was mounted goes to the bucket, and then out of the way.
        if strays := self._mirror().changed():
            self._mirror().push(strays, True, lambda _: None)
        self._mirror().discard_saved()
        self._start_mount()

    def _unsaved_since_restart(self) -> str:
        names = sorted({*self._mirror().changed(), *self.mount.pending()})
        reason = "the node has restarted, and credentials do not outlast that"
        return self._sentence(names, reason) if names else ""

    def _sentence(self, names: list[str], reason: str) -> str:
        more = f" and {len(names) - 1} more are" if len(names) > 1 else " is"
        what = f"{self.path}/{names[0]}{more}" if names else f"{self.path} is"
        return f"{what} not saved to {self.url}: {reason.rstrip('.')}"


def _is_free(path: str) -> bool:
    return not os.path.lexists(path) or (os.path.isdir(path) and not os.listdir(path))


def _on_root_disk(path: str) -> bool:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return os.stat(path).st_dev == os.stat("/").st_dev
