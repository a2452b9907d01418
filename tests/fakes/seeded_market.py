"""Hosts that are slow or dead by chance. The figures are assumptions, not measurements."""

import collections
import math
import random

from sky_ext import names
from tests.fakes.cloud import Quirks

DEAD_SHARE = 0.15
MEDIAN_SECONDS = 120
SIGMA = 1.0


class SeededMarket:
    """The nth machine of a cluster's name has the same luck whatever else is rented meanwhile."""

    def __init__(self, seed, speed=1.0):
        self._seed, self._speed = seed, speed
        self._rented = collections.Counter()

    def draw(self, machine_name):
        cluster = parsed.slug if (parsed := names.parse(machine_name)) else machine_name
        self._rented[cluster] += 1
        dice = random.Random(f"{self._seed} {cluster} {self._rented[cluster]}")
        if dice.random() < DEAD_SHARE:
            return Quirks(never_starts=True)
        seconds = dice.lognormvariate(math.log(MEDIAN_SECONDS), SIGMA)
        return Quirks(boot_seconds=seconds / self._speed)
