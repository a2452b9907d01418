"""Copies the connections of an owner-only socket to another address, inside the station.

It does for a replica on this computer what `ssh -L` does for a rented one. It also cuts what
Caddy cannot: an answer that falls silent on a socket, and the WebSockets of a revoked token.
"""

from __future__ import annotations

import socket
import threading
import time
from contextlib import suppress

from . import node


class Relay:
    def __init__(self, path: str, to: int | str, patience: float | None = None) -> None:
        """`to` is a port on loopback, or the path of a socket."""
        self.path, self.patience, self._to = path, patience, to
        self._open: set[socket.socket] = set()
        node.remove(path)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Accept no more connections. Those that are open go on."""
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which ends its thread
        node.remove(self.path)

    def cut(self) -> None:
        """Close it, and end the connections that are open."""
        self.close()
        for each in self._open.copy():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._open.add(near := self._listener.accept()[0])
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near: socket.socket) -> None:
        moved = [time.monotonic()]  # when bytes last passed, in either direction
        with near, suppress(OSError), self._connect() as far:
            far.settimeout(self.patience)
            sending = threading.Thread(target=_copy, args=(near, far, moved), daemon=True)
            sending.start()
            _copy(far, near, moved)
            sending.join()
        self._open.discard(near)

    def _connect(self) -> socket.socket:
        if isinstance(self._to, int):
            far = socket.create_connection(("localhost", self._to))
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return far
        far = socket.socket(socket.AF_UNIX)
        far.connect(self._to)
        return far


def _copy(source: socket.socket, sink: socket.socket, moved: list[float]) -> None:
    with suppress(OSError):
        while True:
            try:
                if not (data := source.recv(1 << 18)):
                    break
            except socket.timeout:
                if time.monotonic() - moved[0] < (source.gettimeout() or 0):
                    continue  # A server may be silent while it is being sent something.
                break
            sink.sendall(data)
            moved[0] = time.monotonic()
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
