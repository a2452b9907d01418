"""Runs whole commands as a user would, against a fake cloud, and measures them."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from tests.fakes import cloud as fakes
from tests.fakes import network
from tests.fakes.laptop import Laptop

POD = ("--infra", "runpod", "--gpus", "L4", "-y")


@dataclass(frozen=True)
class Sample:
    seconds: float
    to_first_output: float
    api_calls: int
    connections: int
    requests: int  # to agents; each is one round trip
    peak_mb: float
    processor: float  # seconds
    began: float  # by `time.perf_counter`


@dataclass
class Bench:
    cloud: Any
    laptop: Any

    def run(self, *arguments: object, program: str = "sky-ext") -> Sample:
        logs = self.laptop.state / "logs" / "debug"
        old_logs, old_calls = set(logs.glob("*")), len(self.cloud.calls)
        environment = self.laptop.environment()
        command = [program, *map(str, arguments)]
        with tempfile.TemporaryFile() as errors, ThreadPoolExecutor(1) as pool:
            began = time.perf_counter()
            process = subprocess.Popen(
                command,
                env=environment,
                cwd=self.laptop.cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
            peak = pool.submit(_peak_mb, process.pid)
            assert process.stdout
            os.read(process.stdout.fileno(), 1)
            first = time.perf_counter() - began
            while os.read(process.stdout.fileno(), 1 << 20):
                pass
            process.stdout.close()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            seconds = time.perf_counter() - began
            if process.returncode:
                errors.seek(0)
                raise SystemExit(f"{command} failed:\n{errors.read().decode()}")
        log = "".join(path.read_text() for path in set(logs.glob("*")) - old_logs)
        calls = sum(not call.from_node for call in self.cloud.calls[old_calls:])
        counts = (log.count(" connecting to "), log.count(" request "))
        processor = usage.ru_utime + usage.ru_stime
        return Sample(seconds, first, calls, *counts, peak.result(), processor, began)


@contextmanager
def bench(first: str = "runpod", *others: str, boot_seconds: float = 0) -> Iterator[Bench]:
    """The command has credentials for all the named clouds. API calls are counted on the first."""
    with network.inside(), ExitStack() as stack:
        clouds = [stack.enter_context(fakes.load(name)()) for name in (first, *others)]
        for cloud in clouds:
            cloud.boot_delay = boot_seconds
        yield Bench(clouds[0], stack.enter_context(closing(Laptop(clouds))))


def middle(samples: list[Sample], field: str = "seconds") -> float:
    return float(median(getattr(sample, field) for sample in samples))


def verdict(value: float, target: float) -> str:
    return f"target {target:g}: {'met' if value <= target else 'MISSED'}"


def _peak_mb(pid: int) -> float:
    """Polled, since the system's own figure for a child starts from its large parent's."""
    kilobytes = 0
    with suppress(OSError, IndexError):
        while True:
            kilobytes = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.01)
    return kilobytes / 1024
