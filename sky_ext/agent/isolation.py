"""A job's own copy of the workdir, which later syncs and other jobs leave alone."""

from __future__ import annotations

import glob
import os
import shutil

from . import node

_LARGEST_COPY = 8 << 20
_MOST_COPIED = 256 << 20
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


def isolate(folder: str, left_out: list[str]) -> None:
    """Small files are copied, large ones hard-linked, and environments and mounts shared.

    `left_out` are the job's results, which must start empty. Safe to repeat.
    """
    if os.path.isdir(target := node.resolve(folder)):
        return
    source, draft = os.path.realpath(node.WORKDIR), f"{target}.part"
    patterns = (os.path.join(glob.escape(source), path) for path in left_out)
    skipped = {path for each in patterns for path in glob.glob(each, recursive=True)}
    shutil.rmtree(draft, ignore_errors=True)
    os.makedirs(draft)
    room = _MOST_COPIED
    for parent, folders, files in os.walk(source):
        names, folders[:] = [*folders, *files], []
        for name in names:
            if (path := f"{parent}/{name}") in skipped:
                continue
            copy = draft + path[len(source) :]
            if os.path.islink(path):
                os.symlink(os.readlink(path), copy)
            elif os.path.isfile(path):
                room -= _place(path, copy, min(room, _LARGEST_COPY))
            elif not os.path.isdir(path) or _is_shared(path):
                os.symlink(path, copy)
            else:
                os.mkdir(copy)
                folders.append(name)
    os.rename(draft, target)


def _place(path: str, copy: str, room: int) -> int:
    """Returns the bytes that it copied. A sync replaces files whole, so a link stays as it is."""
    if (size := os.path.getsize(path)) <= room:
        shutil.copy2(path, copy)
        return size
    try:
        os.link(path, copy)
    except OSError:  # some volumes have no hard links
        shutil.copy2(path, copy)
    return 0


def _is_shared(path: str) -> bool:
    marked = any(os.path.exists(f"{path}/{mark}") for mark in _ENVIRONMENTS)
    return marked or os.path.ismount(path) or path.endswith(("/node_modules", "/.git/objects"))
