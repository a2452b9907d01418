"""A real mount of a bucket. Writes go to a cache on the disk, from which rclone uploads them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from contextlib import suppress

from . import mirror, node, rclone, rclone_version, tools
from .wire import Refusal

_MOUNT_SECONDS = 60
_SLOWEST_UPLOAD = 1 << 20  # bytes a second, below which we stop waiting and send it ourselves


class Mount:
    def __init__(self, path: str, remote: rclone.Remote, cache: str) -> None:
        self.path, self.remote, self.cache = path, remote, cache
        self.log = f"{remote.config}.log"

    def is_live(self) -> bool:
        with suppress(OSError):  # the mount of an rclone that has died answers with an error
            os.statvfs(self.path)
            return self._is_mounted()
        return False

    def start(self, cache_reads: bool, read_only: bool) -> None:
        """rclone takes up the uploads that it finds unfinished in the cache."""
        if not os.path.exists("/dev/fuse"):
            raise Refusal("there is no /dev/fuse")
        rclone_version.check_can_mount()
        tools.ensure("fusermount3")
        os.makedirs(self.cache, exist_ok=True)
        flags = [
            f"--vfs-cache-mode={'full' if cache_reads else 'writes'}",
            f"--cache-dir={self.cache}",
            f"--vfs-cache-max-size={shutil.disk_usage(self.cache).free >> 11}k",
            *("--vfs-write-back=1s", "--dir-cache-time=10s", "--file-perms=0777"),
            *("--use-server-modtime", "--log-level=ERROR"),
            *(["--read-only"] if read_only else []),
            *(["--allow-other"] if _may_share() else []),
        ]
        self.stop(lazily=True)
        node.write(self.log, "")
        with open(self.log, "ab") as log:
            process = subprocess.Popen(
                self.remote.command("mount", *flags, self.remote.root, self.path),
                cwd="/",
                env=rclone.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + _MOUNT_SECONDS
        while not self.is_live():
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                raise Refusal(rclone.last_reason(self._errors()) or "rclone did not mount it")
            time.sleep(0.05)

    def stop(self, lazily: bool = False) -> bool:
        """False if it is in use, and so still mounted."""
        program = tools.find("fusermount") or tools.ensure("fusermount3")
        if self._is_mounted():
            subprocess.run([program, "-uz" if lazily else "-u", self.path], capture_output=True)
        return not self._is_mounted()

    def pending(self) -> dict[str, int]:
        """The sizes of the files that are written but not uploaded. Needs no running rclone."""
        notes = f"{self.cache}/vfsMeta/bucket/{self.remote.location}"
        found = {}
        for name in mirror.files_in(notes):
            # rclone writes its notes in place, so one that cannot be read is being written.
            note = node.load(f"{notes}/{name}") or {"Dirty": os.path.exists(f"{notes}/{name}")}
            if note["Dirty"]:
                found[name] = note.get("Size", 0)
        return found

    def wait(self) -> None:
        """Until rclone has uploaded the closed files, or has trouble with that."""
        deadline = time.monotonic() + 60 + sum(self.pending().values()) / _SLOWEST_UPLOAD
        while self.is_live() and time.monotonic() < deadline:
            if not self.pending().keys() - mirror.being_written(self.path):
                os.truncate(self.log, 0)
                return
            if b"failed to upload" in self._errors():
                return
            time.sleep(0.2)

    def _is_mounted(self) -> bool:
        path = os.fsencode(os.path.realpath(self.path))
        escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % ord(match[0]), path)
        with open("/proc/mounts", "rb") as file:
            return b" %b fuse.rclone " % escaped in file.read()

    def _errors(self) -> bytes:
        with open(self.log, "rb") as file:
            return file.read()


def _may_share() -> bool:
    """Whether a mount can be open to other users, as `sudo` and `docker run -v` need."""
    if os.getuid() == 0:
        return True
    if node.settings().get("own") or not (sudo := tools.find("sudo")):
        return False  # the user's own machine may have other people on it
    allow = 'grep -qsx "$0" "$1" || printf "\\n%s\\n" "$0" >>"$1"'
    command = [sudo, "-n", "sh", "-c", allow, "user_allow_other", "/etc/fuse.conf"]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
