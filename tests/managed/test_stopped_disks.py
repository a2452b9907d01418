"""A disk that may hold a finished job is asked before it is deleted, whoever stopped it."""

import pytest

from tests.fakes import faults
from tests.fakes.waiting import eventually
from tests.support.jobs import L4, WAIT, billing, has_recorded_an_end, let_go, node_with, rented
from tests.support.laptop import spoil_python

pytestmark = pytest.mark.slow

RUN = f"echo began; {WAIT}; echo work >>made; echo ended"
SIZE = 3_000_000
SET_BACK = "import time; true = time.time; time.time = lambda: true() - 3600"


@pytest.fixture(autouse=True)
def short_wait_for_results(cli):
    cli.configure(results_wait=1)


def launch_spot(jobs, cloud, task_file, run, *flags):
    """Return the job's node, once the job has begun."""
    cloud.boot_delay = 0
    resources = {**cloud.one_node, "use_spot": cloud.name != "runpod"}
    jobs.launch("-d", task_file(resources=resources, run=run), "--results", "made", *flags)
    jobs.until_logged("began")
    return cloud.nodes[0]


def assert_collected_and_not_run_again(cli, jobs, cloud):
    eventually(lambda: rented(cloud) > 1 or jobs.row()["ended"], 120, jobs.story)
    assert rented(cloud) == 1, jobs.story()
    row = jobs.row()
    assert (row["status"], row["recoveries"]) == ("SUCCEEDED", 0)
    assert (cli.cwd / "made").read_text() == "work\n"
    assert jobs.log().count("began") == jobs.log().count("\nended\n") == 1
    jobs.until_over()


def test_a_spot_machine_that_stopped_itself_during_a_sleep_is_collected(
    cli, jobs, vast, uplink, task_file
):
    node = launch_spot(jobs, vast, task_file, RUN, "-i", "3s")

    with uplink.asleep():
        let_go(node)
        eventually(lambda: not billing(vast))

    assert_collected_and_not_run_again(cli, jobs, vast)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("name", "how"),
    [("vast", "preempt"), ("nebius", "preempt"), ("vast", "stop_node"), ("runpod", "stop_node")],
)
def test_a_machine_that_others_stopped_after_its_job_had_ended_is_collected(
    cli, jobs, start_fake, task_file, name, how
):
    cloud = start_fake(name)
    node = launch_spot(jobs, cloud, task_file, RUN)
    cli.kill_controller()

    let_go(node)
    eventually(lambda: has_recorded_an_end(node))
    getattr(cloud, how)(node)
    node.gpu_taken = False

    assert_collected_and_not_run_again(cli, jobs, cloud)


def test_a_stop_that_is_seen_under_a_clock_that_was_set_back_is_collected(
    cli, jobs, pods, task_file
):
    node = launch_spot(jobs, pods, task_file, RUN, "-i", "3s")
    cli.kill_controller()
    let_go(node)
    eventually(lambda: not billing(pods))

    has_wrong_clock = spoil_python(cli, SET_BACK)
    cli.run("status", prelude=SET_BACK)
    eventually(has_wrong_clock.exists)

    assert_collected_and_not_run_again(cli, jobs, pods)


def lose_in_download(jobs, vast, uplink, task_file, lose, *flags):
    """Run a job with a large result, and lose its machine when a third of that has come."""
    run = f"echo began; {WAIT}; head -c {SIZE} /dev/urandom >made"
    node = launch_spot(jobs, vast, task_file, run, *flags)
    passed = []

    def is_a_third_through(size):
        passed.append(size)
        return sum(passed) > SIZE / 3

    uplink.cut_when(is_a_third_through)
    let_go(node)
    eventually(lambda: sum(passed) > SIZE / 3, 60, jobs.story)
    lose(node)
    uplink.cut_when(lambda size: False)
    return node


def test_a_disk_that_was_preempted_in_a_download_is_started_later(
    cli, jobs, vast, uplink, task_file
):
    node = lose_in_download(jobs, vast, uplink, task_file, vast.preempt)

    def has_tried_to_start():
        assert node in vast.nodes, jobs.story()
        return any(call.kind == "start" for call in vast.calls)

    eventually(has_tried_to_start, 60, jobs.story)
    vast.free_gpu(node)

    jobs.until("SUCCEEDED")
    jobs.until_over()
    assert (cli.cwd / "made").stat().st_size == SIZE
    assert rented(vast) == 1


def test_a_job_whose_disk_vanished_in_a_download_is_recovered(cli, jobs, vast, uplink, task_file):
    lose_in_download(jobs, vast, uplink, task_file, vast.delete_node)

    eventually(lambda: jobs.row()["ended"] or jobs.log().count("began") == 2, 90, jobs.story)
    assert not jobs.row()["ended"], jobs.story()
    let_go(vast.nodes[0])

    assert jobs.until("SUCCEEDED")["recoveries"] == 1
    jobs.until_over()
    assert (cli.cwd / "made").stat().st_size == SIZE


def test_without_recovery_such_a_job_fails_and_can_be_rerun(cli, jobs, vast, uplink, task_file):
    lose_in_download(jobs, vast, uplink, task_file, vast.delete_node, "--job-recovery", "none")

    row = jobs.until_ended()

    assert row["status"] == "FAILED" and row["exit_code"] != 0
    cli.run("jobs", "rerun", "-y", "-d", 1)
    jobs.until_logged("began", times=2)


def finish_trials_unseen(cli, jobs, pods, *flags, then=""):
    """Let three trials end with no controller. Return their machine's name."""
    run = f"echo began; {WAIT}; {then} echo work $N | tee made"
    trials = ("--sweep", "N=1,2,3" + ",4" * bool(then), "--max-parallel", 1)
    jobs.launch("-d", "-n", "grid", *L4, *trials, "--results", "made=runs", *flags, run)
    jobs.until_logged("began")
    (name,) = cli.status()
    cli.kill_controller()
    let_go(pods.nodes[0])
    return name


def assert_trials_are_home(cli, jobs):
    assert [jobs.until_ended(job)["status"] for job in (1, 2, 3)] == ["SUCCEEDED"] * 3
    for job in (1, 2, 3):
        assert (cli.cwd / f"runs/job-{job}/made").read_text() == f"work {job}\n"
        assert f"work {job}" in jobs.log(job)


def test_down_first_collects_the_trials_that_had_ended(cli, jobs, pods):
    last_goes_on = "[ $N != 4 ] || { touch /tmp/last; sleep 600; };"
    name = finish_trials_unseen(cli, jobs, pods, then=last_goes_on)
    eventually(lambda: node_with(pods, "/tmp/last"))

    cli.run("down", "-y", name)

    assert_trials_are_home(cli, jobs)
    jobs.until("CANCELLED", job=4)
    jobs.until_over()


@pytest.mark.sample(2)
@pytest.mark.parametrize("can_start", [True, False], ids=["it can start", "it cannot start"])
@pytest.mark.parametrize("verb", ["down", "jobs cancel"])
def test_ending_a_stopped_machine_collects_its_trials_or_keeps_its_disk(
    cli, jobs, pods, verb, can_start
):
    name = finish_trials_unseen(cli, jobs, pods, "-i", "3s")
    eventually(lambda: not billing(pods))
    if not can_start:
        pods.inject(faults.status(400), on="start", times=None)

    ended = cli.run(*verb.split(), "-y", name if verb == "down" else "grid", check=False)
    eventually(lambda: ended.exit_code or not cli.controller(), 90, jobs.story)

    assert not billing(pods)
    if pods.nodes:
        assert name in ended.stderr and name in cli.status()
    else:
        assert_trials_are_home(cli, jobs)
