"""Downloads from a node whose agent cannot start, with only its `sh` and `tar`.

Everything matched is sent each time, over one connection.
"""

from __future__ import annotations

import io
import os
import shlex
import shutil
import tarfile
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from sky_ext.agent.sync import blocks
from sky_ext.agent.sync.blocks import ROOT
from sky_ext.agent.sync.downloads import split_pattern
from sky_ext.agent.wire import GREETING, Link
from sky_ext.errors import NodeError, NodeUnreachable
from sky_ext.events import Report, Step
from sky_ext.remote import connection, downloads, landing, pipe
from sky_ext.remote.landing import Fetched, Landing, Request
from sky_ext.state.records import Login

# The greeting names what follows. After the tar comes a second one, with tar's exit status.
_SCRIPT = """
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


def download(
    label: str,
    login: Login,
    key_path: Path,
    remote: str,
    local: str | os.PathLike[str],
    report: Report,
    proxy: str | None = None,
) -> Path:
    """As `downloads.download`."""
    fetched = _fetch(label, login, key_path, proxy, Request.of_download(remote, local), report)
    return downloads.required(fetched, remote, label)


def _fetch(
    label: str, login: Login, key_path: Path, proxy: str | None, request: Request, report: Report
) -> Fetched:
    folder, pattern = split_pattern(request.remote)
    # sh has no `**`, so it sends all from there down, and the names are sifted here.
    for_sh = [*pattern[: pattern.index("**")], "*"] if "**" in pattern else pattern
    arguments = [GREETING, request.remote, folder, "/".join(for_sh)]
    command = shlex.join(["exec", "sh", "-c", _SCRIPT, "sh", *arguments])
    report(Step(f"Downloading {request.remote} with tar"))
    with closing(connection.start(login, key_path, command, proxy, lambda each: each)) as channel:
        raw = _Stream(channel, label)
        stream = io.BufferedReader(raw, blocks.SIZE)
        kind = _greeting(stream, raw)[0]
        if kind == "nothing":
            return Fetched(False, request.local)
        if kind not in ("folder", "file", *(["pattern"] if pattern else [])):
            hint = f"Install one of them there, or use scp with the cluster's key, {key_path}."
            raise NodeError(f"{label} has neither Python nor tar.", hint)
        with landing.opened(request, kind == "pattern", kind != "file", False) as place:
            try:
                # A larger buffer would swallow the greeting that follows.
                with tarfile.open(fileobj=stream, mode="r|", bufsize=tarfile.BLOCKSIZE) as tar:
                    matched = _unpack(tar, place, kind == "file", pattern * (kind == "pattern"))
            except (tarfile.TarError, ValueError, OverflowError) as error:
                raise raw.lost(error) from error
            fetched = place.finish()
        if _greeting(stream, raw)[1] not in ("0", "1"):  # 1 is for a file that grew meanwhile
            hint = "What it could read has been copied."
            raise NodeError(f"tar failed on {label}: {channel.complaint()}", hint)
        return fetched if matched else Fetched(False, request.local)


def _unpack(tar: tarfile.TarFile, place: Landing, one_file: bool, pattern: list[str]) -> bool:
    folders: set[str] = set()
    matched = False
    for member in tar:
        name = ROOT if one_file else member.name.removeprefix("./")
        if blocks.PARTIAL in name or (pattern and not landing.covers(pattern, name)):
            continue
        matched = True
        for parent in [] if one_file else [ROOT, *_parents(name)]:
            if parent not in folders:
                place.folder(parent, 0o755)
                folders.add(parent)
        status = f"{member.size}:{int(member.mtime) * 10**9}:0:{member.mode:o}"
        if member.isdir() and not one_file:
            place.folder(name, member.mode)
            folders.add(name)
        elif member.issym():
            place.link(name, f"l:{status}", member.linkname)
        elif member.islnk():  # tar sends a file's content under only one of its names
            with place.open(member.linkname.removeprefix("./")) as source:
                _write(place, name, f"f:{status}", source)
        elif member.isreg() and (content := tar.extractfile(member)):
            _write(place, name, f"f:{status}", content)
    return matched


def _parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]


def _write(place: Landing, name: str, signature: str, source: IO[bytes]) -> None:
    os.makedirs(place.partials, mode=0o700, exist_ok=True)
    partial = f"{place.partials}/{os.urandom(8).hex()}"
    try:
        with open(partial, "xb") as file:
            shutil.copyfileobj(source, file)
        place.file(name, signature, partial, blocks.checksum(partial, os.path.getsize(partial)))
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


class _Stream(io.RawIOBase):
    """Keeps a lost connection apart from a failure of the local disk."""

    def __init__(self, channel: pipe.Pipe, label: str) -> None:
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


def _greeting(stream: IO[bytes], raw: _Stream) -> tuple[str, str]:
    try:
        return Link(stream.read, len).greeting()
    except EOFError as error:
        raise raw.lost(error) from error
