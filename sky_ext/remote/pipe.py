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

T = TypeVar("T")

WAKE_SECONDS = 0.2  # a blocked read or write looks this often whether it has been called off
_SILENCE_SECONDS = 45  # agents send a heartbeat every five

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

    def read(self, size: int) -> bytes:
        return _patiently(lambda: self.socket.recv(size))

    def write(self, data: bytes) -> None:
        def some() -> int:
            return self.socket.send(data)

        while data:
            if not (sent := _patiently(some)):
                raise EOFError("the connection closed")
            data = data[sent:]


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


def _patiently(call: Callable[[], T]) -> T:
    deadline = time.monotonic() + _SILENCE_SECONDS
    while True:
        try:
            return call()
        except TimeoutError:
            waiting.checkpoint()
            if time.monotonic() > deadline:
                raise TimeoutError(f"no answer for {_SILENCE_SECONDS} s") from None
