import pytest

pytest.register_assert_rewrite("tests.clusters.lifecycle.trial")


@pytest.fixture
def trial(request, cli, start_fake):
    from tests.clusters.lifecycle.trial import LocalMachines, Trial

    cloud = LocalMachines(cli) if request.param == "local" else start_fake(request.param)
    return Trial(cli, cloud)


@pytest.fixture
def quick(trial):
    """For scenarios that are not about waiting."""
    trial.cloud.boot_delay = 0
