"""The rough-job table: whatever a job does to its node, the bill ends in time and its files stay.

These jobs kill by name and wreck their machine, so they must never run on `local`.
"""

import contextlib
import json
from typing import NamedTuple

import pytest

from tests.fakes import cloud as fakes
from tests.fakes import images, virtual_machine
from tests.fakes.waiting import eventually
from tests.support import guards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

GRACE, SAVING, LIMIT = 30, 10, 6
BOUND = GRACE + SAVING + 90  # as in docs/cost-safety.md
JOB = """
root() {{ if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }}
trap 'warned=1' TERM
echo whole >before
touch /tmp/waiting
until [ -e /tmp/go ]; do sleep .1; done
{mischief}
until [ "$warned" ]; do sleep .2; done
echo whole >~/sky_workdir/checkpoint
"""
NO_PYTHON = "root dpkg --purge --force-depends python3 python3-minimal python3.11-minimal"
NO_AGENT = "root pkill -9 -x sky-ext"
EMPTY = "root find {} -mindepth 1 -delete"
BOTH = ("before", "checkpoint")


class Row(NamedTuple):
    mischief: str
    files: tuple[str, ...] = BOTH  # those that the job lives to write, and does not remove itself


ROWS = {
    "purges python": Row(NO_PYTHON),
    "purges python and kills the agent": Row(f"{NO_PYTHON}; {NO_AGENT}"),
    "keeps killing python": Row(
        "(trap '' TERM; while :; do root pkill -9 -f 'python|main.py'; sleep .2; done) &"
    ),
    "kills all of root's": Row("root pkill -9 -u root", ("before",)),
    "kills every shell": Row("root pkill -9 'sh$|sleep|sky'", ("before",)),
    "asks all of root's to end": Row("root pkill -u root", ("before",)),
    "kills all of its own user's": Row('pkill -9 -u "$(whoami)"', ("before",)),
    "kills by a pattern that is too wide": Row("root pkill -9 -f sh", ("before",)),
    "removes the standard library": Row("root rm -rf /usr/lib/python3*"),
    "freezes the agent": Row("root pkill -STOP -x sky-ext"),
    "kills the timer, then the agent": Row(
        f"root pkill -9 limit-timer; until pgrep limit-timer; do sleep .2; done; {NO_AGENT}"
    ),
    "empties shared memory": Row(f"{EMPTY.format('/dev/shm /tmp')}; {NO_AGENT}"),
    "empties the lasting disk": Row(
        f"{EMPTY.format('/workspace ~/.sky_ext/')}; {NO_AGENT}; "
        "until [ -d ~/sky_workdir/ ]; do sleep .2; done",
        ("checkpoint",),
    ),
    "empties the folders of run-time files": Row(f"{EMPTY.format('/run /var/tmp')}; {NO_AGENT}"),
    "empties its home": Row(
        f"cd; rm -rf ~/* ~/.[!.]*; mkdir -p sky_workdir; {NO_AGENT}", ("checkpoint",)
    ),
    "removes the agent and all that it keeps": Row(
        f"root rm -rf $(realpath ~/.sky_ext/memory ~/.sky_ext); {NO_PYTHON}; {NO_AGENT}"
    ),
    "clones its workdir anew": Row(
        "cd; rm -rf sky_workdir; git init -q sky_workdir; cd sky_workdir; echo whole >before"
    ),
    "moves a new folder onto its workdir": Row(
        "cd; mkdir new; echo whole >new/before; mv sky_workdir old; mv new sky_workdir"
    ),
    "empties its workdir through a slash": Row(
        "cd; rm -rf sky_workdir/; mkdir -p sky_workdir; echo whole >sky_workdir/before"
    ),
}
TIDYING = """
root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
sleep 2
root pkill python; root pkill -9 python3; root pkill -f python || true
ps aux | grep python | grep -v grep | awk '{print $2}' | root xargs -r kill -9
root kill -9 $(pgrep -f '[.]py')
root kill -9 $(pidof python python3)
for word in train main server worker eval torchrun ray vllm jupyter watch tail sleep nvidia-smi; do
  root pkill -9 -if $word
done
root rm -rf /dev/shm/* /tmp/* /var/tmp/* ~/.cache /workspace/*
sleep 8
echo whole >checkpoint
"""


def start_job(cli, cloud, guarded, mischief, *flags, **keys):
    cli.configure(grace_period=GRACE, save_timeout=SAVING)
    guarded(cloud, "--max-duration", "10h", *flags, run=JOB.format(mischief=mischief), **keys)
    return cloud.nodes[0]


def wait_for_the_stop(cloud, node, seconds):
    eventually(lambda: not cloud.is_billing(node), seconds, node.machine.console)


def files_left(node, names):
    """Read from the disk itself, since some of these nodes could not run an agent again."""
    node.machine.command, node.machine.on_exit = ["sleep", "600"], None
    places = "/workspace/.sky-ext/workdir /root/sky_workdir /home/*/sky_workdir"
    script = f"for each in {places}; do cd $each && cat {' '.join(names)} && break; done"

    def read():  # a VM may be off before its cloud has finished the stop, and cut the power again
        node.machine.start()
        with contextlib.suppress(AssertionError):
            return node.machine.run(script, check=False).split()

    eventually(lambda: not node.machine.running)
    return eventually(read)


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    ("name", "row"),
    [
        pytest.param(name, ROWS[title], id=f"{title}-{name}")
        for title in ROWS
        for name in fakes.names()
    ],
)
def test_a_hard_limit_fires_after_a_job_that(cli, start_fake, guarded, name, row):
    cloud = start_fake(name)
    node = start_job(cli, cloud, guarded, row.mischief)
    eventually(node.machine.path("/tmp/waiting").exists)
    ran = cli.status()["work"]["running_seconds"]

    cli.run("autostop", "work", "--max-duration", f"{ran + LIMIT:.0f}s")
    node.machine.path("/tmp/go").touch()

    wait_for_the_stop(cloud, node, LIMIT + BOUND)
    assert files_left(node, row.files) == ["whole"] * len(row.files)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", fakes.names())
def test_a_limit_holds_from_the_first_line_of_a_job(cli, start_fake, guarded, name):
    cloud = start_fake(name)
    run = 'echo whole >before; $(command -v sudo) pkill -9 -u "root,$(whoami)"'

    guarded(cloud, "--max-duration", "15s", run=run, check=False)  # it kills the connection too

    wait_for_the_stop(cloud, cloud.nodes[0], 15 + BOUND)
    assert files_left(cloud.nodes[0], ["before"]) == ["whole"]


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", fakes.names())
def test_the_usual_lines_of_tidying_up_harm_neither_the_job_nor_its_limit(
    cli, start_fake, guarded, name
):
    cloud = start_fake(name)
    size = 1 if name == "runpod" else 2  # the pods of an Instant Cluster cannot stop themselves
    guarded(cloud, "-i", "1h", num_nodes=size, run=TIDYING)
    cli.run("autostop", "work", "-i", "6s")

    assert cli.run("logs", "work").exit_code == 0

    for node in cloud.nodes:
        wait_for_the_stop(cloud, node, BOUND)
        assert files_left(node, ["checkpoint"]) == ["whole"]


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", fakes.names())
def test_a_node_whose_disks_are_full_stops_starts_and_can_be_cleared(
    cli, start_fake, guarded, name
):
    cloud = start_fake(name)
    fill = "cat /dev/zero >big; cat /dev/zero >/tmp/big; exit 0"
    node = start_job(cli, cloud, guarded, fill)
    eventually(node.machine.path("/tmp/waiting").exists)
    for disk in node.machine.disks:
        disk.leave_free(8)
    node.machine.path("/tmp/go").touch()
    assert cli.run("logs", "work").exit_code == 0
    cli.run("autostop", "work", "-i", "1s")
    wait_for_the_stop(cloud, node, BOUND)

    assert "on head is full" in cli.run("start", "-y", "work", "-i", 60).stderr

    (job,) = json.loads(cli.run("queue", "work", "-o", "json").stdout)
    assert job["status"] == "SUCCEEDED"
    cli.run("download", "work", "before", "before")
    assert (cli.cwd / "before").read_text() == "whole\n"
    cli.run("exec", "work", "rm -f big /tmp/big")
    assert cli.status(refresh=True)["work"]["reason"] == ""


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", fakes.names())
def test_training_in_tmux_is_not_idle_and_a_stalled_job_is_ended(cli, start_fake, guarded, name):
    cloud = start_fake(name)
    train = "until [ -e /tmp/go ]; do sleep .2; done; echo whole >checkpoint"
    guarded(cloud, "--gpu-idle", "2s", run="echo whole >before; sleep 1000")
    (node,) = cloud.nodes
    assert "GPUs were at 0%" in cli.run("logs", "work", check=False).stderr

    node.machine.run("echo 90 >/run/gpu-utilization")
    cli.run("exec", "work", f"tmux new -d '{train}'")
    cli.run("autostop", "work", "-i", "3s")
    guards.let_it_watch(node, 6)
    assert cloud.is_billing(node)
    node.machine.run("touch /tmp/go; echo 0 >/run/gpu-utilization")

    wait_for_the_stop(cloud, node, BOUND)
    assert files_left(node, BOTH) == ["whole"] * 2


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", fakes.names())
def test_without_python_an_idle_limit_waits_for_the_job_and_then_only_stops(
    cli, start_fake, guarded, name
):
    cloud = start_fake(name)
    mischief = f"{NO_PYTHON}; {NO_AGENT}; touch /tmp/wrecked; sleep 25; warned=1"
    node = start_job(cli, cloud, guarded, mischief, "-i", "3s", "--down")
    node.machine.path("/tmp/go").touch()
    eventually(node.machine.path("/tmp/wrecked").exists)

    row = cli.status(refresh=True)["work"]
    assert row["status"] == "STOPPED" or row["limits"] is None  # a dead guard is not "armed"

    wait_for_the_stop(cloud, node, 25 + BOUND)
    assert files_left(node, BOTH) == ["whole"] * 2


def test_the_timer_follows_a_limit_that_is_raised_or_cancelled(cli, runpod, guarded):
    pod = start_job(cli, runpod, guarded, "")
    plan = pod.machine.path("/dev/.sky-ext/timer-plan")
    before = int(plan.read_text().split()[1])

    cli.run("autostop", "work", "--max-duration", "11h")
    assert int(plan.read_text().split()[1]) - before == pytest.approx(3600, abs=5)

    cli.run("autostop", "work", "--cancel")
    eventually(lambda: not pod.machine.run("pgrep limit-timer", check=False))
    assert runpod.is_billing(pod)


def test_after_every_process_is_killed_a_pod_gets_its_guard_and_sshd_back(cli, runpod, guarded):
    pod = start_job(cli, runpod, guarded, "")
    eventually(pod.machine.path("/tmp/waiting").exists)

    pod.machine.run("kill -9 -1")

    eventually(lambda: pod.machine.run("pgrep -x sky-ext", check=False))
    eventually(lambda: cli.status(refresh=True)["work"]["limits"])
    assert cli.run("exec", "work", "cat before").stdout == "whole\n"


def test_the_timer_outlasts_a_sigterm_but_does_not_hold_up_a_shutdown(cli, nebius, guarded):
    vm = start_job(cli, nebius, guarded, "").machine
    state = "#!/bin/sh\n[ -e /run/stopping ] && echo stopping || echo running\n"
    vm.install({"/usr/local/bin/systemctl": state})
    timer = eventually(lambda: vm.run("pgrep -o limit-timer", check=False))
    vm.run("pkill limit-timer; sleep 3")
    assert vm.run("pgrep -o limit-timer") == timer

    vm.run(virtual_machine.BEGIN_SHUTDOWN, check=False)

    eventually(lambda: not vm.run("pgrep limit-timer", check=False))


def test_a_container_on_a_vm_stops_the_vm_without_python(cli, azure, guarded):
    image = {"image_id": f"docker:{images.WITH_ENV}"}
    vm = start_job(cli, azure, guarded, f"{NO_PYTHON}; {NO_AGENT}", resources=image)
    ran = cli.status()["work"]["running_seconds"]
    cli.run("autostop", "work", "--max-duration", f"{ran + LIMIT:.0f}s")

    vm.machine.run("docker exec sky-ext touch /tmp/go")

    wait_for_the_stop(azure, vm, LIMIT + BOUND)


def test_a_node_that_restarts_without_python_stops_itself(cli, vast, guarded):
    cli.configure(boot_guard=15)
    guarded(vast, "--max-duration", "10h")
    (node,) = vast.nodes
    node.machine.run("rm /usr/bin/python3*")

    vast.restart_node(node)

    wait_for_the_stop(vast, node, 15 + 60)


def test_a_cut_off_worker_only_stops_and_the_head_takes_new_limits(cli, azure, guarded):
    guarded(azure, "-i", "1h", "--down", num_nodes=2, run="echo whole >before; sleep 1000")
    head, worker = azure.nodes
    eventually(lambda: "sleep 1000" in worker.machine.run("ps -e -o args="))
    cli.run("autostop", "work", "-i", "2s", "--down")
    cli.run("exec", "work", "-d", "sleep 1000")  # on the head alone

    worker.machine.run("pkill -9 sshd")

    wait_for_the_stop(azure, worker, 180)
    assert "No answer from worker1" in cli.run("autostop", "work", "--cancel").stderr
    cli.run("cancel", "work", "--all", "-y")
    guards.wait_until_it_has_left(head)
    assert azure.is_billing(head)

    cli.run("autostop", "work", "-i", "1s", "--down")
    wait_for_the_stop(azure, head, BOUND)
    assert azure.nodes == [head, worker]
    assert files_left(worker, ["before"]) == ["whole"]
