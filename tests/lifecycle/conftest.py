import pytest

pytest.register_assert_rewrite("tests.lifecycle.trial")


@pytest.fixture
def trial(request, cli, start_fake):
    from tests.lifecycle.trial import LocalMachines, Trial

    cloud = LocalMachines(cli) if request.param == "local" else start_fake(request.param)
    return Trial(cli, cloud)


@pytest.fixture
def quick(trial):
    """For scenarios that are not about waiting."""
    trial.cloud.boot_delay = 0


def pytest_terminal_summary(terminalreporter):
    """The crash sweep's count, gathered from all workers."""
    counts = {}
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, []):
            for key, cloud in report.user_properties:
                if key == "crash":
                    counts[cloud] = counts.get(cloud, 0) + 1
    if counts:
        by_cloud = ", ".join(f"{cloud} {count}" for cloud, count in sorted(counts.items()))
        terminalreporter.write_line(f"Crash sweep: {sum(counts.values())} faults ({by_cloud})")
