"""What only RunPod does, as a user meets it. The scenario table has what all clouds share."""

import pytest

from tests.fakes import faults, images
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow

L4 = {"infra": "runpod", "accelerators": "L4"}
TWO_NODES = ("--infra", "runpod", "--gpus", "H100:8", "--num-nodes", "2")
SOON_DOWN = ("-d", "--max-duration", "1s", "--down")  # so soon that the launch may be cut short
LOGIN = {
    "SKYPILOT_DOCKER_SERVER": "docker.io",
    "SKYPILOT_DOCKER_USERNAME": images.LOGIN[0],
    "SKYPILOT_DOCKER_PASSWORD": images.LOGIN[1],
}


@pytest.fixture(autouse=True)
def quick(runpod, cli):
    runpod.boot_delay = 0
    cli.configure(plan_timeout=120)


def test_start_survives_a_full_host_and_a_stale_port_and_runs_setup_again(cli, runpod, task_file):
    task = task_file(resources=L4, setup="echo again >>log; touch /opt/tool", run="touch /opt/lost")
    cli.run("launch", task, "-c", "train", "-y")
    [pod] = runpod.pods

    stop = cli.run("stop", "train", "-y")
    assert "installed packages" in stop.stderr
    assert "$20.00 a month" in stop.stderr

    runpod.host_full = True
    refused = cli.run("start", "train", "-y", check=False)
    assert refused.exit_code == 1
    assert "zero GPUs" in refused.stderr
    assert (runpod.pods, cli.status()["train"]["status"]) == ([pod], "STOPPED")

    runpod.host_full, runpod.port_delay = False, 1
    cli.run("start", "train", "-y")
    shown = cli.run("exec", "train", "grep -c again log; ls /opt").stdout.split()
    assert ("2" in shown, "tool" in shown, "lost" in shown) == (True, True, False)


def test_a_listing_that_answers_400_during_down_is_an_error_and_the_record_stays(cli, runpod):
    runpod.boot_delay = 0
    cli.run("launch", "-y", "-c", "train", "--gpus", "L4:1", "true")
    problem = {"title": "", "status": 400, "detail": "bad cursor"}
    runpod.inject(faults.status(400, problem), on="GET /v2/pods", times=None)

    result = cli.run("down", "-y", "train", check=False)

    assert result.exit_code == 1 and "list pods (HTTP 400: bad cursor)" in result.stderr
    assert "train" in cli.status()


def test_a_volume_carries_data_from_one_pod_to_the_next(cli, runpod, task_file):
    cli.run("volumes", "create", "data", "--infra", "runpod/us-ks-2", "--size", "20", "-y")
    task = task_file(resources=L4, volumes={"/data": "data"}, run="echo $RUNPOD_DC_ID >>/data/log")
    cli.run("launch", task, "-c", "first", "-y")
    assert "used by first" in cli.run("volumes", "delete", "data", "-y", check=False).stderr
    cli.run("down", "first", "-y")

    cli.run("launch", task, "-c", "second", "-y")

    assert runpod.pods[0].machine.run("cat /data/log") == "US-KS-2\nUS-KS-2\n"
    cli.run("down", "second", "-y")
    cli.run("volumes", "delete", "data", "-y")
    assert runpod.holdings() == []


def test_a_cluster_pulls_a_private_image_and_its_job_gets_the_fabric(cli, runpod, task_file):
    run = 'echo "$(cat /etc/private-image) $SKYPILOT_NODE_RANK=$NODE_RANK $NCCL_SOCKET_IFNAME"'
    task = task_file(resources={"image_id": f"docker:{images.PRIVATE}"}, secrets=LOGIN, run=run)

    result = cli.run("launch", task, "-c", "train", "-y", *TWO_NODES)

    assert "private 0=0 ens1" in result.stdout
    assert "private 1=1 ens1" in result.stdout
    assert "cannot stop an Instant Cluster" in cli.run("stop", "train", "-y", check=False).stderr
    cli.run("down", "train", "-y")
    assert runpod.holdings() == []


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ((*TWO_NODES, "--max-cost", "50", "--down"), "cannot be deleted singly"),
        (("--infra", "runpod", "-i", "10"), "wipe the workdir"),
    ],
)
def test_a_limit_that_no_pod_could_enforce_rents_nothing(cli, runpod, flags, reason):
    result = cli.run("launch", "true", "-y", *flags, check=False)

    assert result.exit_code == 1
    assert reason in result.stderr
    assert {call.kind for call in runpod.calls} == {"read"}


def test_autodown_stops_a_pod_that_may_not_delete_itself(cli, runpod, task_file):
    runpod.pods_may_delete_themselves = False

    cli.run(
        "launch", task_file(resources=L4, run="true"), "-c", "train", "-y", *SOON_DOWN, check=False
    )

    eventually(lambda: runpod.pods[0].status == "EXITED")
    assert cli.status(refresh=True)["train"]["status"] == "STOPPED"


def test_refresh_removes_the_login_of_a_pod_that_deleted_itself(cli, runpod, task_file):
    task = task_file(resources=L4 | {"image_id": images.PRIVATE}, secrets=LOGIN, run="true")
    cli.run("launch", task, "-c", "train", "-y", *SOON_DOWN, check=False)
    eventually(lambda: not runpod.pods)

    assert len(runpod.holdings()) == 1
    assert cli.status(refresh=True) == {}
    assert runpod.holdings() == []
