"""The promises hold in every history, and the checks find faults that are planted."""

import contextlib

import pytest

from tests.promises.simulation.history import Simulation
from tests.promises.simulation.job_histories import Jobs, Marathon
from tests.promises.simulation.service_histories import Service


@pytest.fixture
def simulation(monkeypatch, tmp_path):
    with contextlib.closing(Simulation(monkeypatch, tmp_path)) as wired:
        yield wired


@pytest.mark.parametrize(("kind", "count"), [(Jobs, 5), (Marathon, 1), (Service, 3)])
def test_the_promises_hold(simulation, kind, count):
    simulation.play(kind, range(count))
