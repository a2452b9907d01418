"""`make live`, as a user runs it, with a fake in place of each cloud."""

import importlib
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes import faults, images
from tests.fakes.runpod import market
from tests.fakes.runpod.model import problem
from tests.fakes.waiting import eventually
from tests.live.findings import assumptions
from tests.live.run import LOGIN, PRIVATE_IMAGE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


class Live:
    def __init__(self, cli, cloud, *flags):
        lent = {PRIVATE_IMAGE: images.PRIVATE}
        lent |= dict(zip(LOGIN, (*images.LOGIN, "docker.io"), strict=True))
        self.cloud, self.file, self.log = cloud, cli.home / "report.md", cli.home / "live.log"
        words = ["-m", "tests.live", cloud.name, "--patience", "3", "--output", self.file, *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *words],
                cwd=Path(__file__).parents[2],
                env=cli.environment() | lent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def finish(self, exit_code):
        """The verdicts by id, once the report is known to hold no credential."""
        try:
            self.process.wait(800)
        finally:
            self.process.kill()
            print(self.log.read_text())
        assert self.process.returncode == exit_code
        self.report = self.file.read_text()
        private = [value for name, value in self.cloud.env.items() if not name.endswith("BUNDLE")]
        assert [each for each in (*private, *images.LOGIN) if each in self.report] == []
        return dict(re.findall(r"(?m)^\| `(.+?)` \| .+? \| (.+?) \| ", self.report))


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["runpod", "vast", "azure", "nebius"])
def test_a_run_gives_each_assumption_its_verdict_and_leaves_nothing(
    cli, start_fake, name, monkeypatch
):
    cloud, wrong = start_fake(name), {}
    if name == "runpod":
        flavours = {"cpu5g": (4, 15, 0.05), "cpu5m": (8, 15, 0.06), "cpu3m": (8, 10, 0.05)}
        for flavour, figures in flavours.items():
            monkeypatch.setitem(market.CPUS, flavour, figures)
        cloud.pods_may_delete_themselves, wrong = False, {"self-delete": "WRONG"}
    if name == "nebius":
        cloud.honours_fail_policy, wrong = False, {"poweroff": "WRONG"}
    beyond = dict.fromkeys(
        importlib.import_module(f"tests.live.{name}").OUT_OF_REACH, "not settled"
    )
    live = Live(cli, cloud, "--yes")

    verdicts = live.finish(exit_code=1 if wrong else 0)

    assert verdicts == dict.fromkeys(assumptions(name), "holds") | beyond | wrong
    assert "Still to delete: nothing." in live.report and "Failures" not in live.report
    assert cloud.holdings() == [] and cli.status() == {}


def test_it_names_the_cost_and_rents_nothing_without_a_yes(cli, runpod):
    live = Live(cli, runpod)

    assert live.finish(exit_code=1) == {}
    assert "may cost up to $5.00" in live.log.read_text()
    assert {call.kind for call in runpod.calls} == {"read"}


def test_a_run_that_is_ended_midway_deletes_its_pod_and_still_reports(cli, runpod):
    live = Live(cli, runpod, "--yes")
    eventually(lambda: "pod-cost: " in live.log.read_text(), 300, live.log.read_text)

    live.process.send_signal(signal.SIGTERM)
    verdicts = live.finish(exit_code=1)

    assert (verdicts["pod-cost"], verdicts["cpu-disk"]) == ("holds", "not settled")
    assert "cut short by SIGTERM" in live.report
    assert runpod.holdings() == []


def test_a_refused_delete_ends_the_run_and_is_reported_without_the_key(cli, runpod):
    runpod.spoil_next(price_factor=3)
    refusal = problem(400, f"no, {runpod.key} of {images.LOGIN[1]}").response
    runpod.inject(faults.status(400, refusal.body, refusal.headers), "delete", times=None)
    live = Live(cli, runpod, "--yes")

    live.finish(exit_code=1)

    (name,) = cli.status()
    assert len(runpod.pods) == 1
    assert f"run `sky-ext down {name}`" in live.report and "[hidden]" in live.report
