"""The rows cover what they claim to."""

import pytest

from tests.fakes import sites
from tests.fakes.sites import as_cloud
from tests.promises.matrix import rows
from tests.promises.matrix.rows import CHECKPOINTS, IMPOSSIBLE, JOBS, SERVICES
from tests.support import tiers

each_table = pytest.mark.parametrize(
    "table", [JOBS, SERVICES, CHECKPOINTS], ids=["jobs", "services", "checkpoints"]
)


def pairs(some_rows):
    return {pair for row in some_rows for pair in row.pairs()}


def left_out(table):
    missing = pairs(rows.every_row(table)) - pairs(rows.covering(table))
    return {f"{first}+{second}" for (_, first), (_, second) in missing}


@each_table
def test_every_pair_that_can_meet_is_in_a_row(table):
    allowed = [row for row in rows.every_row(table) if not rows.is_ruled_out(row, IMPOSSIBLE)]

    assert pairs(rows.covering(table)) == pairs(allowed)
    assert set(rows.covering(table)) <= set(allowed)
    assert all(row.table is table for row in allowed)


@each_table
def test_the_covering_is_near_the_least_that_could_do(table):
    *_, second, longest = sorted(map(len, table.values()))

    assert len(rows.covering(table)) <= 1.15 * second * longest


def test_only_these_pairs_are_left_out():
    """A new rule must not take a pair out of the matrix unnoticed."""
    assert left_out(JOBS) == {
        "local+loss_in_setup",
        "local+loss_in_run",
        "local+loss_after_end",
        "local+loss_in_transfer",
    }
    assert left_out(SERVICES) == {
        "local+loss_in_request",
        "local+endless_loss",
        "local+sleep",
        "local+full_in_sleep",
        "local+max_cost",
        "public+local",
        "multinode+runpod",
        "single+idle",
        "pair+idle",
        "multinode+idle",
        "nothing+full_at_update",
        "nothing+full_at_down",
        "nothing+full_in_sleep",
    }
    assert left_out(CHECKPOINTS) == {
        "local+loss_when_safe",
        "local+loss_in_writing",
        "local+deletion_in_save",
        "local+deletion_in_restore",
        "local+deletion_in_sleep",
        "local+notice",
        "runpod+notice",
        "vast+notice",
        "rented+local",
        "rented+vast",
    }


@pytest.mark.parametrize("rule", IMPOSSIBLE.values())
def test_a_rule_names_only_values_that_exist(rule):
    for field, values in rule.items():
        known = {*JOBS[field], *SERVICES[field], *CHECKPOINTS[field], *as_cloud.PLACES}
        assert set(values) <= known


@pytest.mark.parametrize(
    ("table", "left_out"),
    [(JOBS, {"absolute"}), (SERVICES, {"public", "max_cost"}), (CHECKPOINTS, {"rented"})],
    ids=["jobs", "services", "checkpoints"],
)
def test_each_provisioner_of_own_machines_meets_every_value_and_kind_of_site(table, left_out):
    values = {*table["kind"], *table["output"], *table["mishap"]} - left_out

    met = {name: {v for row in rows.on_sites(table, name) for v in row} for name in sites.SITES}

    assert met["slurm"] == values | {f"slurm_{tracker}" for tracker in sites.trackers()}
    assert met["ssh"] == values - {"notice"} | {f"ssh_{kind}" for kind in sites.KINDS}
    assert met["k8s"] == values | {"absolute"} & {*table["output"]} | {"k8s_plain", "k8s_claim"}


def test_a_sample_has_every_value_and_varies_with_the_seed_alone(monkeypatch):
    def at(seed):
        monkeypatch.setattr(tiers, "SEED", seed)
        return rows.sample(JOBS, 24)

    one = at("one")
    assert one == at("one") != at("two")
    assert len(set(one)) == 24
    assert [set(column) for column in zip(*one, strict=True)] == list(map(set, JOBS.values()))
    assert len({row.mishap for row in rows.sample(SERVICES, 6)}) == 6
