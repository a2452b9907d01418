import contextlib

import pytest

from tests.support.jobs import Jobs
from tests.support.laptop import Home, Uplink


@pytest.fixture
def jobs(cli):
    return Jobs(cli)


@pytest.fixture
def pods(runpod):
    runpod.boot_delay = 0
    return runpod


@pytest.fixture
def uplink(cli, monkeypatch):
    return Uplink(cli, monkeypatch)


@pytest.fixture
def home(cli):
    with contextlib.closing(Home(cli)) as drive:
        yield drive
