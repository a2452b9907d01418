import contextlib

import pytest

from tests.support.laptop import Home, Uplink


@pytest.fixture
def uplink(cli, monkeypatch):
    return Uplink(cli, monkeypatch)


@pytest.fixture
def home(cli):
    with contextlib.closing(Home(cli)) as drive:
        yield drive
