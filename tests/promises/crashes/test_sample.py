"""The part of the crash sweep that CI runs."""

import itertools

import pytest

from tests.promises.crashes import sweep
from tests.support import tiers


def every(clouds):
    return list(itertools.product(range(clouds), ["launch", "stop", "down"], sweep.FAULTS))


@pytest.mark.parametrize("clouds", [1, 4, 5, 10])
def test_it_pairs_every_cloud_with_every_fault(clouds):
    drawn = sweep.sample(every(clouds), clouds * len(sweep.FAULTS))

    pairs = {(cloud, fault) for cloud, _, fault, _ in drawn}
    assert pairs == set(itertools.product(range(clouds), sweep.FAULTS))


def test_it_varies_with_the_seed_alone(monkeypatch):
    def at(seed):
        monkeypatch.setattr(tiers, "SEED", seed)
        return sweep.sample(every(2), 5)

    assert at("one") == at("one") != at("two")
