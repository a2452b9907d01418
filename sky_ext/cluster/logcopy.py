"""The local copy of a job's log, which outlives the cluster. It is capped, and pruned."""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sky_ext import home
from sky_ext.agent.jobs.logs import Secrets, tail
from sky_ext.errors import StateError
from sky_ext.remote.connection import Agent
from sky_ext.state import jobs
from sky_ext.state.records import Rental

PART_BYTES = 16 << 20  # a copy keeps its newest part and the one before
_PIECE = 1 << 20
_ALL_BYTES = 1 << 30
_KEPT_SECONDS = 30 * 86400
_CUT = b"sky-ext: the start of the log is not in this copy\n"


def path(rental: Rental, job_id: int) -> Path:
    return home.path() / "logs" / rental.name_on_cloud / f"{int(job_id)}.log"


def remarks_path(rental: Rental, job_id: int) -> Path:
    """What was said when the job's results were fetched, for whoever looks later."""
    return path(rental, job_id).with_suffix(".results")


def latest(rental: Rental) -> int:
    return max((int(file.stem) for file in path(rental, 0).parent.glob("[0-9]*.log")), default=0)


def read(newest: Path, last_lines: int) -> Iterator[bytes]:
    parts = [part for part in (newest.with_suffix(".log.old"), newest) if part.exists()]
    if last_lines:
        text = b""
        for part in reversed(parts):
            if (missing := last_lines - len(text.splitlines())) > 0:
                text = tail(str(part), missing)[0] + text
        yield text
        return
    for part in parts:
        with part.open("rb") as file:
            while data := file.read(1 << 16):
                yield data


def read_on(newest: Path, position: int, last_lines: int = 0) -> tuple[bytes, int]:
    """For following a copy that is being written: its next piece, and the position after that."""
    place, data = _place(newest), b""
    start, end = place["before"], place["before"] + place["size"]
    with suppress(FileNotFoundError):
        if last_lines:
            data, size = tail(str(newest), last_lines)
            return data, start + size
        if (position := min(position, end)) < start:
            newest, end = newest.with_suffix(".log.old"), start
            position = max(position, start := end - newest.stat().st_size)
        with newest.open("rb") as file:
            file.seek(position - start)
            data = file.read(min(end - position, _PIECE))
    return data, position + len(data)


def _place(file: Path) -> dict[str, Any]:
    """How far the copy has come. It is written only after the bytes that it counts."""
    place = {"offset": 0, "size": 0, "before": 0, "source": ""}
    with suppress(OSError, ValueError):
        place.update(json.loads(file.with_suffix(".at").read_bytes()))
    return place


def prune() -> None:
    """Copies that are a month old go, and then the oldest until the rest is small enough."""
    too_old, room = time.time() - _KEPT_SECONDS, _ALL_BYTES
    jobs.forget_closed(too_old)
    with suppress(OSError):
        logs = [(file.stat(), file) for file in (home.path() / "logs").glob("*/[0-9]*.log*")]
        logs = [(status, file) for status, file in logs if file.parent.name != "debug"]
        for status, file in sorted(logs, key=lambda each: -each[0].st_mtime):
            if (room := room - status.st_size) < 0 or status.st_mtime < too_old:
                for part in list(file.parent.glob(f"{file.name.partition('.')[0]}.*")):
                    part.unlink()
                with suppress(OSError):
                    file.parent.rmdir()


class LogCopy:
    """`offset` is how far in the head's log it has come; masks make the two differ."""

    def __init__(self, file: Path, mark: int) -> None:
        self._path, self._mark = file, mark
        self._held = b""
        place = _place(file)
        self.offset: int = place["offset"]
        self._before, self._source = place["before"], place["source"]
        os.close(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600))
        if file.stat().st_size > place["size"]:  # its last writer died before it could say so
            os.truncate(file, place["size"])

    def follow(self, data: bytes, at: int, secrets: Secrets, final: bool = False) -> None:
        """Take the piece of the unmasked log that starts at `at`. A full disk ends the copy."""
        if (known := self.offset + len(self._held) - at) >= 0:
            self._held += data[known:]
            text, taken = secrets.mask(self._held, final)
            self._held = self._held[taken:]
            with suppress(OSError):
                self._add([text])
                self._reached(self.offset + taken)

    def turn_to(self, source: str) -> None:
        """A managed job's copy goes on with the log of each new attempt."""
        if source != self._source:
            self._source = source
            self._reached(0)

    def remark(self, text: str) -> None:
        with self._path.open("rb") as file:
            file.seek(max(0, self._path.stat().st_size - 1))
            lead = "" if file.read() in (b"", b"\n") else "\n"
        self._add([f"{lead}sky-ext: {text}\n".encode(errors="replace")])
        self._reached(self.offset)

    def fetch(self, head: Agent, job_id: int, most: int) -> None:
        self._add(head.stream("copy_log", job_id=job_id, offset=self.offset, most=most))
        self._reached(int(head.reply()))

    def _add(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            if self._path.stat().st_size >= PART_BYTES:
                if (old := self._path.with_suffix(".log.old")).exists():
                    with self._path.open("r+b") as file:
                        file.write(_CUT)
                self._before += self._path.stat().st_size
                self._path.replace(old)
                self._path.touch(0o600)
                self._reached(self.offset)
            with self._path.open("ab") as file:
                file.write(piece)

    def _reached(self, offset: int) -> None:
        self.offset = offset
        place = {"format": 1, "offset": offset, "size": self._path.stat().st_size}
        place.update(before=self._before, source=self._source)
        os.pwrite(self._mark, json.dumps(place).encode().ljust(200), 0)


@contextmanager
def opened(file: Path) -> Iterator[LogCopy | None]:
    """None while another command is writing the copy, or if nothing can be written here."""
    copy, mark = None, None
    with suppress(OSError, StateError):
        home.folder("logs", file.parent.name)
        mark = os.open(file.with_suffix(".at"), os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        copy = LogCopy(file, mark)
    try:
        yield copy
    finally:
        if mark is not None:
            os.close(mark)
