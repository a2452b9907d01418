"""What goes wrong. Each mishap submits the work, strikes its last job, and follows that."""

import contextlib
import os
import signal
import threading
from unittest import mock

from sky_ext.provision.offers import Feature
from tests.clusters.lifecycle.trial import capabilities
from tests.fakes import forwarding
from tests.promises.matrix.kinds import IDLE
from tests.promises.matrix.scene import PATIENCE, Tripwire

BULKY = 1_500_000  # a file of this size is still on its way when a third of it has passed


class NeverBegan(Exception):
    """The submitting command ended before its job began."""


def submit_until(phase, scene, kind, attached=True):
    """Submit the work, and return it and the gate once its last job waits in that phase."""
    gate = scene.witness.gate(phase, kind.next_jobs()[-1])
    work = kind.submit(attached)
    if not attached and scene.finish(work.command).exit_code:
        kind.follow(work)
        raise NeverBegan
    scene.wait(lambda: gate.reached.is_set() or (attached and work.command.ended), f"the {phase}")
    if not gate.reached.is_set():
        kind.follow(work)
        raise NeverBegan
    if phase == "setup":
        scene.wait(lambda: kind.rows(work), "the job to be queued")
    else:
        earlier = work.jobs[:-1]

        def are_collected():
            rows = kind.rows(work)
            return all(rows[job]["ended"] for job in earlier if job in rows)

        scene.wait(lambda: not earlier or are_collected(), "the earlier trials")
    return work, gate


def let_it_end(scene, work, gate):
    gate.opened.set()
    run = scene.witness.runs_of(work.jobs[-1])[-1]
    scene.wait(lambda: run.finished and scene.is_recorded(run), "the job's end")


def rent_spot(scene):
    if scene.is_site:
        scene.resources |= scene.cloud.spot
    elif Feature.SPOT not in capabilities(scene.cloud.name).lacks:
        scene.resources["use_spot"] = True


def during_transfer(scene, job, callback):
    """Call back in the middle of the job's download or upload. Return the tripwire."""
    scene.witness.least_size = BULKY
    if scene.output.to_bucket:
        wire = Tripwire(BULKY // 3, lambda: scene.witness.runs_of(job), callback)
        scene.store.refuse = lambda request: wire.count(request.content_length or 0)
        return wire
    wire = Tripwire(
        BULKY // 3, lambda: any(run.finished for run in scene.witness.runs_of(job)), callback
    )
    cut_connections(scene, wire.count)
    return wire


def cut_connections(scene, should_cut):
    """Show the size of all that passes the nodes' published ports to a judge, who may hang up."""
    scene.cleanup.enter_context(mock.patch.object(forwarding, "should_cut", should_cut))


@contextlib.contextmanager
def asleep_at_the_end(scene, kind, prepare=lambda: None):
    """Let the last job end while this computer hears nothing, and wake up after the block."""
    asleep = threading.Event()
    cut_connections(scene, lambda _: asleep.is_set())
    rent_spot(scene)
    work, gate = submit_until("run", scene, kind, attached=False)
    prepare()
    controller = scene.wait(scene.cli.controller, "the controller")
    os.kill(controller, signal.SIGSTOP)
    asleep.set()
    scene.disturbed = scene.ended_unseen = True
    let_it_end(scene, work, gate)
    yield
    asleep.clear()
    os.kill(controller, signal.SIGCONT)
    kind.follow(work)


def none(scene, kind):
    kind.follow(kind.submit())


def twice(scene, kind):
    kind.follow(kind.submit())
    kind.follow(kind.submit())


def _lose_in(phase, scene, kind):
    rent_spot(scene)
    work, gate = submit_until(phase, scene, kind)
    scene.lose_machines()
    gate.opened.set()
    kind.follow(work)


def loss_in_setup(scene, kind):
    _lose_in("setup", scene, kind)


def loss_in_run(scene, kind):
    _lose_in("run", scene, kind)


def loss_after_end(scene, kind):
    """The machine goes after the job has ended, and before this computer has heard of that."""
    with asleep_at_the_end(scene, kind):
        scene.lose_machines()
        scene.lose_outcome(kind.submissions[-1].jobs[-1])
        scene.return_capacity()


def loss_in_transfer(scene, kind):
    rent_spot(scene)
    job = kind.next_jobs()[-1]

    def lose():
        scene.lose_machines()
        scene.lose_outcome(job)

    wire = during_transfer(scene, job, lose)
    work, gate = submit_until("run", scene, kind)
    gate.opened.set()
    scene.wait(lambda: wire.tripped.is_set() or work.command.ended, "the transfer")
    scene.return_capacity()
    kind.follow(work)
    scene.missed = not wire.tripped.is_set()


def killed_controller(scene, kind):
    """It is killed while the job runs, and its successor in the middle of a download."""
    downloads = not (scene.is_local or scene.output.to_bucket)
    if downloads:
        job = kind.next_jobs()[-1]
        wire = during_transfer(scene, job, scene.cli.kill_controller)
    work, gate = submit_until("run", scene, kind, attached=False)
    scene.cli.kill_controller()
    let_it_end(scene, work, gate)
    if downloads:
        scene.run("status")  # any command starts it again
        scene.missed = not wire.tripped.wait(PATIENCE / 3)
    kind.follow(work)


def sleeping_controller(scene, kind):
    """This computer sleeps until the job has ended and its machine has ended its own bill."""
    scene.cli.configure(results_wait="1s")
    scene.resources["autostop"] = IDLE
    with asleep_at_the_end(scene, kind, kind.leave_alone):
        if scene.can_stop or not kind.recovers:
            scene.wait(scene.has_halted, "the machine to end its bill")
        else:  # A managed machine never deletes itself, so the plan must say that it stays.
            said = scene.cli.printed()
            assert "no idle limit applies" in said and "stop after" not in said, said


def full_destination(scene, kind):
    """The drive fills, or the bucket begins to refuse writes, once the last job has begun."""
    scene.cli.configure(results_wait="1s")
    if not scene.output.to_bucket:
        scene.give_destination_a_drive()
    work, gate = submit_until("start", scene, kind)
    scene.fill_destination()
    gate.opened.set()
    kind.follow(work)


def cancel(scene, kind):
    """One job succeeds, and the next is cancelled when it has written its files."""
    if kind.jobs_each == 1:
        kind.follow(kind.submit())
    work, _ = submit_until("run", scene, kind)
    scene.cancelled.add(work.jobs[-1])
    kind.cancel(work)
    kind.follow(work)


LOSSES = [loss_in_setup, loss_in_run, loss_after_end, loss_in_transfer]
MISHAPS = [none, twice, *LOSSES, killed_controller, sleeping_controller, full_destination, cancel]
