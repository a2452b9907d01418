"""A job's results are what it made, and never another job's."""

import pytest

from tests.data.files.folders import tree, write
from tests.fakes.waiting import eventually

LOCAL = ("--infra", "local")
MODEL = ("--results", "model=runs")


def test_the_same_task_again_keeps_every_model_and_a_failure_displaces_none(cli, on_local):
    def save(number):
        return f"mkdir -p model; echo {number} >model/weights; echo {number} >model/shard{number}"

    on_local(*MODEL, run=save(1))
    second = cli.run("exec", "work", *MODEL, save(2))
    third = cli.run("exec", "work", *MODEL, f"{save(3)}; exit 1", check=False)

    places = {1: "work-job-1/model", 2: "model", 3: "work-job-3/model"}
    assert tree(cli.cwd / "runs") == {
        f"{place}/{name}": f"{n}\n"
        for n, place in places.items()
        for name in ("weights", f"shard{n}")
    }
    assert "have moved to" in second.stderr and "which succeeded" in third.stderr


def test_a_crash_does_not_bring_home_what_was_sent_or_an_earlier_job_left(cli, on_local):
    flags = ("--workdir", ".", "--results", "out=.")
    on_local(*flags, run="mkdir out; echo 1 >out/a")

    crashed = cli.run("exec", "work", *flags, "--results", "out/*=second", "exit 9", check=False)

    assert crashed.exit_code == 9 and "was not found" in crashed.stderr
    assert tree(cli.cwd) == {"out/a": "1\n"}


def test_a_file_that_is_written_again_counts_although_it_looks_the_same(cli, on_local):
    script = "echo x >a; touch -d 2020-01-01 a"
    on_local("--results", "a=one", run=script)

    cli.run("exec", "work", "--results", "a=two", script)

    assert tree(cli.cwd) == {"one/a": "x\n", "two/a": "x\n"}


def test_two_results_with_one_name_both_arrive(cli, on_local):
    script = "mkdir a b; echo a >a/model; echo b >b/model"

    done = on_local(run=script, results={"a/model": "runs", "b/model": "runs"})

    assert tree(cli.cwd / "runs") == {"model": "a\n", "from-b-model/model": "b\n"}
    assert "from-b-model" in done.output


@pytest.mark.slow
def test_jobs_with_one_path_take_turns_and_keep_their_own_while_nobody_fetches(cli, runpod, on_pod):
    def save(byte):
        return f"head -c 2000000 /dev/zero | tr '\\0' {byte} | dd of=big conv=notrunc"

    on_pod("-d", "--results", "big=one", run=f"{save(1)}; until [ -e ~/go ]; do sleep .1; done")
    cli.run("exec", "work", "-d", "--results", "big=two", save(2))
    cli.run("exec", "work", "-d", "until [ -e ~/go ]; do sleep .1; done; touch ~/third")
    assert "waits for job 1" in cli.run("queue", "work", "-o", "json").json[1]["reason"]
    cli.kill_controller()

    machine = runpod.pods[0].machine
    machine.run("touch ~/go; until grep -q SUCCEEDED ~/.sky_ext/jobs/2.json; do sleep .1; done")
    cli.run("down", "-y", "work")

    assert tree(cli.cwd) == {"one/big": "1" * 2000000, "two/big": "2" * 2000000}


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/outputs", "~/out", "~/sky_workdir/out", "../out"])
def test_trials_each_get_their_own_files_from_a_path_that_setup_made(
    cli, jobs, pods, task_file, path
):
    setup = f"mkdir -p {path}; echo setup | tee {path}/config >{path}/log"
    run = f"test ! -e {path}/score && echo $N | tee {path}/score >>{path}/log"
    file = task_file(resources=pods.one_node, setup=setup, run=run, results={path: "runs"})

    jobs.launch(file, "--sweep", "N=1,2,3", "--max-parallel", 1)

    top = path.rpartition("/")[2]
    assert tree(cli.cwd / "runs") == {
        f"job-{n}/{top}/{name}": text
        for n in (1, 2, 3)
        for name, text in {"config": "setup\n", "log": f"setup\n{n}\n", "score": f"{n}\n"}.items()
    }
    jobs.until_over()


def test_a_trial_has_the_inputs_that_its_pattern_matches_but_brings_only_its_own(cli, jobs):
    write(cli.cwd, {"code/config.json": "input"})
    flags = ("--workdir", "code", "--results", "*.json=runs", "--max-parallel", 1)

    jobs.launch(*LOCAL, *flags, "--num-jobs", 2, "cp config.json score.json")

    assert tree(cli.cwd / "runs") == {f"job-{n}/score.json": "input" for n in (1, 2)}


@pytest.mark.slow
def test_two_pool_jobs_leave_no_mixed_folder(cli, jobs, task_file):
    pool = task_file(resources={"infra": "local"}, pool={"workers": 2})
    cli.run("jobs", "pool", "apply", "-p", "p", pool, "-y")
    script = "mkdir model; for n in $(seq 60); do echo $SKYPILOT_MANAGED_JOB_ID >model/$n; done"

    for _ in range(2):
        jobs.launch("-d", "--pool", "p", "-n", "fit", *MODEL, script)
    eventually(lambda: all(row["status"] == "SUCCEEDED" for row in jobs.rows()))

    found = {}
    for name, text in tree(cli.cwd / "runs").items():
        found.setdefault(name.rpartition("/")[0], []).append(text)
    assert sorted(found.values()) == [["1\n"] * 60, ["2\n"] * 60]
    assert "model" in found


@pytest.mark.slow
def test_a_job_with_results_waits_for_the_head_and_is_not_sent_to_a_worker(cli, runpod, on_pod):
    on_pod(num_nodes=2, run="true")
    gpus = ("--gpus", runpod.two_nodes["accelerators"])
    cli.run("exec", "work", "-d", *gpus, "until [ -e ~/go ]; do sleep .1; done")

    second = cli.start("exec", "work", *gpus, "--results", "a", "echo 2 >a")
    second.wait_for("Job 3")
    cli.run("exec", "work", "touch ~/go")

    second.wait(check=True)
    assert tree(cli.cwd) == {"a": "2\n"}


@pytest.mark.slow
@pytest.mark.parametrize("link", ["out", "out/ck"])
def test_packed_trials_take_turns_when_setup_links_a_result_outside(cli, jobs, pods, link):
    setup = f"mkdir -p /workspace/ck $(dirname {link}); ln -s /workspace/ck {link}"
    write(cli.cwd, {"task.yaml": f"setup: {setup}\nrun: echo $V >{link}/model; sleep 1"})
    machine = ("--infra", "runpod", "--gpus", "L4:2", "--max-parallel", 1, "--trial-gpus", 1)

    jobs.launch("task.yaml", *machine, "--results", "out=runs", "--sweep", "V=1,2,3")

    assert tree(cli.cwd / "runs") == {f"job-{n}/{link}/model": f"{n}\n" for n in (1, 2, 3)}


@pytest.mark.slow
def test_a_sync_adds_nothing_to_a_running_jobs_results_and_a_neighbour_is_named(cli, on_local):
    write(cli.cwd, {"code/a.py": ""})
    script = "mkdir -p out; echo 1 >out/own; echo ready; until [ -e ~/go ]; do sleep .1; done"
    on_local("-d", "--workdir", "code", "--results", "out=runs", run=script)
    eventually(lambda: "ready" in cli.run("logs", "work", "--no-follow").stdout)
    write(cli.cwd, {"code/out/input": "sent"})

    cli.run("exec", "work", "--workdir", "code", "sleep .1; echo 2 >out/other; touch ~/go")

    assert "job 2 ran in the same workdir" in cli.run("logs", "work", 1).stdout
    assert set(tree(cli.cwd / "runs")) == {"out/own", "out/other"}
