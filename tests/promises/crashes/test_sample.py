"""The part of the crash sweep that CI runs."""

import itertools
from collections import Counter

import pytest

from tests.promises.crashes import test_clusters as sweep


@pytest.mark.parametrize("count", [1, 4, 5, 10])
def test_it_pairs_every_cloud_with_every_fault(count):
    cases = sweep.sample(range(count), sweep.COMMANDS, 2, "seed")
    drawn = Counter((cloud, fault) for cloud, _, fault, _ in cases)

    assert drawn == dict.fromkeys(itertools.product(range(count), sweep.FAULTS), 2)


def test_it_varies_with_the_commit_alone(monkeypatch):
    monkeypatch.setenv("SKY_EXT_SWEEP_SAMPLE", "1")
    monkeypatch.delenv("SKY_EXT_SWEEP_SEED", raising=False)

    def at(commit):
        monkeypatch.setattr(sweep, "git", lambda *_: commit)
        return sweep.cases(["a", "b"], sweep.COMMANDS)

    assert at(b"one") == at(b"one") != at(b"two")
