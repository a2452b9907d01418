"""A command on a node, seen as two byte streams, and how to get one on this machine."""

from __future__ import annotations

import os
import re
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from sky_ext import waiting
from sky_ext.agent.wire import CHUNK

T = TypeVar("T")

WAKE_SECONDS = 0.2  # a blocked read or write looks this often whether it has been called off
SILENCE_SECONDS = 45  # agents send a heartbeat every five

# A local node gets what finds programs and reaches package indexes, and no credentials.
_INHERITED = re.compile(
    r"PATH|USER|LOGNAME|LANG|LC_\w+|TZ|TERM|TMPDIR|LD_LIBRARY_PATH|CUDA_HOME"
    r"|(?i:\w+_proxy)|PIP_\w+|UV_\w+|SSL_CERT_\w+|\w+_CA_BUNDLE"
)


class Socket(Protocol):
    def recv(self, size: int, /) -> bytes: ...
    def send(self, data: bytes, /) -> int: ...


@dataclass
class Pipe:
    socket: Socket  # with a timeout of WAKE_SECONDS
    close: Callable[[], None]
    complaint: Callable[[], str] = lambda: ""  # the command's last line on stderr
    unread: Callable[[], int] = lambda: 0  # grows with heartbeats while we only write

    def read(self, size: int) -> bytes:
        return self._patiently(lambda: self.socket.recv(size))

    def write(self, data: bytes) -> None:
        done = 0

        def some() -> int:
            return self.socket.send(data[done : done + CHUNK])

        while done < len(data):
            if not (sent := self._patiently(some)):
                raise EOFError("the connection closed")
            done += sent

    def _patiently(self, call: Callable[[], T]) -> T:
        silence = Silence(self.unread)
        while True:
            try:
                return call()
            except TimeoutError:
                silence.check()


class Silence:
    """Times one read or write. A slow link is not a dead one while heartbeats arrive."""

    def __init__(self, unread: Callable[[], int]) -> None:
        self._unread = unread
        self._last = unread()
        self._since = time.monotonic()

    def check(self) -> None:
        """Raise if the command has been called off, or the other side is gone."""
        waiting.checkpoint()
        if (unread := self._unread()) != self._last:
            self._last, self._since = unread, time.monotonic()
        if time.monotonic() - self._since > SILENCE_SECONDS:
            raise ConnectionError(f"no answer for {SILENCE_SECONDS} s")


def local_environment(folder: str) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    return {**kept, "HOME": folder}


def open_local(folder: str, command: str) -> Pipe:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            ["sh", "-c", command],
            env=local_environment(folder),
            cwd="/",
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    ours.settimeout(WAKE_SECONDS)

    def close() -> None:
        ours.close()
        try:
            process.wait(0.2)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    return Pipe(ours, close)
