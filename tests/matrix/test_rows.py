"""The rows cover what they claim to."""

import itertools

import pytest

from tests.matrix import rows
from tests.matrix.rows import IMPOSSIBLE, KNOWN_FAULTS, VALUES, Row

EVERY_ROW = list(itertools.starmap(Row, itertools.product(*VALUES.values())))


def pairs(some_rows):
    return {pair for row in some_rows for pair in row.pairs()}


def test_every_pair_that_can_meet_is_in_a_row():
    allowed = [row for row in EVERY_ROW if not rows.is_ruled_out(row, IMPOSSIBLE | KNOWN_FAULTS)]

    assert pairs(rows.covering()) == pairs(allowed)
    assert set(rows.covering()) <= set(allowed)


def test_the_covering_is_near_the_least_that_could_do():
    *_, second, longest = sorted(map(len, VALUES.values()))

    assert len(rows.covering()) <= 1.15 * second * longest


def test_only_these_pairs_are_left_out():
    """A new rule must not take a pair out of the matrix unnoticed."""
    left_out = pairs(EVERY_ROW) - pairs(rows.covering())

    assert {f"{first}+{second}" for (_, first), (_, second) in left_out} == {
        "local+loss_in_setup",
        "local+loss_in_run",
        "local+loss_after_end",
        "local+loss_in_transfer",
        "managed+loss_after_end",
        "trial+loss_after_end",
        "pool+loss_after_end",
        "stage+loss_after_end",
    }


@pytest.mark.parametrize("rule", (IMPOSSIBLE | KNOWN_FAULTS).values())
def test_a_rule_names_only_values_that_exist(rule):
    assert all(set(values) <= VALUES[field].keys() for field, values in rule.items())


def test_a_sample_has_every_value_and_varies_with_the_commit_alone(monkeypatch):
    monkeypatch.setenv("SKY_EXT_MATRIX_SAMPLE", "20")
    monkeypatch.delenv("SKY_EXT_MATRIX_ROWS", raising=False)
    monkeypatch.delenv("SKY_EXT_SWEEP_SEED", raising=False)

    def at(commit):
        monkeypatch.setattr(rows, "git", lambda *_: commit)
        return rows.selected()

    one = at(b"one")
    assert one == at(b"one") != at(b"two")
    assert len(set(one)) == 20
    assert [set(column) for column in zip(*one, strict=True)] == list(map(set, VALUES.values()))
    monkeypatch.setenv("SKY_EXT_SWEEP_SEED", "one")
    assert at(b"two") == one
