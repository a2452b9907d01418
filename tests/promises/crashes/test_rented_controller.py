"""Spoils each API call of `controller up` and `controller down` in turn."""

import contextlib
import functools

import pytest

from tests.fakes import cloud as fakes
from tests.fakes.command import Cli
from tests.promises.crashes.sweep import cases, numbered, spoiled
from tests.support.rented import NAME, key_flags

# On Nebius `up` makes many calls, and each attempt installs a controller: two hours on two cores.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(14400), pytest.mark.usefixtures("index")]

DOWN = ("controller", "down", "-y")


@contextlib.contextmanager
def ready_for(cloud, command):
    """Yield a fresh cloud and laptop on which the command is next, and its arguments."""
    with fakes.load(cloud)() as fake, contextlib.closing(Cli([fake])) as cli:
        fake.boot_delay = 0
        cli.configure(plan_timeout=120)
        up = ("controller", "up", "-y", "--infra", fake.one_node["infra"], *key_flags(cli, fake))
        if command == "down":
            cli.run(*up, timeout=600)
        fake.calls.clear()
        yield fake, cli, up if command == "up" else DOWN


def outcome(fake, cli):
    rented = cli.run("controller", "status", "-o", "json").json["rented"]
    return rented and (rented["status"], rented["clouds"]), len(fake.holdings())


@functools.cache
def undisturbed(cloud, command):
    """Return the command's calls, and where it leaves things."""
    with ready_for(cloud, command) as (fake, cli, arguments):
        cli.run(*arguments, timeout=600)
        return numbered(call for call in fake.calls if not call.from_node), outcome(fake, cli)


def crash(cloud, command, fault, name, nth):
    expected = undisturbed(cloud, command)[1]
    with ready_for(cloud, command) as (fake, cli, arguments):
        result, rule = spoiled(cli, arguments, fake, fault, name, nth, timeout=600)
        rule.cancel()
        if result.exit_code == 0:
            assert outcome(fake, cli) == expected, "It reported success."

        rows = cli.status(refresh=True)
        assert rows.keys() <= {NAME} and "ORPHAN" not in [row["status"] for row in rows.values()]
        has_volume = NAME in cli.run("volumes", "ls").stdout
        assert rows or has_volume or not fake.holdings(), fake.holdings()

        again = cli.run(*arguments, check=False, timeout=600)
        assert again.exit_code == 0 or "There is no rented controller" in again.stderr, again
        assert outcome(fake, cli) == expected, fake.holdings()
        if command == "up":
            cli.run(*DOWN)
        assert (fake.holdings(), cli.status()) == ([], {})
        return rule.hits > 0


@cases(["azure", "nebius", "runpod"], ["up", "down"], sampled=2)
def test_the_controller_leaks_nothing_and_converges(sweep, cloud, command):
    sweep(undisturbed(cloud, command)[0], crash)
