"""A long link between the laptop and the pods."""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest import mock

from tests.fakes import forwarding, network


class Link:
    """Stands between this laptop and the pods' published ports, for us and OpenSSH alike.

    It delays and counts bytes. It has no limit on bandwidth, and loses nothing.
    """

    def __init__(self, round_trip: float) -> None:
        self._round_trip = round_trip
        self.sent: list[int] = []  # by the laptop, for each connection

    def copy(self, source: socket.socket, sink: socket.socket) -> None:
        on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        is_upstream = source.getsockname()[0] != network.HUB
        writer = threading.Thread(target=self._deliver, args=(on_the_way, sink))
        writer.start()
        time.sleep(self._round_trip)  # TCP's own handshake
        size = 0
        with suppress(OSError):
            while data := source.recv(1 << 18):
                on_the_way.put((time.monotonic() + self._round_trip / 2, data))
                size += len(data)
        self.sent.append(size * is_upstream)
        on_the_way.put((0, b""))
        writer.join()

    @staticmethod
    def _deliver(on_the_way: queue.SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (packet := on_the_way.get())[1]:
                time.sleep(max(0, packet[0] - time.monotonic()))
                sink.sendall(packet[1])
            sink.shutdown(socket.SHUT_WR)


@contextmanager
def relayed(round_trip: float) -> Iterator[Link]:
    link = Link(round_trip)
    with mock.patch.object(forwarding, "_copy", link.copy):
        yield link
