import contextlib

import pytest

from tests.checkpoints.trainer import Trainer
from tests.support.laptop import Home, Uplink


@pytest.fixture
def trainer(jobs, pods, task_file):
    return Trainer(jobs, pods, task_file)


@pytest.fixture
def uplink(cli, monkeypatch):
    return Uplink(cli, monkeypatch)


@pytest.fixture
def home(cli):
    with contextlib.closing(Home(cli)) as drive:
        yield drive
