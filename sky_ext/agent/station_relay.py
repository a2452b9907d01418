"""Copies the connections of an owner-only socket to another address, inside the station.

It does for a replica on this computer what `ssh -L` does for a rented one. It also does what Caddy
cannot: it cuts an answer that falls silent and the WebSockets of a revoked token, and it keeps a
request that was dropped from being repeated.
"""

from __future__ import annotations

import re
import socket
import threading
import time
from contextlib import suppress

from . import node

_CHUNK = 1 << 16
_REQUEST = re.compile(rb"[A-Z]+ [/*]")


class Relay:
    def __init__(self, path: str, to: int | str) -> None:
        """`to` is a port on loopback, or the path of a socket."""
        self.patience: float | None = None  # the longest silence that an answer may have
        self._path, self._to = path, to
        self._open: set[socket.socket] = set()
        node.remove(path)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Accept no more connections. Those that are open go on."""
        with self._listener:
            _shut(self._listener)  # which ends its thread
        node.remove(self._path)

    def cut(self) -> None:
        """Close it, and end the connections that are open."""
        self.close()
        for each in self._open.copy():
            _shut(each)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                self._open.add(near := self._listener.accept()[0])
            except OSError:  # It is being closed, or the files are used up for the moment.
                time.sleep(0.05)
                continue
            try:
                threading.Thread(target=self._join, args=[near], daemon=True).start()
            except RuntimeError:  # The threads are used up for the moment.
                self._open.discard(near)
                near.close()

    def _join(self, near: socket.socket) -> None:
        with near, suppress(OSError, RuntimeError), self._connect() as far:
            far.settimeout(self.patience)
            _Connection(near, far).run()
        self._open.discard(near)

    def _connect(self) -> socket.socket:
        if isinstance(self._to, int):
            far = socket.create_connection(("localhost", self._to))
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return far
        far = socket.socket(socket.AF_UNIX)
        far.connect(self._to)
        return far


class _Connection:
    def __init__(self, near: socket.socket, far: socket.socket) -> None:
        self._near, self._far = near, far
        self._moved = time.monotonic()  # when bytes last passed, in either direction
        self._is_unanswered = False

    def run(self) -> None:
        sending = threading.Thread(target=self._send, daemon=True)
        sending.start()
        with suppress(OSError):
            while data := self._receive():
                self._is_unanswered = False
                self._near.sendall(data)
                self._moved = time.monotonic()
        _shut(self._far)
        with suppress(OSError):
            # If a reused connection ends without a byte, Go's HTTP client sends a request that it
            # deems safe again, over each idle connection in turn. It leaves a broken answer alone.
            if self._is_unanswered:
                self._near.sendall(b"\n")
            self._near.shutdown(socket.SHUT_WR)
        sending.join()

    def _receive(self) -> bytes:
        while True:
            try:
                return self._far.recv(_CHUNK)
            except socket.timeout:  # A server may be silent while it is being sent something.
                if time.monotonic() - self._moved >= (self._far.gettimeout() or 0):
                    raise

    def _send(self) -> None:
        with suppress(OSError):
            while data := self._near.recv(_CHUNK):
                if _REQUEST.match(data):
                    self._is_unanswered = True
                self._far.sendall(data)
                self._moved = time.monotonic()
        with suppress(OSError):
            while self._near.recv(_CHUNK):
                pass  # A server may refuse an upload early, and its answer must still be read.
        _shut(self._far)


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
