"""Everyday habits on a GPU box must not switch the limits off."""

import time

from tests.fakes.waiting import eventually


def test_the_guard_outlives_killing_every_python_and_clearing_shared_memory(cli, runpod, guarded):
    guarded(runpod, "--max-duration", "1h")
    pod = runpod.pods[0]
    assert cli.run("exec", "work", "pkill -9 python; rm -rf /dev/shm/*; echo on").stdout == "on\n"
    cli.run("autostop", "work", "-i", "3s")

    pod.machine.run("pkill -9 -f 'pytho[n]'")

    eventually(lambda: not runpod.is_billing(pod))


def test_a_limit_holds_when_a_job_keeps_shared_memory_full(runpod, guarded):
    fill = "while :; do cat /dev/zero >> /dev/shm/leak; sleep 0.2; done"
    guarded(runpod, "--max-duration", "6s", run=fill)

    eventually(lambda: not runpod.is_billing(runpod.pods[0]))


def test_a_killed_supervisor_holds_up_neither_the_queue_nor_autostop(cli, runpod, guarded):
    guarded(runpod, "-i", "2s", run="sleep 1000")
    pod = runpod.pods[0]
    cli.run("exec", "work", "-d", "--gpus", "L4", "echo next >> /proc/1/fd/1")

    pod.machine.run("pkill -9 sky-ext")

    eventually(lambda: not runpod.is_billing(pod))
    assert "next\n" in pod.machine.console()


def test_cancelling_in_the_grace_period_saves_the_cluster(cli, runpod, guarded):
    cli.configure(grace_period=100)
    run = "trap 'echo warned' TERM; until [ -e ~/go ]; do sleep 0.1; done"
    guarded(runpod, "--max-duration", "3s", "--down", run=run)
    eventually(lambda: "warned" in cli.run("logs", "work", "--no-follow").stdout)

    cli.run("autostop", "work", "--cancel")
    cli.run("exec", "work", "touch ~/go")

    cli.run("logs", "work", 1, check=False)
    time.sleep(2)
    assert cli.status(refresh=True)["work"]["status"] == "UP"
