"""Brings files from a node: only what is new, from where an earlier try was cut."""

from __future__ import annotations

import os
import re
import shutil
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from sky_ext import waiting
from sky_ext.agent import blocks, signatures
from sky_ext.agent.blocks import ROOT, Block
from sky_ext.agent.downloads import split_pattern
from sky_ext.errors import NodeError, SkyExtError
from sky_ext.events import Notice, Report
from sky_ext.remote import landing, lanes
from sky_ext.remote.connection import Agent
from sky_ext.remote.landing import Fetched, Landing, Request

_ROUNDS = 3  # a file that is rewritten while it is being copied gets another try
_SIGNATURE = re.compile(r"(d|[fl]:\d{1,18}:-?\d{1,19}:-?\d{1,19}):[0-7]{1,7}")


@dataclass(frozen=True)
class _Found:
    root: str
    is_pattern: bool
    files: dict[str, str]  # signatures by name, parents first
    links: dict[str, str]  # their targets


def download(agent: Agent, remote: str, local: str | os.PathLike[str], report: Report) -> Path:
    """As with scp: into `local` if that is a folder, else as `local`. Returns the copy's path.

    A pattern's matches go into the folder `local`.
    """
    return required(_fetch(agent, Request.of_download(remote, local), report), remote, agent.label)


def collect(agent: Agent, pattern: str, folder: Path, report: Report) -> Fetched:
    """Copy what a path or pattern matches into a folder, as a job's results.

    A file there that we did not write, or that has been changed since, stays, and the node's
    goes beside it. Matching nothing is no error.
    """
    fetched = _fetch(agent, Request(pattern, folder, True), report)
    if fetched.unsettled:
        report(Notice(_unsettled(fetched, agent.label), warning=True))
    return fetched


def required(fetched: Fetched, remote: str, label: str) -> Path:
    """The copy's path, or an error if anything is missing from it."""
    if not fetched.matched:
        cause = f"nothing matches {remote}" if split_pattern(remote)[1] else ""
        raise NodeError(
            f"On {label}: {cause or f'{remote} does not exist'}.",
            "A relative path starts in ~/sky_workdir.",
        )
    if fetched.unsettled:
        raise NodeError(_unsettled(fetched, label), "Download again when the job has written it.")
    return fetched.path


def _unsettled(fetched: Fetched, label: str) -> str:
    return f"Not copied, as it kept changing on {label}: {landing.some(fetched.unsettled)}."


def _fetch(agent: Agent, request: Request, report: Report) -> Fetched:
    found = _find(agent, request.remote)
    if not found.files:
        return Fetched(False, request.local)
    progress = lanes.Progress(f"Downloading {request.remote}", report)
    is_folder = signatures.is_folder(found.files[ROOT])
    with landing.opened(request, found.is_pattern, is_folder, len(found.files) == 1) as place:
        unsettled = _Copy(found, place, progress).run(agent)
        for _ in range(_ROUNDS - 1):
            if unsettled:
                again = _find(agent, request.remote)
                names = [name for name in unsettled if name in again.files or name == ROOT]
                unsettled = _Copy(again, place, progress).copy_files(agent, names)
        progress.finish()
        return place.finish(report, [request.remote if n == ROOT else n for n in unsettled])


def _find(agent: Agent, remote: str) -> _Found:
    """The node is a stranger's, so its list must be sound, and be of what was asked for."""
    answer = agent.call("find", path=remote)
    try:
        files = {name: signature for name, (signature, _) in answer["files"].items()}
        links = {name: answer["files"][name][1] for name in files if files[name][0] == "l"}
        found = _Found(answer["root"], bool(answer["is_pattern"]), files, links)
        sound = all(map(_SIGNATURE.fullmatch, files.values())) and next(iter(files), ROOT) == ROOT
        sound = sound and not any(b"\0" in os.fsencode(text) for text in (*files, *links.values()))
    except (AttributeError, LookupError, TypeError, ValueError):
        sound = False
    if sound and found.is_pattern and files:
        pattern = split_pattern(remote)[1]
        leading = {name.rpartition("/")[0] or ROOT for name in files if name != ROOT}
        asked = all(landing.covers(pattern, name) for name in files.keys() - leading - {ROOT})
        sound = bool(pattern) and asked and signatures.is_folder(files[ROOT])
    if not sound:
        cause = f"{agent.label} listed files that {remote} does not describe."
        raise NodeError(cause, "Name the files or their folder without `..` after a wildcard.")
    return found


class _Copy:
    """One pass over a list. Each file takes its place as soon as its last block is here."""

    def __init__(self, found: _Found, place: Landing, progress: lanes.Progress) -> None:
        self._found, self._place, self._progress = found, place, progress
        self._awaited: Counter[str] = Counter()
        self._unsettled: list[str] = []
        self._lock = threading.Lock()

    def run(self, agent: Agent) -> list[str]:
        """Returns the files that changed while they were being copied."""
        place, names = self._place, []
        for name, signature in self._found.files.items():
            waiting.checkpoint()
            if signatures.is_folder(signature):
                place.folder(name, signatures.mode(signature))
            elif not place.has(name, signature):
                names.append(name)
        self.copy_files(agent, names)
        for name in self._found.links.keys() & names:  # last, so that `latest` leads somewhere
            place.link(name, self._found.files[name], self._found.links[name])
        return self._unsettled

    def copy_files(self, agent: Agent, names: list[str]) -> list[str]:
        files, place = self._found.files, self._place
        self._unsettled += [name for name in names if name not in files]
        names = [name for name in names if signatures.is_file(files.get(name, "?"))]
        alike = self._checksums(
            agent, [name for name in names if place.may_have(name, files[name])]
        )
        same = {name for name in alike if place.adopt(name, files[name], alike[name])}
        names = [name for name in names if name not in same]
        self._check_space(names)
        todo = []
        for name in names:
            size = signatures.size(files[name])
            todo += lanes.blocks_of(name, size, blocks.missing(self._partial(name), size))
        self._awaited.update(block.file for block in todo)
        self._settle(agent, [name for name in names if not self._awaited[name]])
        self._progress.expect(todo)
        lanes.spread(agent, todo, self._move)
        return self._unsettled

    def _check_space(self, names: list[str]) -> None:
        needed = sum(signatures.size(self._found.files[name]) for name in names)
        free = shutil.disk_usage(os.path.dirname(self._place.partials)).free
        if needed > free and os.path.isdir(self._place.partials):
            free += sum(file.stat().st_size for file in Path(self._place.partials).iterdir())
        if needed > free > 0:  # some network disks report no space at all
            raise SkyExtError(
                f"{self._place.target} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB is free.",
                "Free some space, or download to another disk or with a narrower pattern.",
            )

    def _move(self, lane: Agent, batch: list[Block]) -> None:
        # A small file is read to its end, whatever its size is by now.
        wanted = [Block(name, at, length if at else blocks.SIZE) for name, at, length in batch]
        frames = self._progress.counted(lane.stream("send", root=self._found.root, wanted=wanted))
        expected = [Block(os.path.basename(self._partial(name)), *at) for name, *at in batch]
        blocks.write(self._place.partials, expected, frames)
        lane.reply()
        with self._lock:
            self._awaited.subtract(block.file for block in batch)
            whole = [name for name in {block.file for block in batch} if not self._awaited[name]]
        self._settle(lane, whole)

    def _settle(self, agent: Agent, names: list[str]) -> None:
        """A file of several blocks may mix two versions, so it is checked against the node's."""
        files, ours, large = self._found.files, {}, []
        for name in names:
            if os.path.exists(partial := self._partial(name)):
                size = os.path.getsize(partial)
                ours[name] = blocks.checksum(partial, size, waiting.checkpoint)
                large += [name] if max(size, signatures.size(files[name])) >= blocks.SIZE else []
        theirs = {**ours, **dict.fromkeys(large), **self._checksums(agent, large)}
        for name in names:
            if name in ours and ours[name] == theirs[name]:
                self._place.file(name, files[name], self._partial(name), ours[name])
            else:
                blocks.discard(self._partial(name))
                self._unsettled.append(name)
        self._place.save()

    def _checksums(self, agent: Agent, names: list[str]) -> dict[str, str]:
        sizes = {name: signatures.size(self._found.files[name]) for name in names}
        answer = agent.call("checksums", root=self._found.root, sizes=sizes) if sizes else {}
        return {name: answer[name] for name in names if answer.get(name)}

    def _partial(self, name: str) -> str:
        return f"{self._place.partials}/{blocks.key(name, self._found.files[name])}"
