"""Turns pieces of logs into output: as they are, or with times and job ids before their lines."""

from __future__ import annotations

import re
import time
from collections import defaultdict

from sky_ext.agent.jobs.log_times import UNKNOWN, Timed
from sky_ext.events import Notice, Output, Report

_LONGEST_LINE = 1 << 16
_FORM = "%Y-%m-%d %H:%M:%S "
_NO_TIME = b" " * len(time.strftime(_FORM))
# A progress bar goes back to the start of its line, so each of its states gets a time of its own.
_LINE_START = re.compile(rb"\n(?=[^\r]|\r\n)|\r(?=[^\r\n])")
_UNTIMED = "Some lines have no times. Older releases of sky-ext recorded none."


class LogOutput:
    """Reports the pieces of one log, or of several whose lines take turns."""

    def __init__(self, report: Report, timestamps: bool = False) -> None:
        self.report, self._timestamps = report, timestamps
        self._unfinished: dict[int, bytes] = defaultdict(bytes)
        self._last_byte: dict[int, bytes] = {}
        self._has_explained = False

    def add(self, piece: Timed, job_id: int = 0, is_last: bool = False) -> None:
        """Report a piece. With a `job_id`, only whole lines are reported, each with that id."""
        data, label = piece.data, b"(job %d) " % job_id if job_id else b""
        if self._timestamps:
            data, label = self._stamped(piece, job_id, label), b""
        if job_id:
            *lines, rest = (self._unfinished[job_id] + data).split(b"\n")
            if rest and (is_last or len(rest) > _LONGEST_LINE):
                lines, rest, self._last_byte[job_id] = [*lines, rest], b"", b"\n"
            data = b"".join(b"%s%s\n" % (label, line) for line in lines)
            self._unfinished[job_id] = rest
        if data:
            self.report(Output(data))

    def _stamped(self, piece: Timed, job_id: int, label: bytes) -> bytes:
        """Return a piece with the time and the label wherever a line begins."""
        seconds, parts = {0: UNKNOWN, **dict(piece.marks)}, []
        for start, end in zip(seconds, [*list(seconds)[1:], None], strict=True):
            if data := piece.data[start:end]:
                before, self._last_byte[job_id] = self._last_byte.get(job_id, b"\n"), data[-1:]
                lead = rb"\g<0>" + self._stamp(seconds[start]) + label
                parts.append(_LINE_START.sub(lead, before + data)[1:])
        return b"".join(parts)

    def _stamp(self, second: int) -> bytes:
        if second != UNKNOWN:
            return time.strftime(_FORM, time.localtime(second)).encode()
        if not self._has_explained:
            self._has_explained = True
            self.report(Notice(_UNTIMED))
        return _NO_TIME
