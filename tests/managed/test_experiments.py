"""Comparing trials, looking into one job, and telling whose results a folder has."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest

from tests.fakes.waiting import eventually
from tests.support.buckets import SECRETS
from tests.support.jobs import L4, LOCAL
from tests.support.rented import up

pytestmark = pytest.mark.slow

TRIALS = r"""
    mkdir out; date >out/model
    [ $LOSS = none ] || printf '{"loss": %s, "acc": %s, "note": "=1+\\u001b[2J%s"}' \
        $LOSS $LOSS $TOKEN >~/sky_workdir/m.json
    [ $LOSS != -2 ] || { echo "ValueError: $TOKEN is wrong"; echo bye; exit 3; }
"""


def records(folder):
    """Each record below a folder, by the folder of results that it is in."""
    files = folder.rglob(".sky-ext/*.json")
    return {str(e.parent.parent.relative_to(folder)): json.loads(e.read_text()) for e in files}


def test_a_sweep_is_compared_and_only_a_success_is_named_best(cli, jobs, task_file):
    (cli.cwd / "m.json").write_text('{"loss": -9}')
    keys = {"workdir": str(cli.cwd), "metrics": "~/sky_workdir/m.json", "results": {"out": "runs"}}
    file = task_file(name="grid", run=TRIALS, **keys)
    sweep = ("--sweep", "LOSS=NaN,0.5,none,-1,-2", "--secret", "TOKEN=hunter2hunter2")

    jobs.launch(*LOCAL, file, *sweep, "--max-parallel", 1, check=False)

    def queue(*flags, **options):
        return cli.run("jobs", "queue", "grid", *flags, **options)

    table, rows = queue("--sort", "loss"), queue("--sort", "loss", "-o", "json").json
    assert [row["metrics"].get("loss") for row in rows] == [-1, 0.5, -2, "NaN", None]
    assert rows[0]["params"] == rows[0]["values"] == {"LOSS": "-1"}
    assert table.stdout.splitlines()[-1].startswith("Best: job 4 (LOSS=-1), with the lowest loss")
    assert "ValueError: *** is wrong" in table.stdout and "\x1b" not in table.stdout
    assert "Job 3 has no metrics from m.json: the job did not write it" in table.stderr
    assert "Best: job 2" in queue("--sort", "acc").stdout
    assert "Best: job 4" in queue("--sort", "acc", "--lowest").stdout
    assert "Did you mean 'acc'?" in queue("--sort", "ac", check=False).stderr
    assert queue("--highest", check=False).exit_code == 2
    (first,) = csv.DictReader(io.StringIO(queue("--sort", "loss", "-l", 1, "-o", "csv").stdout))
    assert (first["LOSS"], first["loss"], first["note"]) == ("-1", "-1", "'=1+[2J***")
    assert rows[0]["result_paths"] == {"out": str(cli.cwd / "runs/job-4/out")}
    failed = records(cli.cwd / "runs")["job-5"]
    assert (failed["params"], failed["status"], failed["exit_code"]) == (
        {"LOSS": "-2"},
        "FAILED",
        3,
    )
    assert failed["code"] == rows[2]["code"] and failed["code"] and failed["metrics"]["loss"] == -2


def test_a_lost_attempt_is_listed_and_a_time_limit_is_no_cancel(cli, jobs, pods, task_file):
    run = "echo loss >m.csv; echo 0.5 >>m.csv; printf 0.12 >>m.csv; sleep 600"
    jobs.launch("-d", *L4, task_file(run=run, metrics="m.csv"), "--max-duration", "8s")
    eventually(lambda: jobs.row()["metrics"] == {"loss": 0.5}, 60, jobs.story)
    assert "No job has succeeded" in cli.run("jobs", "queue", "--sort", "loss").stdout
    assert [each["end"] for each in jobs.row()["attempts"]] == [None]

    pods.delete_node(pods.nodes[0])
    row = jobs.until("CANCELLED")

    shown = cli.run("jobs", "show", 1).stdout
    lost, ended = cli.run("jobs", "show", "-o", "json").json["attempts"]
    assert (lost["end"], ended["end"], row["limit"]) == ("LOST", "LIMIT", "time")
    assert lost["started"] <= lost["ended"] <= ended["started"] and "runpod" in lost["infra"]
    assert lost["cost"] + ended["cost"] == pytest.approx(row["cost"], rel=0.2)
    assert lost["cluster"] in shown and "TIME_LIMIT" in shown and "CANCELLED" not in shown
    assert "TIME_LIMIT" in cli.run("jobs", "queue").stdout
    assert row["metrics"] == {"loss": 0.5}
    assert jobs.log().count("output may be missing here") == 1


@pytest.mark.full
def test_a_record_stays_with_its_results(cli, jobs):
    def run(code):
        script = f"echo $SKYPILOT_MANAGED_JOB_ID >model; exit {code}"
        jobs.launch(*LOCAL, "-n", "t", "--results", "model=runs", script, check=False)
        return {place: each["job"] for place, each in records(cli.cwd / "runs").items()}

    run(0), run(0)

    assert run(1) == {"t-job-1": 1, ".": 2, "t-job-3": 3}
    assert [Path(row["result_paths"]["model"]).read_text() for row in jobs.rows()] == [
        "1\n",
        "2\n",
        "3\n",
    ]
    (cli.cwd / "runs/model").unlink()
    shutil.rmtree(cli.cwd / "runs/t-job-1")
    assert run(1) == {".": 4, "t-job-3": 3}
    assert len(list(cli.cwd.glob("runs/.sky-ext/*"))) == 1


@pytest.mark.full
def test_a_record_stays_with_its_results_in_a_bucket(jobs, task_file, with_rclone, store):
    cloud = with_rclone("runpod")
    store.put("bucket", {})
    keys = {"resources": cloud.one_node, "envs": store.variables["envs"], "metrics": "m"}
    run = 'n=$SKYPILOT_MANAGED_JOB_ID; echo "{\\"n\\": $n}" >m; [ $n != 3 ] || exit 7'
    file = task_file(name="t", run=run, results={"m": "s3://bucket/v"}, **keys)

    for _ in range(3):
        jobs.launch(file, *SECRETS, check=False)

    files = store.files("bucket", records=True).items()
    found = {
        name: json.loads(text)
        for name, text in files
        if name.endswith(("1.json", "2.json", "3.json")) and "locks" not in name
    }
    assert {name: (e["metrics"]["n"], e["exit_code"]) for name, e in found.items()} == {
        "v/t-job-1/.sky-ext/t-job-1.json": (1, 0),
        "v/.sky-ext/t-job-2.json": (2, 0),
        "v/t-job-3/.sky-ext/t-job-3.json": (3, 7),
    }
    urls = [f"s3://bucket/v/{name}" for name in ("t-job-1/m", "m", "t-job-3/m")]
    assert [row["result_paths"]["m"] for row in jobs.rows()] == urls


@pytest.mark.full
def test_all_of_it_comes_through_a_rented_controller(cli, index, jobs, pods, task_file):
    up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")
    run = 'echo "{\\"loss\\": $SKYPILOT_MANAGED_JOB_ID}" >m.json'
    file = task_file(name="t", run=run, metrics="m.json", results={"m.json": "runs"})

    jobs.launch(*L4, file), jobs.launch(*L4, file)

    found, rows = records(cli.cwd / "runs"), jobs.rows()
    assert {place: each["metrics"]["loss"] for place, each in found.items()} == {
        "t-job-1": 1,
        ".": 2,
    }
    for row in rows:
        assert json.loads(Path(row["result_paths"]["m.json"]).read_text()) == row["metrics"]
        assert [each["end"] for each in row["attempts"]] == ["SUCCEEDED"]
    assert "Best: job 1" in cli.run("jobs", "queue", "--sort", "loss").stdout
    cli.run("controller", "down", "-y")


@pytest.mark.full
def test_a_pipelines_tasks_add_up_and_an_older_file_outside_the_workdir_never_counts(
    cli, jobs, task_file
):
    stages = [
        {"name": "p", "metrics": "m.csv"},
        *({"run": f"printf '{n}\\n1' >m.csv"} for n in "ab"),
    ]
    (file := cli.cwd / "p.yaml").write_text("\n---\n".join(map(json.dumps, stages)))
    shared = task_file(metrics="~/m.csv", run="[ $N = 2 ] || printf 'n\\n%s\\n' $N >~/m.csv")

    jobs.launch(*LOCAL, file)
    jobs.launch(*LOCAL, shared, "--sweep", "N=1,2,3", "--max-parallel", 1)

    assert [row["metrics"] for row in jobs.rows()] == [{"a": 1, "b": 1}, {"n": 1}, {}, {"n": 3}]
    assert [each["task"] for each in jobs.row()["attempts"]] == [0, 1]


@pytest.mark.full
def test_metrics_that_come_back_with_the_checkpoints_count(cli, jobs, task_file):
    run = "[ -e ckpt/m.csv ] || { mkdir -p ckpt; printf 'loss\\n0.5\\n' >ckpt/m.csv; exit 3; }"
    jobs.launch(*LOCAL, task_file(run=run, checkpoints="ckpt", metrics="ckpt/m.csv"), check=False)
    assert "SAVED" in (table := cli.run("jobs", "queue").stdout) and " ago" in table
    assert "ckpt, saved" in cli.run("jobs", "show", 1).stdout

    cli.run("jobs", "rerun", 1, "-y")

    assert jobs.row()["metrics"] == {"loss": 0.5}
    assert [each["end"] for each in jobs.row()["attempts"]] == ["FAILED", "SUCCEEDED"]
    assert "SAVED" not in cli.run("jobs", "queue").stdout
