"""Everyday habits on a GPU box must not switch the limits off."""

import json

import pytest

from tests.fakes.waiting import eventually
from tests.support import guards

pytestmark = pytest.mark.slow


def test_the_guard_outlives_killing_every_python_and_clearing_shared_memory(cli, runpod, guarded):
    guarded(runpod, "--max-duration", "1h")
    pod = runpod.pods[0]
    assert cli.run("exec", "work", "pkill -9 python; rm -rf /dev/shm/*; echo on").stdout == "on\n"
    cli.run("autostop", "work", "-i", "3s")

    pod.machine.run("pkill -9 -x sky-ext")

    eventually(lambda: not runpod.is_billing(pod))


def test_a_limit_holds_when_a_job_keeps_shared_memory_full(runpod, guarded):
    fill = "while :; do cat /dev/zero >> /dev/shm/leak; sleep 0.2; done"
    guarded(runpod, "--max-duration", "6s", run=fill)

    eventually(lambda: not runpod.is_billing(runpod.pods[0]))


def statuses(cli):
    return [job["status"] for job in jobs(cli)]


def jobs(cli):
    return json.loads(cli.run("queue", "work", "-o", "json").stdout)


def test_a_job_that_kills_by_pattern_reaches_none_of_the_agents(cli, runpod, guarded):
    run = "pkill -f 'python|main.py|serve|agent|rank|worker|eval'; sleep 1; echo on"
    guarded(runpod, num_nodes=2, run=run)

    assert cli.run("logs", "work").stdout.count(") on") == 2
    assert [pod.machine.boots for pod in runpod.pods] == [1, 1]


def test_a_job_that_outlives_the_agent_runs_on_is_not_idle_and_can_be_cancelled(
    cli, runpod, guarded
):
    guarded(runpod, "-i", "2s", run="while :; do echo step $((++i)); sleep .2; done")
    pod = runpod.pods[0]
    cli.run("exec", "work", "-d", "--gpus", "L4", "echo next >> /proc/1/fd/1")

    def steps():
        return int(pod.machine.run("wc -l </root/.sky_ext/jobs/1.log"))

    eventually(steps)
    pod.machine.run("pkill -9 sky-ext")

    before = steps()
    eventually(lambda: steps() > before + 40)  # time for the guard to return, and to find it idle
    assert statuses(cli) == ["RUNNING", "PENDING"]
    cli.run("cancel", "work", 1)
    eventually(lambda: not runpod.is_billing(pod))
    assert "next\n" in pod.machine.console()


def test_busy_gpus_are_not_idle_and_gpu_idle_ends_only_a_job_that_holds_still_ones(
    cli, runpod, guarded
):
    launched = guarded(runpod, "--gpu-idle", "2s", run="echo 90 >/run/gpu-utilization; sleep 1000")
    pod = runpod.pods[0]
    assert "end a job after 2s of idle GPUs" in launched.stderr
    cli.run("exec", "work", "-d", "sleep 1000")
    guards.let_it_watch(pod, 2)
    assert statuses(cli) == ["RUNNING", "RUNNING"]

    pod.machine.run("echo 0 >/run/gpu-utilization")
    eventually(lambda: statuses(cli) == ["CANCELLED", "RUNNING"])
    assert jobs(cli)[0]["cause"] == "limit"
    assert "GPUs were at 0% for 2 s" in jobs(cli)[0]["reason"]

    pod.machine.run("echo 90 >/run/gpu-utilization")  # as training in a detached tmux would
    assert "stops after 2s idle, and ends a job" in cli.run("autostop", "work", "-i", "2s").stderr
    cli.run("cancel", "work", 2)
    guards.let_it_watch(pod, 2)
    assert runpod.is_billing(pod)
    pod.machine.run("echo 0 >/run/gpu-utilization")
    eventually(lambda: not runpod.is_billing(pod))


def test_a_full_disk_keeps_the_outcome_and_can_be_started_read_and_cleared(cli, runpod, guarded):
    guarded(
        runpod, run="echo whole >result; until [ -e /go ]; do sleep .1; done; cat /dev/zero >big; :"
    )
    pod = runpod.pods[0]
    pod.machine.mounts["/workspace"].leave_free(16)
    pod.machine.run("touch /go")
    assert cli.run("logs", "work").exit_code == 0
    cli.run("autostop", "work", "-i", "1s")
    eventually(lambda: not runpod.is_billing(pod))

    assert (
        "the disk at /workspace on head is full" in cli.run("start", "-y", "work", "-i", 60).stderr
    )
    assert statuses(cli) == ["SUCCEEDED"]
    assert "is full" in cli.status(refresh=True)["work"]["reason"]
    cli.run("download", "work", "result", "result")
    assert (cli.cwd / "result").read_text() == "whole\n"
    assert cli.run("exec", "work", "ls big").stdout == "big\n"
    cli.run("exec", "work", "rm big")
    assert cli.status(refresh=True)["work"]["reason"] == ""


def test_a_workdir_made_anew_and_the_editors_and_shells_files_outlast_a_stop(cli, runpod, guarded):
    run = """
        echo old >stale; cd; rm -rf sky_workdir; git init -q sky_workdir; echo new >sky_workdir/a
        mkdir -p .vscode-server; echo b >.vscode-server/b; echo ls >>.bash_history
        git config --global user.name c
    """
    guarded(runpod, run=run)
    cli.run("logs", "work")
    anew = "cd; rm -rf .cache; mkdir .cache; echo d >.cache/d; echo made; sleep 1000"
    cli.run("exec", "work", "-d", anew)
    eventually(lambda: "made" in cli.run("logs", "work", "--no-follow").stdout)

    cli.run("stop", "-y", "work")
    cli.run("start", "-y", "work")

    read = "ls; cat a ~/.vscode-server/b ~/.bash_history ~/.cache/d; git config user.name"
    assert cli.run("exec", "work", read).stdout.split() == ["a", "new", "b", "ls", "d", "c"]


def test_a_jump_of_the_nodes_date_spends_nothing_and_is_no_idle_time(cli, runpod, guarded):
    guarded(runpod, "-i", "1h", "--max-cost", 3, "--down")
    pod = runpod.pods[0]
    # The date of a namespace cannot be set, so the agent's view of it is.
    jump = "import time as _time; _now = _time.time; _time.time = lambda: _now() + 8 * 3600"
    pod.machine.run(f"echo '{jump}' >>~/.sky_ext/agent/node.py; pkill -9 -x sky-ext")

    row = eventually(lambda: (row := cli.status(refresh=True)["work"])["limits"] and row)
    guards.let_it_watch(pod, 0)

    assert row["running_seconds"] < 600
    assert cli.run("exec", "work", "echo here").stdout == "here\n"


def test_cancelling_in_the_grace_period_saves_the_cluster(cli, runpod, guarded):
    cli.configure(grace_period=100)
    run = "trap 'echo warned' TERM; until [ -e ~/go ]; do sleep 0.1; done"
    guarded(runpod, "--max-duration", "3s", "--down", run=run)
    eventually(lambda: "warned" in cli.run("logs", "work", "--no-follow").stdout)

    cli.run("autostop", "work", "--cancel")
    cli.run("exec", "work", "touch ~/go")

    cli.run("logs", "work", 1, check=False)
    guards.wait_until_it_has_left(runpod.pods[0])
    assert cli.status(refresh=True)["work"]["status"] == "UP"
