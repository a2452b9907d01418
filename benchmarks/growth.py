"""How time and memory grow with size: `python -m benchmarks.growth [PART]...`."""

from __future__ import annotations

import os
import queue
import shutil
import socket
import sys
import threading
import time
from contextlib import suppress
from unittest import mock

import sky_ext
from benchmarks.timing import POD, bench, middle, verdict
from sky_ext.state import rentals
from tests.fakes import network

ROUND_TRIP = 0.040
GIGABYTE = 10**9


def nodes() -> None:
    """On the fake Azure, since RunPod has no clusters of 32."""
    took = {}
    with bench("azure", boot_seconds=5) as on:
        for pool in ("cores", "Standard_D2s_v5"):
            on.cloud.set_quota("eastus", 100, of=pool)
        for count in (1, 32):
            size = ("--infra", "azure/eastus", "-t", "Standard_D2s_v5", "--num-nodes", count)
            sample = on.run("launch", "-c", "wide", "-y", *size, "echo hello")
            took[count] = sample.to_first_output
            print(f"{count} nodes, 5 s boot: {took[count]:.1f} s, {sample.api_calls} API calls")
            on.run("down", "-y", "wide")
    print(f"  ratio {took[32] / took[1]:.2f}, {verdict(took[32] / took[1], 2)}")


def clusters() -> None:
    """CPU pods, since 200 GPUs would pass the account's spend limit."""
    task = sky_ext.Task.from_dict({"resources": {"infra": "runpod", "cpus": "2+"}})
    with bench() as on, mock.patch.dict(os.environ, on.laptop.environment(), clear=True):
        for number in range(1, 201):
            sky_ext.launch(task, f"c{number}")
            if number in (1, 200):
                sample = on.run("status", "--refresh")
                up = sum(cluster.status == "UP" for cluster in sky_ext.status())
                print(
                    f"status --refresh, {up} clusters up: {sample.seconds:.1f} s, "
                    f"{sample.api_calls} API calls, {sample.peak_mb:.0f} MB"
                )


def files() -> None:
    with bench() as on:
        on.run("launch", "-c", "b", *POD)
        bare = middle([on.run("exec", "b", "echo") for _ in range(5)], "to_first_output")
        extra = {}
        for count in (5_000, 50_000):
            for number in range(count):
                path = on.laptop.cwd / f"d{number // 100}" / f"f{number}.py"
                path.parent.mkdir(exist_ok=True)
                path.write_text(f"value = {number}\n")
            (on.laptop.cwd / ".gitignore").write_text("__pycache__/\n*.log\n.venv/\nbuild/\n")
            first, *again = (on.run("exec", "b", "--workdir", ".", "echo") for _ in range(6))
            extra[count] = middle(again, "to_first_output") - bare
            print(f"{count} files: sent in {first.seconds:.1f} s; unchanged, {extra[count]:.2f} s")
        ratio = extra[50_000] / extra[5_000]
        print(f"  5,000: {verdict(extra[5_000], 0.5)}; ratio {ratio:.1f}, {verdict(ratio, 10)}")


def bulk() -> None:
    streams = {
        "1 GB of lines": f"yes a line of a log | head -c {GIGABYTE}",
        "one line of 1 GB": f"head -c {GIGABYTE} /dev/zero | tr '\\0' x",
        "1 GB that is not UTF-8": f"head -c {GIGABYTE} /dev/urandom",
    }
    # The largest agent process on the head, once the output has been written.
    peak = "; cat $(pgrep -x sky-ext | sed 's,.*,/proc/&/status,') | grep VmHWM >~/peak"
    with bench() as on:
        size = ("--infra", "runpod", "--gpus", "H100-SXM:8", "--num-nodes", 2)
        on.run("launch", "-c", "b", "-y", *size)
        head = on.cloud.pods[0].machine
        for name, script in {"one short line": "echo", **streams}.items():
            sample = on.run("exec", "b", script + peak)
            agent = max(int(line.split()[1]) for line in head.run("cat ~/peak").splitlines())
            print(
                f"Printing {name}: {sample.seconds:.1f} s, client {sample.peak_mb:.0f} MB, "
                f"agent {agent / 1024:.0f} MB"
            )
            head.run("rm ~/.sky_ext/jobs/*.log")
            shutil.rmtree(on.laptop.state / "logs")
    with bench() as on:
        on.run("launch", "-c", "b", *POD)
        with (on.laptop.cwd / "big").open("wb") as file:
            file.truncate(2 * GIGABYTE)
        sample = on.run("exec", "b", "--workdir", ".", "wc -c big")
        print(f"A 2 GB file goes up: {sample.seconds:.1f} s, client {sample.peak_mb:.0f} MB")


def latency() -> None:
    with bench() as on, mock.patch.dict(os.environ, on.laptop.environment(), clear=True):
        (on.laptop.cwd / "train.py").write_text("print('hello')\n")
        on.run("launch", "-c", "b", *POD, "--workdir", ".")
        (rental,) = rentals.present()
        login = rental.nodes[0].login
        login.addresses = [_slow_proxy(login.addresses[0])]
        rentals.located(rental, rental.nodes, rental.envs)
        samples = [on.run("exec", "b", "--workdir", ".", "echo") for _ in range(7)]
        took = middle(samples, "to_first_output")
        print(f"exec with a 40 ms round trip: {took:.2f} s, {verdict(took, 1.3)}")


def _slow_proxy(target: tuple[str, int]) -> tuple[str, int]:
    listener = socket.create_server((network.HUB, 0))

    def accept() -> None:
        while True:
            near = listener.accept()[0]
            time.sleep(ROUND_TRIP)  # TCP's own handshake
            far = socket.create_connection(target)
            _delay(near, far)
            _delay(far, near)

    threading.Thread(target=accept, daemon=True).start()
    return network.HUB, listener.getsockname()[1]


def _delay(source: socket.socket, sink: socket.socket) -> None:
    on_the_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read() -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                on_the_way.put((time.monotonic() + ROUND_TRIP / 2, data))
        on_the_way.put((0, b""))

    def write() -> None:
        with suppress(OSError):
            while (packet := on_the_way.get())[1]:
                time.sleep(max(0, packet[0] - time.monotonic()))
                sink.sendall(packet[1])
            sink.shutdown(socket.SHUT_WR)

    for work in (read, write):
        threading.Thread(target=work, daemon=True).start()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (nodes, clusters, files, bulk, latency)}
    for name in sys.argv[1:] or parts:
        parts[name]()
