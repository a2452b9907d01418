"""Faults that must cost neither a second machine, a second run of a job, nor the user's files."""

import contextlib
import sqlite3
import threading

import pytest

from sky_ext.provision.offers import Feature
from tests.clusters.lifecycle.trial import (
    NAME,
    assert_explains,
    every_cloud,
    every_cloud_and_pod,
    everywhere,
)
from tests.fakes import faults
from tests.fakes.waiting import eventually
from tests.support.buckets import mounted

pytestmark = pytest.mark.slow

# The head has queued the job and answered, and then this happens to the answer.
SPOIL_REPLY = """
import os
from sky_ext.remote.connection import Agent
call = Agent.call
def spoiled(self, op, *arguments, **named):
    answer = call(self, op, *arguments, **named)
    if op == "submit":
        Agent.call = call
        {}
    return answer
Agent.call = spoiled
"""
LOSE_REPLY = SPOIL_REPLY.format("self.close(); self.reply()")
DIE_BEFORE_REPLY = SPOIL_REPLY.format("os.kill(os.getpid(), 9)")
NO_MIRROR = {"/usr/bin/python3": None, "/usr/bin/apt-get": "echo E: no mirror; exit 100"}


@everywhere()
def test_a_job_runs_once_when_the_reply_to_its_submit_is_lost(trial, quick):
    launch = trial.task(run="echo launched >>runs")
    execute = ("exec", NAME, "echo executed >>runs")
    for command in (launch, execute):
        assert trial.cli.run(*command, prelude=DIE_BEFORE_REPLY, check=False).exit_code == -9
        trial.cli.run(*command)

    resent = trial.run("exec", "echo resent >>runs", prelude=LOSE_REPLY)
    assert "reconnecting" in resent.stderr
    trial.run("exec", "echo resent >>runs")  # once answered, the same command is a new job

    assert trial.run("exec", "cat runs").stdout.split() == ["launched", "executed", *["resent"] * 2]
    trial.down()


@pytest.mark.sample(2)
@every_cloud(rented=True)
def test_a_broken_mirror_costs_one_host_and_an_outage_during_the_boot_costs_none(trial):
    cloud, new_machine, made, outages = trial.cloud, trial.cloud.new_machine, [], []

    def first_has_no_mirror(*arguments, **keys):
        made.append(machine := new_machine(*arguments, **keys))
        if len(made) == 1:
            machine.files = {**machine.files, **NO_MIRROR}
        return machine

    def begin_outage():
        outages.append(cloud.inject(faults.html_502(), times=None))
        threading.Timer(4, outages[0].cancel).start()

    cloud.new_machine = first_has_no_mirror
    cloud.inject(faults.after(begin_outage), on="create", nth=2)

    launched = trial.launch()

    assert "no mirror" in launched.stderr
    assert "hello from 0" in launched.stdout
    assert outages[0].hits
    assert (len(made), [node.machine for node in cloud.nodes]) == (2, made[1:])
    trial.down()


@every_cloud(rented=True)
def test_a_newer_record_or_a_bad_listing_is_explained_and_the_record_stays(trial, quick):
    trial.launch()
    nodes = trial.node_ids()

    for path in ("$.later", "$.nodes[0].later", "$.nodes[0].login.later", "$.phase"):
        with record_with(trial, path, "LATER"):
            for verb in ("status", "down"):
                refused = trial.run(verb, check=False)
                assert_explains(refused, "made by a newer release")
                assert "aside" not in refused.stderr

    for fault in (faults.status(400), faults.status(422, "<p>No</p>")):
        rule = trial.cloud.inject(fault, on="read", times=None)
        assert_explains(trial.run("down", check=False), "not confirmed gone")
        rule.cancel()
        assert (trial.node_ids(), bool(trial.row(refresh=False))) == (nodes, True)

    # The delete works, and only the listing that would confirm it does not.
    spoil = faults.after(lambda: trial.cloud.inject(faults.status(400), on="read", times=None))
    trial.cloud.inject(spoil, on="delete")
    assert_explains(trial.run("down", check=False), "not confirmed")
    assert trial.status(refresh=False) == "DELETING"
    trial.cloud.clear_faults()
    trial.down()


@contextlib.contextmanager
def record_with(trial, path, value):
    with contextlib.closing(sqlite3.connect(trial.cli.state / "state.db")) as state:
        (before,) = state.execute("SELECT data FROM rentals").fetchone()
        with state:
            state.execute("UPDATE rentals SET data = json_set(data, ?, ?)", (path, value))
        yield
        with state:
            state.execute("UPDATE rentals SET data = ?", (before,))


def launch_with_an_autodown_that_cannot_save(trial, store):
    store.put("runs", {"last.pt": "old\n"})
    store.refuse_writes()
    trial.launch(
        check=False,
        run="echo new >~/out/last.pt",
        file_mounts={"~/out": mounted("s3://runs") | {"mode": "MOUNT_CACHED"}},
        resources={"autostop": {"idle_minutes": "1s", "down": True}},
        **store.variables,
    )
    (node,) = trial.cloud.nodes
    return node


@pytest.mark.sample(2)
@every_cloud_and_pod(having=Feature.SELF_STOP, rented=True)
@pytest.mark.usefixtures("quick", "served_rclone")
def test_after_an_autodown_that_could_not_save_only_force_deletes_the_disk(trial, store):
    node = launch_with_an_autodown_that_cannot_save(trial, store)
    eventually(lambda: not trial.billing(), 120, trial.row)

    for _ in ("before a refresh", "and after one"):
        assert_explains(trial.run("down", check=False), "(?s)not in its buckets.*--force")
        assert (trial.node_ids(), trial.status()) == ([node.id], "STOPPED")
    trial.run("down", "--force")
    trial.assert_nothing_is_left()


@pytest.mark.full
@pytest.mark.parametrize("trial", ["k8s_plain"], indirect=True)
@pytest.mark.usefixtures("served_rclone")
def test_idleness_never_deletes_unsaved_files_where_a_node_cannot_stop(trial, store):
    node = launch_with_an_autodown_that_cannot_save(trial, store)
    pod, memory = node.machine, "/root/.sky_ext/memory"
    eventually(lambda: trial.cloud.halts(node), 120)
    _, deadline, *_ = pod.run(f"cat {memory}/timer-plan").split()
    assert int(deadline) >= 10**9

    # Without Python, only the timer is left to act.
    pod.run(
        f"rm -f /usr/bin/python3* {memory}/python; kill -9 $(cut -d' ' -f1 {memory}/guard-beat)"
    )
    tries = trial.cloud.halts(node)
    eventually(lambda: trial.cloud.halts(node) >= tries + 2 or not pod.running, 120)

    assert pod.run("cat /root/out/last.pt") == "new\n"
    trial.run("down", "--force")
    trial.assert_nothing_is_left()
