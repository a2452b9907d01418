"""Names the version of the code in a workdir, so that two runs can be told apart."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sky_ext.agent.sync import signatures
from sky_ext.agent.sync.manifest import is_gits
from sky_ext.remote import git_files, listing
from sky_ext.task.spec import GitSource

_LARGEST_READ = 8 << 20
_MOST_READ = 64 << 20  # A digest reads no more than this, smallest files first.


def of(workdir: Path | GitSource | None, copy: Path | GitSource | None = None) -> str | None:
    """Return the version of a workdir or, if given, of its `copy` in a snapshot.

    It is a git source's ref, `COMMIT`, `COMMIT+dirty.DIGEST`, or `files.DIGEST` outside git.
    """
    if not isinstance(workdir, Path):
        return (workdir.ref or "HEAD") if workdir else None
    found = listing.read(copy if isinstance(copy, Path) else workdir, only_looking=True)
    sent = code_files(found.files)
    if not (known := git_files.against_head(workdir)):
        return f"files.{_digest(found, sent, [])}"
    commit, tracked, changed = known
    # Git names a submodule that has changed, and not the files in it.
    modules = tuple(f"{name}/" for name in changed if name in found.files and name not in sent)
    differing = {
        name: signature
        for name, signature in sent.items()
        if name in changed or name not in tracked or name.startswith(modules)
    }
    deleted = sorted(name for name in changed if not os.path.lexists(workdir / name))
    if not (differing or deleted):
        return commit
    return f"{commit}+dirty.{_digest(found, differing, deleted)}"


def code_files(files: Mapping[str, str]) -> dict[str, str]:
    """Return these signatures without those of folders and of git's own files."""
    return {
        name: each
        for name, each in files.items()
        if not (signatures.is_folder(each) or is_gits(name))
    }


def content_mark(path: str, signature: str, largest_read: int = _LARGEST_READ) -> str:
    """Return a mark that changes with a file's content.

    A large file is known by its size and time, so that no submit waits for it to be read.
    """
    mark = f"{signatures.size(signature)}:{signatures.mtime_ns(signature)}"
    with suppress(OSError):
        if signatures.is_link(signature):
            mark = os.readlink(path)
        elif signatures.size(signature) <= largest_read:
            mark = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return f"{signatures.mode(signature):o}:{mark}"


def _digest(found: listing.Listing, files: Mapping[str, str], deleted: list[str]) -> str:
    digest, left = hashlib.sha256(ascii(deleted).encode()), _MOST_READ
    for size, name in sorted((signatures.size(each), name) for name, each in files.items()):
        mark = content_mark(found.path(name), files[name], min(left, _LARGEST_READ))
        digest.update(ascii((name, mark)).encode())
        left -= size
    return digest.hexdigest()[:8]
