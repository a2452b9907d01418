"""One run: it rents what the experiments ask for, and takes all of it down."""

import contextlib
import dataclasses
import os
import sys
import time

import sky_ext
from sky_ext import errors, events, waiting
from sky_ext.config import reader
from sky_ext.provision import kit, registry
from sky_ext.state import rentals
from tests.live.findings import Unavailable, judged, unsettled

MAX_HOURLY_COST = 2.5
MACHINE_MINUTES = 45  # then it stops or deletes itself, should this program have been killed
# The planner takes the cheapest of these that the cloud has.
CHEAP_GPUS = ["RTX3060", "RTX3090", "RTX4090", "A4000", "A5000", "T4", "L4", "A10", "L40S"]
PRIVATE_IMAGE = "SKY_EXT_LIVE_PRIVATE_IMAGE"
LOGIN = ("SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER")


def say(text):
    with contextlib.suppress(OSError):  # a closed terminal must not keep a machine alive
        print(text, file=sys.stderr, flush=True)


def progress(event):
    if isinstance(event, events.Step | events.Notice):
        say(f"  {event.text}")


def gpus(count=1):
    return dict.fromkeys(CHEAP_GPUS, count)


def private_image():
    """The image and the login that the user has lent to this run."""
    if not all(map(os.environ.get, (PRIVATE_IMAGE, *LOGIN))):
        raise Unavailable(f"It needs a private image: set {PRIVATE_IMAGE}, {', '.join(LOGIN)}.")
    return f"docker:{os.environ[PRIVATE_IMAGE]}", {name: os.environ[name] for name in LOGIN}


class Run:
    def __init__(self, cloud, patience):
        self.cloud, self.patience = cloud, patience
        self.provisioner = registry.load(cloud, reader.load())
        self.findings, self.failures, self.left = {}, [], []
        self._prefix = f"live-{os.urandom(3).hex()}"
        self._named, self._clusters, self._volumes = [], [], []

    def perform(self, experiment):
        """Whatever it does not get to stays unsettled, with the reason."""
        say(experiment.title)
        reason = "The run was cut short."
        try:
            for finding in experiment.steps(self):
                self.findings[finding.id] = finding
                say(f"  {finding.id}: {finding.verdict.value}")
        except Unavailable as error:
            reason = str(error)
        except Exception as error:  # a reply of an unforeseen shape is a result too
            reason = f"The experiment failed first: see failure {len(self.failures) + 1}, below."
            self.failures.append(f"{experiment.title} {type(error).__name__}: {error}")
        finally:
            for id in experiment.settles:
                self.findings.setdefault(id, unsettled(id, reason))

    def task(self, secrets=None, down=False, **resources):
        """One machine at a time, whatever config.yaml says about races and limits."""
        wanted = {"infra": self.cloud, "max_hourly_cost": MAX_HOURLY_COST, **resources}
        keys = {"resources": wanted, "race": 1, "secrets": secrets or {}, "run": "echo kept >mark"}
        if volumes := wanted.pop("volumes", None):
            keys["volumes"] = volumes
        limits = sky_ext.Limits(idle_seconds=-1, max_duration=MACHINE_MINUTES * 60, down=down)
        return dataclasses.replace(sky_ext.Task.from_dict(keys), limits=limits)

    def rent(self, **wanted):
        name = self._name(self._clusters)
        result = sky_ext.launch(self.task(**wanted), name, accept_unenforced=True, report=progress)
        if result.job.exit_code != 0:
            raise RuntimeError(f"The first job ended as {result.job.status}.")
        return Machine(self, name)

    def volume(self, zone, size_gb):
        return sky_ext.create_volume(self._name(self._volumes), self.cloud, zone, size_gb).name

    def until(self, condition, seconds=None):
        """The first true value, or None once the time is up."""
        polls = waiting.poll(seconds or self.patience, longest=10)
        return next(filter(None, (condition() for _ in polls)), None)

    def take_down(self):
        """Try each thing, whatever became of the others. `left` names those not confirmed gone."""
        self.left = []
        kinds = [
            (self._clusters, sky_ext.down, errors.ClusterNotFound, "down"),
            (self._volumes, _delete_volume, (), "volumes delete"),
        ]
        for names, delete, gone, verb in kinds:
            for name in list(names):
                say(f"  Deleting {name}")
                try:
                    with contextlib.suppress(gone):
                        delete(name)
                    names.remove(name)
                except Exception as error:
                    self.left.append(f"run `sky-ext {verb} {name}` ({error})")

    @property
    def attempts(self):
        """All that was asked of the cloud, with the machines that failed."""
        return [rental for name in self._named for rental in rentals.ever_named(name)]

    def _name(self, ledger):
        """Noted before anything is rented under it."""
        self._named.append(name := f"{self._prefix}-{len(self._named) + 1}")
        ledger.append(name)
        return name


def _delete_volume(name):
    if any(volume.name == name for volume in sky_ext.list_volumes()):
        sky_ext.delete_volume(name)


class Machine:
    def __init__(self, run, name):
        self.run, self.name, self.rental = run, name, rentals.named(name)
        self.offer, self.id = self.rental.offer, self.rental.nodes[0].instance_id

    def shell(self, script):
        output = bytearray()

        def collect(event):
            if isinstance(event, events.Output):
                output.extend(event.data)

        sky_ext.exec(self.name, sky_ext.Task(run=script), report=collect)
        return output.decode(errors="replace").strip()

    def state(self):
        """By the cloud's own word. None once the machine is gone."""
        query = self.run.provisioner.api.query_instances
        status = query(self.rental.name_on_cloud, self.rental.provider_config).get(self.id)
        return status and status.state

    def console(self):
        return self.run.provisioner.optional.read_console(self.id, self.rental.provider_config)

    def halts_itself(self, down):
        """Set an idle time of a second, and wait. Returns whether it did so, and what was seen."""
        try:
            sky_ext.autostop(self.name, sky_ext.Limits(idle_seconds=1, wait_for="jobs", down=down))
        except errors.Unsupported as error:
            raise Unavailable(error.message) from error
        began = time.monotonic()
        self.run.until(lambda: self.state() in (None, *kit.AT_REST), self.run.patience + 300)
        state, seconds = self.state(), time.monotonic() - began
        told = f"{seconds:.0f} s after it was told to {'delete' if down else 'stop'} itself"
        done = state is None if down else state in kit.AT_REST
        return done, f"{told}, it was {state.value if state else 'gone'}."

    def restart(self):
        """Stop it if it runs, and start it with no idle time. Its workdir must have lasted."""
        sky_ext.stop(self.name, report=progress)
        sky_ext.start(self.name, limits=sky_ext.Limits(idle_seconds=-1), report=progress)
        if (mark := self.shell("cat mark")) != "kept":
            raise RuntimeError(f"A file in the workdir did not survive a stop: {mark}")

    def lacks_fuse(self, id):
        said = self.shell("ls /dev/fuse 2>&1 >/dev/null && (: </dev/fuse) 2>&1 && echo opened")
        return judged(id, said != "opened", f"/dev/fuse: {said.rpartition(': ')[2]}.")
