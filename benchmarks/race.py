"""What a race gains and costs on a market of slow and dead hosts, and how soon a node is noticed.

Launches overlap and mostly wait, so the figures depend little on the processor.
"""

from __future__ import annotations

import argparse
import io
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from statistics import median, quantiles
from typing import Any

from benchmarks.timing import verdict
from sky_ext.config import Config
from tests.fakes import cloud as fakes
from tests.fakes import network
from tests.fakes.command import Cli
from tests.fakes.seeded_market import SeededMarket

SPEED = 20  # market seconds for each real one
LATE = 180
# Each strategy's flags, and the real seconds between its launches. The slowest begins soonest.
STRATEGIES = {
    "plain failover": ((), 1.8),
    "--race-after 3m": (("--race-after", f"{LATE / SPEED}s"), 2.3),
    "--race 3": (("--race", "3"), 2.4),
}
READY_AFTER = (30.0, 30.5)  # half a poll apart
APART = 2.5  # so that no two nodes boot at once


@contextmanager
def account(name: str) -> Iterator[tuple[Any, Any]]:
    with fakes.load(name)() as cloud, closing(Cli([cloud])) as cli:
        cli.configure(allowed_clouds=[name], plan_timeout=120)
        yield cloud, cli


def launch(cloud: Any, cli: Any, name: str, *flags: str) -> Any:
    wanted = cloud.one_node
    where = ("--infra", wanted["infra"], "--gpus", wanted["accelerators"])
    return cli.start("launch", "-y", "-c", name, *where, *flags, "echo ran")


def await_output(running: Any) -> None:
    while not (running.stdout or running.ended):
        time.sleep(0.02)


def ran_out(running: Any) -> bool:
    await_output(running)
    return "Every offer that was tried failed" in running.stderr


def first_output(running: Any) -> float:
    await_output(running)
    at = time.monotonic()
    running.wait(check=True)
    return at


def on_the_market(cloud: Any, cli: Any, number: int, flags: tuple[str, ...], gap: float) -> float:
    time.sleep(number * gap)
    began, name = time.monotonic(), f"launch{number}"
    running = launch(cloud, cli, name, *flags)
    while ran_out(running):  # the fake has two offers, and its user tries them again at once
        running = launch(cloud, cli, name, *flags)
    took = first_output(running) - began
    for pod in cloud.nodes:  # cheaper than `down`, and it leaves the record of the winner open
        if pod.body["name"].startswith(f"sx-{name}-") and not pod.deleting:
            cloud.delete_node(pod)
    return took * SPEED


def market(count: int, seed: int) -> Iterator[str]:
    with ExitStack() as stack, ThreadPoolExecutor(count * len(STRATEGIES)) as pool:
        accounts = {title: stack.enter_context(account("runpod")) for title in STRATEGIES}
        times = {}
        for title, (cloud, cli) in accounts.items():
            cloud.boot_delay, cloud.luck = 0, SeededMarket(seed, SPEED)
            cli.configure(provision_timeout=Config().provision_timeout / SPEED)
            times[title] = [
                pool.submit(on_the_market, cloud, cli, number, *STRATEGIES[title])
                for number in range(count)
            ]
        yield f"{count} launches each; market seconds to first output; seed {seed}"
        slow = {}
        for title, (cloud, cli) in accounts.items():
            seconds = [each.result() for each in times[title]]
            rows = cli.run("cost-report", "-o", "json").json
            wasted = sum(row["spent"] for row in rows if row["status"] != "UP") * SPEED
            rate = max(row["hourly_cost"] for row in rows)
            rented = sum(call.kind == "create" for call in cloud.calls)
            slow[title] = quantiles(seconds, n=10)[-1]
            yield (
                f"{title:<16} median {median(seconds):4.0f} s   90th percentile "
                f"{slow[title]:5.0f} s   {rented} machines at up to ${rate:.2f}/h   "
                f"${wasted:.2f} wasted in all"
            )
    gain = slow["plain failover"] / slow["--race 3"]
    yield f"--race 3 cuts the 90th percentile {gain:.1f}-fold; target 4: {_met(gain >= 4)}"


def notice(cloud: Any, cli: Any, ready_after: float, delay: float) -> tuple[float, int, int]:
    """Seconds from power-on to first output; and the calls, and the 429s, from the create on."""
    time.sleep(delay)
    cloud.limit_rates()
    cloud.spoil_next(boot_seconds=ready_after)
    running = launch(cloud, cli, "late")
    while not (cloud.nodes or running.ended):
        time.sleep(0.02)
    calls, throttled = len(cloud.calls), cloud.throttled
    while not (running.ended or any(node.machine.running for node in cloud.nodes)):
        time.sleep(0.02)
    ready = time.monotonic()
    return first_output(running) - ready, len(cloud.calls) - calls, cloud.throttled - throttled


def noticing() -> Iterator[str]:
    trials = [(name, after) for name in fakes.names() for after in READY_AFTER]
    with ExitStack() as stack, ThreadPoolExecutor(len(trials)) as pool:
        accounts = [stack.enter_context(account(name)) for name, _ in trials]
        for _, cli in accounts:
            cli.run("--version")  # loads its SDK into the process that commands are forked from
        results: dict[str, list[Any]] = {}
        for turn, (name, after) in enumerate(trials):
            future = pool.submit(notice, *accounts[turn], after, turn * APART)
            results.setdefault(name, []).append(future)
        yield "A node that is ready after 30 s, under the provider's rate limit: the worse of two"
        for name, futures in results.items():
            seconds, calls, refused = map(
                max, zip(*(each.result() for each in futures), strict=True)
            )
            yield (
                f"{name:<8} first output after {seconds:.2f} s, {verdict(seconds, 2)}   "
                f"{calls} calls, {refused} refused, {verdict(refused, 0)}"
            )


def _met(holds: bool) -> str:
    return "met" if holds else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=100, help="per strategy; 0 skips them")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    parts = [market(options.launches, options.seed)] * bool(options.launches) + [noticing()]
    with network.inside():
        for part in parts:
            with redirect_stdout(io.StringIO()):  # `Cli` prints every command's output
                lines = list(part)
            print(*lines, f"Load average: {os.getloadavg()[0]:.1f}", "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
