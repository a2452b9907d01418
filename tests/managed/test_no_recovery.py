"""With `job_recovery: none`, a job whose machine is lost fails, and never runs twice."""

import pytest

from sky_ext import Task

RUN = 'echo "began $SKYPILOT_JOB_RANK"; [ "$SKYPILOT_JOB_RANK" = 1 ] || sleep 600'


@pytest.mark.parametrize(
    "resources",
    [
        {"job_recovery": "none"},
        {"job_recovery": "None"},
        {"job_recovery": {"strategy": "NONE"}},
        {"spot_recovery": "none"},
        {"any_of": [{"job_recovery": "none", "use_spot": spot} for spot in (True, False)]},
    ],
)
def test_every_spelling_is_read(resources):
    assert Task.from_dict({"resources": resources}).recovery.runs_once


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["job", "trial", "pool job", "stage"])
def test_it_fails_when_its_machine_is_lost(cli, jobs, pods, task_file, kind):
    place = ("--infra", "runpod", "--gpus", "L4")
    words = {
        "job": (*place, RUN),
        "trial": (*place, "--num-jobs", "2", "--max-parallel", "1", RUN),
        "pool job": ("--pool", "p", RUN),
        "stage": (*place, task_file(f"run: echo first\n---\nrun: '{RUN}'\n---\nrun: echo last")),
    }[kind]
    if kind == "pool job":
        cli.run("jobs", "pool", "apply", "-p", "p", "--workers", "1", *place, "-y")
    launch = cli.start("jobs", "launch", "-y", "--job-recovery", "none", *words)
    jobs.until_logged("began 0")

    pods.delete_node(pods.nodes[0])

    assert launch.wait().exit_code == 75
    (lost, *others), log = jobs.rows(), jobs.log()
    assert (lost["status"], lost["cause"], lost["recoveries"]) == ("FAILED", "lost", 0)
    assert log.count("began 0") == 1 and "finding another" not in log and "last\n" not in log
    assert [job["status"] for job in others] == ["SUCCEEDED"] * (kind == "trial")
    cli.run("jobs", "pool", "down", "--all", "-y")
    jobs.until_over()
