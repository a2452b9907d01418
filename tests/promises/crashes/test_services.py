"""The crash sweep for `serve up`, `serve down`, `gateway up` and `gateway down`.

The controller makes most of a service's calls, so a kill takes it along with the command.
"""

import contextlib
import functools
import os
import signal

import pytest

from tests.fakes import cloud as fakes
from tests.fakes import releases
from tests.fakes.authority import Authority
from tests.fakes.command import Cli
from tests.fakes.waiting import eventually
from tests.promises.crashes.sweep import FAULTS, cases, numbered
from tests.services import driver

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]


class Subject:
    """A fresh cloud and laptop, and a service or a gateway by the name `web`."""

    def __init__(self, stack, cloud, command):
        self.fake = stack.enter_context(fakes.load(cloud)())
        self.cli = cli = stack.enter_context(contextlib.closing(Cli([self.fake])))
        self.fake.boot_delay = 0
        self.verb, which = command.split()
        if self.verb == "serve":
            driver.install_caddy(cli)
            up = (driver.Service(cli, "web", self.fake.one_node).file(), "-n", "web")
        else:
            caddy = stack.enter_context(releases.served("caddy"))
            cli.configure(**caddy.settings, **stack.enter_context(Authority()).settings)
            up = ("web", "--infra", cloud)
        up, self.down = (self.verb, "up", *up, "-y"), (self.verb, "down", "web", "-y")
        self.arguments = up if which == "up" else self.down
        if which == "down":
            cli.run(*up)
        self.fake.calls.clear()

    def outcome(self):
        listed = self.cli.run(self.verb, "status", "-o", "json").json
        rows = [row["status"] for row in self.cli.status().values()]
        return [each["status"] for each in listed], rows, len(self.fake.holdings())

    def kill(self, command):
        command.kill()
        if pid := self.cli.controller():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@functools.cache
def undisturbed(cloud, command):
    with contextlib.ExitStack() as stack:
        subject = Subject(stack, cloud, command)
        subject.cli.run(*subject.arguments)
        calls = [call for call in subject.fake.calls if not call.from_node]
        return numbered(calls), subject.outcome()


def crash(cloud, command, fault, name, nth):
    expected = undisturbed(cloud, command)[1]
    with contextlib.ExitStack() as stack:
        subject, started = Subject(stack, cloud, command), []
        cli, fake = subject.cli, subject.fake
        spoil = FAULTS[fault](lambda: subject.kill(eventually(lambda: started)[0]))
        rule = fake.inject(spoil, on=name, nth=nth)
        started.append(cli.start(*subject.arguments))
        if started[0].wait().exit_code == 0:
            assert subject.outcome()[0] == expected[0], "It reported success."
        rule.cancel()

        held = fake.holdings()
        statuses = [row["status"] for row in cli.status(refresh=True).values()]
        assert "ORPHAN" not in statuses
        assert statuses or not set(held) & set(fake.holdings()), held

        again = cli.run(*subject.arguments, check=False)
        is_done = subject.arguments == subject.down and "There is no" in again.stderr
        assert again.exit_code == 0 or is_done
        eventually(lambda: subject.outcome() == expected, 60, fake.holdings)
        if subject.arguments != subject.down:
            cli.run(*subject.down)
        assert (fake.holdings(), cli.status()) == ([], {})
        eventually(lambda: not cli.controller())
        return rule.hits > 0


@cases(fakes.names(), ["serve up", "serve down"], sampled=2)
def test_services_leak_nothing_and_converge(sweep, cloud, command):
    sweep(undisturbed(cloud, command)[0], crash)


@cases(["azure", "nebius"], ["gateway up", "gateway down"], sampled=2)
def test_gateways_leak_nothing_and_converge(pebble, sweep, cloud, command):
    sweep(undisturbed(cloud, command)[0], crash)
