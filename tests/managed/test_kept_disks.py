"""What a kept disk later shows, or takes with it, corrects its jobs."""

import pytest

from tests.fakes.waiting import eventually
from tests.support.buckets import SECRETS, mounted
from tests.support.jobs import L4, WAIT, billing, has_recorded_an_end, let_go, rented
from tests.support.laptop import unwritable

pytestmark = pytest.mark.slow

RUN = f"echo began; {WAIT}; echo work | tee made"
MACHINE = "t-1-1"


def finish_unseen(cli, jobs, cloud, *arguments):
    """Let a job end with no controller, and return its head."""
    cloud.boot_delay = 0
    jobs.launch("-d", "-n", "t", *arguments)
    jobs.until_logged("began")
    cli.kill_controller()
    for node in cloud.nodes:
        let_go(node)
    return eventually(lambda: next(filter(has_recorded_an_end, cloud.nodes), None))


def test_stop_collects_the_job_of_a_machine_that_had_stopped(cli, jobs, pods):
    pods.stop_node(finish_unseen(cli, jobs, pods, *L4, "--results", "made", RUN))

    cli.run("stop", "-y", MACHINE)

    assert jobs.until_ended()["status"] == "SUCCEEDED"
    assert (cli.cwd / "made").read_text() == "work\n"
    assert not billing(pods) and cli.status().keys() == {MACHINE}


@pytest.mark.parametrize(
    ("results", "command"),
    [(("--results", "made"), ("down",)), ((), ("start", "--no-setup"))],
    ids=["down", "start"],
)
def test_a_disk_that_starts_later_gives_its_job_the_true_outcome(cli, jobs, pods, results, command):
    node = finish_unseen(cli, jobs, pods, *L4, *results, RUN)
    pods.host_full = True
    pods.stop_node(node)
    cli.run("jobs", "cancel", 1)
    assert jobs.row()["status"] == "CANCELLED"
    pods.host_full = False

    cli.run(*command, "-y", MACHINE)

    row = jobs.row()
    assert (row["status"], row["exit_code"], row["unfetched"]) == ("SUCCEEDED", 0, False)
    assert "work" in jobs.log().splitlines()
    assert (cli.cwd / "made").exists() == bool(results)


def assert_it_failed_and_runs_again(cli, jobs, cloud, *secrets):
    eventually(lambda: not billing(cloud), 90, jobs.story)
    eventually(lambda: not cli.controller(), 90, jobs.story)
    cloud.delete_node(cloud.nodes[0])
    cli.status(refresh=True)

    row = jobs.row()
    assert (row["status"], row["cause"], row["unfetched"]) == ("FAILED", "lost", True)
    cli.run("jobs", "rerun", "-y", "-d", 1, *secrets)
    jobs.until_logged("began", times=2)


def test_a_job_fails_once_its_unfetched_results_are_lost(cli, jobs, pods):
    (cli.cwd / "runs").mkdir()
    jobs.launch("-d", "-n", "t", *L4, "--results", "made=runs", RUN)
    jobs.until_logged("began")

    with unwritable(cli.cwd / "runs", "read-only"):
        let_go(pods.nodes[0])
        assert jobs.until("SUCCEEDED")["unfetched"]
        eventually(lambda: not billing(pods), 90, jobs.story)

    assert_it_failed_and_runs_again(cli, jobs, pods)


def test_a_job_fails_once_its_unsaved_mount_is_lost(cli, jobs, with_rclone, store, task_file):
    cloud = with_rclone("runpod")
    store.put("bucket", {"made": "old"})
    task = {"resources": cloud.one_node, "envs": store.variables["envs"]}
    mounts = {"/data": mounted("s3://bucket")}
    jobs.launch("-d", task_file(**task, file_mounts=mounts, run=f"cd /data; {RUN}"), *SECRETS)
    jobs.until_logged("began")
    store.refuse_writes()
    let_go(cloud.nodes[0])
    eventually(lambda: jobs.row()["kept_on"], 90, jobs.story)
    assert "--secret AWS_ACCESS_KEY_ID" in cli.run("jobs", "queue").stderr
    store.refuse_writes(False)

    assert_it_failed_and_runs_again(cli, jobs, cloud, *SECRETS)


def test_down_keeps_a_disk_whose_job_turns_out_to_have_misplaced_its_results(cli, jobs, pods):
    node = finish_unseen(cli, jobs, pods, *L4, "--results", "elsewhere", RUN)
    pods.stop_node(node)

    refused = cli.run("down", "-y", "--all", check=False)

    assert refused.exit_code == 1 and "made none of its results" in refused.stderr
    assert pods.nodes == [node] and not billing(pods)
    cli.run("down", "-y", MACHINE)
    assert pods.holdings() == []


def test_down_keeps_a_plain_clusters_disk_for_the_same_reason(cli, pods):
    cli.run("launch", "-y", "-d", "-c", "c", *L4, "--results", "elsewhere", RUN)
    cli.kill_controller()
    let_go(node := pods.nodes[0])
    eventually(lambda: has_recorded_an_end(node))
    pods.stop_node(node)

    refused = cli.run("down", "-y", "c", check=False)

    assert refused.exit_code == 1 and "made none of its results" in refused.stderr
    assert pods.nodes == [node] and not billing(pods)
    cli.run("down", "-y", "c")
    assert pods.holdings() == []


@pytest.mark.parametrize("name", ["azure", "nebius"])
def test_a_refused_down_waits_for_a_stop_that_takes_time(cli, start_fake, name):
    cloud = start_fake(name)
    (cli.cwd / "runs").mkdir()
    cli.run("launch", "-y", "-d", "-c", "c", "--infra", name, "--results", "made=runs", RUN)
    cli.kill_controller()
    let_go(node := cloud.nodes[0])
    eventually(lambda: has_recorded_an_end(node))

    with unwritable(cli.cwd / "runs", "read-only"):
        refused = cli.run("down", "-y", "c", check=False)

    assert refused.exit_code == 1 and "It is stopped, and only its disk bills" in refused.stderr
    assert cloud.nodes == [node] and not billing(cloud)
    assert cli.status()["c"]["status"] == "STOPPED"
    cli.run("down", "-y", "c")
    assert (cli.cwd / "runs" / "made").read_text() == "work\n" and not cloud.nodes


def test_a_refused_down_waits_for_the_slow_stop_of_a_jobs_machine(cli, jobs, nebius):
    node = finish_unseen(cli, jobs, nebius, "--infra", "nebius", "--results", "elsewhere", RUN)
    nebius.boot_delay = 4  # The `down` takes the stop over from the controller.

    refused = cli.run("down", "-y", MACHINE, check=False)

    assert refused.exit_code == 1 and "made none of its results" in refused.stderr
    assert nebius.nodes == [node] and not billing(nebius)
    cli.run("down", "-y", MACHINE)
    assert nebius.holdings() == []


def lose_worker(cloud, head):
    (worker,) = [node for node in cloud.nodes if node is not head]
    cloud.delete_node(worker)
    cloud.stop_node(head)


def test_a_stopped_head_is_asked_although_its_worker_is_gone(cli, jobs, nebius, task_file):
    task = task_file(num_nodes=2, resources=nebius.two_nodes, run=RUN, results={"made": "."})

    lose_worker(nebius, finish_unseen(cli, jobs, nebius, task))

    assert jobs.until("SUCCEEDED")["recoveries"] == 0
    assert (cli.cwd / "made").read_text() == "work\n" and rented(nebius) == 2
    jobs.until_over()


def test_the_files_of_a_stopped_head_can_be_had_without_its_worker(cli, nebius, task_file):
    nebius.boot_delay = 0
    run = '[ "$SKYPILOT_NODE_RANK" != 0 ] || echo work >made'
    cli.run("launch", "-y", "-c", "c", task_file(num_nodes=2, resources=nebius.two_nodes, run=run))
    lose_worker(nebius, next(filter(has_recorded_an_end, nebius.nodes)))

    refused = cli.run("start", "-y", "c", check=False)
    assert "start c --no-setup" in refused.stderr and not billing(nebius)
    cli.run("start", "-y", "c", "--no-setup")
    cli.run("download", "c", "made", ".")

    assert (cli.cwd / "made").read_text() == "work\n" and rented(nebius) == 2
    assert cli.status(refresh=True)["c"]["status"] == "DEGRADED"
    cli.run("down", "-y", "c")
    assert nebius.holdings() == []
