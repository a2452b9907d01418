"""Over a long run, the rented controller's disk stays free, and its troubles are told here."""

import time

import pytest

from tests.fakes.waiting import eventually
from tests.support.jobs import L4, WAIT, billing, let_go
from tests.support.rented import story, up, working

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("index")]

STATE = "~/.sky_ext/controller/state"
FAILING = "rented controller was failing"


@pytest.fixture
def controller(cli, pods):
    return up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")[1]


def waiting_results(controller):
    found = controller.machine.run(f"find {STATE}/outbox -name out -exec cat {{}} + || :", False)
    return found.split()


@pytest.mark.parametrize("is_attached", [False, True])
def test_each_result_of_a_sweep_is_freed_once_it_is_home(cli, jobs, pods, controller, is_attached):
    flags = (*L4, "--sweep", "N=1,2", "--max-parallel", 1, "--results", "out=trials")
    run = f"if [ $N = 2 ]; then touch /tmp/begun; {WAIT}; fi; echo $N >out"
    if is_attached:
        cli.start("jobs", "launch", "-y", *flags, run)
    else:
        jobs.launch("-d", *flags, run)
        eventually(lambda: waiting_results(controller) == ["1"], 240, lambda: story(controller))
        jobs.until("SUCCEEDED", job=1)
    node = working(pods, controller)

    eventually(lambda: (cli.cwd / "trials/job-1/out").exists() and not waiting_results(controller))

    let_go(node)
    jobs.until("SUCCEEDED", job=2)
    assert [(cli.cwd / f"trials/job-{n}/out").read_text() for n in (1, 2)] == ["1\n", "2\n"]
    assert waiting_results(controller) == []


def test_a_failing_controller_is_reported_until_it_is_mended(cli, jobs, pods, controller):
    jobs.launch("-d", *L4, f"touch /tmp/begun; {WAIT}")
    node = working(pods, controller)
    # A folder in the place of a machine's lock makes the step that deletes the machine fail.
    lock = f"{STATE}/locks/job-1-1.lock"
    controller.machine.run(f"rm -f {lock}; mkdir {lock}")
    let_go(node)

    eventually(lambda: FAILING in cli.run("jobs", "queue").stderr, 90, lambda: story(controller))

    assert FAILING in cli.run("status").stderr
    assert cli.run("controller", "status", "-o", "json").json["rented"]["failure"]
    controller.machine.run(f"rmdir {lock}")
    jobs.until("SUCCEEDED")
    eventually(lambda: FAILING not in cli.run("status", "--refresh").stderr, 60)


@pytest.mark.full
def test_a_job_that_waits_for_the_users_word_is_resumed_from_here(cli, jobs, pods, controller):
    seconds = 40
    price = jobs.launch("--dryrun", "-o", "json", *L4, "true").json["hourly_cost"] / 3600
    jobs.launch("-d", *L4, "--max-cost", round(price * seconds, 5), f"touch /tmp/begun; {WAIT}")
    first = working(pods, controller)
    pid = controller.machine.run(f"cat {STATE}/locks/controller").strip()
    controller.machine.run(f"kill -STOP {pid}")
    pods.delete_node(first)
    time.sleep(seconds)  # Nobody sees when the machine went, so the budget is in doubt.
    controller.machine.run(f"kill -CONT {pid}")
    eventually(lambda: "jobs resume" in jobs.row()["details"], 90, lambda: story(controller))
    assert billing(pods) == [controller]

    assert "Resumed" in cli.run("jobs", "resume", 1).stderr

    let_go(working(pods, controller, first))
    jobs.until("SUCCEEDED")
