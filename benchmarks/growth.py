"""How time and memory grow with size: `python -m benchmarks.growth [PART]...`."""

from __future__ import annotations

import os
import shutil
import sys
import time
from unittest import mock

import sky_ext
from benchmarks.link import relayed
from benchmarks.timing import POD, bench, middle, verdict
from tests.fakes import faults

BOOT = 5  # seconds
ROUND_TRIP = 0.040
GIGABYTE = 10**9
COPY_JOBS = """\
import json, shutil, sys
job = json.load(open("jobs/2.json"))
for number in range(3, int(sys.argv[1]) + 1):
    json.dump({**job, "id": number}, open(f"jobs/{number}.json", "w"))
    shutil.copy("memory/job-2.json", f"memory/job-{number}.json")
"""


def nodes() -> None:
    """On the fake Azure, since RunPod has no clusters of 32.

    The clock starts at the first create, after the imports. Boots are instant, so that no gap
    between polls is counted, and a boot's seconds are added to both sides afterwards.
    """
    took, samples, created = {}, {}, []
    with bench("azure") as on:
        for pool in ("cores", "Standard_D2s_v5"):
            on.cloud.set_quota("eastus", 100, of=pool)
        note = faults.before(lambda *_: created.append(time.perf_counter()))
        on.cloud.inject(note, on="create", times=None)
        for count in (1, 32):
            created.clear()
            size = ("--infra", "azure/eastus", "-t", "Standard_D2s_v5", "--num-nodes", count)
            samples[count] = sample = on.run("launch", "-c", "wide", "-y", *size, "echo hello")
            took[count] = sample.began + sample.to_first_output - created[0]
            print(
                f"{count} nodes: {took[count]:.1f} s from the first create to the first output; "
                f"{sample.processor:.1f} s of processor time, {sample.api_calls} API calls"
            )
            on.run("down", "-y", "wide")
    each = (samples[32].processor - samples[1].processor) / 31
    print(f"  Each further node costs the launcher {each * 1000:.0f} ms of processor time")
    ratio = (BOOT + took[32]) / (BOOT + took[1])
    print(
        f"  ratio {took[32] / took[1]:.1f}; with a {BOOT} s boot {ratio:.2f}, {verdict(ratio, 2)}"
    )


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
    with bench() as on:
        (on.laptop.cwd / "train.py").write_text("print('hello')\n")
        on.run("launch", "-c", "b", *POD, "--workdir", ".")
        with relayed(ROUND_TRIP):
            samples = [on.run("exec", "b", "--workdir", ".", "echo") for _ in range(7)]
        took = middle(samples, "to_first_output")
        print(f"exec with a 40 ms round trip: {took:.2f} s, {verdict(took, 1.3)}")


def queue() -> None:
    """Each submit runs one round of the scheduler. The waiting jobs are copies of a real one."""
    submit = ("exec", "b", "-d", "--gpus", 1, "sleep 3600")
    with bench() as on:
        on.run("launch", "-c", "b", *POD)
        head = on.cloud.pods[0].machine
        bare = middle([on.run(*submit) for _ in range(5)])
        for count in (2_000, 8_000):
            head.run(f"cd ~/.sky_ext; python3 - {count} <<'END'\n{COPY_JOBS}END")
            extra = middle([on.run(*submit) for _ in range(5)]) - bare
            if int(head.run("grep -l QUEUED ~/.sky_ext/jobs/*.json | wc -l")) < count:
                raise SystemExit("The jobs did not stay in the queue.")
            print(f"A submit behind {count} waiting jobs: {extra:.2f} s on top of `exec`")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (nodes, clusters, files, bulk, latency, queue)}
    for name in sys.argv[1:] or parts:
        parts[name]()
