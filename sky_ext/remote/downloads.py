"""Brings files from a node: only what is new, and from where an earlier try was cut.

A node whose agent cannot start is read with its `sh` and `tar`. All that matches is then sent each
time, over one connection.
"""

from __future__ import annotations

import io
import math
import os
import re
import shlex
import shutil
import tarfile
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from sky_ext import parallel, waiting
from sky_ext.agent.sync import blocks, signatures
from sky_ext.agent.sync.blocks import ROOT, Block
from sky_ext.agent.sync.downloads import split_pattern
from sky_ext.agent.wire import GREETING, Link
from sky_ext.errors import NodeError, NodeUnreachable, SkyExtError
from sky_ext.events import Report, Step
from sky_ext.names import first_few
from sky_ext.remote import connection, download_target, transport
from sky_ext.remote.connection import Agent
from sky_ext.remote.download_target import DownloadTarget, Fetched, FromJob, Request
from sky_ext.state.records import Login

_ROUNDS = 3  # A file that is rewritten while it is being copied gets another try.
_RELATIVE = "A relative path starts in ~/sky_workdir."
_SIGNATURE = re.compile(r"(d|[fl]:\d{1,18}:-?\d{1,28}:-?\d{1,28}):[0-7]{1,7}")

# The greeting names what follows. After the tar comes a second one, with tar's exit status.
_TAR_SCRIPT = """
say() { printf '\\n%s %s\\n' "$GREETING" "$1"; }
whole() { case $1 in "~"|"~/"*) P=$HOME${1#"~"};; /*) P=$1;; *) P=$HOME/sky_workdir/$1;; esac; }
GREETING=$1 IFS=
command -v tar >/dev/null || { say no-tar; exit; }
whole "$2"
if [ -d "$P" ]; then cd "$P" || exit; say folder; tar -cf - .
elif [ -f "$P" ]; then cd "${P%/*}/" || exit; say file; tar -chf - "./${P##*/}"
else
  whole "$3"
  [ "$4" ] && cd "$P" 2>/dev/null && set -- ./$4 && [ -e "$1" ] || { say nothing; exit; }
  say pattern; tar -cf - "$@"
fi
say "ended $?"
"""


class Unsettled(NodeError):
    """A result kept changing while it was being copied."""


@dataclass(frozen=True)
class _RemoteFiles:
    root: str
    is_pattern: bool
    files: dict[str, str]  # It holds the signatures by name, parents first.
    links: dict[str, str]  # It holds the links' targets by name.


def download(
    agent: Agent,
    remote: str,
    local: str | os.PathLike[str],
    report: Report,
    hint: str = _RELATIVE,
    job: FromJob | None = None,
) -> Path:
    """Copy a path into `local` if that is a folder, or else as `local`. Return the copy's path.

    A pattern's matches go into the folder `local`. `hint` is for a path that does not exist.
    """
    fetched = _fetch(agent, Request.of_download(remote, local, job), _find(agent, remote), report)
    return _required(fetched, remote, agent.label, hint)


def download_into(agent: Agent, remote: str, folder: Path, report: Report, job: FromJob) -> Path:
    """Do what `download` does, with a folder that is made if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"Cannot make the folder {folder}: {error.strerror}."
        raise SkyExtError(cause, "Choose another folder.") from error
    return download(agent, remote, folder, report, job=job)


def fetch_result(
    agent: Agent, tree: str, local: Path, name: str, patterns: Sequence[list[str]], report: Report
) -> None:
    """Make `local` a whole copy of a result's staged tree, or raise.

    Each name in the tree must match one of the patterns.
    """
    found, changed = _find(agent, tree, patterns), [name]
    for _ in range(_ROUNDS):
        if not found.files:
            raise NodeError(f"The result {name} has vanished from {agent.label}.")
        before = found
        fetched = _fetch(agent, Request(name, local, True), found, report, tries=1)
        found = _find(agent, tree, patterns)
        changed = [
            n for n, now in found.files.items() if _version(now) != _version(before.files.get(n))
        ]
        if found.files and not (changed := [*dict.fromkeys([*fetched.unsettled, *changed])]):
            return
    raise Unsettled(
        f"A process on {agent.label} is still writing {first_few(changed)}.",
        "Wait for that process, or end it.",
    )


def exists(agent: Agent, remote: str) -> bool:
    return bool(_find(agent, remote).files)


def _required(fetched: Fetched, remote: str, label: str, hint: str = _RELATIVE) -> Path:
    """Return the copy's path, or raise if anything is missing from it."""
    if not fetched.matched:
        cause = f"nothing matches {remote}" if split_pattern(remote)[1] else ""
        raise NodeError(f"On {label}: {cause or f'{remote} does not exist'}.", hint)
    if fetched.unsettled:
        raise NodeError(
            f"Not copied, as it kept changing on {label}: {first_few(fetched.unsettled)}.",
            "Download again when the job has written it.",
        )
    return fetched.path


def _version(signature: str | None) -> list[str]:
    """Return a signature without the time of its last change of status, which a hard link moves."""
    return (signature or "").split(":")[:3]


def _fetch(
    agent: Agent, request: Request, found: _RemoteFiles, report: Report, tries: int = _ROUNDS
) -> Fetched:
    if not found.files:
        return Fetched(False, request.local)
    progress = connection.TransferProgress(f"Downloading {request.remote}", report)
    is_folder = signatures.is_folder(found.files[ROOT])
    with download_target.open_target(
        request, found.is_pattern, is_folder, len(found.files) == 1
    ) as target:
        unsettled = _Copy(found, target, progress).run(agent)
        for _ in range(tries - 1):
            if unsettled:
                again = _find(agent, request.remote)
                names = [name for name in unsettled if name in again.files or name == ROOT]
                unsettled = _Copy(again, target, progress).copy_files(agent, names)
        progress.finish()
        return target.finish([request.remote if n == ROOT else n for n in unsettled])


def _find(agent: Agent, remote: str, staged_as: Sequence[list[str]] = ()) -> _RemoteFiles:
    """List a path on the node.

    The node is a stranger's, so the list is checked against the request.
    """
    answer = agent.call("find", path=remote, staged=bool(staged_as))
    try:
        files = {name: signature for name, (signature, _) in answer["files"].items()}
        links = {name: answer["files"][name][1] for name in files if files[name][0] == "l"}
        found = _RemoteFiles(answer["root"], bool(answer["is_pattern"]), files, links)
        sound = all(map(_SIGNATURE.fullmatch, files.values())) and next(iter(files), ROOT) == ROOT
        sound = sound and not any(b"\0" in os.fsencode(text) for text in (*files, *links.values()))
    except (AttributeError, LookupError, TypeError, ValueError):
        sound = False
    if sound and (found.is_pattern or staged_as) and files:
        patterns = staged_as or list(filter(None, [split_pattern(remote)[1]]))
        leading = {name.rpartition("/")[0] or ROOT for name in files if name != ROOT}
        leaves = files.keys() - leading - {ROOT}
        asked = all(any(download_target.covers(each, name) for each in patterns) for name in leaves)
        sound = bool(patterns) and asked and signatures.is_folder(files[ROOT])
    if not sound:
        cause = f"{agent.label} listed files that {remote} does not describe."
        raise NodeError(cause, "Name the files or their folder without `..` after a wildcard.")
    return found


class _Copy:
    """One pass over a list. Each file takes its place as soon as its last block is here."""

    def __init__(
        self, found: _RemoteFiles, target: DownloadTarget, progress: connection.TransferProgress
    ) -> None:
        self._found, self._target, self._progress = found, target, progress
        self._awaited: Counter[str] = Counter()
        self._unsettled: list[str] = []
        self._lock = threading.Lock()

    def run(self, agent: Agent) -> list[str]:
        """Copy all that is new, and return the files that changed while they were being copied."""
        target, names = self._target, []
        for name, signature in self._found.files.items():
            waiting.checkpoint()
            if signatures.is_folder(signature):
                target.folder(name, signatures.mode(signature))
            elif not target.has(name, signature):
                names.append(name)
        self.copy_files(agent, names)
        # Links come last, so that `latest` leads somewhere.
        for name in self._found.links.keys() & names:
            target.link(name, self._found.files[name], self._found.links[name])
        return self._unsettled

    def copy_files(self, agent: Agent, names: list[str]) -> list[str]:
        files, target = self._found.files, self._target
        self._unsettled += [name for name in names if name not in files]
        names = [name for name in names if signatures.is_file(files.get(name, "?"))]
        alike = self._checksums(
            agent, [name for name in names if target.may_have(name, files[name])]
        )
        same = {name for name in alike if target.adopt(name, files[name], alike[name])}
        names = [name for name in names if name not in same]
        self._check_space(names)
        todo = []
        for name in names:
            size = signatures.size(files[name])
            todo += connection.blocks_of(name, size, blocks.missing(self._partial(name), size))
        self._awaited.update(block.file for block in todo)
        self._settle(agent, [name for name in names if not self._awaited[name]])
        self._progress.expect(todo)
        connection.spread_over_channels(agent, todo, self._move)
        return self._unsettled

    def _check_space(self, names: list[str]) -> None:
        needed = sum(signatures.size(self._found.files[name]) for name in names)
        total, _, free = shutil.disk_usage(os.path.dirname(self._target.partials))
        if needed > free and os.path.isdir(self._target.partials):
            free += sum(file.stat().st_size for file in Path(self._target.partials).iterdir())
        if needed > free and total:  # Some network disks report no space at all.
            place = str(self._target.path).partition(f"/{blocks.PARTIAL}")[0]
            raise SkyExtError(
                f"{place} needs {math.ceil(needed / 1e6):,} MB; {free // 10**6:,} MB is free.",
                "Free some space there.",
            )

    def _move(self, channel: Agent, batch: list[Block]) -> None:
        # A small file is read to its end, whatever its size is by now.
        wanted = [Block(name, at, length if at else blocks.SIZE) for name, at, length in batch]
        frames = self._progress.counted(
            channel.stream("send", root=self._found.root, wanted=wanted)
        )
        expected = [Block(os.path.basename(self._partial(name)), *at) for name, *at in batch]
        blocks.write(self._target.partials, expected, frames)
        channel.reply()
        with self._lock:
            self._awaited.subtract(block.file for block in batch)
            whole = [name for name in {block.file for block in batch} if not self._awaited[name]]
        self._settle(channel, whole)

    def _settle(self, agent: Agent, names: list[str]) -> None:
        """Put whole files in place.

        One of several blocks may mix two versions, so it is checked.
        """
        files, partials = self._found.files, {name: self._partial(name) for name in names}
        sizes = {name: os.path.getsize(at) for name, at in partials.items() if os.path.exists(at)}
        large = [e for e in sizes if max(sizes[e], signatures.size(files[e])) >= blocks.SIZE]

        def here() -> dict[str, str]:
            return {e: blocks.checksum(partials[e], sizes[e], waiting.checkpoint) for e in sizes}

        def there() -> dict[str, str]:
            return self._checksums(agent, large)

        ours, said = parallel.map_all(lambda side: side(), (here, there)) if large else (here(), {})
        theirs = {**ours, **dict.fromkeys(large), **said}
        for name in names:
            if name in ours and ours[name] == theirs[name]:
                self._target.file(name, files[name], self._partial(name), ours[name])
            else:
                blocks.discard(self._partial(name))
                self._unsettled.append(name)
        self._target.save()

    def _checksums(self, agent: Agent, names: list[str]) -> dict[str, str]:
        sizes = {name: signatures.size(self._found.files[name]) for name in names}
        answer = agent.call("checksums", root=self._found.root, sizes=sizes) if sizes else {}
        return {name: answer[name] for name in names if answer.get(name)}

    def _partial(self, name: str) -> str:
        return f"{self._target.partials}/{blocks.key(name, self._found.files[name])}"


def download_with_tar(
    label: str,
    login: Login,
    key_path: Path,
    remote: str,
    local: str | os.PathLike[str],
    report: Report,
    proxy: str | None = None,
) -> Path:
    """Do what `download` does, on a node whose agent cannot start."""
    fetched = _fetch_with_tar(
        label, login, key_path, proxy, Request.of_download(remote, local), report
    )
    return _required(fetched, remote, label)


def _fetch_with_tar(
    label: str, login: Login, key_path: Path, proxy: str | None, request: Request, report: Report
) -> Fetched:
    folder, pattern = split_pattern(request.remote)
    # sh has no `**`, so it sends all from there down, and the names are sifted here.
    for_sh = [*pattern[: pattern.index("**")], "*"] if "**" in pattern else pattern
    arguments = [GREETING, request.remote, folder, "/".join(for_sh)]
    command = shlex.join(["exec", "sh", "-c", _TAR_SCRIPT, "sh", *arguments])
    report(Step(f"Downloading {request.remote} with tar"))
    with closing(connection.start(login, key_path, command, proxy, lambda each: each)) as channel:
        raw = _TarStream(channel, label)
        stream = io.BufferedReader(raw, blocks.SIZE)
        kind = _greeting(stream, raw)[0]
        if kind == "nothing":
            return Fetched(False, request.local)
        if kind not in ("folder", "file", *(["pattern"] if pattern else [])):
            hint = f"Install one of them there, or use scp with the cluster's key, {key_path}."
            raise NodeError(f"{label} has neither Python nor tar.", hint)
        with download_target.open_target(
            request, kind == "pattern", kind != "file", False
        ) as target:
            try:
                # A larger buffer would swallow the greeting that follows.
                with tarfile.open(fileobj=stream, mode="r|", bufsize=tarfile.BLOCKSIZE) as tar:
                    wanted = pattern if kind == "pattern" else []
                    matched = _unpack(tar, target, kind == "file", wanted)
            except (tarfile.TarError, ValueError, OverflowError) as error:
                raise raw.lost(error) from error
            fetched = target.finish()
        if _greeting(stream, raw)[1] not in ("0", "1"):  # 1 means that a file grew meanwhile.
            hint = "What it could read has been copied."
            raise NodeError(f"tar failed on {label}: {channel.complaint()}", hint)
        return fetched if matched else Fetched(False, request.local)


def _unpack(
    tar: tarfile.TarFile, target: DownloadTarget, one_file: bool, pattern: list[str]
) -> bool:
    """Write the members that the pattern covers, and return whether there were any."""
    folders: set[str] = set()
    matched = False
    for member in tar:
        name = ROOT if one_file else member.name.removeprefix("./")
        if blocks.PARTIAL in name or (pattern and not download_target.covers(pattern, name)):
            continue
        matched = True
        for parent in [] if one_file else [ROOT, *_parents(name)]:
            if parent not in folders:
                target.folder(parent, 0o755)
                folders.add(parent)
        status = f"{member.size}:{int(member.mtime) * 10**9}:0:{member.mode:o}"
        if member.isdir() and not one_file:
            target.folder(name, member.mode)
            folders.add(name)
        elif member.issym():
            target.link(name, f"l:{status}", member.linkname)
        elif member.islnk():  # tar sends a file's content under only one of its names.
            with target.open(member.linkname.removeprefix("./")) as source:
                _write_member(target, name, f"f:{status}", source)
        elif member.isreg() and (content := tar.extractfile(member)):
            _write_member(target, name, f"f:{status}", content)
    return matched


def _parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]


def _write_member(target: DownloadTarget, name: str, signature: str, source: IO[bytes]) -> None:
    os.makedirs(target.partials, mode=0o700, exist_ok=True)
    partial = f"{target.partials}/{os.urandom(8).hex()}"
    try:
        with open(partial, "xb") as file:
            shutil.copyfileobj(source, file)
        target.file(name, signature, partial, blocks.checksum(partial, os.path.getsize(partial)))
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


class _TarStream(io.RawIOBase):
    """The bytes from a node, whose errors are kept apart from a failure of the local disk."""

    def __init__(self, channel: transport.Pipe, label: str) -> None:
        self._channel, self._label = channel, label

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._channel.read(len(buffer))
        except (EOFError, OSError) as error:
            raise self.lost(error) from error
        buffer[: len(data)] = data
        return len(data)

    def lost(self, error: Exception) -> NodeUnreachable:
        said = self._channel.complaint()
        cause = f"The download from {self._label} broke off: {error}{said and f' ({said})'}."
        return NodeUnreachable(cause, "The command is safe to run again.")


def _greeting(stream: IO[bytes], raw: _TarStream) -> tuple[str, str]:
    try:
        return Link(stream.read, len).greeting()
    except EOFError as error:
        raise raw.lost(error) from error
