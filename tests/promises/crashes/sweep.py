"""What the crash sweeps share: the faults, the calls that they spoil, and the sample for CI."""

import collections
import itertools

import pytest

from tests.fakes import faults
from tests.fakes.waiting import eventually
from tests.support import tiers

FAULTS = {
    "kill": faults.after,
    "lost": lambda _: faults.lost_reply(),
    "500": lambda _: faults.status(500),
    "429": lambda _: faults.throttled(),
    "garbled": lambda _: faults.garbled(),
}


def cases(clouds, commands, sampled):
    """Parametrize a test with every cloud, command and fault, and with a sample of single calls.

    `where` is None for all of a command's calls, or a fraction that picks one of them.
    """
    every = list(itertools.product(clouds, commands, FAULTS))
    whole = [pytest.param(*case, None, marks=pytest.mark.full) for case in every]
    return pytest.mark.parametrize(
        ("cloud", "command", "fault", "where"), [*sample(every, sampled), *whole]
    )


def sample(every, count):
    """Draw cases, preferring the clouds, commands, faults and pairs that are not drawn yet."""

    def values(case):
        cloud, command, fault = case
        return {cloud, command, fault, (cloud, fault), (cloud, command)}

    dice = tiers.dice(every)
    return [(*case, dice.randrange(1000) / 1000) for case in tiers.draw(every, count, dice, values)]


def numbered(calls):
    counts = collections.Counter(call.name for call in calls)
    return [(name, nth + 1) for name in sorted(counts) for nth in range(counts[name])]


def spoiled(cli, arguments, fake, fault, name, nth, **options):
    """Run the command to its end or its death. Return its result, and the fault's rule."""
    started = []
    spoil = FAULTS[fault](lambda: eventually(lambda: started)[0].kill())
    rule = fake.inject(spoil, on=name, nth=nth)
    started.append(cli.start(*arguments))
    return started[0].wait(**options), rule
