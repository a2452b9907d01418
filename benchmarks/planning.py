"""Times planning over many offers, all of which fit: `python -m benchmarks.planning`."""

from __future__ import annotations

import random
import statistics
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from sky_ext.config import Config
from sky_ext.planner.planning import plan
from sky_ext.provision import registry
from sky_ext.provision.offers import Capabilities, Offer
from sky_ext.task.spec import Accelerator, Amount, Limits, Resources
from sky_ext.task.task import Task

SIZES = (5_000, 10_000, 25_000, 50_000)
CLOUDS = ("one", "two", "three", "four")
RUNS = 9
TARGET_SECONDS = 0.3
TARGET_GROWTH = 15  # for ten times the offers; linear growth gives 10

# An offer that fits passes through every check, so this is the slowest case.
TASK = Task(
    num_nodes=2,
    candidates=(
        Resources(
            region="north",
            accelerator=Accelerator("H100", 8),
            cpus=Amount(32, at_least=True),
            memory_gb=Amount(256, at_least=True),
            image_id="pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime",
            max_hourly_cost=100,
            ports=(8080,),
        ),
    ),
    limits=Limits(idle_seconds=600),
)


@dataclass(frozen=True)
class Settings:
    pass


def entry_point(cloud: str, count: int) -> SimpleNamespace:
    """A cloud that answers at once, so that only the planner is timed."""
    rng = random.Random(cloud)
    offers = [
        Offer(
            cloud,
            f"type-{number}",
            "north",
            rng.uniform(10, 40),
            disk_price=rng.uniform(0, 0.1),
            gpu=rng.choice(["H100-SXM", "H100-PCIe", "H100-NVL"]),
            gpu_count=8,
            gpu_memory_gb=94,
            cpus=128,
            memory_gb=1024,
            disk_gb=100,
            cuda=(12, 8),
        )
        for number in range(count)
    ]
    members = dict.fromkeys(registry.REQUIRED) | {
        "CAPABILITIES": Capabilities(cloud, "container", stop_loses="installed packages"),
        "Settings": Settings,
        "list_offers": lambda request, settings: offers,
    }
    return SimpleNamespace(value=cloud, load=lambda: SimpleNamespace(**members))


def measure(size: int) -> tuple[float, float]:
    """Elapsed and processor seconds. They differ only when other programs are running."""
    entries = {cloud: entry_point(cloud, size // len(CLOUDS)) for cloud in CLOUDS}
    elapsed, processor = [], []
    with mock.patch.object(registry, "_entry_points", lambda: entries):
        for _ in range(RUNS):
            started, used = time.perf_counter(), time.process_time()
            made = plan(TASK, Config())
            elapsed.append(time.perf_counter() - started)
            processor.append(time.process_time() - used)
            if made.ruled_out:
                sys.exit(f"Every offer was meant to fit: {made.ruled_out}")
    return statistics.median(elapsed), statistics.median(processor)


def main() -> int:
    print(f"Planning, median of {RUNS} runs")
    medians = {}
    for size in SIZES:
        medians[size], processor = measure(size)
        print(f"{size:>7,} offers  {medians[size]:.3f} s  ({processor:.3f} s of processor time)")
    slowest = medians[SIZES[-1]]
    growth = slowest / medians[SIZES[0]]
    met = slowest < TARGET_SECONDS and growth < TARGET_GROWTH
    print(f"Ten times the offers take {growth:.1f} times as long.")
    print(
        f"Target: under {TARGET_SECONDS} s and {TARGET_GROWTH} times: {'met' if met else 'MISSED'}"
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
