"""The kinds of service: how a user starts each, changes it, looks at it and ends its bill."""

import contextlib
import shutil
import time
from pathlib import Path

from tests.fakes import cloud as fakes
from tests.fakes import releases
from tests.fakes.authority import Authority
from tests.promises.matrix.kinds import without
from tests.promises.matrix.play import comes_true
from tests.promises.matrix.services.meter import Meter
from tests.promises.matrix.services.traffic import THINKING, Callers
from tests.services import driver

NAME = "web"
MIN_READY = 2  # Each update waits so many seconds, so they are few.
RUN = """set -e
run=$(ask begin "$JOB" $$)
ask gpus $run "${{CUDA_VISIBLE_DEVICES-all}}"
ask secret $run "$API_TOKEN"
exec python3 server.py {host} {port} $run {folder}
"""


class Broken(Exception):
    """A promise was broken so that the row cannot go on. It has the promise and what was seen."""


class Single:
    """One replica, behind the gateway on this computer."""

    name = "single"
    least = most = 1  # These count replicas.
    nodes = 1  # Each replica has so many.
    front = None  # This is the cloud of its rented gateway.

    def __init__(self, scene):
        self.scene = scene
        self.web = driver.Service(scene.cli, NAME)
        self.callers, self.meter = Callers(self.web, scene.witness), Meter(scene)
        self.keys = {"min_ready_seconds": MIN_READY}  # They go under `service`.
        self.policy = {"min_replicas": self.least, "max_replicas": self.most}
        self.has_mount = bool(scene.output.mount)
        self.flags = []  # They are for `serve up`.
        self.seen = {}  # This has the last output of each command that only reads.
        self.replacements = 0  # The mishap gives cause to rent so many replicas anew.
        if self.least < self.most:
            self.policy |= {"target_in_flight_per_replica": 1, "upscale_delay_seconds": 1}
        if scene.cloud.name == "nebius":  # A new account has too few addresses for an update.
            scene.cloud.market.public_addresses = 16
        driver.install_caddy(scene.cli)
        shutil.copy(Path(__file__).with_name("server.py"), scene.cli.cwd)

    def task(self, version):
        scene = self.scene
        host, port = scene.witness.server_address
        task, folder = scene.task(version), (scene.output.mount or "").format(**scene.places)
        if not self.has_mount:
            task, folder = without(task, "file_mounts"), ""
        service = {"ports": driver.PORT, "readiness_probe": driver.PROBE, **self.keys}
        return task | {
            "num_nodes": self.nodes,
            "run": scene.witness.shell_function + RUN.format(host=host, port=port, folder=folder),
            "service": service | {"replica_policy": self.policy},
        }

    @contextlib.contextmanager
    def deploying(self, *arguments, succeeds=True):
        """Run a command that shows a plan, beside the block. None allows any exit code."""
        approval = self.meter.approve()
        command = self.scene.cli.start("serve", *arguments, "-y")
        try:
            yield command
            result = self.scene.finish(command)
        finally:
            approval.read(command.stdout + command.stderr)
        if succeeds not in (None, result.exit_code == 0):
            raise Broken("truth", f"`serve {arguments[0]}` exited with {result.exit_code}")

    @contextlib.contextmanager
    def starting(self, succeeds=True):
        task = self.scene.write(self.task("one"))
        with self.deploying("up", *task, "-n", NAME, *self.flags, succeeds=succeeds) as command:
            yield command
        self.web.url = self.run("status", "--endpoint").stdout.strip()
        self.web.token = self.run("token", check=True).stdout.strip()
        self.scene.tokens["the token"] = self.web.token

    def up(self):
        with self.starting():
            pass
        self.expect_serving("one")

    def updating(self, version, *flags, succeeds=True):
        task = self.scene.write(self.task(version))
        return self.deploying("update", NAME, *task, *flags, succeeds=succeeds)

    def run(self, verb, *arguments, check=False):
        return self.scene.run("serve", verb, NAME, *arguments, check=check)

    def status(self):
        """Return the service's row, or None if it is not listed."""
        rows = self.scene.cli.run("serve", "status", "-o", "json").json
        return rows[0] if rows else None

    def look_around(self):
        """Run every command that only reads, and search what each prints for secrets."""
        logs = ("serve", "logs", NAME, "--no-follow")
        for arguments in (
            ("cost-report",),
            ("status", "--refresh"),
            ("serve", "status", "-v"),
            logs,
            (*logs, "--controller"),
            (*logs, "--load-balancer"),
        ):
            self.seen[" ".join(arguments)] = self.scene.run(*arguments).output.encode()
        self.scene.search("the output of", self.seen, self.scene.secrets | self.scene.tokens)

    def close(self):
        """Do what the user must do to end the replicas' bill. Return the result, if any."""
        return self.status() and self.run("down", "-y")

    def leave(self):
        """Take down whatever else the service needed. List what is left of it."""
        return []

    def expect(self, promise, condition, otherwise, patience=None):
        """Wait for the condition, which may run commands. The row ends if it never holds."""

        def holds():
            return condition() or time.sleep(THINKING)

        if not comes_true(holds, patience):
            raise Broken(promise, otherwise())

    def expect_no_bill(self):
        """Wait until no replica bills, and return the machines that were rented by then."""
        billing = self.scene.billing
        self.expect("bill", lambda: not billing(), lambda: f"{', '.join(billing())} still bills")
        self.meter.read()
        return set(self.meter.rented)

    def expect_serving(self, version):
        """Wait until the ready replicas are all that bills, and see that this version answers."""

        def is_settled():
            row = self.status()
            whole = row and row["status"] == "READY" and not row["updating"]
            return (
                whole
                and self.least <= row["ready"] <= self.most
                and len(self.scene.billing()) == (row["ready"] + self.unstoppable(row)) * self.nodes
                and row["hourly_cost"] >= self.meter.read() - 1e-6
            )

        def seen():
            bill = f"{len(self.scene.billing())} machines bill ${self.meter.read():.2f}/h"
            return f"{bill}, and `serve status` says {self.summary()}"

        self.expect("truth", is_settled, seen)
        for method in ("POST", "GET"):
            if (answering := self.callers.call(method).version) not in (None, version):
                raise Broken("truth", f"version {answering} answers, and not version {version}")

    def unstoppable(self, row):
        """Count the replicas that must run on, since they cannot stop and have unsaved files."""
        if self.scene.can_stop or not self.scene.unwritable:
            return 0
        return sum(each["is_unsaved"] for each in row["replicas"])

    def summary(self):
        if not (row := self.status()):
            return "nothing"
        replicas = {each["id"]: each["status"] for each in row["replicas"]}
        return f"{row['status']} at ${row['hourly_cost']:.2f}/h with {replicas}"


class Pair(Single):
    name = "pair"
    least = most = 2


class Elastic(Single):
    """It grows with its callers, and shrinks to nothing once a mishap shortens the delay."""

    name = "elastic"
    least, most = 0, 2


class Multinode(Single):
    name = "multinode"
    nodes = 2

    def __init__(self, scene):
        super().__init__(scene)
        scene.resources = dict(scene.cloud.two_nodes)


class Public(Single):
    """One replica or none, behind a rented gateway on another cloud."""

    name = "public"
    least, most = 0, 1

    def __init__(self, scene):
        super().__init__(scene)
        enter = scene.cleanup.enter_context
        self.front = enter(fakes.load("nebius" if scene.cloud.name == "azure" else "azure")())
        self.front.boot_delay = 0
        scene.cli.clouds.append(self.front)
        scene.watch_disks(self.front)
        caddy, authority = enter(releases.served("caddy")), enter(Authority())
        scene.cli.configure(**caddy.settings, **authority.settings)
        scene.run("gateway", "up", "front", "--infra", self.front.name, "-y", check=True)
        self.web.tls = authority.client()
        self.flags += ["--gateway", "front"]

    def leave(self):
        self.scene.run("gateway", "down", "front", "-y")
        return [f"{thing} is left after `gateway down`" for thing in self.front.holdings()]


KINDS = [Single, Pair, Elastic, Multinode, Public]
