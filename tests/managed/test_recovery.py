"""Losing machines, in each cloud's own way."""

import pytest

from tests.fakes import cloud as fakes
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow

RUN = 'echo "attempt $SKYPILOT_TASK_ID"; sleep 600'


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", fakes.names())
def test_a_preempted_job_gets_another_machine_once_the_old_one_is_gone(
    cli, jobs, start_fake, task_file, name
):
    cloud = start_fake(name)
    cloud.boot_delay = 0
    resources = {**cloud.one_node, "use_spot": name != "runpod"}
    jobs.launch("-d", task_file(resources=resources, run=RUN))
    jobs.until_logged("attempt sky-")
    (old,) = cloud.nodes

    cloud.preempt(old)
    jobs.until_logged("attempt sky-", times=2)

    row, log = jobs.until("RUNNING"), jobs.log()
    assert len(cloud.nodes) == 1 and old not in cloud.nodes
    assert row["recoveries"] == 1 and log.count(f"attempt {row['task_id']}\n") == 2
    assert "was lost" in log
    cli.run("jobs", "cancel", 1)
    assert not cloud.holdings()


def test_silence_alone_is_no_loss(cli, jobs, pods):
    jobs.launch("-d", "--infra", "runpod", "--gpus", "L4", "echo began; sleep 12; echo ended")
    jobs.until_logged("began")
    machine = pods.nodes[0].machine

    machine.run("mv ~/.ssh/authorized_keys /keys; pkill -f 'sshd.*[@]notty'")
    eventually(lambda: "to answer" in jobs.rows()[0]["details"], 60, jobs.story)
    machine.run("mv /keys ~/.ssh/authorized_keys")

    assert jobs.until("SUCCEEDED")["recoveries"] == 0
    assert jobs.log().count("began") == jobs.log().count("ended") == 1
    jobs.until_over()


def test_a_lost_worker_restarts_the_gang(cli, jobs, nebius, task_file):
    nebius.boot_delay = 0
    jobs.launch("-d", task_file(resources=nebius.two_nodes, num_nodes=2, run=RUN))
    jobs.until_logged("attempt sky-", times=2)
    old = list(nebius.nodes)

    nebius.delete_node(old[1])
    jobs.until_logged("attempt sky-", times=4)

    assert len(nebius.nodes) == 2 and not any(node in old for node in nebius.nodes)
    cli.run("jobs", "cancel", "--all", "-y")
    jobs.until_over()
