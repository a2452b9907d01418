"""`jobs wait`, `jobs ssh` and `jobs download`, which look into a job while it runs."""

import pytest

from tests.fakes.waiting import eventually
from tests.support.jobs import L4, LOCAL, SERVE, page_through

pytestmark = pytest.mark.slow


def gated(gate):
    return f"echo begun; until [ -e {gate} ]; do sleep .1; done"


def test_wait_ends_with_the_jobs_code_and_gives_up_without_ending_it(cli, jobs, tmp_path):
    jobs.launch("-d", *LOCAL, "-n", "quick", "true")
    jobs.launch("-d", *LOCAL, "-n", "long", f"{gated(tmp_path / 'go')}; echo Error: no; exit 7")
    waiting = cli.start("jobs", "wait", "long", 1)
    interrupted = cli.start("jobs", "wait")
    jobs.until_logged("begun", job=2)

    late = cli.run("jobs", "wait", 2, "--timeout", "1s", check=False)
    interrupted.interrupt()

    assert late.exit_code == 124 and "job 2 is RUNNING" in late.stderr
    assert interrupted.wait().exit_code == 130 and "Detached" in interrupted.stderr
    assert jobs.row(2)["status"] == "RUNNING"
    (tmp_path / "go").touch()
    assert (waiting.wait().exit_code, waiting.stdout) == (7, "")
    assert "jobs rerun 1 2" in waiting.stderr
    ended = cli.run("jobs", "wait", 2, "--timeout", 0, check=False)
    assert ended.exit_code == 7 and "Error: no" in ended.stderr
    assert cli.run("jobs", "wait", "--timeout", "soon", check=False).exit_code == 2


def test_wait_without_an_id_is_for_all_of_the_latest_launch_or_rerun(cli, jobs):
    jobs.launch("-d", *LOCAL, "--sweep", "A=3,0", "--max-parallel", 1, "exit $A")
    assert cli.run("jobs", "wait", check=False).exit_code == 3

    cli.run("jobs", "rerun", 1, "-y", "-d", "--env", "A=4")
    assert cli.run("jobs", "wait", check=False).exit_code == 4

    jobs.launch("-d", *LOCAL, "true")
    assert "job 3 succeeded" in cli.run("jobs", "wait").stderr


def test_each_trial_is_entered_in_its_own_folder(cli, jobs, pods, task_file):
    run = f"echo $LR >mine; mkdir out; echo $LR >out/model; [ $LR = a ] || {SERVE}\n"
    file = task_file(name="grid", run=run + gated("/tmp/go"), results={"out": "runs"})
    machine = ("--infra", "runpod", "--gpus", "L4:2", "--max-parallel", 1, "--trial-gpus", 1)
    jobs.launch("-d", file, *machine, "--sweep", "LR=a,b,c", "--secret", "TOKEN=hushed")
    for job in (1, 2):
        jobs.until_logged("begun", job=job)

    look = 'echo $LR $CUDA_VISIBLE_DEVICES "[$TOKEN]" $(cat mine ~/sky_workdir/mine); exit 3'
    seen = cli.run("jobs", "ssh", 2, look, check=False)
    assert (seen.stdout, seen.exit_code) == ("b 1 [] b b\n", 3)
    typed = cli.run(
        "jobs", "ssh", 1, terminal=True, input="echo =$(cat ~/sky_workdir/mine)=; exit\n"
    )
    assert "=a=" in typed.output
    assert cli.run("jobs", "ssh", 2, input="cat $HOME/sky_workdir/mine\n").stdout == "b\n"
    assert cli.run("jobs", "ssh", 1, "cat", input="piped").stdout == "piped"
    assert page_through(cli, 2) == "b\n"
    cli.run("jobs", "download", 1, "~/sky_workdir/m*", "first")
    assert cli.run("jobs", "download", 2).stdout == "out\n"
    assert [(cli.cwd / name).read_text() for name in ("first/mine", "out/model")] == ["a\n", "b\n"]
    for words, copy in [
        ((1,), "out.job-1"),
        ((1, "out"), "out.job-1"),
        ((2,), "out"),
        ((2, "~/sky_workdir/m*", "first"), "first/job-2"),
    ]:
        assert cli.run("jobs", "download", *words).stdout == f"{copy}\n"
    copies = ("out.job-1/model", "out/model", "first/mine", "first/job-2/mine")
    assert [(cli.cwd / name).read_text() for name in copies] == ["a\n", "b\n", "a\n", "b\n"]
    for command, code, said in [
        (("ssh", 3), 1, "It is PENDING"),
        (("ssh", "grid"), 2, "These are running: 1, 2"),
        (("ssh", 1, "--node", 1), 2, "Its nodes are: 0 (head)"),
        (("ssh", 1, "-Z"), 2, "-Z"),
        (("download", 1, "absent"), 1, "absent does not exist"),
    ]:
        refused = cli.run("jobs", *command, check=False)
        assert refused.exit_code == code and said in refused.stderr


def test_a_login_that_outlasts_its_trial_never_sees_the_next_one(cli, jobs, tmp_path):
    run = f"echo $N >mine; {gated(f'{tmp_path}/go$N')}"
    jobs.launch("-d", *LOCAL, "--sweep", "N=1,2", "--max-parallel", 1, run)
    jobs.until_logged("begun")
    look = f"pwd; cd /; {gated(tmp_path / 'look')}; cat ~/sky_workdir/mine"
    login = cli.start("jobs", "ssh", 1, look)
    login.wait_for("begun")

    (tmp_path / "go1").touch()
    jobs.until_logged("begun", job=2)
    (tmp_path / "look").touch()

    folder, _, content = login.wait(check=True).stdout.splitlines()
    assert content == "1"
    eventually(lambda: not (cli.cwd / folder).exists())
    jobs.until("SUCCEEDED")
    assert "Job 1 is over" in cli.run("jobs", "download", 1, "mine", check=False).stderr
    assert cli.run("jobs", "download", 2, check=False).exit_code == 2
    assert "this computer" in cli.run("jobs", "ssh", 2, "-L", "1:x:2", check=False).stderr


@pytest.mark.parametrize("path", ["mine", pytest.param("~/shared", id="outside")])
def test_a_download_that_outlasts_its_trial_never_brings_the_next_ones(cli, jobs, tmp_path, path):
    run = f"echo $N >{path}; {gated(f'{tmp_path}/go$N')}"
    jobs.launch("-d", *LOCAL, "--sweep", "N=1,2", "--max-parallel", 1, run)
    jobs.until_logged("begun")
    held_back = f"""
import os, time
from sky_ext.remote import connection
spread = connection.spread_over_channels
def late(*arguments):
    open("{tmp_path}/go1", "w").close()
    while not os.path.exists("{tmp_path}/resume"):
        time.sleep(0.05)
    spread(*arguments)
connection.spread_over_channels = late
"""
    download = cli.start("jobs", "download", 1, path, "copy", prelude=held_back)
    jobs.until_logged("begun", job=2)
    (tmp_path / "resume").touch()

    done = download.wait()
    if path == "mine":
        assert (cli.cwd / "copy").read_text() == "1\n"
    else:
        assert done.exit_code == 1 and "may be another job's" in done.stderr
        assert not [file for file in cli.cwd.rglob("*") if file.is_file()]


def test_a_node_is_chosen_and_a_failed_jobs_kept_machine_is_entered(cli, jobs, tmp_path):
    run = f"echo rank $SKYPILOT_NODE_RANK >mine; {gated(tmp_path / 'go')}; exit 3"
    jobs.launch("-d", *LOCAL, "--num-nodes", 2, "--keep-failed", "9m", "--env", "A=it's", run)
    jobs.until_logged("begun", times=2)
    look = 'echo "$A $SKYPILOT_NODE_RANK"; cat mine'

    assert cli.run("jobs", "ssh", 1, "--node", 1, look).stdout == "it's 1\nrank 1\n"
    (tmp_path / "go").touch()
    jobs.until("FAILED")

    assert cli.run("jobs", "ssh", "--node", "head", 1, look).stdout == "it's 0\nrank 0\n"
    cli.run("jobs", "download", 1, "mine", "--node", "worker1")
    assert (cli.cwd / "mine").read_text() == "rank 1\n"


@pytest.mark.full
def test_a_pool_job_and_a_later_stage_are_entered(cli, jobs, pods, task_file):
    pool = task_file(pool={"workers": 1}, envs={"SHARED": "pool"}, setup="echo made >base")
    cli.run("jobs", "pool", "apply", "-p", "crew", pool, *L4, "-y")
    jobs.launch("-d", "--pool", "crew", f"echo own >mine; {gated('/tmp/go')}")
    stages = f"name: both\n---\nrun: 'true'\n---\nrun: echo second >mine; {gated('/tmp/go')}\n"
    jobs.launch("-d", *L4, task_file(stages))
    for job in (1, 2):
        jobs.until_logged("begun", job=job)

    assert cli.run("jobs", "ssh", 1, "echo $SHARED; cat base mine").stdout == "pool\nmade\nown\n"
    assert cli.run("jobs", "ssh", "both", "cat", "mine").stdout == "second\n"


def test_the_checkpoints_folder_means_its_last_save(cli, jobs, task_file, tmp_path):
    run = f"mkdir -p ckpt; echo 1 >ckpt/step; {gated(tmp_path / 'go')}; exit 3"
    jobs.launch("-d", *LOCAL, task_file(run=run, checkpoints="ckpt"))
    eventually(lambda: jobs.row()["checkpoint"]["saved"], 60, jobs.story)

    whole = cli.run("jobs", "download", 1).stdout.strip()
    (tmp_path / "go").touch()
    jobs.until("FAILED")
    cli.run("jobs", "download", 1, "~/sky_workdir/ckpt/step", "one")

    assert [(cli.cwd / name).read_text() for name in (f"{whole}/step", "one")] == ["1\n"] * 2
