"""Spoils each API call of launch, stop, start, down and a race in turn, in five ways."""

import contextlib
import functools

import pytest

from tests.clusters.lifecycle.trial import NAME, Trial
from tests.clusters.race import track
from tests.fakes import cloud as fakes
from tests.fakes.command import Cli
from tests.fakes.waiting import eventually
from tests.promises.crashes.sweep import cases, numbered, spoiled

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# Each command, the nodes it works on, and what comes before it.
COMMANDS = {
    "launch": (1, []),
    "stop": (1, ["launch"]),
    "start": (1, ["launch", "stop"]),
    "down": (1, ["launch"]),
    "launch two": (2, []),
    "down two": (2, ["launch"]),
}
RACING = ("runpod", "vast")
# With --min-cuda, offers rank by price alone.
RACE = (*track.LAUNCH, "--race", "3", "--min-cuda", "12", "echo ran $((6*7))")


@contextlib.contextmanager
def ready_for(cloud, command):
    """A fresh cloud and laptop on which the command is next; yields them and its arguments."""
    count, earlier = COMMANDS[command]
    with fakes.load(cloud)() as fake, contextlib.closing(Cli([fake])) as cli:
        fake.boot_delay = 0
        trial = Trial(cli, fake)

        def arguments(verb):
            return trial.task(num_nodes=count) if verb == "launch" else (verb, NAME, "-y")

        for verb in earlier:
            cli.run(*arguments(verb))
        fake.calls.clear()
        yield trial, arguments(command.split()[0])


def outcome(trial):
    return {
        "status": trial.status(refresh=False),
        "nodes": len(trial.cloud.nodes),
        "billing": len(trial.billing()),
        "holdings": len(trial.cloud.holdings()),
    }


@functools.cache
def undisturbed(cloud, command):
    """The command's calls, each as (name, nth of that name), and where it leaves things."""
    with ready_for(cloud, command) as (trial, arguments):
        trial.cli.run(*arguments)
        calls = [call for call in trial.cloud.calls if not call.from_node]
        if COMMANDS[command][0] > 1:  # its reads are those of one node, which are swept already
            calls = [call for call in calls if call.kind != "read"]
        return numbered(calls), outcome(trial)


def crash(cloud, command, fault, name, nth):
    """Returns whether the call came. A poll may be needed in one run and not in the next."""
    expected = undisturbed(cloud, command)[1]
    with ready_for(cloud, command) as (trial, arguments):
        result, rule = spoiled(trial.cli, arguments, trial.cloud, fault, name, nth)
        if result.exit_code == 0:
            assert outcome(trial) == expected, "It reported success."
        rule.cancel()

        rows = trial.cli.status(refresh=True)
        assert rows.keys() <= {NAME}
        status = rows[NAME]["status"] if rows else None
        assert not (trial.cloud.holdings() and status in (None, "ORPHAN")), trial.cloud.holdings()
        assert not (trial.billing() and status == "STOPPED")

        trial.cli.run(*arguments)
        assert outcome(trial) == expected, trial.cloud.holdings()
        trial.down()
        return rule.hits > 0


@contextlib.contextmanager
def ready_to_race(cloud):
    """Both clouds sell an L4. This one is a little cheaper, so two of the entrants are its own."""
    with contextlib.ExitStack() as stack:
        both = {name: stack.enter_context(fakes.load(name)()) for name in RACING}
        cli = stack.enter_context(contextlib.closing(Cli(list(both.values()))))
        cli.configure(plan_timeout=120)
        plan = cli.run(*RACE, "--infra", "runpod", "--dryrun", "-o", "json").json
        price = plan["choices"][0]["hourly_cost"] * (0.85 if cloud == "vast" else 1.05)
        track.hosts(both["vast"], *(price + step / 1000 for step in range(4)))
        for fake in both.values():
            fake.boot_delay = 1  # all three are rented before one can win
            fake.calls.clear()
        yield cli, both[cloud], list(both.values())


def assert_won(result, cli, clouds):
    assert (result.exit_code, result.stdout.count("ran 42")) == (0, 1)
    track.assert_one_winner(cli, *clouds)


@functools.cache
def undisturbed_race(cloud):
    with ready_to_race(cloud) as (cli, fake, clouds):
        result = cli.run(*RACE)
        eventually(lambda: len(track.rows(cli)) == 1)
        points = numbered(call for call in fake.calls if not call.from_node)
        assert (len(track.creates(fake)), len(track.creates(*clouds))) == (2, 3)
        assert_won(result, cli, clouds)
        return points


def crash_race(cloud, _, fault, name, nth):
    with ready_to_race(cloud) as (cli, fake, clouds):
        result, rule = spoiled(cli, RACE, fake, fault, name, nth)
        if result.exit_code == 0:
            assert_won(result, cli, clouds)
        rule.cancel()

        rows = track.rows(cli, "--refresh")
        assert all(row["name"] == NAME and row["status"] != "ORPHAN" for row in rows), rows
        assert len(track.nodes(*clouds)) <= len(rows), "A machine is out of sight."
        assert sum(not row["spare"] for row in rows) <= 1, rows

        assert_won(cli.run(*RACE), cli, clouds)
        cli.run("down", NAME, "-y")
        assert [each.holdings() for each in clouds] == [[], []]
        assert track.rows(cli) == []
        return rule.hits > 0


@cases(fakes.names(), COMMANDS, sampled=20)
def test_after_any_fault_all_is_in_sight_and_the_same_command_converges(sweep, cloud, command):
    sweep(undisturbed(cloud, command)[0], crash)


@cases(RACING, ["race"], sampled=2)
def test_a_race_across_two_clouds_leaks_nothing_and_has_one_winner(sweep, cloud):
    sweep(undisturbed_race(cloud), crash_race)
