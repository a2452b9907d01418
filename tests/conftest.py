"""Fixtures for tests that drive the command or a fake cloud. docs/testing.md is the guide.

The fakes are imported inside the fixtures, so that plain unit tests need neither them nor root.
"""

import contextlib
import itertools
import os
from unittest import mock

import pytest


@pytest.fixture
def private_network():
    from tests.fakes import network

    with network.inside():
        yield


@pytest.fixture
def fakes(private_network):
    """The fakes that this test has started. The command has credentials for these alone."""
    return []


@pytest.fixture
def start_fake(fakes):
    from tests.fakes import cloud

    with contextlib.ExitStack() as stack:

        def start(name):
            fakes.append(stack.enter_context(cloud.load(name)()))
            return fakes[-1]

        yield start


@pytest.fixture
def runpod(start_fake):
    return start_fake("runpod")


@pytest.fixture
def vast(start_fake):
    return start_fake("vast")


@pytest.fixture
def azure(start_fake):
    return start_fake("azure")


@pytest.fixture
def nebius(start_fake):
    return start_fake("nebius")


@pytest.fixture
def cli(fakes, start_fake):
    """Asks for `start_fake` so that commands end before the fakes do."""
    from tests.fakes.command import Cli

    with contextlib.closing(Cli(fakes)) as command:
        yield command


@pytest.fixture
def cloud_env(cli, request):
    """Gives this process the command's environment. Call it again after changing a key."""
    from sky_ext.provision import kit
    from tests.fakes import cloud

    for name in set(cloud.names()) & set(request.fixturenames):
        request.getfixturevalue(name)

    def apply():
        variables = cli.environment()
        variables |= {k: v for k, v in os.environ.items() if k.startswith("PYTEST_")}
        os.environ.clear()
        os.environ.update(variables)

    with mock.patch.dict(os.environ):
        apply()
        yield apply
    kit.session().close()  # its connections lead into this test's network


@pytest.fixture
def served_rclone(cli):
    """Nodes whose rclone is missing or old fetch one from this server. It lists its `requests`."""
    from tests.fakes import releases

    with releases.served("rclone") as server:
        cli.configure(**server.settings)
        yield server


@pytest.fixture
def machines(private_network):
    """Makes machines that belong to no cloud. They are not started."""
    from tests.fakes.machine import Machine

    with contextlib.ExitStack() as stack:

        def make(**arguments):
            machine = Machine(**arguments)
            stack.callback(machine.destroy)
            return machine

        yield make


@pytest.fixture
def task_file(tmp_path):
    """Writes a task file from its keys, or from `text`, and returns its path."""
    import yaml

    numbers = itertools.count(1)

    def write(text=None, **keys):
        path = tmp_path / f"task{next(numbers)}.yaml"
        path.write_text(yaml.safe_dump(keys, sort_keys=False) if text is None else text)
        return str(path)

    return write


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Whatever needs one of the three heavier fakes runs in `make clouds`."""
    heavy = ("vast", "azure", "nebius")
    for item in items:
        params = item.callspec.params.values() if hasattr(item, "callspec") else ()
        used = [*item.fixturenames, *(params if "fakes" in item.fixturenames else ())]
        if any(isinstance(name, str) and name in heavy for name in used):
            item.add_marker("clouds")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), allowed=item.get_closest_marker("live"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield), allowed=False)


def _refuse_skip(report, allowed):
    """In CI a skipped test fails, or a missing tool would quietly shrink the suite."""
    if os.environ.get("CI") and report.skipped and not allowed:
        report.outcome = "failed"
        report.longrepr = f"Tests may not be skipped in CI: {report.longrepr}"
    return report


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
