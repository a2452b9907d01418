"""Every loop that rents ends, and only spend that is known counts against a budget."""

import time

import pytest

from tests.fakes.waiting import eventually
from tests.support.jobs import L4, WAIT, billing, let_go, node_with, rented

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

MOST_MACHINES = 6
CRASH = "echo began; sleep 1; touch /tmp/crash; sleep 600"
BUDGET_SECONDS = 40


def crash_machines_until(has_ended, cloud, crash):
    """Take down each machine whose script asks for it, until the submission has ended."""

    def step():
        assert rented(cloud) <= MOST_MACHINES
        if node := node_with(cloud, "/tmp/crash"):
            node.machine.run("rm /tmp/crash")
            crash(node)
        return has_ended()

    eventually(step, 300)
    eventually(lambda: not billing(cloud))
    assert rented(cloud) <= MOST_MACHINES


def assert_all_failed_with_a_reason(jobs):
    for row in jobs.rows():
        assert row["status"].startswith("FAILED") and row["details"], row


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", ["stop_node", "restart_node", "delete_node"])
def test_a_pool_whose_setup_takes_its_machines_down_fails(cli, jobs, pods, task_file, how):
    def pool():
        return cli.run("jobs", "pool", "status", "-o", "json").json[0]

    file = task_file(resources=pods.one_node, pool={"workers": 1}, setup=CRASH)
    cli.run("jobs", "pool", "apply", "-y", "-p", "gpus", file)

    crash_machines_until(lambda: pool()["status"] == "FAILED", pods, getattr(pods, how))

    assert pool()["details"]


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", ["crash", "stop_node"])
def test_a_spot_job_that_crashes_its_machines_fails(jobs, vast, task_file, how):
    vast.boot_delay = 0
    jobs.launch("-d", task_file(resources={**vast.one_node, "use_spot": True}, run=CRASH))

    crash_machines_until(lambda: jobs.row()["ended"], vast, getattr(vast, how))

    assert_all_failed_with_a_reason(jobs)


def test_trials_that_crash_their_machines_share_one_count(jobs, pods):
    jobs.launch("-d", *L4, "--num-jobs", 8, "--max-parallel", 1, CRASH)

    crash_machines_until(lambda: all(row["ended"] for row in jobs.rows()), pods, pods.stop_node)

    assert_all_failed_with_a_reason(jobs)


def test_preemptions_between_finished_trials_never_end_a_sweep(jobs, pods):
    losses = MOST_MACHINES + 1
    run = "touch /tmp/began-$SKYPILOT_JOB_RANK; until rm /tmp/go; do sleep .1; done 2>/dev/null"
    jobs.launch("-d", *L4, "--num-jobs", losses + 1, "--max-parallel", 1, run)

    def node_of(rank):
        return eventually(lambda: node_with(pods, f"/tmp/began-{rank}"), 90, jobs.story)

    for rank in range(losses):
        let_go(node_of(rank))
        jobs.until("SUCCEEDED", job=rank + 1)
        pods.preempt(node_of(rank + 1))
    let_go(node_of(losses))

    jobs.until("SUCCEEDED", job=losses + 1)
    jobs.until_over()


def lose_early_in_a_sleep(jobs, pods, uplink, lose, seconds, budget_seconds):
    """Lose a job's machine as the laptop falls asleep. Return the price of a second."""
    price = jobs.launch("--dryrun", "-o", "json", *L4, "true").json["hourly_cost"] / 3600
    jobs.launch("-d", *L4, "--max-cost", round(price * budget_seconds, 5), f"echo began; {WAIT}")
    jobs.until_logged("began")
    with uplink.asleep():
        lose(pods.nodes[0])
        time.sleep(seconds)  # This is the laptop's sleep.
    return price


def let_it_succeed(jobs, pods):
    eventually(lambda: jobs.row()["ended"] or jobs.log().count("began") == 2, 90, jobs.story)
    assert not jobs.row()["ended"], jobs.story(jobs.rows())
    let_go(*billing(pods))
    jobs.until("SUCCEEDED")
    jobs.until_over()
    return jobs.row()


def test_a_stopped_disk_tells_when_its_spend_ended(jobs, pods, uplink):
    seconds = BUDGET_SECONDS
    price = lose_early_in_a_sleep(jobs, pods, uplink, pods.stop_node, seconds, seconds)

    row = let_it_succeed(jobs, pods)

    assert row["cost"] <= row["cost_at_most"] < price * seconds


def test_spend_that_cannot_be_known_is_shown_as_a_range(jobs, pods, uplink):
    price = lose_early_in_a_sleep(jobs, pods, uplink, pods.delete_node, 10, 3600)

    row = let_it_succeed(jobs, pods)

    assert row["cost_at_most"] - row["cost"] > price * 9


def test_a_job_that_may_be_over_its_budget_waits_until_it_is_resumed(cli, jobs, pods, uplink):
    seconds = BUDGET_SECONDS
    price = lose_early_in_a_sleep(jobs, pods, uplink, pods.delete_node, seconds, seconds)

    eventually(
        lambda: jobs.row()["ended"] or "jobs resume" in jobs.row()["details"], 60, jobs.story
    )

    row = jobs.row()
    assert row["status"] == "PENDING", row
    assert row["cost"] < price * seconds < row["cost_at_most"]
    assert rented(pods) == 1
    cli.run("jobs", "resume", 1)
    let_it_succeed(jobs, pods)
