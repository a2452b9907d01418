"""The files and results of a release's cluster jobs come home, and stay, under today's code."""

import os
import subprocess

import pytest

from tests.fakes.waiting import eventually
from tests.project.upgrade.comparing import contents, opened_whole
from tests.project.upgrade.conftest import WAIT, each_of
from tests.services.driver import kill_controller
from tests.support.buckets import mounted
from tests.support.history import RELEASES, WITH_CONTROLLER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def statuses(cli):
    return [job["status"] for job in cli.run("queue", "dev", "-o", "json").json]


@each_of(RELEASES)
def test_a_job_that_it_left_waiting_runs_once_the_gpu_is_free(cli, released, pods):
    released.run("launch", "-y", "-d", "-c", "dev", "--infra", "runpod", "--gpus", "L4", WAIT)
    released.run("exec", "-d", "dev", "--gpus", "L4", "echo second")

    assert statuses(cli) == ["RUNNING", "PENDING"]
    pods.nodes[0].machine.run("touch /tmp/go")

    assert cli.run("logs", "dev", 2).stdout == "second\n"
    assert [job["cause"] for job in cli.run("queue", "dev", "-o", "json").json] == ["exit"] * 2


@each_of(WITH_CONTROLLER)
def test_running_and_waiting_jobs_finish_and_a_new_one_gets_todays_rules(
    cli, released, pods, task_file
):
    def task(name, run):
        script = f"mkdir -p {name}; {run}; echo {name} >>{name}/made"
        return task_file(resources=pods.one_node, results={name: "./runs"}, run=script)

    released.run("launch", "-y", "-d", "-c", "dev", "-i", 60, task("running", WAIT))
    released.run("exec", "-d", "dev", task("waiting", "true"))
    released.run("exec", "dev", "mkdir new; echo of another job >new/stale")
    assert {"rentals", "jobs", "awaited"} <= opened_whole(cli)
    old_controller = cli.controller()

    cli.run("exec", "-d", "dev", task("new", "true"))
    assert statuses(cli) == ["RUNNING", "PENDING", "SUCCEEDED", "PENDING"]
    assert cli.controller() not in (None, old_controller)
    pods.nodes[0].machine.run("touch /tmp/go")

    eventually(lambda: not cli.controller(), 120, lambda: statuses(cli))
    made = {f"{name}/made": f"{name}\n" for name in ("running", "waiting", "new")}
    assert contents(cli.cwd / "runs") == made
    assert statuses(cli) == ["SUCCEEDED"] * 4
    cli.run("autostop", "dev", "-i", "1s", "--down")
    eventually(lambda: not pods.nodes, 120)


@pytest.mark.sample(1)
@each_of(WITH_CONTROLLER)
@pytest.mark.parametrize("left", ["up", "stopped", "to stop"])
def test_results_that_it_left_unfetched_come_home(cli, released, pods, task_file, left):
    """A stop wipes /outputs on RunPod. "to stop" is today's guard stopping an older job's pod."""
    cli.configure(results_wait="1s")
    run = f"{WAIT}; mkdir -p ckpt /outputs; echo near >>ckpt/a; echo far >>/outputs/b; exit 7"
    results = {"ckpt": "./runs", "/outputs": "./runs"}
    task = task_file(resources=pods.one_node, run=run, results=results)
    idle = "60" if left == "up" else "3s"
    released.run("launch", "-y", "-d", "-c", "dev", task, "--down", "-i", idle)
    (pod,) = pods.nodes
    if left == "to stop":
        assert statuses(cli) == ["RUNNING"]
    kill_controller(cli)
    pod.machine.run("touch /tmp/go")

    if left == "up":
        eventually(lambda: "FAILED" in pod.machine.run("cat ~/.sky_ext/jobs/1.json"))
        cli.run("down", "-y", "dev")
    else:
        eventually(lambda: not pods.is_billing(pod), 120)
        assert pods.nodes == [pod]
        eventually(lambda: cli.status(refresh=True)["dev"]["status"] == "STOPPED")
        assert "dev" in cli.run("status").stderr
        cli.run("start", "-y", "dev", "-i", 60)
        cli.run("down", "-y", "dev")

    assert contents(cli.cwd / "runs") == {"ckpt/a": "near\n", "outputs/b": "far\n"}
    assert cli.run("logs", "dev", 1, check=False).exit_code == 7
    assert pods.holdings() == []


@pytest.mark.sample(1)
@each_of(WITH_CONTROLLER)
@pytest.mark.parametrize("verb", ["launch --down", "jobs launch"])
def test_results_that_it_fetched_survive_a_new_job_with_that_destination(cli, released, verb):
    def launch(command, run):
        words = (*verb.split(), "-y", "--infra", "local", "--results", "model=runs")
        command.run(*words, f"mkdir model; {run}")

    launch(released, "echo old >model/weights; echo old >model/only-old")
    (cli.cwd / "runs/notes").write_text("mine\n")

    launch(cli, "echo new >model/weights")

    found = contents(cli.cwd / "runs")
    (beside,) = {name.rpartition("/")[0] for name in found} - {"", "model"}
    old = {f"{beside}/{name}": "old\n" for name in ("weights", "only-old")}
    assert found == {"notes": "mine\n", "model/weights": "new\n", **old}


@each_of(RELEASES)
def test_its_sync_manifests_and_download_records_still_count(cli, release, released, pods):
    for name in ("edited", "deleted", "changed-there"):
        (cli.cwd / name).write_text("first\n")
    place = ("--infra", "runpod", "--gpus", "L4", "--workdir", ".")
    run = "echo job >changed-there; echo 1 >last.pt"
    released.run("launch", "-y", "-c", "dev", *place, run)
    released.run("download", "dev", "last.pt", ".")
    released.run("exec", "dev", "echo 2 >last.pt")
    (cli.cwd / "edited").write_text("second\n")
    (cli.cwd / "deleted").unlink()
    if release in WITH_CONTROLLER:  # only the record of the download shows that this is no edit
        os.utime(cli.cwd / "last.pt", (2**32, 2**32))

    seen = cli.run("exec", "dev", "--workdir", ".", "grep . *").stdout

    assert seen.split() == ["changed-there:job", "edited:second", "last.pt:2"]


@each_of(WITH_CONTROLLER)
def test_a_running_job_goes_on_saving_to_its_buckets(cli, released, with_rclone, store, task_file):
    pods = with_rclone("runpod")
    cli.configure(bucket_sync_interval="1s")
    store.put("runs", {"mount/seed": "1\n"})

    def task(run):
        keys = {"file_mounts": {"/out": mounted("s3://runs/mount")}, **store.variables}
        return task_file(
            resources=pods.one_node, results={"model": "s3://runs/v1"}, run=run, **keys
        )

    released.run("launch", "-y", "-d", "-c", "dev", task(f"{WAIT}; echo old >model"))
    (pod,) = pods.nodes

    assert statuses(cli) == ["RUNNING"]
    pod.machine.run("echo 2 >/out/later")
    eventually(lambda: store.files("runs").get("mount/later") == "2\n")
    pod.machine.run("touch /tmp/go")
    cli.run("logs", "dev", 1)
    assert store.files("runs")["v1/model"] == "old\n"

    cli.run("launch", "-y", "-c", "dev", task("echo new >model"), "--down", "-i", "1s")
    eventually(lambda: not pods.nodes, 120)
    saved = store.files("runs")
    assert (saved["v1/model"], saved["mount/seed"]) == ("new\n", "1\n")
    assert list(saved.values()).count("old\n") == 1


@each_of(WITH_CONTROLLER)
def test_a_new_job_takes_turns_with_a_running_one_that_has_the_same_results(cli, released, pods):
    results = ("-d", "--results", "out=runs")
    pod = ("-y", "-c", "dev", "--infra", "runpod", "--gpus", "L4")
    released.run("launch", *pod, *results, f"mkdir out; echo old >out/a; {WAIT}; echo old >out/b")

    cli.run("exec", "dev", *results, "echo new >out/a")
    assert statuses(cli) == ["RUNNING", "PENDING"]
    pods.nodes[0].machine.run("touch /tmp/go")

    eventually(lambda: not cli.controller(), 120, lambda: statuses(cli))
    found = contents(cli.cwd / "runs")
    assert found.pop("out/a") == "new\n"
    assert sorted(found.values()) == ["old\n"] * 2 and not any(n.startswith("out/") for n in found)


@pytest.mark.sample(1)
@each_of(WITH_CONTROLLER)
@pytest.mark.parametrize("work", ["cluster", "snapshot"])
def test_a_token_that_it_copied_with_git_is_on_no_node_after_the_next_sync(
    cli, released, jobs, pods, work
):
    script = """
        git init -q; touch code; git add code; git -c user.name=a -c user.email=a@b commit -qm first
        git remote add origin https://ada:s3cret-token@git.example.test/code.git
    """
    subprocess.run(["sh", "-ec", script], cwd=cli.cwd, env=cli.environment(), check=True)
    flags = ("-y", "--infra", "runpod", "--gpus", "L4", "--workdir", ".")

    if work == "cluster":
        released.run("launch", "-c", "dev", *flags, "true")
        cli.run("exec", "dev", "--workdir", ".", "true")
    else:
        released.run("jobs", "launch", "-d", *flags, f"echo began; {WAIT}")
        jobs.until_logged("began")
        jobs.until("RUNNING")
        pods.preempt(pods.nodes[0])
        jobs.until_logged("began", times=2)

    look = "cd ~/sky_workdir; git log --format=%s; git status --short; grep -rl s3cret-token . || :"
    assert pods.nodes[-1].machine.run(look) == "first\n"
