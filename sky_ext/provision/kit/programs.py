"""Runs one of the user's own programs, such as ssh or kubectl, so that it can be called off."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from sky_ext import parallel, waiting


def run(
    words: Sequence[str], stdin: bytes, timeout: float, heard: Callable[[], object] = lambda: None
) -> subprocess.CompletedProcess[bytes] | None:
    """Return what came of it, or None if time ran out. `heard` is called at its first output."""
    pipe, deadline = subprocess.PIPE, time.monotonic() + timeout
    # With a session of its own, it has no terminal to prompt on, and Ctrl-C does not reach it.
    child = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    assert child.stdin and child.stdout and child.stderr
    parallel.Started(partial(_send, child.stdin, stdin))
    output = parallel.Started(partial(_receive, child.stdout, heard))
    errors = parallel.Started(partial(_receive, child.stderr, lambda: None))
    try:
        while not (output.done() and errors.done() and child.poll() is not None):
            if time.monotonic() > deadline:
                return None
            waiting.sleep(0.003)
    finally:
        child.kill()  # Its group is spared, as a jump host's `ssh` may carry other calls by now.
        child.wait()
    return subprocess.CompletedProcess(words, child.returncode, output.result(), errors.result())


def _send(stream: IO[bytes], data: bytes) -> None:
    with suppress(OSError), stream:
        stream.write(data)


def _receive(stream: IO[bytes], heard: Callable[[], object]) -> bytes:
    with stream:
        if first := stream.read(1):
            heard()
        return first + stream.read()
