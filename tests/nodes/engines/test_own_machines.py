"""Real PyTorch on real OpenSSH hosts, Slurm and Kubernetes, mostly as a user who is not root."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes import prepare
from tests.fakes.sites import KubernetesSite, as_cloud
from tests.fakes.waiting import eventually
from tests.nodes.engines.conftest import ENGINES
from tests.support.manual import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200), pytest.mark.xdist_group("engines")]

# The order of a sum would depend on the number of cores.
VARIABLES = {"PATH": f"{ENGINES}/bin:{prepare.SYSTEM_PATH}", "OMP_NUM_THREADS": "1"}
FLAGS = [f"--env={name}={value}" for name, value in VARIABLES.items()]
SLURMS = [place for place in as_cloud.PLACES if as_cloud.provisioner(place) == "slurm"]


@pytest.fixture
def with_engines(start_site):
    """Starts a site whose administrator has installed the engines."""

    def start(place):
        shared = sorted({ENGINES, Path(sys.base_prefix)} - {Path("/usr")})
        cloud = start_site(as_cloud.build(place, shared=shared))
        for host in cloud.site.machines:
            host.run("chmod o+x /root")  # This Python may be there.
        return cloud

    return start


def assert_as_found(cloud):
    own = "/tmp/torch"  # PyTorch leaves folders of its own there.
    eventually(lambda: not cloud.holdings() and not cloud.traces(own), 30, cloud.traces)


@pytest.mark.parametrize("place", ["ssh_shared_home", "ssh_second_factor", "ssh_jump", *SLURMS])
def test_torchrun_learns_what_neither_host_could_alone(cli, with_engines, place):
    cloud = with_engines(place)
    where = ("--infra", cloud.site.infra, "--gpus", "H100:2")

    arguments = ("launch", "examples/torchrun.yaml", "-y", *where, *FLAGS)
    result = cli.run(*arguments, cwd=ROOT, timeout=600)

    learners = dict(re.findall(r"process (\d) of 2 on (\S+) learned \[1.0, 2.0\]", result.stdout))
    assert learners.keys() == {"0", "1"}
    assert sorted(learners.values()) == [host.hostname for host in cloud.workers]
    cli.run("down", "-y", "torchrun")
    assert_as_found(cloud)


@pytest.mark.parametrize("place", SLURMS)
def test_a_job_outlasts_the_time_limit_and_has_the_same_weights(
    cli, jobs, task_file, with_engines, place
):
    cloud = with_engines(place)
    (cli.cwd / "code").mkdir()
    script = shutil.copy(Path(__file__).with_name("paced.py"), cli.cwd / "code")
    resources = {"infra": "slurm/lab/short", "accelerators": "H100"}
    # Its pauses alone are longer than Slurm lets an allocation of one minute last.
    keys = {"workdir": "code", "run": "python3 paced.py 100", "results": {"model": "./runs"}}
    task = task_file(resources=resources, checkpoints="ckpt", **keys)

    jobs.launch("-d", task, *FLAGS)

    subprocess.run([ENGINES / "bin/python", script, "0"], cwd=cli.home, env=VARIABLES, check=True)
    row = jobs.until("SUCCEEDED", timeout=1000)
    starts = [int(step) for step in re.findall(r"starting from step (\d+)", jobs.log())]
    assert row["recoveries"] >= len(starts) - 1 >= 1, jobs.story()
    assert starts == sorted(starts) and starts[-1] > 0, jobs.story()
    assert "time limit" in jobs.log()
    weights = "model/model.safetensors"
    is_same = (cli.cwd / "runs" / weights).read_bytes() == (cli.home / weights).read_bytes()
    assert is_same
    jobs.until_over()
    assert_as_found(cloud)


@pytest.mark.parametrize("restricted", [False, True], ids=["root", "restricted"])
def test_torchrun_learns_what_neither_pod_could_alone(cli, start_site, restricted):
    site = start_site(
        KubernetesSite(shared=sorted({ENGINES, Path(sys.base_prefix)} - {Path("/usr")}))
    )
    site.new_namespace("research", restricted=restricted)
    # This Python may be in /root, which the image lets no other user enter.
    container = {"volumeMounts": [{"name": "open", "mountPath": "/root"}]}
    opened = {"spec": {"containers": [container], "volumes": [{"name": "open", "emptyDir": {}}]}}
    site.introduce(cli, namespace="research", pod_config=opened if restricted else {})
    where = ("--infra", site.infra, "--gpus", "H100:4")

    arguments = ("launch", "examples/torchrun.yaml", "-y", *where, *FLAGS)
    result = cli.run(*arguments, cwd=ROOT, timeout=600)

    learners = dict(re.findall(r"process (\d) of 2 on (\S+) learned \[1.0, 2.0\]", result.stdout))
    pods = site.pods("research")
    assert sorted(learners.values()) == [pod["metadata"]["name"] for pod in pods]
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    cli.run("down", "-y", "torchrun")
    assert site.objects("research") == []
