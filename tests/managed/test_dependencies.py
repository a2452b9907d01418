"""`jobs launch --depends-on`, and sweeps from a list of configurations."""

import pytest

from tests.fakes.waiting import eventually
from tests.support.buckets import SECRETS, mounted
from tests.support.jobs import L4, LOCAL, WAIT, let_go, node_with, rented

slow, full = pytest.mark.slow, pytest.mark.full


def said(result):
    return " ".join(result.stderr.split())


@slow
def test_a_dependent_rents_nothing_until_a_whole_sweep_has_succeeded(cli, jobs, pods, tmp_path):
    run = f"until [ -e {tmp_path}/go ]; do sleep .1; done"
    ids = jobs.launch("-d", *LOCAL, "--num-jobs", 2, "--max-parallel", 1, run).stdout.split()

    later = jobs.launch("-d", "--depends-on", *ids, *L4, "--max-wait", "2s", "echo after")

    assert later.stdout == "3\n" and "rents nothing until" in said(later)
    assert jobs.until_waiting(3) == "waiting for jobs 1, 2 to succeed"
    eventually(lambda: jobs.row(1)["seconds"] > 2, 60, jobs.story)
    assert jobs.row(3)["status"] == "PENDING" and rented(pods) == 0
    (tmp_path / "go").touch()
    assert jobs.until("SUCCEEDED", 3)["started"] > jobs.row(2)["ended"]
    jobs.until_over()


@slow
def test_a_failure_cancels_the_chain_and_a_rerun_mends_it(cli, jobs, tmp_path):
    run = f"until [ -e {tmp_path}/go ]; do sleep .1; done; test -e {tmp_path}/mended"
    jobs.launch("-d", *LOCAL, "-n", "first", run)
    jobs.launch("-d", *LOCAL, "--depends-on", "first", "true")
    jobs.launch("-d", *LOCAL, "--depends-on", 2, "true")
    (tmp_path / "go").touch()

    assert jobs.until("CANCELLED", 3)["details"] == "its dependency, job 2, ended as CANCELLED"
    assert jobs.row(2)["details"] == "its dependency, job 1, ended as FAILED"
    jobs.until_over()
    assert "jobs rerun 1 2" in said(cli.run("jobs", "rerun", "-y", 2, check=False))
    assert "stays cancelled" in cli.run("jobs", "rerun", "--dryrun", 1).stdout
    (tmp_path / "mended").touch()
    cli.run("jobs", "rerun", "-y", 1, 2, 3)
    rows = jobs.rows()
    assert rows[0]["ended"] < rows[1]["started"] < rows[1]["ended"] < rows[2]["started"]


@slow
def test_a_dependent_never_runs_on_the_old_copy_of_results(cli, jobs, task_file, tmp_path):
    (cli.cwd / "runs").mkdir()
    jobs.launch(*LOCAL, "--results", "model=runs", "echo old >model")
    (cli.cwd / "runs/notes").write_text("mine")
    run = f"until [ -e {tmp_path}/go ]; do sleep .1; done; echo new >model"
    jobs.launch("-d", *LOCAL, "--results", "model=runs", run)
    after = ("-d", *LOCAL, "--depends-on", 2)

    mounts = jobs.launch(*after, task_file(file_mounts={"~/in": "runs"}, run="true"), check=False)
    reads = jobs.launch(*after, "--workdir", ".", "cat runs/model", check=False)
    unseen = jobs.launch(*after, "--workdir", ".", "ls -R")
    (tmp_path / "go").touch()

    assert "would run on the old copy" in said(mounts) and reads.exit_code == 2
    assert "is not sent" in said(unseen)
    jobs.until("SUCCEEDED", 3)
    assert "notes" in jobs.log(3) and "model" not in jobs.log(3)
    jobs.launch(*after[1:], "--workdir", ".", "cat runs/model")


@slow
@full
def test_a_pool_grows_for_a_dependent_only_when_it_can_start(cli, jobs, task_file, tmp_path):
    pool = task_file(pool={"min_workers": 0, "max_workers": 1})
    cli.run("jobs", "pool", "apply", "-p", "p", *LOCAL, pool, "-y")
    jobs.launch("-d", *LOCAL, f"until [ -e {tmp_path}/go ]; do sleep .1; done")
    jobs.launch("-d", "--pool", "p", "--depends-on", 1, "true")
    jobs.launch("-d", "--pool", "p", "--depends-on", 1, "true")
    jobs.until("RUNNING")

    cli.run("jobs", "cancel", 3)
    assert not cli.run("jobs", "pool", "status", "-o", "json").json[0]["workers"]
    (tmp_path / "go").touch()

    jobs.until("SUCCEEDED", 2)
    assert jobs.row(3)["status"] == "CANCELLED"
    cli.run("jobs", "pool", "down", "-y", "p")


@slow
def test_a_file_of_trials_is_crossed_with_a_grid(cli, jobs, task_file):
    (cli.cwd / "trials.csv").write_text("LR,B,depth\n0.1,,2\n0.2,16,\n")
    file = task_file(envs={"LR": None, "B": "64"}, run='echo "got $LR $B $S ${DEPTH-none}"')

    done = jobs.launch(
        *LOCAL, file, "--sweep-file", "trials.csv", "--sweep", "S=a,b", "--max-parallel", 1
    )

    assert "The sweep sets depth, and the task uses DEPTH" in said(done)
    rows = [{"LR": "0.1", "B": "64", "depth": "2"}, {"LR": "0.2", "B": "16"}]
    assert [job["values"] for job in jobs.rows()] == [{**e, "S": s} for e in rows for s in "ab"]
    assert "got 0.1 64 a none" in done.stdout and "got 0.2 16 b none" in done.stdout


@pytest.mark.parametrize(
    ("task", "flags", "cause"),
    [
        ({}, ("--sweep", "LR=1"), "both give LR"),
        ({}, ("--env", "LR=1"), "--env and --sweep-file both give LR"),
        ({"envs": {"B": "1"}, "results": {"out": "runs-$B"}}, (), "`results` uses it"),
        ({"checkpoints": "ckpt-$LR"}, (), "has no single value"),
        ({"envs": {"B": None}}, (), "B has no value"),
        ({}, ("--depends-on", 7), "no managed job 7"),
        ({}, ("--depends-on", "1,"), "A job is missing"),
    ],
)
def test_a_doubtful_launch_is_refused(cli, jobs, task_file, task, flags, cause):
    (cli.cwd / "trials.csv").write_text("LR,B\n0.1,\n0.2,16\n")
    words = (task_file(run="true", **task), "--sweep-file", "trials.csv", *flags)

    assert cause in said(jobs.launch(*LOCAL, *words, check=False))


@slow
@full
def test_results_that_miss_their_bucket_cancel_the_dependent(
    cli, jobs, store, with_rclone, task_file
):
    cloud = with_rclone("runpod")
    store.put("bucket", {"model": "old"})
    run = f"touch /tmp/begun; {WAIT}; echo new >model"
    task = {"resources": cloud.one_node, "results": {"model": "s3://bucket"}, **store.variables}
    jobs.launch("-d", task_file(run=run, **task))
    jobs.launch("-d", *LOCAL, "--depends-on", 1, "true")
    node = eventually(lambda: node_with(cloud, "/tmp/begun"), 60, jobs.story)

    store.refuse_writes()
    let_go(node)

    assert "job 1" in jobs.until("CANCELLED", 2, timeout=200)["details"]
    cli.run("down", "-y", "--force", "--all")


@slow
def test_a_dependent_reads_its_dependencys_results_in_a_bucket_or_does_not_run(
    cli, jobs, store, with_rclone, task_file
):
    cloud = with_rclone("runpod")
    store.put("bucket", {"other": "x"})
    task = {"resources": cloud.one_node, "envs": store.variables["envs"]}

    def launch(*flags, check=True, **keys):
        return jobs.launch(task_file(**task, **keys), *flags, *SECRETS, check=check, timeout=120)

    for name in "ab":
        launch(run=f"mkdir data; echo {name} >data/{name}", results={"data": "s3://bucket/run"})
    mounts = {"/in": "s3://bucket/run", "/one": "s3://bucket/run/data/a"}

    done = launch("--depends-on", 1, run="echo saw $(cat /in/data/* /one).", file_mounts=mounts)
    mounts = {"/in": mounted("s3://bucket/run")}
    refused = launch("--depends-on", 1, run="true", file_mounts=mounts, check=False)

    assert "saw a a." in done.stdout
    assert "has moved to s3://bucket/run/" in said(refused) and rented(cloud) == 3


@slow
@full
def test_a_move_while_a_dependent_runs_does_not_change_its_mount(
    cli, jobs, store, with_rclone, task_file
):
    cloud = with_rclone("azure")
    store.put("bucket", {"other": "x"})
    task = {"resources": cloud.one_node, **store.variables}
    make = {"results": {"data": "s3://bucket/run"}, **task}
    jobs.launch(task_file(run="echo a >data", **make), timeout=120)
    run = f"touch /tmp/begun; {WAIT}; echo saw $(cat /in/data)"
    mounts = {"/in": mounted("s3://bucket/run")}
    jobs.launch("-d", task_file(run=run, file_mounts=mounts, **task), "--depends-on", 1)
    node = eventually(lambda: node_with(cloud, "/tmp/begun"), 60, jobs.story)

    jobs.launch(task_file(run="echo b >data", **make), timeout=120)
    let_go(node)

    jobs.until_logged("saw a", job=2)
    assert "is copied to the disk" in jobs.log(2)
