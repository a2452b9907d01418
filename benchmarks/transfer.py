"""Large files over a long link, beside scp: `python -m benchmarks.transfer [MEGABYTES]`."""

from __future__ import annotations

import filecmp
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest import mock

from benchmarks.timing import POD, Bench, bench
from tests.fakes import forwarding, network

ROUND_TRIP = 0.150
TARGET = 3  # times as fast as scp
MEGABYTE = 10**6


def long_link(megabytes: int) -> None:
    with bench() as on:
        on.run("launch", "-c", "b", *POD)
        here = on.laptop.cwd
        with _relayed(ROUND_TRIP):
            scp = ("-F", *on.laptop.state.glob("ssh/*.conf"))
            _write(on, "up/small", 1)
            small = on.run("exec", "b", "--workdir", "up", "echo")
            _write(on, "up/big", megabytes)
            up = on.run("exec", "b", "--workdir", "up", "echo")
            scp_up = on.run(*scp, "up/big", "b:by-scp", program="scp")
            down = on.run("download", "b", "big", "ours")
            scp_down = on.run(*scp, "b:by-scp", "theirs", program="scp")
            again = on.run("download", "b", "big", "ours")
        if not filecmp.cmp(here / "up/big", here / "ours", shallow=False):
            raise SystemExit("The file came back changed.")
    for way, ours, theirs in (("up", up, scp_up), ("down", down, scp_down)):
        ratio = theirs.seconds / ours.seconds
        print(
            f"{megabytes} MB {way}, {ROUND_TRIP * 1000:.0f} ms round trip: {ours.seconds:.1f} s, "
            f"client {ours.peak_mb:.0f} MB; scp {theirs.seconds:.1f} s; {ratio:.1f} times as fast, "
            f"target {TARGET}: {'met' if ratio >= TARGET else 'MISSED'}"
        )
    print(f"  1 MB up: {small.seconds:.1f} s, client {small.peak_mb:.0f} MB")
    print(f"  The same download again: {again.seconds:.1f} s")


def uplink(megabytes: int) -> None:
    with bench() as on:
        size = ("--infra", "runpod", "--gpus", "A100-80GB-SXM:8", "--num-nodes", 4)
        on.run("launch", "-c", "b", "-y", *size)
        _write(on, "up/big", megabytes)
        with _relayed(0) as link:
            on.run("exec", "b", "--workdir", "up", "--num-nodes", 4, "test -s big; echo")
        sizes = {pod.machine.run("wc -c <~/sky_workdir/big").strip() for pod in on.cloud.pods}
    if sizes != {str(megabytes * MEGABYTE)}:
        raise SystemExit(f"The nodes got {sizes} bytes.")
    times = sum(link.sent) / (megabytes * MEGABYTE)
    print(f"{megabytes} MB to 4 nodes: the uplink carried it {times:.2f} times")


class _Link:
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
def _relayed(round_trip: float) -> Iterator[_Link]:
    link = _Link(round_trip)
    with mock.patch.object(forwarding, "_copy", link.copy):
        yield link


def _write(on: Bench, name: str, megabytes: int) -> None:
    path = on.laptop.cwd / name
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(MEGABYTE))


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 1000
    long_link(size)
    uplink(size // 10)
