"""The promises hold in every history, and the checks find faults that are planted."""

import contextlib
import re
from collections import Counter
from dataclasses import replace

import pytest

from sky_ext.cluster.cloud_state import Verdict
from sky_ext.controller import accounts, group, machine
from sky_ext.controller.host import Host
from sky_ext.managed import allocation, outcomes, scaling
from sky_ext.managed.head import Head
from sky_ext.serve import health, rollout
from sky_ext.state.meter import Meter
from tests.promises.simulation.history import Simulation
from tests.promises.simulation.job_histories import Jobs, Marathon
from tests.promises.simulation.service_histories import Service
from tests.support import tiers

BATCH = {Jobs: 42, Marathon: 1, Service: 7}  # These add up to 50 histories.
SLOW_BATCHES, BATCHES = 6, 40
# These come about by themselves, and no history draws them.
EFFECTS = {
    Jobs: (
        *("self-stop (idle)", "self-stop (budget)", "start to ask", "loss during an upload"),
        *("crashing job", "crashing setup", "note", "resumed", "kept disk", "range of cost"),
        *("SUCCEEDED", "FAILED", "FAILED_SETUP", "CANCELLED"),
    ),
    Marathon: ("preemption after progress",),
    Service: ("self-stop (idle)", "self-stop (budget)", "service at rest", "service given up"),
}


@pytest.fixture
def simulation(monkeypatch, tmp_path):
    with contextlib.closing(Simulation(monkeypatch, tmp_path)) as wired:
        yield wired


def tier_of(batch):
    marks = [pytest.mark.full] if batch >= SLOW_BATCHES else [pytest.mark.slow] if batch else []
    return pytest.param(batch, marks=marks)


@pytest.mark.parametrize("batch", [tier_of(batch) for batch in range(BATCHES)])
def test_the_promises_hold_in_every_history(simulation, batch):
    dice = tiers.dice("simulation", batch)

    for kind, count in BATCH.items():
        simulation.play(kind, [dice.randrange(10**9) for _ in range(count)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", BATCH)
def test_every_kind_of_trouble_comes_about(simulation, kind):
    seen, wanted = Counter(), {*kind.troubles, *EFFECTS[kind]}

    for seed in range(400):
        seen += simulation.play(kind, [seed])
        if wanted <= seen.keys():
            break

    assert wanted - seen.keys() == set()


def nothing(*_, **__):
    return None


def always(value):
    return lambda *_, **__: value


def finish_well(job, outcome, now, finish=outcomes.finish):
    finish(job, replace(outcome, exit_code=0), now)


@contextlib.contextmanager
def keep_awake(head):
    head._keeps_awake = True
    yield


def ask_no_disk(record, host, workload, loss, load):
    return machine._lose(record, workload, loss)


def bill_until_seen(meter, rate, earliest, latest):
    return meter.changed(rate, False)


def findings(simulation, kind, troubles):
    for seed in range(200):
        try:
            simulation.play(kind, [seed], troubles)
        except AssertionError as error:
            yield str(error)


# By what a check says, these are a history's kind, its troubles, and the fault.
PLANTED = {
    "Two live copies": (
        *(Jobs, ["silence"]),
        [(Host, "look", always(Verdict.GONE)), (Host, "delete", nothing)],
    ),
    "had finished": (Jobs, [], [(outcomes, "conclude", lambda job, *_: outcomes.take_back(job))]),
    "started twice": (Jobs, ["preemption"], [(outcomes, "runs_once", always(False))]),
    "The disk with .* is deleted": (Jobs, ["sleep"], [(machine, "_ask_disk", ask_no_disk)]),
    "wrong outcome": (Jobs, [], [(outcomes, "finish", finish_well)]),
    "without its results": (
        *(Jobs, ["loss during a download"]),
        [(outcomes, "without_results", lambda job, _: job)],
    ),
    "The healthy job .* does not answer": (
        *(Jobs, ["offline"]),
        [(Host, "look", always(Verdict.RUNNING))],
    ),
    "The healthy job .* without progress": (Marathon, [], [(group, "is_progress", always(False))]),
    "left billing": (Jobs, [], [(Host, "delete", nothing)]),
    "kept awake": (Jobs, ["full home"], [(Head, "round", keep_awake)]),
    "without end": (Jobs, [], [(group, "is_hopeless", always(False))]),
    "on another account": (
        *(Jobs, ["kill", "another account"]),
        [(accounts, "restrict", lambda plan, task, own, advice: (plan, own))],
    ),
    "and shows": (Jobs, ["sleep", "preemption"], [(Meter, "stopped_between", bill_until_seen)]),
    "over the budget": (Jobs, [], [(allocation, "unassigned_budget", nothing)]),
    "never comes to rest": (Jobs, [], [(scaling, "_wind_down", nothing)]),
    "passed its trial": (Service, [], [(health, "_is_due", always(True))]),
    "more replicas than were approved": (
        Service,
        ["outage"],
        [(rollout, "_has_room", always(True))],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("finding", PLANTED)
def test_a_planted_fault_is_found(simulation, monkeypatch, finding):
    kind, troubles, faults = PLANTED[finding]
    for fault in faults:
        monkeypatch.setattr(*fault)

    found = findings(simulation, kind, troubles)

    assert any(re.match(f"Broken.*{finding}", each) for each in found)
