"""A pipeline's tasks get the results of those before them: whole, new, and with no bucket."""

import shutil
import subprocess

import pytest
import yaml

from sky_ext.errors import UsageError
from sky_ext.managed import pipelines
from sky_ext.task.task import Task
from tests.fakes.waiting import eventually
from tests.support.buckets import SECRETS, mounted
from tests.support.jobs import L4, LOCAL, WAIT, has_recorded_an_end, let_go, rented
from tests.support.rented import up

FILES = ("config.json", "old.json", "out/old.pt", "out/notes", "runs/out/old.pt", "runs/other")


def fill(folder, names=FILES):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old\n")


@pytest.fixture
def link(tmp_path, monkeypatch):
    fill(tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")

    def link(results, later, first=None):
        tasks = [
            {"name": "train", "run": "fit config.json", "results": results, **(first or {})},
            {"name": "score", "run": "true", **later},
        ]
        return pipelines.link([Task.from_dict(each) for each in tasks])

    return link


@pytest.mark.parametrize(
    ("results", "later", "left_out"),
    [
        ({"out": "runs"}, {"workdir": "."}, ["out/notes", "out/old.pt", "runs/out/old.pt"]),
        ({"out/*.pt": "s3://bucket"}, {"workdir": "."}, ["out/old.pt"]),
        ({"*.json": "."}, {"workdir": "."}, ["old.json"]),
        ({".": "."}, {"workdir": "."}, []),
        ({"~/sky_workdir": "../home"}, {"workdir": "."}, []),
        ({".": "runs"}, {"workdir": "."}, ["runs/other", "runs/out/old.pt"]),
        ({"/out": "runs"}, {"file_mounts": {"/in": "runs/out"}}, ["runs/out/old.pt"]),
        ({"/out": "runs"}, {"file_mounts": {"/out": "out"}}, []),
    ],
)
def test_old_copies_are_left_out_and_the_projects_own_files_stay(
    link, tmp_path, results, later, left_out
):
    tasks, warnings = link(results, later)

    pipelines.leave_out_old_results(tasks, tasks)

    assert sorted(name for name in FILES if not (tmp_path / "project" / name).exists()) == left_out
    assert bool(warnings) == bool(left_out)


@pytest.mark.parametrize(
    ("results", "mounts", "is_sent"),
    [
        ({"out": "s3://bucket/run"}, {}, True),
        ({"out": "s3://bucket/run"}, {"/data": "s3://bucket"}, True),
        ({"out": "s3://bucket/run"}, {"/in": "s3://bucket/run"}, False),
        ({"/data/out": "s3://bucket"}, {"/data": mounted("s3://bucket")}, False),
    ],
)
def test_a_result_is_sent_unless_the_task_mounts_where_it_goes(link, results, mounts, is_sent):
    (_, score), _ = link(results, {"file_mounts": mounts})

    assert any("score gets" in each for each in score.notices) == is_sent


def test_a_bucket_in_a_results_place_is_refused_unless_the_result_is_in_it(link):
    later = {"file_mounts": {"/data": mounted("s3://bucket")}}
    link({"/data/out": "runs"}, later, first=later)

    with pytest.raises(UsageError, match="score has a bucket or volume at /data"):
        link({"/data/out": "runs"}, later)
    with pytest.raises(UsageError, match="score would run on the old copy"):
        link({"out": "runs"}, {"file_mounts": {"/in": {"name": "bucket", "source": "runs"}}})


def write(cli, *tasks):
    (file := cli.cwd / "pipeline.yaml").write_text(yaml.safe_dump_all([{"name": "all"}, *tasks]))
    return file


def test_the_plan_says_what_is_handed_on_and_misses_none_of_it(cli, jobs):
    fill(cli.cwd)
    first = {"name": "train", "run": "date >out/old.pt", "results": {"out": "runs"}}
    file = write(cli, first, {"name": "score", "run": "cat out/old.pt"})

    said = jobs.launch(*LOCAL, "--dryrun", file).stderr

    assert "score gets out from train" in said and "Warning" not in said


def seen(text):
    return [line.split("saw ", 1)[1] for line in text.splitlines() if "saw " in line]


@pytest.mark.slow
def test_later_tasks_find_the_newest_results_where_they_were_written(cli, jobs):
    fill(cli.cwd)
    make = "mkdir -p ~/abs/out; ln -s a out/l; "
    make += "echo 1 | tee out/{a,b,c,.gitignore} ~/abs/out/{c,d} e.json"
    results = {"out": "runs", "~/abs/out": "runs", "*.json": "tables"}
    first = {"workdir": ".", "run": f"test -e config.json; {make}", "results": results}
    second = {"workdir": ".", "run": "echo 2 >out/a; rm out/b", "results": {"out": "second"}}
    third = {
        "workdir": ".",
        "num_nodes": 2,
        "file_mounts": {"~/in": "runs", "~/one": "runs/out/old.pt"},
        "setup": "echo saw $(ls -A out) $(cat out/l ~/abs/out/d ~/in/{out/a,*/out/d} *.json ~/one)",
        "run": "true",
    }

    done = jobs.launch(*LOCAL, write(cli, first, second, third), timeout=120)

    assert seen(done.stdout) == [".gitignore a c l 2 1 1 1 old 1"] * 2
    assert sorted(each.name for each in (cli.cwd / "second/out").iterdir()) == ["a", "l"]
    assert (cli.cwd / "runs/out/b").read_text() == "1\n"
    jobs.until_over()


@pytest.mark.slow
def test_a_rerun_from_a_task_has_new_code_and_the_same_results(cli, jobs):
    (cli.cwd / "score.sh").write_text("echo saw $(cat out/*)")
    first = {"run": "echo began; mkdir out; echo new >out/model", "results": {"out": "."}}
    second = {"name": "score", "workdir": ".", "run": "sh score.sh"}
    jobs.launch(*LOCAL, write(cli, first, second))
    jobs.until_over()
    fill(cli.cwd, ["out/model", "out/more"])
    (cli.cwd / "score.sh").write_text("echo saw again $(cat out/*)")

    cli.run("jobs", "rerun", "-y", 1, "--from", "score", "--workdir", ".", timeout=60)

    assert seen(jobs.log()) == ["new", "again new"] and jobs.log().count("began") == 1


@pytest.mark.slow
def test_a_recovery_and_a_rerun_get_them_whatever_became_of_the_destination(cli, jobs, pods):
    first = {"name": "train", "run": "mkdir /outputs; echo new >/outputs/model"}
    first["results"] = {"/outputs": "runs"}
    second = {"run": f"echo saw $(cat /outputs/model); date >/outputs/model; {WAIT}; false"}
    jobs.launch("-d", *L4, write(cli, first, second))
    jobs.until_logged("saw new")
    (cli.cwd / "runs/outputs/model").write_text("edited")
    cli.kill_controller()
    eventually(lambda: pods.nodes)
    for node in list(pods.nodes):
        pods.delete_node(node)
    jobs.rows()
    jobs.until_logged("saw new", times=2)
    let_go(pods.nodes[0])
    jobs.until("FAILED")

    cli.run("jobs", "rerun", "-y", "-d", 1)
    jobs.until_logged("saw new", times=3)
    cli.run("jobs", "cancel", 1)

    next(cli.state.glob("stage-results-*/**/model")).unlink()
    refused = cli.run("jobs", "rerun", "-y", 1, check=False)
    assert "rerun 1 --from train" in refused.stderr and rented(pods) == 4


@pytest.mark.slow
def test_a_kept_disk_hands_them_on_once_it_is_collected(cli, jobs, pods):
    first = {"run": "echo new >model", "results": {"model": "runs"}}
    launch_two(cli, jobs, first, {"run": "echo saw $(cat model)"}, *L4)
    cli.kill_controller()
    let_go(node := pods.nodes[0])
    eventually(lambda: has_recorded_an_end(node))
    pods.host_full = True
    pods.stop_node(node)
    cli.run("jobs", "cancel", 1)
    pods.host_full = False
    cli.run("down", "-y", *cli.status())
    shutil.rmtree(cli.cwd / "runs")

    cli.run("jobs", "rerun", "-y", 1, timeout=60)

    assert seen(jobs.log()) == ["new"] and jobs.log().count("began") == 1


@pytest.mark.full
def test_no_machine_is_rented_for_a_task_whose_input_could_not_be_kept(cli, jobs, pods):
    first = {"run": "echo new >model", "results": {"model": "runs"}}
    launch_two(cli, jobs, first, {"run": "echo saw $(cat model)"}, *L4)
    (blocker := cli.state / "stage-results-1/1/0/files").write_text("")
    let_go(pods.nodes[0])

    assert "are not kept" in jobs.until_ended(timeout=120)["details"] and rented(pods) == 1

    eventually(lambda: not cli.controller(), 90, jobs.story)
    blocker.unlink()
    cli.run("down", "-y", *cli.status())
    cli.run("jobs", "rerun", "-y", 1, timeout=60)
    assert seen(jobs.log()) == ["new"] and jobs.log().count("began") == 1


@pytest.mark.full
def test_a_result_that_goes_to_a_bucket_is_handed_on_too(cli, jobs, with_rclone, store):
    cloud = with_rclone("runpod")
    store.put("bucket", {"run/other": "old"})
    task = {"resources": cloud.one_node, "envs": store.variables["envs"]}
    first = {**task, "run": "echo new >model", "results": {"model": "s3://bucket/run"}}

    done = jobs.launch(write(cli, first, {**task, "run": "echo saw $(cat model)"}), *SECRETS)

    assert seen(done.stdout) == ["new"]


@pytest.mark.full
def test_old_copies_in_a_workdir_from_git_do_not_mix_in(cli, jobs):
    fill(cli.cwd)
    commit = "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm old"
    subprocess.run(commit, shell=True, cwd=cli.cwd, check=True)
    first = {"run": "mkdir out; echo new >out/model", "results": {"out": "runs"}}
    second = {"workdir": {"url": f"file://{cli.cwd}"}, "run": "echo saw $(cat out/* config.json)"}

    assert seen(jobs.launch(*LOCAL, write(cli, first, second)).stdout) == ["new old"]


@pytest.mark.full
def test_a_rented_controller_hands_them_on(cli, index, jobs, pods):
    up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")
    fill(cli.cwd)
    first = {"run": "mkdir out; echo new >out/model", "results": {"out": "runs"}}
    second = {"workdir": ".", "file_mounts": {"/in": "runs/out"}}
    second["run"] = "echo saw $(cat out/* /in/*)"

    done = jobs.launch(*L4, write(cli, first, second), timeout=120)

    assert seen(done.stdout) == ["new new"]
    assert (cli.cwd / "runs/out/model").read_text() == "new\n"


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


@pytest.mark.parametrize(
    ("results", "later", "whole"),
    [
        ({"out": "runs", "cfg": "runs", "log": "logs"}, {"out": "./runs"}, ["cfg", "out"]),
        ({"out": "s3://bucket/run"}, {".": "s3://bucket/run/"}, [".", "out"]),
        ({"out/model": "runs/out"}, {"out": "runs"}, ["out"]),
        ({"out": "runs"}, {"score": "runs", "out": "other"}, []),
    ],
)
def test_a_task_continues_the_results_that_its_own_would_displace(link, results, later, whole):
    (_, score), _ = link(results, {"results": later})

    assert list(score.continued) == whole and score.results.keys() == {*later, *whole}


@pytest.mark.parametrize(
    ("url", "run", "is_copied"),
    [
        ("s3://bucket/run/out", "true", True),
        ("s3://bucket", "score /in/run/out/model", True),
        ("s3://bucket", "score --data /in /in/images", False),
    ],
)
def test_a_mount_through_which_results_are_read_is_a_copy(link, url, run, is_copied):
    later = {"run": run, "file_mounts": {"/in": mounted(url)}}
    (_, score), _ = link({"out": "s3://bucket/run"}, later)

    assert any("mount is a copy" in each for each in score.notices) == is_copied


def adding(to):
    """Return two tasks, of which the second changes the first one's result."""
    train = "mkdir out; echo 1 | tee out/{model,draft,notes} cfg"
    score = "rm out/draft; echo 2 >out/notes; echo $V >out/score-$V"
    return (
        {"name": "train", "run": train, "results": {"out": to, "cfg": to}},
        {"name": "score", "run": score, "results": {"out": to}},
    )


@pytest.mark.slow
def test_tasks_that_share_a_result_arrive_together_also_after_a_rerun(cli, jobs):
    jobs.launch(*LOCAL, write(cli, *adding("runs")), "--env", "V=a")
    jobs.until_over()

    cli.run("jobs", "rerun", "-y", 1, "--from", "score", "--env", "V=b", timeout=60)

    runs = cli.cwd / "runs"
    found = {each.name: each.read_text() for each in (runs / "out").iterdir()}
    assert found == {"model": "1\n", "notes": "2\n", "score-b": "b\n"}
    assert jobs.row()["result_paths"] == {"out": str(runs / "out"), "cfg": str(runs / "cfg")}
    assert (runs / "cfg").exists() and (runs / "all-train-job-1/out/draft").exists()
    assert [each.name for each in (runs / ".sky-ext").iterdir()] == ["all-score-job-1.json"]


@pytest.mark.slow
def test_a_task_reads_its_own_jobs_results_in_a_bucket_after_they_have_moved(
    cli, jobs, with_rclone, store
):
    cloud = with_rclone("runpod")
    store.put("bucket", {"run/other": "x"})
    task = {"resources": cloud.one_node, "envs": store.variables["envs"]}
    mounts = {"/run-in": "s3://bucket/run", "/out-in": "s3://bucket/run/out", "/all": "s3://bucket"}
    look = "echo saw $(cat /run-in/other) $(ls /run-in/out) $(ls /out-in) $(ls /all/run/out)"
    last = {"run": f"{look}; exit $CODE", "file_mounts": mounts}
    file = write(cli, *({**task, **each} for each in (*adding("s3://bucket/run"), last)))
    jobs.launch("-d", file, "--env", "V=a", "--env", "CODE=1", *SECRETS)
    jobs.until("FAILED", timeout=120)
    other = {**task, "run": "mkdir out; date >out/other", "results": {"out": "s3://bucket/run"}}
    jobs.launch(write(cli, other), *SECRETS)

    cli.run("jobs", "rerun", "-y", 1, "--env", "CODE=0", *SECRETS, timeout=120)

    assert seen(jobs.log(1)) == ["x" + " model notes score-a" * 3] * 2
    moved = "s3://bucket/run/all-score-job-1"
    assert jobs.rows()[0]["result_paths"] == {"out": f"{moved}/out", "cfg": f"{moved}/cfg"}


@pytest.mark.full
def test_a_rerun_on_a_rented_controller_keeps_the_paths_of_earlier_results(cli, index, jobs, pods):
    up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")
    first = {"run": "date >model", "results": {"model": "tables"}}
    last = {"run": "date >last; exit $CODE", "results": {"last": "tables"}}
    file = write(cli, first, *adding("runs"), last)
    jobs.launch("-d", *L4, file, "--env", "V=a", "--env", "CODE=1")
    cli.run("jobs", "wait", 1, check=False, timeout=180)

    cli.run("jobs", "rerun", "-y", "-d", 1, "--env", "CODE=0")
    cli.run("jobs", "wait", 1, timeout=120)

    paths = {"model": "tables/model", "last": "tables/last", "out": "runs/out", "cfg": "runs/cfg"}
    assert jobs.row()["result_paths"] == {name: str(cli.cwd / at) for name, at in paths.items()}
    assert sorted(e.name for e in (cli.cwd / "runs/out").iterdir()) == ["model", "notes", "score-a"]
