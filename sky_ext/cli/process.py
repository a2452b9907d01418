"""The process's signals and standard streams, made safe for work that must not be cut short."""

from __future__ import annotations

import io
import os
import signal
import sys
from contextlib import suppress
from typing import Any, TextIO

from sky_ext import waiting
from sky_ext.errors import SkyExtError

_BUSY = b"\nStill cleaning up, so that nothing is left billing. Ctrl-\\ quits at once.\n"


class OutputError(SkyExtError):
    """stdout is full or closed."""


def catch_signals(outlive_terminal: bool) -> None:
    """A closed terminal or a `kill` gets the same clean-up as Ctrl-C, unless nohup is in use."""
    for number in waiting.SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    if outlive_terminal:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def ignore_signals() -> None:
    for number in waiting.SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(number: int, _frame: object) -> None:
    """Only the first signal interrupts: later ones would land in the clean-up that it began."""
    error = sys.exc_info()[1]
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if not error:
        raise KeyboardInterrupt
    if number == signal.SIGINT:
        with suppress(OSError):
            os.write(2, _BUSY)


def guard_streams() -> None:
    # The next file that is opened, such as the state file, would take a closed stream's number.
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    sys.stdout = _text(_Results(1, "w", closefd=False), sys.stdout)
    sys.stderr = _text(_Remarks(2, "w", closefd=False), sys.stderr)


def _text(raw: io.FileIO, like: TextIO | None) -> TextIO:
    encoding, errors = (like.encoding, like.errors) if like else ("utf-8", "replace")
    return io.TextIOWrapper(io.BufferedWriter(raw), encoding, errors, line_buffering=True)


class _Results(io.FileIO):
    """Fails once, and then drops the rest, which Python would otherwise try again at exit."""

    _failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._failed else super().write(data)
        except OSError as error:
            self._failed = True
            if isinstance(error, BrokenPipeError):  # as after `| head`, which needs no message
                raise
            hint = "Send the output somewhere else, or free some space. Clusters and jobs go on."
            raise OutputError(f"Cannot write to stdout: {error.strerror}.", hint) from error


class _Remarks(io.FileIO):
    """Progress that nobody reads any more, as after `2>&1 | head`, is no reason to give up."""

    def write(self, data: Any) -> int:
        with suppress(OSError):
            return super().write(data) or len(data)
        return len(data)
