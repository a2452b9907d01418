"""The three tiers, and the seed from which all samples and random cases are drawn.

A test with no mark runs in `make test`, one marked `slow` in `make ci`, and one marked `full` only
in `make full`. `sample(n)` keeps n of a test's cases in `make ci`, and marks the others `full`.
"""

import collections
import os
import random

SEED_VARIABLE = "SKY_EXT_TEST_SEED"
SEED = os.environ.get(SEED_VARIABLE) or "0"
QUICK = "not (slow or full or live)"
HEAVY_FAKES = ("vast", "azure", "nebius")


def dice(*purpose):
    """Return random numbers that depend only on the seed and on these values."""
    return random.Random(repr((SEED, *purpose)))


def assign(items):
    """Add the marks that follow from a test's fakes and from `sample`."""
    sampled = collections.defaultdict(list)
    for item in items:
        if _needs_a_heavy_fake(item):
            item.add_marker("slow")
        if mark := item.get_closest_marker("sample"):
            item.add_marker("slow")
            if not item.get_closest_marker("full"):
                sampled[item.nodeid.partition("[")[0], mark.args[0]].append(item)
    for (test, count), cases in sampled.items():
        kept = draw(cases, count, dice(test), _values_of)
        for item in cases:
            if item not in kept:
                item.add_marker("full")


def draw(cases, count, dice, values_of):
    """Draw cases, each time preferring the one with most values that no drawn case has."""
    left, drawn, seen = list(cases), [], set()
    dice.shuffle(left)
    while left and len(drawn) < count:
        drawn.append(max(left, key=lambda case: len(values_of(case) - seen)))
        left.remove(drawn[-1])
        seen |= values_of(drawn[-1])
    return drawn


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _values_of(item):
    return {(name, repr(value)) for name, value in _parameters(item).items()}


def _needs_a_heavy_fake(item):
    named = _parameters(item).values() if "fakes" in item.fixturenames else ()
    used = [*item.fixturenames, *named]
    return any(isinstance(name, str) and name in HEAVY_FAKES for name in used)
