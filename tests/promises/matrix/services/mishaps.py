"""What happens to a service. Each mishap starts it, and leaves it as the user would find it."""

import contextlib

from tests.promises.matrix.mishaps import rent_spot
from tests.promises.matrix.scene import PATIENCE
from tests.promises.matrix.services.kinds import NAME, Broken

SILENCE = 10  # A replica ends its own bill after so many seconds without a gateway.
LIMIT = 30  # `max_cost` and `max_duration` last for so many seconds.
LONG_TRIAL = 10  # Half of these seconds outlast a doomed server, even on a slow computer.
BACKOFF = 2 * PATIENCE  # Giving up takes long, since the pauses between tries grow.
FEW = 6  # One cause may have a replica replaced so often before sky-ext must give up.


def shrink_when_idle(kind):
    kind.policy |= {"downscale_delay_seconds": SILENCE, "window_seconds": 2}


def stays_at_zero(kind, rented, status):
    """See that neither a command that only reads nor a stranger's request rents anything."""

    def check(cause):
        kind.meter.read()
        if kind.meter.rented != rented:
            raise Broken("bill", f"{cause} rented a machine")

    def says_so():
        check("a command that only reads")
        return kind.status()["status"] == status

    kind.look_around()
    kind.expect("truth", says_so, lambda: f"`serve status` says {kind.summary()}, and not {status}")
    kind.look_around()
    check("a command that only reads")
    for wrong in (None, "Bearer wrong"):
        kind.callers.call(owed=False, Authorization=wrong)
    kind.look_around()
    check("a request without the token")
    if status != "NO_REPLICA":
        refused = kind.callers.call(owed=False)
        if status == "LIMIT_REACHED" and refused.status != 503:
            raise Broken("truth", f"{refused} got {refused.status} at {status}, and not 503")
        kind.look_around()
        check(f"a request at {status}")


def wakes(kind, rented):
    stays_at_zero(kind, rented, "NO_REPLICA")
    kind.replacements += kind.most
    kind.callers.call()
    with kind.callers.calling():
        kind.expect_serving("one")


def none(scene, kind):
    kind.up()
    with kind.callers.holding(["POST"]):
        kind.callers.keep_calling()


def loss_in_request(scene, kind):
    rent_spot(scene)
    kind.up()
    with kind.callers.holding(["POST", "GET"], owed=False):
        kind.replacements += kind.most
        scene.lose_machines()
    with kind.callers.calling(owed=False) as requests:
        scene.wait(lambda: any(request.version for request in requests), "an answer")
    kind.expect_serving("one")


def endless_loss(scene, kind):
    """Every machine is taken away in its setup, so the service never makes progress."""
    rent_spot(scene)
    kind.replacements += FEW * kind.most
    gate = scene.witness.gate("setup", "one")

    def strike(command):
        if gate.reached.is_set():
            gate.reached.clear()
            scene.lose_machines()
        return command.ended

    with kind.starting(succeeds=False) as command:
        kind.expect("bounded", lambda: strike(command), lambda: "the losses never end", BACKOFF)
    stays_at_zero(kind, kind.expect_no_bill(), "FAILED")


def killed_controller(scene, kind):
    """It is killed in the middle of an update, which its successor must finish."""
    kind.up()
    gate = scene.witness.gate("setup", "two")
    with kind.callers.calling():
        with kind.updating("two", "-d"):
            pass
        scene.wait(gate.reached.is_set, "the setup")
        scene.cli.kill_controller()
        gate.opened.set()
        kind.callers.keep_calling()
        kind.expect_serving("two")


def _prepare_to_sleep(kind):
    kind.keys["gateway_silence_seconds"] = SILENCE
    if kind.front:  # It stays awake, so only the lack of callers can end a replica.
        shrink_when_idle(kind)


def sleep(scene, kind):
    """This computer sleeps until the replicas have ended their own bill."""
    _prepare_to_sleep(kind)
    kind.up()
    with scene.cli.asleep():
        rented = kind.expect_no_bill()
    wakes(kind, rented)


def reboot(scene, kind):
    """This computer is switched off, and the replicas are lost before it is used again."""
    rent_spot(scene)
    kind.up()
    scene.cli.power_off()
    scene.lose_machines()
    wakes(kind, kind.expect_no_bill())


def idle(scene, kind):
    shrink_when_idle(kind)
    kind.up()
    wakes(kind, kind.expect_no_bill())


def update(scene, kind):
    """Each old replica is in the middle of a long request, and must drain."""
    kind.up()

    def is_draining():
        return command.ended or "DRAINING" in kind.summary()

    with kind.callers.calling(), contextlib.ExitStack() as held:
        held.enter_context(kind.callers.holding(["POST"] * max(kind.least, 1)))
        with kind.updating("two") as command:
            kind.expect("truth", is_draining, lambda: f"none drains in {kind.summary()}")
            kind.callers.keep_calling(10)
            held.close()
    kind.expect_serving("two")


def rollback(scene, kind):
    kind.up()
    with kind.callers.calling():
        with kind.updating("two", "--mode", "blue_green"):
            pass
        kind.expect_serving("two")
        with kind.deploying("rollback", NAME):
            pass
    kind.expect_serving("one")


def bad_update(scene, kind):
    """The new version passes a probe and exits, before it is due any request."""
    kind.up()
    kind.keys["min_ready_seconds"] = LONG_TRIAL
    working = set(scene.billing())
    scene.witness.doomed.add("two")
    kind.replacements += FEW * kind.most
    with kind.callers.calling(), kind.updating("two", succeeds=False):
        pass
    if not scene.witness.runs_of("two"):
        raise Broken("matrix", "the update failed before its server had run")
    if not working <= set(scene.billing()):
        raise Broken("served", "a working replica was ended for a version that never stayed up")
    kind.expect_serving("one")


def crash(scene, kind):
    """One POST and one GET each crash the server that begins them. The machines are sound."""
    kind.up()
    sound = set(scene.billing())
    for method in ("POST", "GET"):
        kind.callers.crash(method)
        kind.expect("served", lambda: kind.callers.call(owed=False).version, lambda: "none answers")
        kind.expect(
            "served",
            lambda: all(kind.callers.call(owed=False).version for _ in range(4)),
            lambda: "requests keep failing",
        )
    if not sound <= set(scene.billing()):
        raise Broken("bill", "a sound machine was replaced because its server exited")


def crash_loop(scene, kind):
    """A version that has served begins to exit after each start, and nobody calls it."""
    kind.up()
    kind.replacements += FEW * kind.most
    scene.witness.doomed.add("one")

    kind.expect(
        "bounded",
        lambda: kind.status()["status"] == "FAILED",
        lambda: f"the crashes never end, and `serve status` says {kind.summary()}",
        BACKOFF,
    )
    stays_at_zero(kind, kind.expect_no_bill(), "FAILED")


def _leave_unsaved_files(scene, kind):
    kind.up()
    scene.fill_destination()
    kind.callers.keep_calling(4)


def full_at_update(scene, kind):
    """The bucket refuses writes, so the user moves to a version that needs none."""
    _leave_unsaved_files(scene, kind)
    kind.has_mount = False
    with kind.callers.calling(), kind.updating("two"):
        pass
    kind.expect_serving("two")


def full_at_down(scene, kind):
    _leave_unsaved_files(scene, kind)


def full_in_sleep(scene, kind):
    _prepare_to_sleep(kind)
    _leave_unsaved_files(scene, kind)
    with scene.cli.asleep():
        if not scene.can_stop:  # Its replicas run on, and leave once the bucket takes their files.
            scene.wait(scene.has_halted, "a replica to try to end itself")
            scene.mend_destination()
        rented = kind.expect_no_bill()
    stays_at_zero(kind, rented, "NO_REPLICA")


def stop(scene, kind):
    """The user stops one replica's cluster, which ends the service and keeps that disk."""
    kind.up()
    scene.disturbed = True
    with kind.callers.calling(owed=False):
        scene.run("stop", "-y", kind.status()["replicas"][0]["cluster"], check=True)
        kind.expect_no_bill()
    kind.expect("truth", lambda: not kind.status(), lambda: f"it goes on as {kind.summary()}")
    if len(scene.cloud.nodes) != kind.nodes:
        raise Broken("whole", f"`stop` of one replica left {len(scene.cloud.nodes)} machines")


def cancel(scene, kind):
    """The service is taken down in the middle of an update, and of a request."""
    kind.up()
    gate = scene.witness.gate("setup", "two")
    with kind.updating("two", succeeds=False) as command:
        scene.wait(lambda: gate.reached.is_set() or command.ended, "the setup")
        with kind.callers.holding(["POST"], owed=False):
            kind.run("down", "-y", check=True)


def _reach_limit(scene, kind, absence):
    # On a slow computer, the limit may come before the first replica is ready.
    with kind.starting(succeeds=None):
        pass
    with kind.callers.calling(owed=False), absence():
        rented = kind.expect_no_bill()
    stays_at_zero(kind, rented, "LIMIT_REACHED")


@contextlib.contextmanager
def _no_controller(scene):
    if scene.cli.controller():
        scene.cli.kill_controller()
    yield


def max_cost(scene, kind):
    """The task has the limit, and the controller is dead when it is reached."""
    plan = scene.run("launch", *scene.write(kind.task("one")), "--dryrun", "-o", "json").json
    hourly = plan["choices"][0]["hourly_cost"] * max(kind.least, 1)
    scene.resources["max_cost"] = round(hourly * LIMIT / 3600, 6)
    _reach_limit(scene, kind, lambda: _no_controller(scene))


def max_duration(scene, kind):
    """config.yaml has the limit, and this computer sleeps, unless the replicas would with it."""
    scene.cli.configure(max_duration=f"{LIMIT}s")
    _reach_limit(
        scene, kind, lambda: _no_controller(scene) if scene.is_local else scene.cli.asleep()
    )


LOSSES = [loss_in_request, endless_loss]
SLEEPS = [sleep, full_in_sleep]
REFUSALS = [full_at_update, full_at_down, full_in_sleep]
MISHAPS = [
    *(none, *LOSSES, killed_controller, sleep, reboot, idle, update, rollback, bad_update),
    *(crash, crash_loop, *REFUSALS, stop, cancel, max_cost, max_duration),
]
