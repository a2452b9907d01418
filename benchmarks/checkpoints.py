"""Checkpoints: how soon one is safe, what a loss costs, and what watching and saving take."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.managed import logged
from benchmarks.timing import POD, Bench, bench, verdict
from tests.fakes.waiting import eventually

IDLE_SECONDS = 90
OWN_PROCESSES = "for p in /proc/[0-9]*; do [ $(cat $p/comm) = sky-ext ] && cat $p/{}; done; :"


@contextmanager
def job(run: str = "echo started; sleep 3600") -> Iterator[Bench]:
    with bench() as rig:
        task = rig.laptop.cwd / "job.yaml"
        task.write_text(json.dumps({"checkpoints": "ckpt", "run": run}))
        rig.run("jobs", "launch", "-d", *POD, task)
        eventually(lambda: logged(rig, "started"))
        yield rig
        os.kill(_controller(rig), signal.SIGKILL)  # It would write in a home that is being removed.


def on_node(rig: Bench, script: str) -> str:
    return str(rig.cloud.nodes[0].machine.run(f"cd /root/sky_workdir; mkdir -p ckpt; {script}"))


def records(rig: Bench) -> list[Path]:
    return sorted(rig.laptop.state.glob("checkpoints/*/*.json"), key=lambda each: int(each.stem))


def save(rig: Bench, megabytes: int) -> tuple[float, float, float]:
    """Return the seconds until a new checkpoint is safe, and the peak MB here and on the node."""
    on_node(rig, f"head -c {megabytes}MB /dev/urandom >ckpt/model")
    began, node_peak = time.monotonic(), 0.0
    while not records(rig):
        lines = on_node(rig, OWN_PROCESSES.format("status") + " 2>/dev/null").splitlines()
        node_peak = max(node_peak, *(int(x.split()[1]) / 1024 for x in lines if "VmHWM" in x))
        time.sleep(0.3)
    status = Path(f"/proc/{_controller(rig)}/status").read_text()
    seconds = records(rig)[0].stat().st_mtime - (time.time() - time.monotonic() + began)
    return seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024, node_peak


def safe_after(megabytes: int) -> None:
    with job() as rig:
        seconds = save(rig, megabytes)[0]
        plain = rig.run("download", "job-1-1", "ckpt", "plain").seconds
    print(
        f"A {megabytes} MB checkpoint is safe {seconds:.1f} s after it went quiet; "
        f"a download takes {plain:.1f} s; {verdict(seconds, round(plain + 10, 1))}"
    )


def memory(megabytes: int) -> None:
    for size in (megabytes, 10 * megabytes):
        with job() as rig:
            _, here, there = save(rig, size)
        print(f"Saving {size} MB: controller {here:.0f} MB, largest on the node {there:.0f} MB")


def work_lost(losses: int = 5) -> None:
    """The job writes a checkpoint every four seconds, and loses its machine at staggered times."""
    run = """
        mkdir -p ckpt; n=$(cat ckpt/step 2>/dev/null || echo 0); echo "started at $n."
        while sleep 4; do
            n=$((n + 1)); head -c 20MB /dev/urandom >ckpt/model; echo $n >ckpt/step
        done
    """
    behind = []
    with job(run) as rig:
        for loss in range(losses):
            time.sleep(9 + loss * 0.8)
            reached = int(on_node(rig, "cat ckpt/step"))
            rig.cloud.delete_node(rig.cloud.nodes[0])
            eventually(lambda loss=loss: logged(rig, "started") > loss + 1, 120)
            log = (rig.laptop.state / "logs/jobs/1.log").read_text()
            behind.append(reached - int(log.rpartition("started at ")[2].partition(".")[0]))
    print(
        f"Checkpoints lost in {losses} losses with no notice: {behind}; {verdict(max(behind), 1)}"
    )


def idle(files: int) -> None:
    with job() as rig:
        on_node(rig, f"mkdir new; seq {files} | split -l 1 -a 4 - new/; mv new ckpt")
        eventually(lambda: records(rig), 300)
        time.sleep(35)  # Looks are quick for a while after a change.
        saves, before, began = records(rig), _processor(rig), time.monotonic()
        time.sleep(IDLE_SECONDS)
        percent = 100 * (_processor(rig) - before) / (time.monotonic() - began)
        moved = "none" if records(rig) == saves else "SOME"
    print(
        f"{files} unchanged files: {percent:.1f}% of a core, {verdict(percent, 2)}; saves: {moved}"
    )


def _controller(rig: Bench) -> int:
    return int((rig.laptop.state / "locks/controller").read_text())


def _processor(rig: Bench) -> float:
    """Return the seconds that all of our processes on the node have used."""
    lines = on_node(rig, OWN_PROCESSES.format("stat") + " 2>/dev/null").splitlines()
    ticks = sum(int(n) for line in lines for n in line.rpartition(")")[2].split()[11:13])
    return float(ticks / os.sysconf("SC_CLK_TCK"))


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 1000
    safe_after(size)
    work_lost()
    idle(50_000)
    memory(size * 3 // 10)
