"""With `job_recovery: none`, a job whose machine is lost fails, and never runs twice."""

from collections import Counter

import pytest

from sky_ext import Task
from sky_ext.state import book as books
from sky_ext.task.spec import Recovery
from tests.managed import test_simulation as simulation
from tests.managed.world import World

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


@pytest.mark.slow
def test_it_starts_at_most_once_whatever_goes_wrong(monkeypatch):
    work, losses = World._work, []

    def counted(world, name, box):
        work(world, name, box)
        runs = (run for each in world.boxes.values() for run in each.runs.values())
        starts = Counter(run.what for run in runs if run.what and run.started)
        assert max(starts.values(), default=1) == 1, f"Some started twice: {starts}."

    def check(history):
        assert {box.state for box in history.world.boxes.values()} <= {"gone"}
        with books.reading() as book:
            losses.extend(job for job in book.jobs("1") if job.outcome.cause == "lost")

    monkeypatch.setattr(simulation, "TASK", Task(run="work", recovery=Recovery("NONE")))
    monkeypatch.setattr(World, "_work", counted)
    monkeypatch.setattr(simulation.History, "check", check)

    simulation.simulate(range(60), monkeypatch)

    assert {(job.status, job.outcome.exit_code) for job in losses} == {("FAILED", 75)}
