"""One row's laptop, cloud, bucket store and witness, and what can be seen or done to them."""

import contextlib
import json
import os
import re
import threading
from pathlib import Path

from tests.fakes import linux
from tests.fakes.bucket_store import SECRET
from tests.fakes.sites.as_cloud import SiteCloud
from tests.fakes.waiting import eventually
from tests.promises.matrix import outputs
from tests.promises.matrix.outputs import BUCKET, DESTINATION

API_TOKEN = "token-5f1c9e07b3d2"
TASK_SECRETS = {"API_TOKEN": API_TOKEN, "the bucket's key": SECRET}
SECRET_FILE = "keys.env"
PATIENCE = 150


class Scene:
    def __init__(self, cli, cloud, store, witness, output):
        self.cli, self.cloud, self.store, self.witness = cli, cloud, store, witness
        self.output = output
        self.is_local = cloud.name == "local"
        self.is_site = isinstance(cloud, SiteCloud)
        self.can_stop = not self.is_site or cloud.keeps_disks
        self.resources = dict(cloud.one_node)
        self.folder = cli.cwd / DESTINATION
        self.leaks = set()
        self.tokens = {}  # Only this computer and the gateway may hold a service's tokens.
        self.cancelled = set()  # the names of the jobs that the user cancelled
        self.disturbed = False  # whether results may have had to stay on a kept disk
        self.unwritable = False
        self.ended_unseen = False  # whether the machine went off before this computer asked
        self.missed = False  # whether the moment for the mishap never came
        self.cleanup = contextlib.ExitStack()
        self.lost_machines = []
        self.controller = None  # This is the node of a rented one, which no mishap takes away.
        self._secrets = {"API_TOKEN": API_TOKEN}
        if output.needs_bucket:
            self._secrets |= store.variables["secrets"]
            store.put(BUCKET, {})
        lines = (f"{name}={value}\n" for name, value in self._secrets.items())
        (cli.cwd / SECRET_FILE).write_text("".join(lines))
        outputs.fill_workdir(output, cli.cwd)
        cli.configure(plan_timeout=120)
        witness.on_finish = self.look_for_secrets
        witness.has_ended = self.is_recorded
        # The nodes of `local` are folders here, and take no mount outside their homes.
        self.places = {"root": "/var/tmp", "mounts": "/mnt"}
        if self.is_local:
            self.places = {"root": cli.folder, "mounts": "~"}
        elif self.is_site:
            self.places["mounts"] = cloud.mounts
        else:
            self.watch_disks(cloud)

    # The user's side.

    def task(self, job):
        """Return the whole task. Each kind of work takes the keys that it needs."""
        keys = self.output.task_keys(self.places)
        ask = self.witness.shell_function
        envs = self.store.variables["envs"] if self.output.needs_bucket else {}
        return keys | {
            "name": "train",
            "resources": dict(self.resources),
            "workdir": ".",
            "envs": {"JOB": job} | envs,
            "setup": f"{ask}ask setup {job}",
            "run": ask + keys["run"],
        }

    def write(self, *documents):
        """Write a task file outside the workdir, and return the arguments that name it."""
        path = self.cli.home / f"task-{len(list(self.cli.home.glob('task-*')))}.yaml"
        path.write_text("\n---\n".join(json.dumps(each, indent=1) for each in documents))
        return path, "--secret-file", SECRET_FILE

    def run(self, *arguments, check=False, **options):
        return self.finish(self.cli.start(*arguments, **options), check)

    def finish(self, running, check=False):
        return running.wait(PATIENCE, check)

    def run_as_told(self, words):
        """Run a command that sky-ext named, in a shell that has the secrets."""
        return self.run(*words, *["-y"] * (words[0] == "start"), env=self._secrets)

    def wait(self, condition, what):
        return eventually(condition, PATIENCE, lambda: f"Waited for {what}.")

    # The destination.

    def delivered(self):
        """Return the destination's files by path. A link has no content of its own."""
        if self.output.to_bucket:
            objects = self.store.files(BUCKET).items()
            files = {key.removeprefix(f"{DESTINATION}/"): text.encode() for key, text in objects}
        else:
            files = read_folder(self.folder)
        return {
            path: data for path, data in files.items() if not re.search(r"(^|/)\.sky-ext", path)
        }

    def give_destination_a_drive(self):
        self.folder.mkdir()
        linux.mount("drive", self.folder, "tmpfs", options="size=64m")
        self.cleanup.callback(linux.unmount, self.folder)

    def fill_destination(self):
        self.unwritable = self.disturbed = True
        if self.output.to_bucket:
            self.store.refuse_writes()
            return
        with (self.folder / "filler").open("wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, _free_bytes(self.folder))

    def mend_destination(self):
        if self.unwritable:
            self.store.refuse_writes(False)
            (self.folder / "filler").unlink(missing_ok=True)
        self.unwritable = False

    # The machines.

    def billing(self):
        return [node.id for node in self.cloud.nodes if self.cloud.is_billing(node)]

    def has_halted(self):
        """Tell whether every machine has ended its bill, or has tried to if it cannot stop."""
        running = [node for node in self.cloud.nodes if self.cloud.is_billing(node)]
        return not running or (not self.can_stop and self.cloud.halts(running[0]))

    def is_recorded(self, run):
        """Tell whether the process that watched over this run has ended, or its machine has."""
        path = Path(f"/proc/{run.supervisor}/stat")
        try:
            if not self.is_local:
                node = self.cloud.node_at(run.address)
                if not (node and node.machine.running):
                    return True
                path = node.machine.path(path)
            return path.read_text().rpartition(")")[2].split()[0] == "Z"
        except OSError:
            return True

    def lose_machines(self, take_away=None):
        """Take away every machine that runs: by default without notice, in the cloud's own way."""
        self.disturbed = True
        for run in self.witness.runs:
            run.lost = run.lost or not run.finished
            run.unrecorded = run.unrecorded or not self.is_recorded(run)
        for node in list(self.cloud.nodes):
            if self.is_local:  # This happens only when this computer goes off.
                self.cloud.stop_node(node)
                self.lost_machines.append(node)
            elif node.machine and node.machine.running and node is not self.controller:
                (take_away or self.cloud.preempt)(node)
                self.lost_machines.append(node)

    def lose_outcome(self, job):
        """Where a lost machine takes its disk along, excuse what only that disk could show."""
        if not self.can_stop:
            run = self.witness.runs_of(job)[-1]
            run.lost = run.unrecorded = run.wiped = True

    def return_capacity(self):
        """Let the machines that were taken away start again when they are asked to."""
        for node in self.lost_machines:
            node.gpu_taken = False

    def watch_disks(self, cloud):
        """Search each machine's disks whenever it goes off, since they may be wiped then."""
        new_machine = cloud.new_machine

        def watched(*arguments, **keys):
            machine = new_machine(*arguments, **keys)
            stop = machine.stop

            def search_and_stop(wipe=False):
                self._search_machine(cloud, machine)
                stop(wipe)

            machine.stop = search_and_stop
            return machine

        cloud.new_machine = watched

    def look_for_secrets(self):
        here = read_folder(self.cli.state)
        self.search("this computer's", here, self.secrets)
        ours = {path: data for path, data in here.items() if re.search(r"^local/|\blogs?\b", path)}
        self.search("this computer's", ours, self.tokens)
        self.search("the destination's", self.delivered(), self.secrets | self.tokens)
        for key, text in (self.store.files(BUCKET) or {}).items():
            self.search("the bucket's", {key: text.encode()}, self.secrets | self.tokens)
        for cloud in [*self.cli.clouds, *[self.cloud] * self.is_site]:
            for call in cloud.calls[:]:
                sent = {call.name: repr(call.request).encode()}
                self.search("the call", sent, TASK_SECRETS | self.tokens)
        for cloud in self.cli.clouds:
            for node in list(cloud.nodes):
                self._search_machine(cloud, node.machine)
        for host in self.cloud.site.machines if self.is_site else ():
            self._search_machine(self.cloud, host)

    @property
    def secrets(self):
        """Return the task's secrets and the accounts' keys, by name."""
        return TASK_SECRETS | {
            name: cloud.env[name]
            for cloud in self.cli.clouds
            for name in cloud.credential_variables
            if not name.endswith("_ID")
        }

    def _search_machine(self, cloud, machine):
        secrets = self.secrets | (self.tokens if cloud is self.cloud else {})
        for disk in filter(None, machine.disks):
            self.search("a node's", read_folder(disk.path), secrets)

    def search(self, whose, files, secrets):
        for name, value in secrets.items():
            holders = (path for path, data in files.items() if value.encode() in data)
            self.leaks.update(f"{name} is in {whose} {path}" for path in holders)


class Tripwire:
    """Calls back once, when enough bytes have passed it, and lets no more through until then."""

    def __init__(self, size, is_armed, callback):
        self.tripped = threading.Event()
        self._left, self._is_armed, self._callback = size, is_armed, callback
        self._lock = threading.Lock()

    def count(self, size):
        """Return whether these bytes are the ones that tripped it."""
        with self._lock:
            if self.tripped.is_set() or not self._is_armed():
                return False
            self._left -= size
            if self._left > 0:
                return False
            self._callback()
            self.tripped.set()
            return True


def read_folder(folder):
    """Return the files below a folder that may be in use, by their relative paths."""
    files = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if path.is_symlink():
                    files[str(path.relative_to(folder))] = f"link to {path.readlink()}".encode()
                elif path.is_file():
                    files[str(path.relative_to(folder))] = path.read_bytes()
    return files


def _free_bytes(folder):
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize
