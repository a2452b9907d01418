"""Trials and a pool's jobs work as they do alone, or are refused before anything is rented."""

from types import SimpleNamespace

import pytest
import yaml

from sky_ext.errors import UsageError
from sky_ext.managed import allocation, jobs_request
from sky_ext.state.managed import Submission
from sky_ext.task.task import Task
from tests.support.buckets import mounted

LOCAL = ("--infra", "local")
THREE = ("--sweep", "N=1,2,3", "--max-parallel", 1)
PACKED = ("--infra", "runpod", "--gpus", "L4:2", "--trial-gpus", 1)


def check_sweep(**keys):
    task = Task.from_dict({"run": "true", **keys})
    return jobs_request.check(jobs_request.JobsRequest("grid", (task,), copies=2))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fixed.py").write_text('save(Path.home() / "sky_workdir/out")')
    (tmp_path / "plain.py").write_text('save("out")  # in ~/sky_workdir')


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"file_mounts": {"out": mounted("s3://runs")}, "results": {"out/a": "."}}, "all jobs"),
        ({"file_mounts": {"out": mounted("s3://runs")}, "results": {"*/a": "."}}, "all jobs"),
        ({"file_mounts": {"~/b": mounted("s3://runs")}, "results": {"/root/b": "."}}, "all jobs"),
        ({"volumes": {"/data": "disk"}, "results": {"/data/*.pt": "."}}, "all jobs"),
        ({"volumes": {"/root/sky_workdir": "disk"}}, "The workdir is mounted"),
        ({"results": {"~": "."}}, "takes in the workdir"),
        ({"workdir": ".", "run": "python fixed.py"}, "fixed.py names sky_workdir"),
        ({"workdir": ".", "run": "python -m fixed"}, "fixed.py names sky_workdir"),
        ({"run": "cd; cd sky_workdir"}, "`run` names sky_workdir"),
    ],
)
def test_trials_that_cannot_be_kept_apart_are_refused(project, keys, cause):
    with pytest.raises(UsageError, match=cause):
        check_sweep(**keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"file_mounts": {"out": mounted("s3://runs")}, "results": {"*.json": ".", "outs": "."}},
        {"file_mounts": {"out": "s3://runs"}, "results": {"out": "."}},
        {"results": {"/outputs": ".", "~/out": ".", "~/*.json": ".", "~/sky_workdir/a": "."}},
        {"workdir": ".", "run": 'cd ~/sky_workdir && python "$HOME"/sky_workdir/plain.py'},
    ],
)
def test_trials_that_can_be_kept_apart_are_accepted(project, keys):
    assert check_sweep(**keys)[1] == []


@pytest.mark.parametrize(("result", "share"), [("out", 0.25), ("~/out", 1), ("../out", 1)])
def test_spare_gpus_take_more_trials_only_if_their_results_stay_apart(project, result, share):
    task, sweep = Task.from_dict({"results": {result: "."}}), Submission("grid", "sweep", ())
    has, asked = SimpleNamespace(gpu_count=4), SimpleNamespace(gpu_count=1)

    assert allocation.job_size(sweep, task, has, asked) == (1, share)


def test_results_outside_the_workdir_rule_out_packing(cli, jobs, pods, task_file):
    file = task_file(run="date >/outputs/score", results={"/outputs": "runs"})
    whole = ("--infra", "runpod", "--gpus", "L4:2", "--num-jobs", 3, "--dryrun")

    refused = jobs.launch(file, *PACKED, "--num-jobs", 3, check=False)
    planned = jobs.launch(file, *whole).stdout
    on_one_disk = jobs.launch(file, *LOCAL, "--num-jobs", 3, "--dryrun").stdout

    assert refused.exit_code != 0 and "leave out --trial-gpus" in refused.stderr
    assert "3 jobs on up to 3 machines" in planned and "at a time on each" not in planned
    assert "one trial at a time, because the result /outputs" in planned
    assert "3 jobs on up to 1 machine" in on_one_disk
    assert not pods.holdings() and not jobs.rows()


@pytest.mark.slow
@pytest.mark.parametrize("machine", [LOCAL, PACKED])
def test_each_trial_starts_from_the_original_whatever_the_others_write(
    cli, jobs, pods, task_file, machine
):
    (cli.cwd / "best.pt").write_bytes(b"0" * (9 << 20))
    run = """
        mkdir -p out; head -qc 1 best.pt newest ~/sky_workdir/best.pt /dev/null >out/seen
        python3 -c "import mmap; f = open('best.pt', 'r+b'); mmap.mmap(f.fileno(), 0)[0] += $N"
        cd ~/sky_workdir; echo "$N" >>log; cat log >>out/seen; head -c 1 newest >>out/seen
    """
    setup = 'ln -s "$PWD/best.pt" newest; touch log'
    file = task_file(workdir=".", setup=setup, run=run, results={"out": "runs"})

    jobs.launch(file, *machine, *THREE)

    seen = [(cli.cwd / f"runs/job-{n}/out/seen").read_text() for n in (1, 2, 3)]
    assert seen == [f"000{n}\n{n}" for n in (1, 2, 3)]


@pytest.mark.slow
def test_a_sweep_brings_home_what_the_task_does_alone(cli, jobs, pods, task_file):
    (cli.cwd / "config.json").write_text("input\n")
    run = """
        set -e; mkdir -p /outputs ~/out
        for each in /outputs/a ~/out/b score.json made/c ~/sky_workdir/d; do
            cat config.json >>$each; echo $N >>$each
        done
    """
    paths = ("/outputs", "~/out", "*.json", "made", "~/sky_workdir/d")
    results = dict.fromkeys(paths, "runs")
    file = task_file(workdir=".", setup="mkdir made", run=run, results=results)

    jobs.launch(file, "--infra", "runpod", "--gpus", "L4", *THREE)

    for n in (1, 2, 3):
        files = [path for path in (cli.cwd / f"runs/job-{n}").rglob("*") if path.is_file()]
        files = [path for path in files if path.parent.name != ".sky-ext"]
        assert {path.name: path.read_text() for path in files} == dict.fromkeys(
            ("a", "b", "score.json", "c", "d"), f"input\n{n}\n"
        )


@pytest.mark.slow
@pytest.mark.parametrize("cloud", ["runpod", "vast", "nebius"])
def test_a_bucket_in_the_workdir_is_shared_and_saved(jobs, with_rclone, store, task_file, cloud):
    machines = with_rclone(cloud)
    store.put("runs", {"seed": "0\n"})
    mounts = {"./work/out": mounted("s3://runs")}
    run = """
        seen=$(ls work/out/)
        if [ $N = 2 ]; then rm -rf work; mkdir -p work/out; fi
        echo $seen >work/out/seen-$N
    """
    file = task_file(resources=machines.one_node, file_mounts=mounts, run=run, **store.variables)

    jobs.launch(file, "--sweep", "N=1,2", "--max-parallel", 1)

    jobs.until_over()
    assert store.files("runs") == {"seed": "0\n", "seen-1": "seed\n", "seen-2": "seed seen-1\n"}


@pytest.mark.slow
def test_an_isolated_job_saves_to_a_bucket_in_the_workdir(cli, with_rclone, store, task_file):
    pods = with_rclone("runpod")
    store.put("runs", {"seed": "0\n"})
    mounts = {"out": mounted("s3://runs")}
    file = task_file(name="dev", resources=pods.one_node, file_mounts=mounts, **store.variables)
    cli.run("launch", "-y", file)

    (cli.cwd / "fixed.sh").write_text("touch ~/sky_workdir/own")
    refused = cli.run("exec", "dev", "--isolated", "--workdir", ".", "sh fixed.sh", check=False)
    cli.run("exec", "dev", "--isolated", "cd ~/sky_workdir; cp out/seed out/copy; touch own")

    assert store.files("runs") == {"seed": "0\n", "copy": "0\n"}
    assert refused.exit_code != 0 and "fixed.sh names sky_workdir" in refused.stderr
    assert cli.run("exec", "dev", "ls").stdout.split() == ["out"]


@pytest.mark.slow
def test_a_later_task_copies_an_earlier_ones_results_from_a_bucket(cli, jobs, with_rclone, store):
    common = {"resources": with_rclone("runpod").one_node, **store.variables}
    store.put("runs", {"one/other": "0\n"})
    tasks = [
        {"name": "both"},
        {"run": "mkdir out; echo new >out/model", "results": {"out": "s3://runs/one"}, **common},
        {"run": "cat /input/out/model", "file_mounts": {"/input": "s3://runs/one"}, **common},
    ]
    (file := cli.cwd / "pipeline.yaml").write_text(yaml.safe_dump_all(tasks))

    assert "new\n" in jobs.launch(file).stdout


@pytest.mark.slow
def test_a_pool_job_warns_once_the_pools_files_are_edited(cli, jobs, task_file):
    (code := cli.cwd / "code.sh").write_text("echo old | tee out")
    file = task_file(pool={"workers": 1}, workdir=".")
    cli.run("jobs", "pool", "apply", "-y", "-p", "crew", *LOCAL, file)
    job = ("--pool", "crew", "--results", "out", "sh code.sh")

    jobs.launch(*job)
    code.touch()
    assert "has changed" not in jobs.launch(*job).stderr
    code.write_text("echo new | tee out")
    stale = jobs.launch(*job)
    cli.run("jobs", "pool", "apply", "-y", "-p", "crew", *LOCAL, file)
    fresh = jobs.launch(*job)

    assert "old" in stale.stdout and f"`sky-ext jobs pool apply -p crew {file}`" in stale.stderr
    assert "new" in fresh.stdout and "has changed" not in fresh.stderr
    cli.run("jobs", "pool", "down", "-y", "crew")


@pytest.mark.slow
def test_a_job_for_a_broken_version_of_a_pool_fails_and_runs_no_old_code(cli, jobs, task_file):
    def apply(setup):
        file = task_file(pool={"workers": 1}, setup=setup)
        cli.run("jobs", "pool", "apply", "-y", "-p", "crew", *LOCAL, file)

    apply("true")
    jobs.launch("--pool", "crew", "true")
    apply("false")

    jobs.launch("--pool", "crew", "true", check=False)

    assert [row["status"] for row in jobs.rows()] == ["SUCCEEDED", "FAILED_SETUP"]
    cli.run("jobs", "pool", "down", "-y", "crew")


@pytest.mark.slow
def test_pool_jobs_with_the_same_outside_result_go_to_different_workers(cli, jobs, pods, task_file):
    file = task_file(pool={"workers": 2}, resources={"infra": "runpod", "accelerators": "L4:2"})
    cli.run("jobs", "pool", "apply", "-y", "-p", "crew", file)
    job = ("--pool", "crew", "--gpus", "L4:1", "--results", "/outputs", "--num-jobs", 2)

    jobs.launch("-d", *job, "echo started; sleep 300")

    for number in (1, 2):
        jobs.until_logged("started\n", job=number)
    assert len({row["cluster"] for row in jobs.rows()}) == 2
    cli.run("jobs", "pool", "down", "-y", "crew")
