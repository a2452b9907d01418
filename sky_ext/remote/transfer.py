"""Files to the nodes and back, each as one tar stream."""

from __future__ import annotations

import hashlib
import os
import posixpath
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sky_ext import parallel, waiting
from sky_ext.agent.wire import Refusal
from sky_ext.errors import NodeError, SkyExtError, TaskError
from sky_ext.events import Notice, Report, Transfer
from sky_ext.remote import listing
from sky_ext.remote.connection import Agent


@dataclass(frozen=True)
class Upload:
    source: Path
    destination: str
    files: dict[str, str]

    @classmethod
    def of(cls, source: Path, destination: str) -> Upload:
        files = listing.signatures(source)
        if destination.endswith("/") and files["."][0] != "d":
            destination += source.name
        return cls(source, destination, files)


def sync(agents: Sequence[Agent], upload: Upload, report: Report) -> None:
    """Send each node what it lacks, and remove there what was deleted here."""
    text = "\0".join([*upload.files, *upload.files.values()])
    digest = hashlib.sha256(os.fsencode(text)).hexdigest()
    where = {"destination": upload.destination, "digest": digest}
    held = parallel.map_all(lambda agent: agent.call("compare", None, **where), agents)
    behind = [(agent, has) for agent, has in zip(agents, held, strict=True) if has is not None]
    changes = [_changes(upload.files, has) for _, has in behind]
    total = sum(listing.size(signature) for changed, _ in changes for signature in changed.values())
    progress = _Progress(f"Syncing {upload.source.name or upload.source}", total, report)

    def send(index: int) -> None:
        changed, removed = changes[index]
        pieces = progress.counted(_read(upload.source, list(changed)))
        agent = behind[index][0]
        if kept := agent.call("receive", pieces, changed=changed, removed=removed, **where):
            more = f" and {len(kept) - 1} more" if kept[1:] else ""
            report(Notice(f"Kept {kept[0]}{more} on {agent.label}: a job's copy there is newer."))

    if behind:
        parallel.map_all(send, range(len(behind)))
        progress.finish()


def download(agent: Agent, remote: str, local: Path, report: Report) -> Path:
    """As with scp: into `local` if that is a folder, else as `local`. Returns the copy's path."""
    import tarfile

    from sky_ext.agent import archive

    name = posixpath.basename(posixpath.normpath(remote))
    target = local / name if os.path.isdir(local) and name not in (".", "..", "~") else local
    if target != local and os.path.islink(target):
        raise SkyExtError(f"{target} is a link, which may lead outside.", "Choose another folder.")
    progress = _Progress(f"Downloading {remote}", None, report)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        pieces = progress.counted(agent.stream("send", path=remote))
        archive.unpack(pieces, str(target), False, lambda _: None)
    except Refusal as refusal:
        raise NodeError(*refusal.args) from None
    except (OSError, tarfile.TarError) as error:
        hint = "Check the free space and permissions here, then download again."
        raise SkyExtError(f"Cannot write {target}: {error}.", hint) from error
    agent.reply()
    progress.finish()
    return target


def _changes(ours: dict[str, str], theirs: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    changed = {name: signature for name, signature in ours.items() if theirs.get(name) != signature}
    # What has become another kind of thing goes first, too.
    return changed, [name for name, old in theirs.items() if ours.get(name, "?")[0] != old[0]]


def _read(source: Path, names: list[str]) -> Iterator[bytes]:
    from sky_ext.agent import archive

    try:
        yield from archive.pack(str(source), names)
    except Refusal as refusal:
        raise SkyExtError(*refusal.args) from None
    except OSError as error:
        hint = "Mend its permissions, or list it in .skyignore."
        raise TaskError(f"Cannot read {error.filename}: {error.strerror}.", hint) from error


class _Progress:
    def __init__(self, label: str, total: int | None, report: Report) -> None:
        self._label, self._total, self._report = label, total, report
        self._done = 0
        self._lock = threading.Lock()

    def counted(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            waiting.checkpoint()
            yield piece
            with self._lock:
                self._done += len(piece)
                # Tar's own headers are not in the total, and only `finish` may reach it.
                done = self._done if self._total is None else min(self._done, self._total - 1)
                self._report(Transfer(self._label, done, self._total))

    def finish(self) -> None:
        total = self._done if self._total is None else self._total
        self._report(Transfer(self._label, total, total))
