"""Results are whole before the disk goes, or the disk stays."""

import os

import pytest

from tests.data.files.folders import tree
from tests.fakes.waiting import eventually

AUTODOWN = {"autostop": {"idle_minutes": "1s", "down": True}}


def test_links_arrive_with_their_data(cli, on_local):
    script = """
        mkdir -p out ckpt/9 && echo w >ckpt/9.pt && echo s >ckpt/9/shard && echo l >out/last.pt
        ln -s ../ckpt/9.pt out/best.pt && ln -s "$PWD/ckpt/9" out/best && ln -s ../9.pt ckpt/9/also
        ln -s "$PWD/out/last.pt" out/latest && ln -s .. out/up && ln -s nowhere out/broken
    """

    done = on_local(run=script, results={"out": "."})

    assert tree(cli.cwd / "out") == {
        "best.pt": "w\n",
        "best/shard": "s\n",
        "best/also": "w\n",
        "last.pt": "l\n",
        "latest": "-> last.pt",
    }
    assert "out/broken" in done.output


def test_files_of_any_date_arrive(cli, on_local):
    dates = "touch -d 2400-01-01 far; touch -d 1950-01-01 old"
    script = f"mkdir out; cd out; echo 1 | tee far old now; {dates}"

    on_local(run=script, results={"out": "."})

    assert tree(cli.cwd / "out") == dict.fromkeys(["far", "old", "now"], "1\n")


def test_a_leftover_process_is_waited_for(cli, on_local):
    writer = "for n in 1 2 3 4; do echo $n >>out/log; sleep .2; done; echo done >out/late"

    on_local(run=f"mkdir out; setsid sh -c '{writer}' &", results={"out": "."})

    assert tree(cli.cwd / "out") == {"log": "1\n2\n3\n4\n", "late": "done\n"}


@pytest.mark.slow
def test_a_cancel_ends_the_wait_for_a_leftover_process(cli, on_local):
    on_local("-d", run="while :; do date >>log; sleep .1; done &", results={"log": "."})
    eventually(lambda: "may still write results" in cli.run("logs", "work", "--no-follow").stdout)

    cli.run("cancel", "work", 1)

    assert cli.run("logs", "work", check=False).exit_code == 130
    assert (cli.cwd / "log").read_text().endswith("\n")


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize("is_logger", [True, False])
def test_a_process_that_never_ends_is_ended_only_if_it_writes_results(cli, on_local, is_logger):
    step = "date >>out/log" if is_logger else "true"
    script = f"mkdir out; echo 1 >out/a; while :; do {step}; sleep .2; done & echo $! >out/pid"
    task = ("-c", "work", "-y", "--infra", "local", "--results", "out", script)

    cli.run("launch", *task, timeout=200)

    pid = int((cli.cwd / "out/pid").read_text())
    assert cli.run("exec", "work", f"kill -0 {pid}", check=False).exit_code == int(is_logger)
    cli.run("exec", "work", f"test $(cat out/* | wc -c) = {len(''.join(tree(cli.cwd).values()))}")


@pytest.mark.slow
def test_a_typo_fails_the_job_and_autodown_only_stops(cli, runpod, on_pod):
    script = "mkdir model; echo w >model/weights; echo x >/tmp/notes"

    done = on_pod(run=script, results={"modle": "runs"}, resources=AUTODOWN, check=False)

    assert done.exit_code == 1
    assert "model/weights, /tmp/notes" in " ".join(done.stderr.split())
    eventually(lambda: cli.status(refresh=True)["work"]["status"] == "STOPPED")
    assert "job 1 made none of its results" in cli.status()["work"]["reason"]
    kept = cli.run("down", "work", input="\n", check=False)
    assert "made none of its results" in kept.stderr and len(runpod.pods) == 1
    cli.run("start", "-y", "work", "-i", 10)
    cli.run("download", "work", "model", ".")
    assert tree(cli.cwd) == {"model/weights": "w\n"}


@pytest.mark.slow
def test_a_sweep_whose_first_trials_make_no_results_ends_early(cli, jobs, pods, task_file):
    run = "sleep 1; echo w >model"
    file = task_file(resources=pods.one_node, run=run, results={"modle": "runs"})

    done = jobs.launch(file, "--num-jobs", 30, "--max-parallel", 1, check=False)

    rows = jobs.rows()
    assert done.exit_code == 1 and "is stopped and kept" in " ".join(done.stderr.split())
    assert 3 <= sum(row["status"] == "FAILED" for row in rows) < 8
    assert "It wrote model" in rows[0]["details"] and "made none" in rows[-1]["details"]
    assert [pods.is_billing(node) for node in pods.nodes] == [False]


def test_a_folder_that_stays_empty_is_no_result(cli, on_local):
    done = on_local(setup="mkdir out", run="echo w >model", results={"out": "."}, check=False)

    assert (done.exit_code, os.listdir(cli.cwd)) == (1, [])


def test_a_file_from_setup_does_not_hide_that_run_wrote_elsewhere(cli, on_local):
    setup, results = "mkdir -p out; head -c 2M /dev/zero >out/base", {"out": "."}

    assert on_local(setup=setup, run="true", results=results).exit_code == 0
    done = on_local(setup=setup, run="echo w >model", results=results, check=False)

    assert done.exit_code == 1 and "It wrote model" in " ".join(done.stderr.split())


@pytest.mark.slow
def test_what_a_job_wrote_in_place_of_its_results_outlasts_a_stop_that_wipes(cli, on_pod):
    script = "mkdir /outputs ~/out; echo w | tee /outputs/model ~/out/m"
    done = on_pod(run=script, results={"out": "."}, check=False)
    assert "~/out/m, /outputs/model" in " ".join(done.stderr.split())

    for verb in ("stop", "start") * 2:
        cli.run(verb, "-y", "work")

    assert cli.run("exec", "work", "cat /outputs/model ~/out/m").stdout == "w\nw\n"


def test_a_recursive_pattern_enters_no_link(cli, on_local):
    script = "mkdir x y; echo 1 >x/m.pt; ln -s .. x/root; ln -s .. y/root; ln -s x latest"

    on_local(run=script, results={"**/*.pt": "runs"})

    assert tree(cli.cwd / "runs") == {"x/m.pt": "1\n"}


def test_each_ranks_shard_arrives(cli, task_file):
    run = """
        echo $SKYPILOT_NODE_RANK >out/config
        head -c $((1500000 * SKYPILOT_NODE_RANK)) /dev/zero >out/shard$SKYPILOT_NODE_RANK
    """
    setup = "mkdir out"
    file = task_file(num_nodes=3, setup=setup, run=run, results={"out": "."})

    cli.run("launch", file, "--infra", "local", "-y")

    shards = {f"shard{rank}": "\0" * 1500000 * rank for rank in range(3)}
    assert tree(cli.cwd / "out") == {"config": "0\n", **shards}


def test_what_a_job_wrote_as_root_arrives(cli, nebius, task_file):
    run = "mkdir out; sudo sh -c 'umask 77; mkdir out/d; echo w | tee out/a out/d/b'"

    cli.run("launch", task_file(resources=nebius.one_node, run=run, results={"out": "."}), "-y")

    assert tree(cli.cwd / "out") == {"a": "w\n", "d/b": "w\n"}
