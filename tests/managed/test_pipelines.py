"""No task of a pipeline runs on an old copy of an earlier task's results."""

import pytest
import yaml

from sky_ext.errors import UsageError
from sky_ext.managed import jobs_request
from sky_ext.task.task import Task
from tests.fakes.waiting import eventually
from tests.support.buckets import SECRETS, mounted
from tests.support.jobs import WAIT, has_recorded_an_end, let_go, rented


@pytest.fixture
def project(tmp_path, monkeypatch):
    for folder in ("out/deep", "runs/out", "src", "data"):
        (tmp_path / "project" / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "project/reads.py").write_text('model = load("out/model.pt")')
    (tmp_path / "project/plain.py").write_text("out = compute()  # not out/model.pt")


def check(results, later):
    run = "python plain.py config.json >out/model.pt"
    first = {"name": "train", "workdir": ".", "run": run, "results": results}
    tasks = [first, {"name": "score", "run": "true", **later}]
    return jobs_request.check_pipeline([Task.from_dict(each) for each in tasks])


@pytest.mark.parametrize(
    ("results", "later"),
    [
        ({"out": "runs"}, {"file_mounts": {"/in": "runs/out"}}),
        ({"out": "runs"}, {"file_mounts": {"/in": "runs"}}),
        ({"out": "."}, {"file_mounts": {"/in": "out/deep"}}),
        ({"out/*.pt": "runs"}, {"file_mounts": {"/in": "runs"}}),
        ({"/outputs": "runs"}, {"workdir": "runs"}),
        ({"out": "runs"}, {"file_mounts": {"/in": {"name": "bucket", "source": "runs"}}}),
        ({"out": "."}, {"workdir": ".", "run": "cat ./out/model.pt"}),
        ({"out": "."}, {"workdir": ".", "run": "python reads.py"}),
        ({"out": "."}, {"workdir": ".", "envs": {"FROM": "~/sky_workdir/out"}}),
        ({"out": "."}, {"workdir": ".", "run": "cat out/model.pt", "results": {"out": "."}}),
        ({"out": "."}, {"file_mounts": {"/code": "."}, "run": "ls /code/out"}),
        ({".": "runs"}, {"workdir": ".", "run": "cat runs/out/model.pt"}),
        ({".": "."}, {"workdir": ".", "run": "cat out/model.pt"}),
        ({"*.json": "."}, {"workdir": ".", "run": "cat score.json"}),
    ],
)
def test_a_task_that_counts_on_earlier_local_results_is_refused(project, results, later):
    with pytest.raises(UsageError, match="score would run on the old copy") as refusal:
        check(results, later)

    assert "through a bucket" in refusal.value.hint


@pytest.mark.parametrize(
    ("results", "later", "warnings"),
    [
        ({"out": "."}, {"workdir": "src", "file_mounts": {"/data": "data"}}, 0),
        ({"*.pt": "."}, {"file_mounts": {"/data": "data"}}, 0),
        ({"out": "s3://bucket/run"}, {"workdir": ".", "run": "cat out/model.pt"}, 0),
        ({"out": "."}, {"workdir": ".", "run": "python plain.py /input/out/model.pt"}, 1),
        ({"out": "."}, {"workdir": ".", "run": "mkdir -p out; date >out/now"}, 1),
        ({"out": "."}, {"workdir": ".", "run": "score out out/b", "results": {"out": "."}}, 1),
        ({"*.json": "."}, {"workdir": ".", "run": "wc config.json * *.py"}, 1),
        ({".": "."}, {"workdir": ".", "run": "python plain.py data"}, 1),
    ],
)
def test_a_task_that_does_not_read_them_is_accepted(project, results, later, warnings):
    assert len(check(results, later)) == warnings


def write(cli, *tasks):
    (file := cli.cwd / "pipeline.yaml").write_text(yaml.safe_dump_all([{"name": "both"}, *tasks]))
    return file


def test_the_refusal_comes_before_anything_is_rented(cli, jobs, pods):
    (cli.cwd / "runs").mkdir()
    first = {"name": "train", "run": "date >model", "results": {"model": "runs"}}
    file = write(cli, first, {"name": "score", "file_mounts": {"/in": "runs"}, "run": "ls /in"})

    refused = jobs.launch("--infra", "runpod", "--gpus", "L4", file, check=False)

    assert refused.exit_code != 0 and "through a bucket" in refused.stderr
    assert not pods.holdings() and not jobs.rows()


@pytest.mark.slow
def test_a_task_that_reads_them_unseen_finds_no_old_copy(cli, jobs):
    (cli.cwd / "out").mkdir()
    (cli.cwd / "out/old").write_text("last week's")
    first = {"name": "train", "workdir": ".", "run": "date >out/new", "results": {"out": "."}}
    file = write(
        cli,
        first,
        {"name": "score", "workdir": ".", "run": 'echo "sees [$(ls $(echo tuo | rev))]"'},
    )

    done = jobs.launch("--infra", "local", file)

    assert "sees []" in done.stdout and "score is not sent" in done.stderr
    assert [path.read_text() for path in cli.cwd.glob("out*/old")] == ["last week's"]


def launch_two(cli, jobs, first, second, *flags):
    """Submit a pipeline, and wait until its first task has begun."""
    first = {**first, "run": f"echo began; {WAIT}; {first['run']}"}
    (cli.cwd / "two.yaml").write_text(yaml.safe_dump_all([{"name": "two"}, first, second]))
    jobs.launch("-d", "two.yaml", *flags)
    jobs.until_logged("began")


@pytest.mark.slow
def test_no_task_follows_one_whose_mount_was_not_saved(cli, jobs, with_rclone, store):
    cloud = with_rclone("runpod")
    store.put("bucket", {"model": "old"})
    task = {"resources": cloud.one_node, "envs": store.variables["envs"]}
    task["file_mounts"] = {"/data": mounted("s3://bucket")}
    first, second = {**task, "run": "echo new >/data/model"}, {**task, "run": "cat /data/model"}
    launch_two(cli, jobs, first, second, *SECRETS)

    store.refuse_writes()
    let_go(cloud.nodes[0])

    row = jobs.until("FAILED")
    assert row["task"] == 0 and "did not reach their bucket" in row["details"]
    eventually(lambda: not cli.controller(), 90, jobs.story)
    assert rented(cloud) == len(cloud.nodes) == 1


@pytest.mark.slow
def test_a_rerun_repeats_no_task_that_had_ended_before_the_cancel(cli, jobs, pods):
    task = {"resources": pods.one_node, "run": "true"}
    launch_two(cli, jobs, task, {**task, "run": "echo second"})
    cli.kill_controller()
    let_go(pods.nodes[0])
    eventually(lambda: has_recorded_an_end(pods.nodes[0]))
    cli.run("jobs", "cancel", 1)
    assert jobs.row()["status"] == "CANCELLED"

    cli.run("jobs", "rerun", "-y", 1, timeout=60)

    assert jobs.log().count("began") == jobs.log().splitlines().count("second") == 1
