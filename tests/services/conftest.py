import pytest

from tests.fakes import releases


@pytest.fixture
def caddy():
    """The version of Caddy. The tests of traffic replace this with each of them in turn."""
    return releases.CADDIES[0]


@pytest.fixture
def web(cli, caddy):
    """A service on `local`, not yet up, on a computer that has Caddy."""
    from tests.services import driver

    driver.install_caddy(cli, caddy)
    return driver.Service(cli)
