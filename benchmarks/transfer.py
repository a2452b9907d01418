"""Large files over a long link, beside scp: `python -m benchmarks.transfer [MEGABYTES]`."""

from __future__ import annotations

import filecmp
import os
import sys

from benchmarks.link import relayed
from benchmarks.timing import POD, Bench, bench

ROUND_TRIP = 0.150
TARGET = 3  # times as fast as scp
MEGABYTE = 10**6


def long_link(megabytes: int) -> None:
    with bench() as on:
        on.run("launch", "-c", "b", *POD)
        here = on.laptop.cwd
        with relayed(ROUND_TRIP):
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
        with relayed(0) as link:
            on.run("exec", "b", "--workdir", "up", "--num-nodes", 4, "test -s big; echo")
        sizes = {pod.machine.run("wc -c <~/sky_workdir/big").strip() for pod in on.cloud.pods}
    if sizes != {str(megabytes * MEGABYTE)}:
        raise SystemExit(f"The nodes got {sizes} bytes.")
    times = sum(link.sent) / (megabytes * MEGABYTE)
    print(f"{megabytes} MB to 4 nodes: the uplink carried it {times:.2f} times")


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
