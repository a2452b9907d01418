"""Spoils each API call of launch, stop, start and down in turn, in five ways, on every fake.

SKY_EXT_SWEEP_SAMPLE=N runs N cases of each fault on each cloud. The commit draws them, unless
SKY_EXT_SWEEP_SEED is set.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import traceback

import pytest

from tests.fakes import cloud as fakes
from tests.fakes import faults
from tests.fakes.command import Cli
from tests.fakes.waiting import eventually
from tests.history import git
from tests.lifecycle.trial import NAME, Trial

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
FAULTS = {
    "kill": faults.after,
    "lost": lambda _: faults.lost_reply(),
    "500": lambda _: faults.status(500),
    "429": lambda _: faults.throttled(),
    "garbled": lambda _: faults.garbled(),
}


def cases():
    """(cloud, command, fault, where): `where` is None for all calls, or a fraction to pick one."""
    if each := int(os.environ.get("SKY_EXT_SWEEP_SAMPLE") or 0):
        return sample(fakes.names(), each, os.environ.get("SKY_EXT_SWEEP_SEED") or _commit())
    return list(itertools.product(fakes.names(), COMMANDS, FAULTS, [None]))


def _commit():
    return git("rev-parse", "HEAD").decode().strip()


def sample(clouds, each, seed):
    draw = random.Random(seed)
    return [
        (cloud, draw.choice(list(COMMANDS)), fault, draw.randrange(1000) / 1000)
        for cloud, fault, _ in itertools.product(clouds, FAULTS, range(each))
    ]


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
        counts = collections.Counter(call.name for call in calls)
        points = [(name, nth + 1) for name in sorted(counts) for nth in range(counts[name])]
        return points, outcome(trial)


def crash(cloud, command, fault, name, nth):
    """Returns whether the call came. A poll may be needed in one run and not in the next."""
    expected = undisturbed(cloud, command)[1]
    with ready_for(cloud, command) as (trial, arguments):
        started = []
        spoil = FAULTS[fault](lambda: eventually(lambda: started)[0].kill())
        rule = trial.cloud.inject(spoil, on=name, nth=nth)
        started.append(trial.cli.start(*arguments))
        if started[0].wait().exit_code == 0:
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


@pytest.mark.parametrize(("cloud", "command", "fault", "where"), cases())
def test_after_any_fault_all_is_in_sight_and_the_same_command_converges(
    cloud, command, fault, where, record_property, capsys
):
    points = undisturbed(cloud, command)[0]
    assert points
    failures = []
    for name, nth in points if where is None else [points[int(where * len(points))]]:
        capsys.readouterr()
        try:
            if crash(cloud, command, fault, name, nth):
                record_property("crash", cloud)
        except AssertionError:
            record_property("crash", cloud)
            story = capsys.readouterr().out + traceback.format_exc(limit=-2)
            failures.append(f"=== {fault} at {name} #{nth} of {command} on {cloud}\n{story}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
