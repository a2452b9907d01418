"""Imports are most of a command's time and memory, so a command loads only what it needs."""

import subprocess
import sys

import pytest

from tests.fakes import network

REPORT = """\
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from sky_ext.cli.main import main
main()
"""


def imported(cli, *arguments):
    """In a new process, since `cli.run` forks from one that has most modules."""
    with network.inside():
        done = subprocess.run(
            [sys.executable, "-c", REPORT, *arguments],
            env=cli.environment(),
            capture_output=True,
            text=True,
            check=True,
        )
    return done.stdout, set(done.stderr.splitlines()[-1].split())


def test_status_loads_nothing_of_clouds_managed_jobs_or_services(cli):
    _, modules = imported(cli, "status")

    assert "sky_ext.state.rentals" in modules
    assert not modules & {"requests", "paramiko", "rich", "sky_ext.controller.client"}
    assert not modules & {"sky_ext.cluster.teardown", "sky_ext.managed", "sky_ext.serve"}
    assert not modules & {"sky_ext.provision.kit", "sky_ext.remote.connection"}


@pytest.mark.slow
def test_looking_loads_no_sdk_that_only_changes_need(cli, vast, azure):
    cli.configure(plan_timeout=120, vast={"countries": ["US"], "min_reliability": 0.9})

    plan, planning = imported(cli, "launch", "--dryrun", "--gpus", "H100", "true")
    _, refreshing = imported(cli, "status", "--refresh")

    assert "vast/" in plan and "azure/" in plan
    heavy = {"vastai", "azure.mgmt.compute", "azure.mgmt.network", "pydantic"}
    assert heavy & (planning | refreshing) == set()
