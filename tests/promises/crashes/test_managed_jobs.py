"""Spoils each API call behind `jobs launch` and `jobs cancel` in turn, on every fake.

A kill takes the command and the controller at once.
"""

import collections
import contextlib
import functools
import os
import signal

import pytest

from tests.fakes import cloud as fakes
from tests.fakes.command import Cli
from tests.fakes.waiting import eventually
from tests.promises.crashes.sweep import FAULTS, cases
from tests.support.jobs import Jobs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

COMMANDS = ("launch", "cancel")


@contextlib.contextmanager
def ready_for(cloud, command):
    with fakes.load(cloud)() as fake, contextlib.closing(Cli([fake])) as cli:
        fake.boot_delay = 0
        jobs, run = Jobs(cli), "echo it began; " + "sleep 600" * (command == "cancel")
        (cli.cwd / "job.yaml").write_text(repr({"resources": fake.one_node, "run": run}))
        arguments = ("jobs", "launch", "-y", "job.yaml")
        if command == "cancel":
            cli.run(*arguments, "-d")
            jobs.until_logged("it began")
            arguments = ("jobs", "cancel", 1)
        fake.calls.clear()
        yield fake, jobs, arguments


@functools.cache
def points(cloud, command):
    """Every call that changes something, and the first and last of each read."""
    with ready_for(cloud, command) as (fake, jobs, arguments):
        jobs.cli.run(*arguments)
        calls = [call for call in fake.calls if not call.from_node]
    counts = collections.Counter((call.name, call.kind) for call in calls)
    return [
        (name, nth)
        for (name, kind), count in sorted(counts.items())
        for nth in (sorted({1, count}) if kind == "read" else range(1, count + 1))
    ]


def crash(cloud, command, fault, name, nth):
    with ready_for(cloud, command) as (fake, jobs, arguments):
        cli, started = jobs.cli, []

        def kill():
            eventually(lambda: started)[0].kill()
            if pid := cli.controller():
                os.kill(pid, signal.SIGKILL)

        rule = fake.inject(FAULTS[fault](kill), on=name, nth=nth)
        started.append(cli.start(*arguments))
        started[0].wait(300)
        rule.cancel()

        if not jobs.rows():  # it ended before anything was stored
            assert not fake.holdings()
            cli.run(*arguments)
        row = jobs.until("SUCCEEDED" if command == "launch" else "CANCELLED", timeout=200)
        assert command == "launch" or not fake.holdings()
        assert row["recoveries"] == 0 and jobs.log().count("it began") == 1
        jobs.until_over()
        return rule.hits > 0


@cases(fakes.names(), COMMANDS, sampled=3)
def test_after_any_fault_the_job_runs_once_and_leaves_nothing(sweep, cloud, command):
    sweep(points(cloud, command), crash)
