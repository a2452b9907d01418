"""A pool's job waits for as long as it must, and ending a pool waits for nothing."""

import time

import pytest

from tests.fakes.waiting import eventually
from tests.support.jobs import WAIT, let_go

pytestmark = pytest.mark.slow


def apply(cli, jobs, pods, task_file, workers):
    def statuses():
        (pool,) = cli.run("jobs", "pool", "status", "-o", "json").json
        return [worker["status"] for worker in pool["workers"]]

    file = task_file(resources=pods.one_node, pool={"workers": workers})
    cli.run("jobs", "pool", "apply", "-y", "-p", "gpus", file)
    eventually(lambda: statuses() == ["READY"] * workers, 90, jobs.story)


def test_a_job_whose_secret_is_missing_after_a_restart_waits_for_it(cli, jobs, pods, task_file):
    apply(cli, jobs, pods, task_file, workers=1)
    jobs.launch("-d", "--pool", "gpus", f"echo began; {WAIT}")
    jobs.until_logged("began")
    jobs.launch("-d", "--pool", "gpus", "--secret", "TOKEN=right", "test $TOKEN = right")
    cli.kill_controller()
    let_go(pods.nodes[0])

    eventually(lambda: "TOKEN" in jobs.row(2)["details"], 60, jobs.story)
    time.sleep(40)  # The user is away for longer than a few retries take.
    assert not jobs.row(2)["ended"], jobs.row(2)
    cli.run("jobs", "queue", env={"TOKEN": "right"})

    jobs.until("SUCCEEDED", job=2)


def test_an_idle_pool_is_deleted_at_once(cli, jobs, pods, task_file):
    for _ in range(4):  # A delay depends on what each worker's step was doing at that moment.
        apply(cli, jobs, pods, task_file, workers=3)

        down = cli.start("jobs", "pool", "down", "-y", "gpus")

        eventually(lambda: not pods.nodes, 15, jobs.story)
        down.wait(check=True)


def test_so_is_one_whose_worker_has_fallen_silent(cli, jobs, pods, task_file):
    apply(cli, jobs, pods, task_file, workers=1)
    pods.nodes[0].machine.run("pkill -STOP -f 'sshd.*[@]notty'")

    down = cli.start("jobs", "pool", "down", "-y", "gpus")

    eventually(lambda: not pods.nodes, 15, jobs.story)
    down.wait(check=True)
