"""A controller that is broken, stale or cut off neither keeps a bill running nor fails a job."""

import time

import pytest

from tests.fakes import faults
from tests.fakes.waiting import eventually
from tests.support.jobs import L4, WAIT, billing, let_go, rented
from tests.support.laptop import Virtualenv, spoil_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# Longer than the controller's pause after a failed step, so that retries could keep a node awake.
IDLE_SECONDS = 40
FAILING = "controller is failing"
# Whatever touches the results' destination meets an error that no code expects.
BREAK_DOWNLOADS = """
import os, sys

def refuse(event, arguments):
    if event in ("open", "os.mkdir", "os.rename") and str(arguments[0]).startswith({folder!r}):
        if os.path.exists({switch!r}):
            raise RuntimeError("a lasting fault")

sys.addaudithook(refuse)
"""
# With stacks this large, `ulimit -v` leaves room for four threads on any machine.
LIMIT_MEMORY = """
import os, resource
os.environ["MALLOC_ARENA_MAX"] = "1"
resource.setrlimit(resource.RLIMIT_STACK, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_AS, (5 << 30, 5 << 30))
"""


def launch_with_result(cli, jobs):
    cli.configure(results_wait=1)
    flags = ("-i", f"{IDLE_SECONDS}s", "--results", "made=runs")
    jobs.launch("-d", *L4, *flags, f"echo began; {WAIT}; echo work >made")
    jobs.until_logged("began")


def assert_it_stops_and_is_collected_once_mended(cli, jobs, pods, mend):
    (node,), began = pods.nodes, time.monotonic()
    let_go(node)

    eventually(lambda: not billing(pods), IDLE_SECONDS * 2.5, jobs.story)
    billed = (time.monotonic() - began) * pods.hourly_cost(node) / 3600
    assert FAILING in cli.run("status", check=False).output

    mend()
    jobs.until("SUCCEEDED")
    eventually(lambda: not cli.controller(), 90, jobs.story)
    assert not pods.holdings()
    assert (cli.cwd / "runs/made").read_text() == "work\n"
    assert jobs.row()["cost"] > billed * 0.8
    assert FAILING not in cli.run("status").output


def test_a_full_disk_keeps_no_finished_jobs_machine_awake(cli, home, jobs, pods):
    launch_with_result(cli, jobs)
    home.fill()

    assert_it_stops_and_is_collected_once_mended(cli, jobs, pods, home.free)


def test_a_step_that_keeps_failing_keeps_no_finished_jobs_machine_awake(cli, jobs, pods):
    switch = cli.folder / "broken"
    code = BREAK_DOWNLOADS.format(folder=str(cli.cwd / "runs"), switch=str(switch))
    spoil_python(cli, code)
    launch_with_result(cli, jobs)
    switch.touch()

    assert_it_stops_and_is_collected_once_mended(cli, jobs, pods, switch.unlink)


@pytest.mark.parametrize("controller", ["running", "dead"])
def test_a_cancel_ends_the_bill_although_the_disk_is_full(cli, home, jobs, pods, controller):
    jobs.launch("-d", *L4, "echo began; sleep 600")
    jobs.until_logged("began")
    if controller == "dead":
        cli.kill_controller()
    home.fill()

    cli.run("jobs", "cancel", 1)

    assert not billing(pods)
    home.free()
    jobs.until("CANCELLED")
    jobs.until_over()


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "command", ["down --all", "down --all --force", "stop --all", "jobs cancel 1"]
)
def test_a_job_that_is_ended_under_a_read_only_home_stays_ended(cli, home, jobs, pods, command):
    jobs.launch("-d", *L4, "echo began; sleep 600")
    jobs.until_logged("began")
    cli.power_off()

    with home.read_only():
        cli.run(*command.split(), "-y", timeout=60)
        assert not billing(pods)
        cli.power_off()

    jobs.until("CANCELLED")
    eventually(lambda: not billing(pods), 60, jobs.story)
    assert rented(pods) == 1


def test_a_pool_is_deleted_although_the_disk_is_full(cli, home, jobs, pods, task_file):
    pool = task_file(pool={"workers": 1}, resources=pods.one_node)
    cli.run("jobs", "pool", "apply", "-y", "-p", "gpus", pool)
    jobs.launch("-d", "--pool", "gpus", "echo began; sleep 600")
    jobs.until_logged("began")
    home.fill()

    ended = cli.run("jobs", "pool", "down", "-y", "gpus", check=False)

    assert "machines are deleted" in ended.stderr and pods.holdings() == []
    home.free()
    jobs.until("CANCELLED")
    jobs.until_over()


@pytest.mark.parametrize("change", [Virtualenv.move, Virtualenv.upgrade])
def test_a_command_replaces_a_controller_whose_code_has_changed(cli, jobs, pods, change):
    virtualenv = Virtualenv(cli.folder / "venv")
    jobs.launch("-d", *L4, f"echo began; {WAIT}", prelude=virtualenv.prelude)
    jobs.until_logged("began")
    (node,), old = pods.nodes, cli.controller()

    change(virtualenv)
    jobs.launch("-d", *L4, "echo second", prelude=virtualenv.prelude)

    jobs.until_logged("second\n", job=2)
    assert cli.controller() != old
    let_go(node)
    assert jobs.until("SUCCEEDED")["recoveries"] == 0
    jobs.until("SUCCEEDED", job=2)
    jobs.until_over()


def test_a_command_replaces_a_controller_that_was_started_with_little_memory(cli, jobs, pods):
    jobs.launch("-d", *L4, f"echo began; {WAIT}")
    jobs.until_logged("began")
    (node,) = pods.nodes
    cli.kill_controller()
    cli.run("status", prelude=LIMIT_MEMORY)
    assert cli.controller()

    jobs.launch("-d", *L4, "true")

    jobs.until("SUCCEEDED", job=2, timeout=60)
    assert "capacity" not in jobs.log(2)
    let_go(node)
    assert jobs.until("SUCCEEDED")["recoveries"] == 0
    eventually(lambda: not pods.holdings())


@pytest.mark.parametrize("cause", ["outage", "low balance"])
def test_a_job_is_said_to_wait_for_capacity_only_when_it_does(jobs, pods, cause):
    if cause == "outage":
        pods.inject(faults.status(503), on=lambda call: rented(pods), times=None)
    pods.low_balance = cause == "low balance"
    jobs.launch("-d", *L4, "true")

    eventually(lambda: jobs.row()["details"], 90, jobs.story)

    assert "capacity" not in jobs.row()["details"]


def test_time_offline_does_not_count_against_a_running_job(jobs, pods, uplink):
    jobs.launch("-d", *L4, "--max-wait", "5s", f"echo began; {WAIT}")
    jobs.until_logged("began")
    (node,) = pods.nodes

    with uplink.offline():
        jobs.until_waiting()
        time.sleep(15)  # This is the outage.
    eventually(lambda: not jobs.row()["waiting"], 60, jobs.story)

    assert jobs.row()["status"] == "RUNNING" and billing(pods) == [node], jobs.rows()
    let_go(node)
    assert jobs.until("SUCCEEDED")["recoveries"] == 0
    jobs.until_over()


def test_time_offline_does_not_count_against_a_job_that_waits_for_stock(jobs, pods, uplink):
    pods.sold_out = True
    jobs.launch("-d", *L4, "--max-wait", "25s", "true")
    jobs.until_waiting()

    with uplink.offline():
        time.sleep(40)  # This is the outage.
        pods.sold_out = False

    jobs.until("SUCCEEDED")
    jobs.until_over()
