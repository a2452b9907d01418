"""Everyday commands against the fake RunPod: `python -m benchmarks.commands`."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

from benchmarks.timing import POD, Bench, Sample, bench, middle, verdict

RUNS = 9
# Seconds, and times the baseline.
TARGETS = {
    "launch": (1.2, 5),
    "exec": (0.45, 2),
    "status": (0.22, 0.8),
    "--help": (0.15, 0.6),
    "status --refresh": (0.6, 2.5),
    "down": (0.4, 1.6),
}
TASK = """\
resources: {infra: runpod, accelerators: L4}
workdir: .
run: echo hello
"""


def one_round(on: Bench) -> dict[str, Sample]:
    samples = {"launch": on.run("launch", "task.yaml", "-c", "bench", "-y")}
    (config,) = on.laptop.state.glob("ssh/*.conf")
    samples["baseline"] = on.run("-F", config, "bench", "true", program="ssh")
    samples["exec"] = on.run("exec", "bench", "echo hello")
    samples["status"] = on.run("status")
    samples["--help"] = on.run("--help")
    samples["status --refresh"] = on.run("status", "--refresh")
    samples["down"] = on.run("down", "-y", "bench")
    return samples


def times(on: Bench) -> None:
    (on.laptop.cwd / "task.yaml").write_text(TASK)
    one_round(on)  # compiles bytecode and warms the page cache
    samples = defaultdict(list)
    for _ in range(RUNS):
        for name, sample in one_round(on).items():
            samples[name].append(sample)
    baseline = middle(samples["baseline"])
    print(f"Medians of {RUNS}. Baseline, a fresh `ssh node true`: {baseline:.3f} s")
    print(f"{'':17}seconds  x base  API calls  SSH logins  requests  peak MB")
    for name, (seconds, ratio) in TARGETS.items():
        runs = samples[name]
        took = middle(runs, "to_first_output" if name in ("launch", "exec") else "seconds")
        print(
            f"{name:17}{took:7.3f}{took / baseline:8.1f}{middle(runs, 'api_calls'):11.0f}"
            f"{middle(runs, 'connections'):12.0f}{middle(runs, 'requests'):10.0f}"
            f"{middle(runs, 'peak_mb'):9.0f}  {verdict(took, seconds)}; "
            f"{verdict(took / baseline, ratio)}"
        )


def footprint(on: Bench) -> None:
    """With limits set, so that the processes that stay, the guard and its timer, are counted."""
    on.run("launch", "-c", "bench", *POD, "-i", "30", "echo hello")
    time.sleep(2)
    machine = on.cloud.pods[0].machine
    written = _kilobytes(machine, "du -sk /workspace /dev/.sky-ext ~/.ssh")
    resident = _kilobytes(machine, "ps -o rss= -p $(pgrep -d, 'sky-ext|limit-timer|sshd')")
    print(f"Written on the node: {written / 1024:.2f} MB, {verdict(written / 1024, 1)}")
    print(f"Idle there, with sshd: {resident / 1024:.1f} MB, {verdict(resident / 1024, 25)}")
    on.run("down", "-y", "bench")


def _kilobytes(machine: Any, script: str) -> int:
    return sum(int(line.split()[0]) for line in machine.run(script).splitlines())


if __name__ == "__main__":
    with bench() as runpod:
        times(runpod)
        footprint(runpod)
