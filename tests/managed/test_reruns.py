"""`jobs rerun` with changes, and the version of the code that a job runs."""

import re
import subprocess

import pytest

from sky_ext.managed import code_version
from sky_ext.task.changes import Changes, differences
from sky_ext.task.spec import GitSource
from sky_ext.task.task import Task
from tests.support.jobs import L4, LOCAL, rented

slow, full = pytest.mark.slow, pytest.mark.full


def rerun(cli, *words, **options):
    return cli.run("jobs", "rerun", *words, **options)


def said(result):
    return " ".join(result.stderr.split())


def test_a_code_version_tells_every_state_of_a_workdir_apart(tmp_path):
    def git(*words):
        name = ("-c", "user.name=a", "-c", "user.email=a@b")
        return subprocess.check_output(["git", *name, *words], cwd=tmp_path, text=True).strip()

    (tmp_path / "train.py").write_text("one")
    (tmp_path / ".gitignore").write_text("*.log\n")
    outside = code_version.of(tmp_path)
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    (tmp_path / "unsent.log").write_text("ignored")
    clean, dirty = code_version.of(tmp_path), []
    for name, text in (("train.py", "two"), ("train.py", "six"), ("new.py", "")):
        (tmp_path / name).write_text(text)
        dirty.append(code_version.of(tmp_path))
    (tmp_path / "new.py").unlink()
    again = code_version.of(tmp_path)
    (tmp_path / "train.py").unlink()
    dirty.append(code_version.of(tmp_path))

    assert re.fullmatch(r"files\.\w{8}", outside) and git("rev-parse", "HEAD").startswith(clean)
    assert len(set(dirty)) == 4 and all(each.startswith(f"{clean}+dirty.") for each in dirty)
    assert again == dirty[1]
    assert code_version.of(GitSource("https://example.com/a.git", "v2")) == "v2"


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"gpus": "H100:2", "disk_size": 300},
        {"gpus": ["A100", "L4"], "use_spot": False},
        {"infra": "vast", "cpus": "none", "num_nodes": 2},
        {"max_cost": 9, "job_recovery": {"max_wait": "1h"}, "git_ref": "v2"},
    ],
)
def test_a_change_means_what_it_would_have_meant_at_launch(overrides):
    resources = {"infra": "runpod/US", "accelerators": "L4", "cpus": "4+", "use_spot": True}
    resources |= {"max_duration": "2h", "job_recovery": {"max_restarts_on_errors": 2}}
    mapping = {"resources": resources, "workdir": {"url": "https://example.com/a.git"}}
    task = Task.from_dict(mapping)

    changed = Changes.read(overrides).over(task)

    assert changed == Task.from_dict(mapping, **overrides)
    assert bool(list(differences(task, changed))) == bool(overrides)


@slow
def test_a_job_is_mended_with_new_code_and_values_and_keeps_its_mounts(cli, jobs, task_file):
    (cli.cwd / "code").mkdir()
    (cli.cwd / "code/go.sh").write_text("exit 3")
    (cli.cwd / "data").write_text("as submitted")
    file = task_file(
        workdir="code",
        envs={"B": "64", "OUT": "runs"},
        file_mounts={"~/data": "data"},
        results={"out": "$OUT"},
        run="sh go.sh",
    )
    jobs.launch(*LOCAL, file, check=False)
    before = jobs.row()
    (cli.cwd / "code/go.sh").write_text('echo "$B $(cat ~/data) ${#TOKEN}" >out')
    (cli.cwd / "data").write_text("edited")
    changes = ("--workdir", "code", "--env", "B=16", "--secret", "TOKEN=s3cret-value")

    half = rerun(cli, 1, "-y", "--env", "OUT=other", check=False)
    shown = rerun(cli, 1, "--dryrun", *changes).stdout
    unasked = rerun(cli, 1, *changes, check=False)
    assert half.exit_code == 2 and "OUT was filled into `results`" in said(half)
    assert "B: 64 -> 16" in shown and "Code: files." in shown and "s3cret" not in shown
    assert unasked.exit_code == 2 and jobs.row() == before

    rerun(cli, 1, "-y", *changes)

    assert (cli.cwd / "runs/out").read_text() == "16 as submitted 12\n"
    after = jobs.row()
    assert (after["task_id"], after["submitted"]) == (before["task_id"], before["submitted"])
    assert after["code"] != before["code"] and after["code"] in shown
    assert "add --from 1" in said(rerun(cli, 1, "-y", "--env", "B=8", check=False))
    jobs.until_over()
    assert not list(cli.state.glob("snapshots/*"))
    for stored in cli.state.glob("state.db*"):
        assert b"s3cret-value" not in stored.read_bytes()


@slow
def test_one_trials_change_reaches_no_other_trial(cli, jobs, task_file, tmp_path):
    (cli.cwd / "code").mkdir()
    (cli.cwd / "code/version").write_text("old")
    run = f"""
        [ $LR != 4 ] || until [ -e {tmp_path}/go ]; do sleep .1; done
        echo "$LR $B $(cat version)" >out; [ -e {tmp_path}/mended ]
    """
    file = task_file(
        name="grid", workdir="code", envs={"B": "64"}, run=run, results={"out": "runs"}
    )
    started = jobs.launch("-d", *LOCAL, file, "--sweep", "LR=1,2,3,4", "--max-parallel", 1)
    assert started.stdout == "1\n2\n3\n4\n"
    jobs.until("FAILED", 3)
    (cli.cwd / "code/version").write_text("new")
    (tmp_path / "mended").touch()

    first = rerun(cli, 1, "-y", "--env", "B=16", "--workdir", "code")
    second = rerun(cli, 2, "-y", "-d", "--env", "LR=0.5")
    (tmp_path / "go").touch()
    assert rerun(cli, "grid", "-y", "-d").stdout == "3\n"
    cli.run("jobs", "wait", started.stdout)

    assert "machines of their own" in said(first) and second.stdout == "2\n"
    made = [(cli.cwd / f"runs/job-{n}/out").read_text() for n in (1, 2, 3, 4)]
    assert made == ["1 16 new\n", "0.5 64 old\n", "3 64 old\n", "4 64 old\n"]
    rows = cli.run("jobs", "queue", "grid", "-o", "json").json
    assert [row["values"] for row in rows[:3]] == [
        {"LR": "1", "B": "16"},
        {"LR": "0.5"},
        {"LR": "3"},
    ]
    assert {row["sweep"] for row in rows} == {1}
    assert "4 SUCCEEDED" in "".join(
        vars(cli.run("jobs", "queue", "grid"))[k] for k in ("stdout", "stderr")
    )
    jobs.until_over()
    assert not list(cli.state.glob("snapshots/*"))


@slow
def test_dearer_machines_are_planned_and_asked_for_again(cli, jobs, pods):
    jobs.launch(*L4, "test $SKYPILOT_NUM_GPUS_PER_NODE = 2", check=False)

    declined = rerun(cli, 1, "--gpus", "L4:2", input="\n", check=False)
    impossible = rerun(cli, 1, "-y", "--gpus", "L4:999", check=False)

    assert "gpus: L4:1 -> L4:2" in said(declined) and "may cost more? [y/N]" in said(declined)
    assert "/h" in declined.stderr and impossible.exit_code and rented(pods) == 1
    rerun(cli, 1, "--gpus", "L4:2", input="y\n")
    jobs.until_over()


@slow
def test_a_pipeline_that_succeeded_starts_again_at_a_stage(cli, jobs):
    (cli.cwd / "code").mkdir()
    (cli.cwd / "code/version").write_text("old")
    (cli.cwd / "chain.yaml").write_text(
        "name: chain\nworkdir: code\n---\nname: train\nrun: echo trained; cp version model\n"
        "results: {model: runs}\n---\nname: score\nrun: echo scored $(cat model version)\n"
    )
    jobs.launch(*LOCAL, "chain.yaml")
    jobs.until_over()
    (cli.cwd / "code/version").write_text("new")

    unknown = rerun(cli, 1, "-y", "--from", "eval", check=False)
    lacking = rerun(cli, 1, "-y", "--from", "score", check=False)
    again = rerun(cli, "chain", "-y", "--from", 2, "--workdir", "code")

    assert "1 (train), 2 (score)" in said(unknown) and "--workdir" in said(lacking)
    assert "from task 2 (score)" in said(again)
    assert jobs.log().count("trained") == 1 and "scored oldnew" in jobs.log()


@slow
def test_checkpoints_are_kept_unless_fresh(cli, jobs, task_file):
    run = 'mkdir -p ckpt; printf x >>ckpt/steps; echo "has $(cat ckpt/steps)."; exit 3'
    jobs.launch(*LOCAL, task_file(checkpoints="ckpt", run=run), check=False)

    kept = rerun(cli, 1, "-y", "--env", "A=1", check=False)
    assert "Checkpoints are kept" in said(kept) and "has xx." in jobs.log()
    assert "--fresh" in said(rerun(cli, 1, "-y", "--num-nodes", 2, check=False))
    fresh = rerun(cli, 1, "-y", "--fresh", check=False)

    assert "Checkpoints are not kept" in said(fresh) and jobs.log().count("has x.") == 2


@slow
def test_a_pool_job_takes_its_own_changes_and_refuses_the_pools(cli, jobs, task_file):
    (cli.cwd / "code").mkdir()
    (cli.cwd / "code/version").write_text("old")
    pool = task_file(pool={"workers": 1}, workdir="code")
    cli.run("jobs", "pool", "apply", "-p", "p", *LOCAL, pool, "-y")
    jobs.launch("--pool", "p", 'echo "ran $(cat version) $A"; test -n "$A"', check=False)

    for flags in (
        ("--workdir", "code"),
        ("--max-cost", 3),
        ("--max-wait", "1h"),
        ("--max-parallel", 2),
    ):
        assert rerun(cli, 1, "-y", *flags, check=False).exit_code == 2, flags
    (cli.cwd / "code/version").write_text("new")
    cli.run("jobs", "pool", "apply", "-p", "p", *LOCAL, pool, "-y")
    again = rerun(cli, 1, "-y", "--env", "A=1")

    assert "ran new 1" in jobs.log() and jobs.row()["code"] in again.stderr
    cli.run("jobs", "pool", "down", "-y", "p")


@slow
@full
def test_one_trials_new_secret_is_not_asked_of_the_others(cli, jobs):
    flags = ("--secret", "TOKEN=old", "--sweep", "A=1,2", "--max-parallel", 1)
    jobs.launch(*LOCAL, *flags, 'echo "${#TOKEN} long"; false', check=False)

    rerun(cli, 1, "-y", "--env", "TOKEN=newer", check=False)
    rerun(cli, 2, "-y", env={"TOKEN": "old"}, check=False)

    assert "5 long" in jobs.log(1) and jobs.log(2).count("3 long") == 2
    assert jobs.row(1)["values"] == {"A": "1"}


@slow
def test_a_new_workdir_reaches_only_the_tasks_that_had_the_same_one(cli, jobs):
    for name in ("a", "b", "c", "mended"):
        (cli.cwd / name).mkdir()
        (cli.cwd / name / "go.sh").write_text(f"echo $T runs {name}; [ {name} != b ]")
    tasks = [
        f"---\nname: {name}\nworkdir: {folder}\nenvs: {{T: {name}}}\nrun: sh go.sh\n"
        for name, folder in zip("abcd", "abcb", strict=True)
    ]
    (cli.cwd / "chain.yaml").write_text("name: chain\n" + "".join(tasks))
    jobs.launch(*LOCAL, "chain.yaml", check=False)

    earlier = rerun(cli, 1, "-y", "--workdir", "a", check=False)
    later = rerun(cli, 1, "--dryrun", "--workdir", "c", "--env", "T=d", "--num-nodes", 2).stdout
    mended = rerun(cli, 1, "-y", "--workdir", "mended")
    jobs.until_over()
    gone = rerun(cli, 1, "-y", "--from", "b", "--workdir", "mended", check=False)

    assert earlier.exit_code == 2 and "--from 1" in said(earlier)
    for line in ("/c (c)", "T: b -> d (b)", "T: c -> d (c)", "num_nodes: 1 -> 2 (b, c, d)"):
        assert line in later
    assert re.search(r"/mended \(b, d\) Code: \S+ \(b, d\) Code: \S+ \(c\)", said(mended))
    assert re.findall(r"\w runs \w+", jobs.log())[2:] == [
        "b runs mended",
        "c runs c",
        "d runs mended",
    ]
    assert gone.exit_code == 2 and "c has another workdir" in said(gone)


@slow
def test_what_jobs_have_made_is_no_part_of_the_code(cli, jobs):
    (cli.cwd / "t.yaml").write_text(
        "workdir: .\ncheckpoints: ckpt\nresults: {model: runs}\n"
        "run: mkdir -p ckpt; echo $LR | tee ckpt/w model; false\n"
    )
    jobs.launch(*LOCAL, "t.yaml", "--sweep", "LR=1,2", "--max-parallel", 1, check=False)
    code = jobs.row()["code"]
    for job in (1, 2):
        cli.run("jobs", "download", job)

    again = rerun(cli, 2, "-y", "--workdir", ".", "--env", "LR=9", check=False)

    assert f"Code: {code}" in said(again) and jobs.row(2)["code"] == code
    assert "earlier values (LR: 2 -> 9). --fresh" in said(again)
    assert "earlier values (LR: 2 -> 9)" in said(cli.run("jobs", "queue"))
    (cli.cwd / "runs/job-1/model").write_text("edited")
    assert code not in rerun(cli, 1, "--dryrun", "--workdir", ".").stdout


@pytest.mark.parametrize("flag", ["--results=out", "--sweep=A=1", "--pool=p", "--depends-on=2"])
def test_a_flag_that_only_a_launch_takes_is_refused_with_the_reason(cli, flag):
    refused = rerun(cli, 1, flag, check=False)

    assert refused.exit_code == 2 and f"A rerun takes no {flag.split('=')[0]}. " in said(refused)
