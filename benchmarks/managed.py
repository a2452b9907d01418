"""Managed jobs: how soon one recovers, the gap between trials, and how the controller scales."""

from __future__ import annotations

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.timing import POD, Bench, bench, verdict
from tests.fakes import cloud as fakes
from tests.fakes.waiting import eventually

ROUND_SECONDS = 4  # between the controller's listings of an account


def logged(rig: Bench, text: str, job: int = 1) -> int:
    file = rig.laptop.state / f"logs/jobs/{job}.log"
    return int(file.exists() and file.read_text().count(text))


def rows(rig: Bench) -> list[dict[str, Any]]:
    command = ["sky-ext", "jobs", "queue", "-o", "json"]
    return list(json.loads(subprocess.check_output(command, env=rig.laptop.environment())))


def recovery(name: str, losses: int = 3) -> None:
    with bench(name) as rig:
        wanted = rig.cloud.one_node
        place = ("--infra", wanted["infra"], "--gpus", wanted["accelerators"])
        spot = ["--use-spot"] * (name != "runpod")
        rig.run("jobs", "launch", "-y", "-d", *place, *spot, "echo started; sleep 600")
        eventually(lambda: logged(rig, "started\n"))
        seconds: list[float] = []
        for _ in range(losses):
            rig.cloud.preempt(rig.cloud.nodes[0])
            began = time.monotonic()
            eventually(lambda: logged(rig, "started\n") > len(seconds) + 1, 120)
            seconds.append(time.monotonic() - began)
        rig.run("jobs", "cancel", 1)
    worst = max(seconds)
    print(f"Recovery on {name}: {median(seconds):.1f} s, worst {worst:.1f} s; {verdict(worst, 15)}")


def seconds_between(trials: int, setup: str, run: str) -> float:
    """The median time from one trial's output to the next one's, on one machine."""
    with bench() as rig:
        task = rig.laptop.cwd / "trial.yaml"
        task.write_text(json.dumps({"workdir": ".", "setup": setup, "run": f"{run}; date +%s.%N"}))
        rig.run("jobs", "launch", *POD, "--num-jobs", trials, "--max-parallel", 1, task)
        logs = (rig.laptop.state / f"logs/jobs/{job + 1}.log" for job in range(trials))
        times = sorted(float(log.read_text().split()[-1]) for log in logs)
    return median(later - earlier for earlier, later in pairwise(times))


def gap() -> None:
    middle = seconds_between(30, "true", "true")
    print(f"From one trial's output to the next: {middle:.2f} s; {verdict(middle, 0.3)}")


def workdir() -> None:
    """The workdir has 2 GB of shards, 5,000 small files, and weights that each trial rewrites."""
    setup = """
        head -c 2000M /dev/zero | split -b 100M - shard-; head -c 9M /dev/urandom >best.pt
        mkdir src; seq 5000 | split -l 1 -a 3 - src/
    """
    for what, read in (("", "true"), (", all opened", "head -c 1 shard-* >/dev/null")):
        middle = seconds_between(10, setup, f"{read}; echo trained 1<>best.pt")
        print(f"Between trials with a 2 GB workdir{what}: {middle:.2f} s; {verdict(middle, 1)}")


def trials(count: int) -> None:
    with bench() as rig:
        whole = rig.run("jobs", "launch", *POD, "--num-jobs", count, "--max-parallel", 8, "true")
        listings = [
            median(rig.run("jobs", "queue", *flags).seconds for _ in range(5))
            for flags in ((), ("-o", "json"))
        ]
    each = whole.seconds / count * 1000
    print(f"{count} trials on 8 machines: {whole.seconds:.1f} s, {each:.0f} ms each")
    print(f"  jobs queue: {listings[0]:.2f} s; {verdict(listings[0], 0.3)}")
    print(f"  jobs queue -o json, with all trials: {listings[1]:.2f} s")


def crowd(count: int = 100, watched: int = 20) -> None:
    """Each job is on a pod of its own."""
    with bench() as rig:
        sweep = ("--num-jobs", count, "--max-parallel", count)
        rig.run("jobs", "launch", "-d", *POD, *sweep, "echo started; sleep 3000")
        eventually(lambda: all(logged(rig, "started\n", job + 1) for job in range(count)), 1500)
        time.sleep(10)
        pid, before = (
            (rig.laptop.state / "locks/controller").read_text().strip(),
            len(rig.cloud.calls),
        )
        time.sleep(watched)
        calls = sum(not call.from_node for call in rig.cloud.calls[before:])
        status = Path(f"/proc/{pid}/status").read_text()
        now, peak = (int(status.split(key)[1].split()[0]) / 1024 for key in ("VmRSS:", "VmHWM:"))
        assert {row["status"] for row in rows(rig)} == {"RUNNING"}
        rig.run("jobs", "cancel", "--all", "-y")
    print(
        f"Controller with {count} running jobs: {now:.0f} MB, peak {peak:.0f}; {verdict(peak, 150)}"
    )
    print(f"  API calls in {watched} s: {calls}; {verdict(calls, watched / ROUND_SECONDS)}")


def recoveries() -> None:
    for name in fakes.names():
        recovery(name)


def growth() -> None:
    for count in (250, 1000):
        trials(count)


if __name__ == "__main__":
    parts: dict[str, Callable[[], None]] = {
        each.__name__: each for each in (recoveries, gap, workdir, growth, crowd)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for part in [only] if only else parts:
        parts[part]()
