"""Says when a pool's files have been edited here since the pool was applied."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sky_ext import codec
from sky_ext.agent.sync import signatures
from sky_ext.agent.sync.manifest import is_gits
from sky_ext.controller import snapshot
from sky_ext.errors import TaskError
from sky_ext.events import Notice, Report
from sky_ext.remote import transfer
from sky_ext.remote.download_index import DownloadIndex
from sky_ext.task import node_paths
from sky_ext.task.task import Task

_FILE = "sources-1.json"  # In the snapshot, so it goes where the pool does. 1 is its version.
_LARGEST_READ = 8 << 20


@dataclass(frozen=True)
class Sources:
    """A pool's local files, as they were when it was applied."""

    folder: Path  # in which the command ran, since the task's paths start there
    task_file: Path | None
    files: Mapping[str, Mapping[str, tuple[str, ...]]]  # by source and name: signature, content


def read(task: Task) -> Sources:
    files = {}
    for source in node_paths.local_sources(task).values():
        upload = transfer.Upload.of(source, "")
        files[str(source)] = {
            name: (signature, _content(upload.path(name), signature))
            for name, signature in _code(upload).items()
        }
    return Sources(Path.cwd(), next(iter(task.sources), None), files)


def keep(sources: Sources, handle: str) -> None:
    if sources.files:
        (snapshot.folder(handle) / _FILE).write_text(json.dumps(codec.encode(sources)))


def kept(handle: str) -> Sources | None:
    file = snapshot.folder(handle) / _FILE
    return codec.decode(Sources, json.loads(file.read_text())) if file.exists() else None


def mention_edits(pool: str, sources: Sources, report: Report) -> None:
    for source, before in sources.files.items():
        with suppress(TaskError):  # It has been moved, or cannot be read.
            if _is_edited(transfer.Upload.of(Path(source), ""), before):
                file = shlex.quote(str(sources.task_file or "POOL_FILE"))
                where = "" if sources.folder == Path.cwd() else f" in {sources.folder}"
                text = (
                    f"{source} has changed since the pool {pool} was applied, and this job runs "
                    f"the old files. Run `sky-ext jobs pool apply -p {pool} {file}`{where}, with "
                    "the same flags as before, to send them."
                )
                report(Notice(text, warning=True))


def _is_edited(upload: transfer.Upload, before: Mapping[str, tuple[str, ...]]) -> bool:
    """A file that was only touched is no edit, and nor is a result that has arrived."""
    now = _code(upload)
    with closing(DownloadIndex(create=False)) as receipts:
        for name in before.keys() | now.keys():
            path, (signature, content) = upload.path(name), before.get(name, ("", ""))
            if now.get(name) == signature:
                continue
            receipt = receipts.get(os.path.realpath(path))
            if receipt and receipt.ours and now.get(name, receipt.here) == receipt.here:
                continue
            if not (signature and name in now and _content(path, now[name]) == content):
                return True
    return False


def _code(upload: transfer.Upload) -> dict[str, str]:
    files = upload.files.items()
    return {name: each for name, each in files if not (signatures.is_folder(each) or is_gits(name))}


def _content(path: str, signature: str) -> str:
    """A large file is known by its size and time, so that no submit waits for it to be read."""
    mark = f"{signatures.size(signature)}:{signatures.mtime_ns(signature)}"
    with suppress(OSError):
        if signatures.is_link(signature):
            mark = os.readlink(path)
        elif signatures.size(signature) <= _LARGEST_READ:
            mark = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return f"{signatures.mode(signature):o}:{mark}"
