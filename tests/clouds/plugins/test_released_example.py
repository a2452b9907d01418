"""The example plugin as each release had it is one that others have copied."""

import shutil
import subprocess
import sys

import pytest

from tests.clouds.plugins import traces
from tests.support.history import RELEASES

CHECKS = """
import sys, yaml, sky_ext_ssh
from sky_ext import testing
from sky_ext.provision.offers import OfferRequest

assert sky_ext_ssh.__file__.startswith(sys.argv[2])
testing.check_package("ssh")
settings = yaml.safe_load(open(sys.argv[1]))["ssh"]
testing.check_lifecycle("ssh", OfferRequest(num_nodes=2), settings, timeout=60)
"""


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_it_works_unchanged_and_todays_takes_over_its_cluster(cli, install, own_machines, release):
    site = install("ssh", "sky_ext_ssh").parent  # comes before today's on the command's path
    (site / "sky_ext_ssh").mkdir(exist_ok=True)
    release.unpack(site / "sky_ext_ssh", "examples/ssh-plugin/sky_ext_ssh")
    pair = own_machines(2)
    before = [traces.of(machine) for machine in pair]

    checks = [sys.executable, "-c", CHECKS, cli.state / "config.yaml", site]
    subprocess.run(checks, env=cli.environment(), check=True)
    cli.run("launch", "-y", "-c", "lab", "--infra", "ssh", "--num-nodes", "2", "echo kept >a")
    cli.run("stop", "-y", "lab")

    shutil.rmtree(site / "sky_ext_ssh")
    cli.run("start", "-y", "lab")
    assert "kept" in cli.run("exec", "lab", "cat a").stdout
    cli.run("down", "-y", "lab")
    for machine, found in zip(pair, before, strict=True):
        traces.assert_as_found(machine, found)
