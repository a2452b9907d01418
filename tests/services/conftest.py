import pytest


@pytest.fixture
def web(cli):
    """A service on `local`, not yet up, on a computer that has Caddy."""
    from tests.services import driver

    driver.install_caddy(cli)
    return driver.Service(cli)


@pytest.fixture
def authority(cli):
    """Rented gateways fetch Caddy from a stand-in for its makers, and certificates from this."""
    from tests.fakes import releases
    from tests.services.authority import Authority

    with releases.served("caddy") as server, Authority() as pebble:
        cli.configure(**server.settings, **pebble.settings)
        yield pebble
