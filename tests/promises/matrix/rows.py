"""Chooses the rows, so that every pair of values that can meet does so in one of them."""

import collections
import itertools
import os
from typing import NamedTuple

from tests.fakes import cloud as fakes
from tests.fakes.sites import as_cloud
from tests.promises.matrix.checkpoints import kinds as checkpoint_kinds
from tests.promises.matrix.checkpoints import mishaps as checkpoint_mishaps
from tests.promises.matrix.kinds import KINDS
from tests.promises.matrix.mishaps import LOSSES, MISHAPS
from tests.promises.matrix.outputs import OUTPUTS, SERVICE_OUTPUTS
from tests.promises.matrix.services import kinds as service_kinds
from tests.promises.matrix.services import mishaps as service_mishaps
from tests.support import tiers


class Row(NamedTuple):
    kind: str
    output: str
    cloud: str
    mishap: str

    def __str__(self):
        return "-".join(self)

    @property
    def table(self):
        if self.output in CHECKPOINTS["output"]:
            return CHECKPOINTS
        return SERVICES if self.kind in SERVICES["kind"] else JOBS

    def pairs(self):
        return list(itertools.combinations(zip(self._fields, self, strict=True), 2))


def _dimensions(kinds, outputs, mishaps):
    return {
        "kind": {kind.name: kind for kind in kinds},
        "output": {output.name: output for output in outputs},
        "cloud": dict.fromkeys(["local", *fakes.names()]),
        "mishap": {mishap.__name__: mishap for mishap in mishaps},
    }


def _names(mishaps):
    return [mishap.__name__ for mishap in mishaps]


def _places(provisioner):
    return [place for place in as_cloud.PLACES if as_cloud.provisioner(place) == provisioner]


# A row takes all its values from one table, and its kind and output tell from which.
JOBS = _dimensions(KINDS, OUTPUTS, MISHAPS)
SERVICES = _dimensions(service_kinds.KINDS, SERVICE_OUTPUTS, service_mishaps.MISHAPS)
CHECKPOINTS = _dimensions(
    checkpoint_kinds.KINDS, checkpoint_kinds.SAVES, checkpoint_mishaps.MISHAPS
)

# Each rule has its reason, and the values that a row must all have for the rule to apply.
IMPOSSIBLE = {
    "Nobody takes this computer away from under its job.": {
        "cloud": ["local"],
        "mishap": _names(LOSSES + service_mishaps.LOSSES + checkpoint_mishaps.LOSSES),
    },
    "Replicas on this computer sleep when it does, and cost nothing.": {
        "cloud": ["local"],
        "mishap": [*_names(service_mishaps.SLEEPS), "max_cost"],
    },
    "A rented gateway cannot reach this computer.": {"kind": ["public"], "cloud": ["local"]},
    "An Instant Cluster cannot end its own bill, so a service's plan rules it out.": {
        "kind": ["multinode"],
        "cloud": ["runpod"],
    },
    "A fixed number of replicas does not shrink.": {
        "kind": [kind.name for kind in service_kinds.KINDS if kind.least],
        "mishap": ["idle"],
    },
    "RunPod and Vast.ai give no notice.": {"cloud": ["runpod", "vast"], "mishap": ["notice"]},
    "The tests have no key of its own for a rented controller there.": {
        "kind": ["rented"],
        "cloud": ["local", "vast"],
    },
    "The user's own machines cost nothing.": {"cloud": as_cloud.PLACES, "mishap": ["max_cost"]},
    "Only this computer can log in to them, so no rented gateway or controller can.": {
        "kind": ["public", "rented"],
        "cloud": as_cloud.PLACES,
    },
    "Other jobs share all that is outside a node's home there, so such a result is refused.": {
        "output": ["absolute"],
        "cloud": as_cloud.HOSTS,
    },
    "A host gives no notice.": {"cloud": _places("ssh"), "mishap": ["notice"]},
    "Without a volume claim, a pod cannot stop.": {"cloud": ["k8s_plain"], "mishap": ["stop"]},
    "There is no bucket to refuse a write.": {
        "output": ["nothing"],
        "mishap": _names(service_mishaps.REFUSALS),
    },
}


def is_ruled_out(row, rules):
    return any(
        all(getattr(row, field) in values for field, values in rule.items())
        for rule in rules.values()
    )


def every_row(table):
    return list(itertools.starmap(Row, itertools.product(*table.values())))


def candidates(table):
    return [row for row in every_row(table) if not is_ruled_out(row, IMPOSSIBLE)]


def covering(table):
    """Take the pairs that fewest rows have first, each in the row that adds most new pairs."""
    holders = collections.defaultdict(list)
    for row in tiers.dice("covering").sample(allowed := candidates(table), len(allowed)):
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


def sample(table, count):
    """Draw rows, preferring those with a value that none of the drawn ones has."""
    return tiers.draw(covering(table), count, tiers.dice("matrix"), lambda row: set(enumerate(row)))


def on_sites(table, provisioner):
    """Draw rows until this provisioner has met every value, and each of its kinds of site."""
    allowed = candidates(table | {"cloud": _places(provisioner)})
    values = {value for row in allowed for value in enumerate(row)}
    dice, count = tiers.dice("sites", provisioner), 2 * max(map(len, table.values()))
    chosen = []
    for row in tiers.draw(allowed, count, dice, lambda row: set(enumerate(row))):
        if values & set(enumerate(row)):
            values -= set(enumerate(row))
            chosen.append(row)
    return sorted(chosen)


def quick_site_rows():
    """Draw two jobs on SSH hosts and one on each other site, with mishaps that need no wait."""
    dice = tiers.dice("quick sites")
    quick = ("twice", "loss_in_setup", "loss_in_run", "killed_controller", "cancel")
    return [
        row
        for name, count in {"ssh": 2, "slurm": 1, "k8s": 1}.items()
        for row in dice.sample([e for e in on_sites(JOBS, name) if e.mishap in quick], count)
    ]


def quick_checkpoint_rows():
    """Draw a job that loses a pod for each kind of store. Most other rows take far longer."""
    dice = tiers.dice("checkpoints")
    kinds = dice.sample(["managed", "pool"], 2)
    losses = dice.sample(_names(checkpoint_mishaps.UNWARNED), 2)
    return list(map(Row, kinds, ["saves", "saves_in_bucket"], 2 * ["runpod"], losses))


def named():
    """Return the rows that the environment names, which may be ones that are left out."""
    return [Row(*name.split("-")) for name in os.environ.get("SKY_EXT_MATRIX_ROWS", "").split()]
