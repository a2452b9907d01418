"""When the destination cannot take them, results stay on a disk that nothing deletes."""

import re

import pytest

from tests.data.files.folders import tree
from tests.fakes.waiting import eventually
from tests.support.buckets import SECRETS

pytestmark = pytest.mark.slow

AUTODOWN = {"autostop": {"idle_minutes": "1s", "down": True}}
SCRIPT = "echo ready; until [ -e /tmp/go ]; do sleep .1; done; mkdir /outputs; echo w >/outputs/a"
RESULTS = {"/outputs": "disk/runs"}
FETCHED = {"runs/outputs/a": "w\n"}


def ends_after(running, spoil, cloud):
    """Spoils the destination while the job runs. Returns the command's code and its last words."""
    running.wait_for("ready\n")
    spoil()
    cloud.nodes[0].machine.run("touch /tmp/go")
    done = running.wait()
    return done.exit_code, " ".join(done.stderr.split())


def named_command(said):
    return [*re.findall(r"`sky-ext ([^`]+)` fetches them", said)[-1].split(), "-y"]


def until_stopped(cloud):
    eventually(lambda: [cloud.is_billing(node) for node in cloud.nodes] == [False])


@pytest.mark.parametrize("trouble", ["unmount", "make_read_only", "fill"])
def test_down_fetches_first_and_deletes_only_then(cli, pods, task_file, drive, trouble):
    cli.configure(results_wait="1s")
    file = task_file(resources=pods.one_node | AUTODOWN, run=SCRIPT, results=RESULTS)

    code, said = ends_after(
        cli.start("launch", file, "-c", "w", "-y"), getattr(drive, trouble), pods
    )

    assert code == 1 and named_command(said)[:2] == ["start", "w"]
    until_stopped(pods)
    assert "--force" in cli.run("down", "-y", "w", check=False).stderr
    until_stopped(pods)
    assert set(tree(drive.path)) <= {"ballast"}
    drive.mend()
    cli.run("down", "-y", "w")
    assert (tree(drive.path), pods.nodes) == (FETCHED, [])


def test_down_stops_a_cluster_whose_results_cannot_come_and_force_deletes(cli, pods, on_pod, drive):
    on_pod("-d", run=SCRIPT.replace("/tmp/go", "/"), results={"/outputs": "disk/x"})
    eventually(lambda: tree(drive.path))
    cli.run("exec", "work", "-d", "--results", "b=disk/y", "echo b >b; sleep 300")
    drive.unmount()

    refused = cli.run("down", "-y", "work", check=False)

    assert refused.exit_code == 1 and "not mounted" in refused.stderr
    until_stopped(pods)
    assert "they are lost" in cli.run("down", "-y", "work", "--force").stderr
    assert pods.nodes == []


@pytest.mark.sample(1)
@pytest.mark.parametrize("verb", ["start", "down"])
def test_a_managed_jobs_results_are_kept_through_the_stop(cli, jobs, pods, task_file, drive, verb):
    file = task_file(resources=pods.one_node, run=SCRIPT, results=RESULTS)

    code, said = ends_after(cli.start("jobs", "launch", file, "-y"), drive.unmount, pods)

    assert code == 1 and "is stopped and kept" in said
    assert (tree(drive.path), jobs.rows()[0]["unfetched"]) == ({}, True)
    until_stopped(pods)
    drive.mend()
    command = named_command(said)
    cli.run(*(command if verb == "start" else ["down", "-y", command[1]]))
    assert tree(drive.path) == FETCHED
    assert cli.run("jobs", "logs", 1).exit_code == 0


def test_a_pod_that_cannot_stop_says_so_and_goes_once_they_are_here(
    cli, jobs, pods, task_file, drive
):
    file = task_file(resources={"infra": "runpod", "cpus": "2+"}, run=SCRIPT, results=RESULTS)
    launch = cli.start("jobs", "launch", file, "-y", "--accept-unenforced-limits")

    code, said = ends_after(launch, drive.make_read_only, pods)

    assert code == 1 and "cannot be stopped" in said and "stopped and kept" not in said
    assert pods.is_billing(pods.nodes[0])
    drive.mend()
    jobs.until_over()
    assert tree(drive.path) == FETCHED


def test_a_pool_is_not_called_deleted_while_a_worker_keeps_results(cli, pods, task_file, drive):
    pool = task_file(resources=pods.one_node, pool={"workers": 1})
    cli.run("jobs", "pool", "apply", "-p", "p", pool, "-y")
    launch = cli.start(
        "jobs", "launch", "-y", "--pool", "p", "--results", "/outputs=disk/runs", SCRIPT
    )
    code, said = ends_after(launch, drive.unmount, pods)
    assert code == 1 and "still running" in said

    closed = cli.run("jobs", "pool", "down", "p", "-y", check=False)

    assert closed.exit_code == 1 and "Pool p is deleted" not in closed.stderr
    assert "is stopped and kept" in " ".join(closed.stderr.split())
    drive.mend()
    cli.run("down", "-y", named_command(said)[1])
    assert (tree(drive.path), pods.nodes) == (FETCHED, [])


def test_down_takes_what_a_running_job_has_made_but_enter_keeps_it(cli, pods, on_pod):
    on_pod(run="true")
    assert "[Y/n]" in cli.run("down", "work", input="n\n", check=False).stderr
    cli.run("exec", "work", "-d", "--results", "a", "echo 1 >a; echo ready; sleep 300")
    eventually(lambda: "ready" in cli.run("logs", "work", "--no-follow").stdout)

    kept = cli.run("down", "work", input="\n", check=False)

    assert kept.exit_code and "[y/N]" in kept.stderr and pods.nodes
    cli.run("down", "work", input="y\n")
    assert (tree(cli.cwd), pods.nodes) == ({"a": "1\n"}, [])


@pytest.mark.parametrize("is_refused", [False, True], ids=["uploaded", "refused"])
def test_down_deletes_a_self_stopped_cluster_only_if_its_upload_was_done(
    cli, with_rclone, store, task_file, is_refused
):
    cloud = with_rclone("vast")
    store.put("bucket", {"old": "old"})
    resources = cloud.one_node | {"autostop": {"idle_minutes": "1s"}}
    task = {"resources": resources, "envs": store.variables["envs"], "run": SCRIPT}
    file = task_file(**task, results={"/outputs": "s3://bucket/v1"})
    cli.configure(results_wait="1s")
    cli.run("launch", file, "-c", "w", "-y", "-d", *SECRETS)
    cli.power_off()
    store.refuse_writes(is_refused)
    cloud.nodes[0].machine.run("touch /tmp/go")
    until_stopped(cloud)

    ended = cli.run("down", "-y", "w", check=False)

    assert (ended.exit_code, len(cloud.nodes)) == (is_refused, is_refused)
    assert ("v1/outputs/a" in store.files("bucket")) != is_refused
    assert is_refused or not any(call.kind == "start" for call in cloud.calls)
