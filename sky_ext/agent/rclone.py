"""Runs rclone against one bucket. It uses only flags that 1.53, the last resort, has too."""

from __future__ import annotations

import json
import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, Callable  # the one in collections.abc takes no [] on Python 3.8

from . import node, rclone_version
from .wire import Refusal

Progress = Callable[[int], None]  # gets the bytes moved so far

_NOT_FOUND = 3  # rclone's exit code
_REQUEST_SECONDS = 180
_STALL_SECONDS = 1800  # hashing one huge file shows no progress either
_MOST_ERRORS = 20  # with no file moved, the others would only fail in the same way
_BOUNDS = ("--contimeout=15s", "--timeout=120s", "--low-level-retries=3", "--use-json-log")
_COPY = ("-v", "--stats=1s", "--transfers=8", "--checkers=32")
# An image's own rclone or cloud settings must not redirect us.
_INHERITED = re.compile(r"PATH|HOME|LD_LIBRARY_PATH|SSL_CERT_\w+|(?i:\w+_proxy)")


class Failure(Refusal):
    """rclone gave up. The argument is its reason, in one line."""


class Missing(Failure):
    """There is no such bucket."""


class Remote:
    """A bucket, or a folder in one. Its credentials are in a file in the node's memory."""

    def __init__(self, key: str, location: str) -> None:
        self.config = f"{node.MEMORY}/bucket-{key}.conf"
        self.location = location  # BUCKET or BUCKET/PREFIX
        self.root = f"bucket:{location}"

    def configure(self, options: dict[str, str]) -> bool:
        """Returns whether these, or the program, differ from those so far.

        A backend's option belongs here: as a flag or variable it would rename a mount's cache.
        """
        program, version = rclone_version.chosen()
        if options["type"] == "s3" and version[:2] == (1, 60):
            options = {**options, "no_head": "true"}  # R2 refuses its check after an upload
        lines = [f"# for {program}", "[bucket]", *map(" = ".join, options.items()), ""]
        text = "\n".join(lines)
        with suppress(FileNotFoundError), open(self.config, encoding="utf-8") as file:
            if file.read() == text:
                return False
        node.write(self.config, text)
        return True

    def command(self, *arguments: str) -> list[str]:
        return [rclone_version.chosen()[0], f"--config={self.config}", *_BOUNDS, *arguments]

    def probe(self) -> None:
        """Raise unless it can be listed. A folder that is not there lists quickly."""
        self._ask("lsf", f"{self.root}/.sky-ext-probe/")

    def create(self) -> None:
        bucket = self.root.partition("/")[0]
        self._ask("mkdir", bucket, RCLONE_CONFIG_BUCKET_NO_CHECK_BUCKET="false")

    def object_version(self) -> str:
        """The time and size of the one object that the location names. Empty for a folder."""
        parent, _, name = self.location.rpartition("/")
        if not parent:
            return ""
        flags = ("--files-only", "--format=ts", "--no-traverse", "--files-from=/dev/stdin")
        with suppress(Failure):  # `probe` gives the better reason
            return self._ask("lsf", *flags, f"bucket:{parent}", given=f"/{name}\n").strip()
        return ""

    def download(self, folder: str, unless_in: str | None, progress: Progress) -> None:
        """Fetch into `folder` all that is not, the same, in the folder `unless_in`."""
        # Old versions would set the time of what they compare with, and so make it look changed.
        compare = [f"--compare-dest={unless_in}", "--no-update-modtime"] if unless_in else []
        flags = ("--retries=3", "--use-server-modtime", *compare)
        for _ in self._copy([*flags, self.root, folder], "", progress):
            pass

    def upload(
        self, folder: str, names: Sequence[str], as_they_are: bool, progress: Progress
    ) -> Iterator[str]:
        """Send these files, and yield each one that the store has confirmed.

        A file that changes on the way fails, unless they go `as_they_are`.
        """
        flags = ["--retries=1", "--copy-links", "--ignore-times", "--no-traverse"]
        flags += ["--local-no-check-updated"] if as_they_are else []
        left = set(names)
        listed = "".join(f"/{name}\n" for name in names if _can_be_listed(name))
        for name in self._copy(
            [*flags, "--files-from=/dev/stdin", folder, self.root], listed, progress
        ):
            if name in left:
                left.remove(name)
                yield name
        # rclone passes over a name that it would spell otherwise, and says nothing.
        for name in sorted(left):
            with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
                self._ask("rcat", f"{self.root}/{name}", source=file)
                yield name

    def _ask(
        self, *arguments: str, given: str = "", source: IO[bytes] | None = None, **env: str
    ) -> str:
        try:
            done = subprocess.run(
                self.command("--retries=1", *arguments),
                stdin=source,
                input=None if source else given.encode(),
                capture_output=True,
                env={**environment(), **env},
                timeout=None if source else _REQUEST_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"no answer in {_REQUEST_SECONDS} s") from None
        if done.returncode:
            kind = Missing if done.returncode == _NOT_FOUND else Failure
            raise kind(last_reason(done.stderr) or f"rclone exited with code {done.returncode}")
        return done.stdout.decode(errors="replace")

    def _copy(self, arguments: list[str], given: str, progress: Progress) -> Iterator[str]:
        """Yields the names that were copied. If we die, rclone's next log line ends it too."""
        pipe, watch = subprocess.PIPE, _Watch(progress)
        command = self.command("copy", *_COPY, *arguments)
        with subprocess.Popen(
            command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, env=environment()
        ) as process:
            assert process.stdin and process.stderr
            try:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(given.encode())
                for entry in map(_entry, process.stderr):
                    watch.see(entry)
                    if entry["msg"].startswith("Copied") and "object" in entry:
                        yield entry["object"]
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise Failure(watch.reason or f"rclone exited with code {process.returncode}")


class _Watch:
    """Follows the log of a copy, and gives up on one that gets nowhere."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.reason = ""
        self.counts: list[int] = []
        self.moved = time.monotonic()

    def see(self, entry: dict[str, Any]) -> None:
        if not (stats := entry.get("stats")):
            if entry.get("level") not in ("info", "debug") and entry["msg"]:
                self.reason = _reason(entry)
            return
        self.progress(stats["bytes"])
        counts = [stats.get(name, 0) for name in ("bytes", "checks", "transfers", "listed")]
        if counts != self.counts:
            self.counts, self.moved = counts, time.monotonic()
        if stats["errors"] >= _MOST_ERRORS and not stats["transfers"]:
            raise Failure(self.reason)
        if time.monotonic() - self.moved > _STALL_SECONDS:
            raise Failure(f"no progress in {_STALL_SECONDS} s")


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}


def last_reason(log: bytes) -> str:
    entries = [entry for entry in map(_entry, log.splitlines()) if entry["msg"].strip()]
    return _reason(entries[-1]) if entries else ""


def _entry(line: bytes) -> dict[str, Any]:
    """Old versions end in plain text, whose indented lines add only request ids."""
    text = line.decode(errors="replace")
    with suppress(ValueError, TypeError):
        return {"msg": "", **json.loads(text)}
    return {"msg": "" if text[:1].isspace() else text}


def _reason(entry: dict[str, Any]) -> str:
    text = " ".join(entry["msg"].partition("\n\t")[0].split())
    text = re.sub(r"^[\d/]+ [\d:]+ |^(Failed to \w+( with \d+ errors)?: )", "", text)
    text = re.sub(r"sig=[^&\s\"]+", "sig=***", text)  # Azure's errors quote the signed URL
    return text.rpartition("last error was: ")[2][:400].rstrip(".")


def _can_be_listed(name: str) -> bool:
    """rclone's lists hold one name a line, and lose the spaces around it."""
    return name.isprintable() and name == name.strip()
