"""Saves the writes to a mount of protocol 1, which rclone took into a cache of its own.

Such a mount stays while a job uses it, and its cache outlasts a restart.
"""

from __future__ import annotations

import os
import time

from .. import filesystem, node, processes
from ..buckets.mount import Mount

_SLOWEST_UPLOAD = 1 << 20  # Below this many bytes a second, we send the files ourselves.


def unsent(mount: Mount) -> dict[str, int]:
    """Return the sizes of the files that rclone has cached and not uploaded. It need not run."""
    notes = f"{mount.cache}/vfsMeta/bucket/{mount.remote.location}"
    found = {}
    for name in filesystem.files_in(notes):
        # rclone writes its notes in place, so one that cannot be read is being written.
        note = node.load(f"{notes}/{name}") or {"Dirty": os.path.exists(f"{notes}/{name}")}
        if note["Dirty"]:
            found[name] = note.get("Size", 0)
    return found


def flush(mount: Mount, final: bool) -> None:
    """Send the cached files, since rclone may wait for minutes before it tries again."""
    if not unsent(mount):
        return
    _wait_for_rclone(mount)
    open_now = {} if final else processes.being_written(mount.path)
    names = unsent(mount).keys() - open_now.keys()
    names = {name for name in names if os.path.isfile(f"{mount.path}/{name}")}
    # Reading a file through rclone's mount moves its time, which looks like a write.
    mount.remote.upload(mount.path, names, lambda _: None, as_they_are=True)


def _wait_for_rclone(mount: Mount) -> None:
    """Wait until rclone has uploaded the closed files, or has trouble with that."""
    deadline = time.monotonic() + 60 + sum(unsent(mount).values()) / _SLOWEST_UPLOAD
    while mount.is_live() and time.monotonic() < deadline:
        if not unsent(mount).keys() - processes.being_written(mount.path):
            os.truncate(mount.log, 0)
            return
        if b"failed to upload" in mount.errors():
            return
        time.sleep(0.2)
