"""The examples, on real PyTorch, Ray, Open MPI and JupyterLab."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import requests

from tests.fakes import images, prepare
from tests.fakes.waiting import eventually
from tests.nodes.engines.conftest import ENGINES
from tests.support.manual import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(900), pytest.mark.xdist_group("engines")]


@pytest.fixture
def launch(cli):
    """Nodes have no package index, so they get the engines as an image would bring them."""

    def run(cloud, example, *flags):
        cloud.shared += {ENGINES, Path(sys.base_prefix)} - {Path("/usr")}
        cli.configure(plan_timeout=120)
        if cloud.name == "azure":  # its login user is not root, and this Python may be in /root
            same = ("-c", example, "--infra", "azure", "--num-nodes", 2, "--cpus", "4+", *flags)
            cli.run("launch", "-y", *same, "sudo chmod o+x /root")
        path = f"PATH={ENGINES}/bin:{prepare.SYSTEM_PATH}"
        arguments = ("launch", f"examples/{example}.yaml", "-y", "--infra", cloud.name)
        return cli.run(*arguments, "--env", path, *flags, cwd=ROOT, timeout=600)

    return run


def hostnames(cloud):
    return [node.machine.run("hostname").strip() for node in cloud.nodes]


@pytest.mark.parametrize(
    ("name", "gpus", "user"), [("runpod", "H100:8", "root"), ("azure", "T4", None)]
)
def test_torchrun_learns_what_neither_node_could_alone(cli, start_fake, launch, name, gpus, user):
    cloud = start_fake(name)

    result = launch(cloud, "torchrun", "--gpus", gpus)

    for rank, host in enumerate(hostnames(cloud)):
        assert f"process {rank} of 2 on {host} learned [1.0, 2.0]" in result.stdout
    assert (cli.run("exec", "torchrun", "id -un").stdout.split()[-1] == "root") == bool(user)
    cli.run("down", "-y", "torchrun")
    assert cloud.holdings() == []


def test_ray_shares_the_work_and_stays_up(cli, azure, launch):
    result = launch(azure, "ray", "--secret", "RAY_AUTH_TOKEN=0123456789abcdef")

    counted = dict(re.findall(r"(\S+) counted (\d+)", result.stdout))
    assert sorted(counted) == sorted(hostnames(azure))
    assert sorted(map(int, counted.values())) == [4459, 5133]
    assert "9592 primes in all" in result.stdout
    assert all("raylet" in node.machine.run("ps -e -o comm=") for node in azure.nodes)


@pytest.mark.parametrize(("name", "gpus"), [("runpod", "H100:8"), ("azure", "T4")])
def test_mpirun_adds_up_the_ranks_of_both_nodes(cli, start_fake, monkeypatch, name, gpus):
    pod, vm = images.RUNPOD, "microsoft-dsvm:ubuntu-hpc:2204"
    for table, key in ((images.IMAGES, pod), (images.VM_IMAGES, vm)):
        monkeypatch.setitem(
            table, key, replace(table[key], extras=(*table[key].extras, prepare.MPI))
        )
    monkeypatch.setattr(prepare, "VM_REPOSITORY", prepare.MPI / "srv/repository")
    cloud = start_fake(name)
    cli.configure(plan_timeout=120)

    flags = ("--infra", name, "--gpus", gpus)
    result = cli.run("launch", "examples/mpi.yaml", "-y", *flags, cwd=ROOT, timeout=800)

    for rank, host in enumerate(hostnames(cloud)):
        assert f"rank {rank} of 2 on {host}: the sum is 3" in result.stdout


def test_jupyter_answers_through_a_forwarded_port(cli, runpod, launch):
    launch(runpod, "jupyter", "-d")
    found = eventually(
        lambda: re.search(r"token=(\w+)", cli.run("logs", "jupyter", "--no-follow").stdout), 180
    )
    cli.start("ssh", "jupyter", "-N", "-L", "8888:localhost:8888")
    eventually(lambda: b":8888" in subprocess.check_output(["ss", "-ltn"], env=cli.environment()))

    session = requests.Session()
    session.trust_env = False
    address = "http://127.0.0.1:8888/api/kernels"
    assert session.get(address, timeout=60).status_code == 403
    assert session.get(address, params={"token": found[1]}, timeout=60).json() == []
