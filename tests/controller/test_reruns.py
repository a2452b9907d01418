"""Reruns with changes, and dependencies, through the rented controller."""

import pytest

from tests.support.jobs import L4, LOCAL
from tests.support.rented import up

pytestmark = [pytest.mark.full, pytest.mark.timeout(900), pytest.mark.usefixtures("index")]


def test_trials_are_mended_there_and_a_dependent_joins_its_dependency(cli, jobs, pods, task_file):
    jobs.launch("-d", *LOCAL, "-n", "here", f"until [ -e {cli.cwd}/go ]; do sleep .2; done")
    up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")
    (cli.cwd / "code").mkdir()
    (cli.cwd / "code/version").write_text("old")
    (cli.cwd / "data").write_text("mounted")
    file = task_file(
        name="grid",
        workdir="code",
        file_mounts={"~/data": "data"},
        secrets={"TOKEN": "s3cret"},
        results={"out": "runs"},
        run='echo "$A $B $(cat version) $(cat ~/data) ${#TOKEN}" >out; test -n "$B"',
    )
    jobs.launch("-d", *L4, file, "--sweep", "A=1,2", "--max-parallel", 1)
    jobs.launch("-d", *L4, "--depends-on", "grid", "true")
    torn = jobs.launch(*LOCAL, "--depends-on", "grid", "true", check=False)
    follower = jobs.launch("-d", *L4, "--depends-on", "here", "true")
    assert "cannot wait for" in torn.stderr and "Recovery pauses" in follower.stderr
    (cli.cwd / "go").touch()
    cli.run("jobs", "wait", "grid", 4, 5, check=False, timeout=200)
    assert [row["status"] for row in jobs.rows()[3:]] == ["CANCELLED", "SUCCEEDED"]
    (cli.cwd / "code/version").write_text("new")

    elsewhere = cli.run("jobs", "rerun", "-y", 2, *LOCAL, check=False)
    cli.run("jobs", "rerun", "-y", 2, "--env", "B=x", "--workdir", "code", timeout=200)
    cli.run("jobs", "rerun", "-y", 3, 4, "--env", "B=y", "--gpus", "L4:2", timeout=200)

    assert "cannot reach your own machines" in " ".join(elsewhere.stderr.split())
    made = [(cli.cwd / f"runs/job-{each}/out").read_text() for each in (2, 3)]
    assert made == ["1 x new mounted 6\n", "2 y old mounted 6\n"]
    assert [row["id"] for row in cli.run("jobs", "queue", "grid", "-o", "json").json] == [2, 3]
    assert {row["status"] for row in jobs.rows()} == {"SUCCEEDED"}
    cli.run("controller", "down", "-y")
    assert pods.holdings() == []


def test_one_workdir_of_a_pipeline_is_mended_there(cli, jobs, pods):
    up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")
    for name, script in (("a", "false"), ("b", "echo b as submitted")):
        (cli.cwd / name).mkdir()
        (cli.cwd / name / "go.sh").write_text(script)
    (cli.cwd / "chain.yaml").write_text(
        "name: chain\n---\nworkdir: a\nrun: sh go.sh\n---\nworkdir: b\nrun: sh go.sh\n"
    )
    jobs.launch(*L4, "chain.yaml", check=False, timeout=200)
    (cli.cwd / "a/go.sh").write_text("echo a mended")

    cli.run("jobs", "rerun", "-y", "-d", 1, "--workdir", "a")
    cli.run("jobs", "wait", timeout=200)

    assert "a mended" in jobs.log() and "b as submitted" in jobs.log()
    cli.run("controller", "down", "-y")
