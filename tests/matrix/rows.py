"""Chooses the rows, so that every pair of values that can meet does so in one of them."""

import collections
import functools
import itertools
import os
import random
from typing import NamedTuple

from tests.fakes import cloud as fakes
from tests.history import git
from tests.matrix.kinds import KINDS
from tests.matrix.mishaps import LOSSES, MISHAPS
from tests.matrix.outputs import OUTPUTS


class Row(NamedTuple):
    kind: str
    output: str
    cloud: str
    mishap: str

    def __str__(self):
        return "-".join(self)

    def pairs(self):
        return list(itertools.combinations(zip(self._fields, self, strict=True), 2))


VALUES = {
    "kind": {kind.name: kind for kind in KINDS},
    "output": {output.name: output for output in OUTPUTS},
    "cloud": dict.fromkeys(["local", *fakes.names()]),
    "mishap": {mishap.__name__: mishap for mishap in MISHAPS},
}

# Each rule has its reason, and the values that a row must all have for the rule to apply.
IMPOSSIBLE = {
    "Nobody takes this computer away from under its job.": {
        "cloud": ["local"],
        "mishap": [loss.__name__ for loss in LOSSES],
    },
}

_MANAGED = [kind.name for kind in KINDS if kind.recovers]
# These rows can happen, and sky-ext does not keep its promises in them yet.
KNOWN_FAULTS = {
    "The controller does not ask a preempted disk how its job ended, and runs the job again.": {
        "kind": _MANAGED,
        "mishap": ["loss_after_end"],
    },
    "Nor does it ask when the preemption came while a finished job's files were uploading.": {
        "kind": _MANAGED,
        "output": [output.name for output in OUTPUTS if output.to_bucket],
        "mishap": ["loss_in_transfer"],
    },
    "It takes a spot machine that stopped itself for preempted, and deletes it unasked.": {
        "kind": _MANAGED,
        "cloud": ["vast"],
        "mishap": ["sleeping_controller"],
    },
}


def is_ruled_out(row, rules):
    return any(
        all(getattr(row, field) in values for field, values in rule.items())
        for rule in rules.values()
    )


def candidates():
    every = itertools.starmap(Row, itertools.product(*VALUES.values()))
    return [row for row in every if not is_ruled_out(row, IMPOSSIBLE | KNOWN_FAULTS)]


@functools.cache
def covering():
    """Take the pairs that fewest rows have first, each in the row that adds most new pairs."""
    holders = collections.defaultdict(list)
    for row in candidates():
        for pair in row.pairs():
            holders[pair].append(row)
    uses, chosen = collections.Counter(), []

    def staleness(row):
        """Among equals, the pairs that were used least win, which varies the triples."""
        counts = [uses[pair] for pair in row.pairs()]
        return sum(map(bool, counts)), sum(count**2 for count in counts)

    for pair in sorted(holders, key=lambda pair: len(holders[pair])):
        if not uses[pair]:
            chosen.append(min(holders[pair], key=staleness))
            uses.update(chosen[-1].pairs())
    return sorted(chosen)


def sample(count, seed):
    """Draw rows, preferring those with a value that none of the drawn ones has."""
    left, drawn, seen = random.Random(seed).sample(covering(), len(covering())), [], set()
    while left and len(drawn) < count:
        drawn.append(max(left, key=lambda row: len(set(enumerate(row)) - seen)))
        left.remove(drawn[-1])
        seen |= set(enumerate(drawn[-1]))
    return drawn


def selected():
    """Return the rows that the environment asks for, or else all."""
    if named := os.environ.get("SKY_EXT_MATRIX_ROWS"):
        return [Row(*name.split("-")) for name in named.split()]
    if count := int(os.environ.get("SKY_EXT_MATRIX_SAMPLE") or 0):
        commit = git("rev-parse", "HEAD").decode().strip()
        return sample(count, os.environ.get("SKY_EXT_SWEEP_SEED") or commit)
    return covering()
