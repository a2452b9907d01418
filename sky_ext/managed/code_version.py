"""Names the version of the code in a workdir, so that two runs can be told apart."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from sky_ext.agent.buckets.rclone import OURS
from sky_ext.agent.sync import signatures
from sky_ext.agent.sync.manifest import is_gits
from sky_ext.remote import git_files, listing
from sky_ext.remote.download_index import DownloadIndex
from sky_ext.task.spec import GitSource
from sky_ext.task.task import Task

_LARGEST_READ = 8 << 20
_MOST_READ = 64 << 20  # A digest reads no more than this, smallest files first.
_ASIDE = re.compile(r"\.job-[-\d]+$")  # A download adds this to a name that is taken.


def of(
    workdir: Path | GitSource | None,
    copy: Path | GitSource | None = None,
    tasks: Sequence[Task] = (),
) -> str | None:
    """Return the version of a workdir or, if given, of its whole `copy` in a snapshot.

    It is a git source's ref, `COMMIT`, `COMMIT+dirty.DIGEST`, or `files.DIGEST` outside git.
    Fetched results are no code, and nor are downloads of what these `tasks` make.
    """
    if not isinstance(workdir, Path):
        return (workdir.ref or "HEAD") if workdir else None
    found = listing.read(copy if isinstance(copy, Path) else workdir, only_looking=True)
    sent, known = code_files(found.files), git_files.against_head(workdir)
    records = (name for name in sent if OURS in name.split("/")[:-1])
    for name in {*records, *_fetched(workdir, tasks)} - (known[1] if known else set()):
        sent.pop(name, None)
    if not known:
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


def _fetched(workdir: Path, tasks: Sequence[Task]) -> Iterator[str]:
    """Yield the names in a workdir of the jobs' output that is as it arrived."""
    made = [path for task in tasks for path in task.results]
    made += [task.checkpoints.path for task in tasks if task.checkpoints]
    tops, root = {os.path.basename(path) for path in made}, os.path.realpath(workdir)
    with closing(DownloadIndex(create=False)) as index:
        for path, claim in index.under(root).items():
            name = os.path.relpath(path, root)
            is_output = claim or any(_ASIDE.sub("", part) in tops for part in name.split("/"))
            if is_output and index.is_ours(path):
                yield name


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
