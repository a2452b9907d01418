"""A site with as much of a fake cloud's interface as the scenario table and the matrix use.

Where jobs share a machine, another user has its GPU 0 at all times, so none of ours may get that.
"""

import contextlib
import os
import shutil
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.fakes import gpu
from tests.fakes.faults import Call
from tests.fakes.sites.host import H100, HOME, USER_ID, Host
from tests.fakes.sites.kubernetes import KubernetesSite
from tests.fakes.sites.kubernetes.pods import Pod, Pods
from tests.fakes.sites.site import KINDS
from tests.fakes.sites.slurm import CPUS, GPUS, SlurmSite, trackers
from tests.fakes.sites.ssh import SshSite
from tests.fakes.waiting import eventually

ROOT = f"{HOME}/.sky-ext-nodes"
TAKEN = 0
NOTICE = 30  # A site gives so many seconds at a preemption, as the fake clouds do.
HOSTS = [*(f"ssh_{kind}" for kind in KINDS), *(f"slurm_{tracker}" for tracker in trackers())]
# The first has root and no volume claim. The second has the workdir on a claim, and no root.
PODS = ["k8s_plain", "k8s_claim"]
PLACES = HOSTS + PODS


def provisioner(place):
    """Return whose place this is. That of a cloud is the cloud's own name."""
    return place.partition("_")[0]


def build(place, **options):
    """Return a site that is not yet started, as a cloud."""
    name, _, variant = place.partition("_")
    cloud = {"ssh": SshCloud, "slurm": SlurmCloud, "k8s": KubernetesCloud}[name](variant, **options)
    cloud.place = place
    return cloud


@dataclass(unsafe_hash=True)
class Node:
    id: str  # This is its folder, below ROOT.
    keeper: Host = field(compare=False)  # This host sees that folder.
    machine: Host | None = field(compare=False)  # It runs here, if it runs.

    @property
    def home(self):
        return f"{ROOT}/{self.id}"


class SiteCloud:
    calls = ()
    mounts = "~"  # A job may mount a bucket in this folder.
    keeps_disks = True  # The files of a node outlast its preemption.

    def __init__(self, site):
        self.site, self.name = site, site.provisioner
        self.one_node = self.two_nodes = {"infra": site.infra, "accelerators": "H100"}
        self.spot = {}  # With these resources, a job can be preempted with notice.
        self._lock = threading.RLock()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.site)
            self._prepare(stack)
            self._before = self.site.snapshot()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._lock:
            self._exit.close()

    def introduce(self, laptop):
        self.site.introduce(laptop)

    @property
    def nodes(self):
        """All that have a folder, with each head before its workers."""
        found = {}
        for host in self.site.entrances:
            for folder in _glob(host.on_disk(ROOT), "*/*/head", "*/*/worker*"):
                name = "/".join(folder.parts[-3:])
                runs_on = (each for each in self.workers if _runs(each, f"{ROOT}/{name}"))
                found[name] = Node(name, host, next(runs_on, None))
        return sorted(found.values(), key=lambda node: node.id.split("/")[1:])

    def node_at(self, address):
        hosts = (host for host in self.workers if host.address == address)
        return next((Node("", host, host) for host in hosts), None)

    def free_gpus(self, address):
        """Each way in which CUDA_VISIBLE_DEVICES can name one GPU that is free for us there."""
        host = self.node_at(address).machine
        free = [index for index in range(len(host.gpus.cards)) if index != TAKEN]
        return {name for index in free for name in (str(index), host.gpu_uuid(index))}

    def is_billing(self, node):
        """Whether it holds GPUs, which is what it costs here."""
        return any(_runs(host, node.home) for host in self.workers)

    def holdings(self):
        tops = {host.on_disk(ROOT) for host in self.site.entrances}
        return sorted("/".join(path.parts[-2:]) for top in tops for path in _glob(top, "*/*"))

    def traces(self, *own):
        """List what is not as it was, apart from the user's own work, whose paths begin so."""
        return [
            f"{thing} was {then or 'not there'}, and is {now or 'gone'}"
            for thing, (then, now) in self.site.changes(self._before).items()
            if not thing.partition(" file ")[2].startswith(own)
        ]

    def stop_node(self, node):
        """Reboot its machine, which ends all that ran there."""
        with self._lock:
            for host in [host for host in self.workers if _runs(host, node.home)]:
                self._reboot(host)

    restart_node = stop_node

    def preempt(self, node):
        self.stop_node(node)

    def delete_node(self, node):
        """Its folder goes too, as when a scratch disk is purged."""
        self.stop_node(node)
        folder = node.keeper.path(node.home)
        shutil.rmtree(folder, ignore_errors=True)
        for parent in folder.parents[:3]:
            with contextlib.suppress(OSError):
                parent.rmdir()

    def _prepare(self, stack):
        for host in self.workers:
            host.daemons = f"echo 30000 90 >{gpu.USE}/{TAKEN}\n{host.daemons}"
            host.occupy(TAKEN, utilization=90, listed=False)

    def _reboot(self, host):
        host.reboot()


class SshCloud(SiteCloud):
    def __init__(self, kind, **options):
        gpus = replace(H100, count=4)
        super().__init__(SshSite(kind, hosts=2, gpus=gpus, persistent=True, **options))
        self.workers = self.site.hosts


class SlurmCloud(SiteCloud):
    def __init__(self, tracker, **options):
        # The stricter tracking comes with the stricter login node.
        kinds = ("second_factor", "no_forwarding") if tracker == "cgroup" else ()
        options["partitions"] = {"scavenge": f"MaxTime=1-0 PriorityTier=1 GraceTime={NOTICE}"}
        super().__init__(SlurmSite(*kinds, tracker=tracker, persistent=True, **options))
        self.workers = self.site.nodes
        self.spot = {"infra": f"{self.site.infra}/scavenge"}

    def holdings(self):
        return super().holdings() + [f"Slurm's job {job.id}" for job in self.site.jobs()]

    def preempt(self, node, notice=0):
        """With notice, the other user claims the rest of its machine, and then leaves again."""
        if not notice:
            return self.stop_node(node)
        if not (victims := {job.id for job in self.site.jobs()}):
            return None  # Its allocation has ended with another of its nodes.
        rest = f"--gres=gpu:{GPUS.count - 1}", f"--cpus-per-task={CPUS - 1}"
        claim = self.site.submit(*rest, f"--nodelist={node.machine.hostname}", wait=False)
        eventually(lambda: not victims <= {job.id for job in self.site.jobs()}, 120, self.site.log)
        return self.site.cancel(claim)

    def _prepare(self, stack):
        super()._prepare(stack)
        for job in [self._take_gpu(host) for host in self.workers]:
            self._until_running(job)

    def _reboot(self, host):
        """The administrator marks it as down, which Slurm would do by itself after minutes."""
        host.switch_off()
        self.site.admin(f"scontrol update nodename={host.hostname} state=down reason=reboot")
        job = self._take_gpu(host)
        self.site.admin(f"scontrol update jobid={job} priority={2**32 - 16}")
        host.switch_on()
        self.site.admin(f"scontrol update nodename={host.hostname} state=resume", check=False)
        self._until_running(job)

    def _take_gpu(self, host):
        where = f"--nodelist={host.hostname}"
        return self.site.submit("--gres=gpu:1", "--no-requeue", "--time=120", where, wait=False)

    def _until_running(self, job):
        eventually(lambda: self.site.state(job) == "RUNNING", explain=self.site.log)


@dataclass(unsafe_hash=True)
class PodNode:
    id: str  # This is the name of its pod, and of its folder on the claim.
    machine: Pod | None = field(compare=False)


class KubernetesCloud(SiteCloud):
    """A node is a pod that has not ended, or the folder that one has left on the claim."""

    def __init__(self, variant, files=(), **options):
        self.keeps_disks = variant == "claim"
        self.mounts = "/var/tmp" if self.keeps_disks else "/mnt"
        site = KubernetesSite(restricted=self.keeps_disks, pod_files=dict(files), **options)
        super().__init__(site)
        self.workers = site.nodes

    def introduce(self, laptop):
        claim = {"workdir_claim": "work"} if self.keeps_disks else {}
        self.site.introduce(laptop, notice=f"{NOTICE}s", **claim)

    @property
    def calls(self):
        return [
            Call("create pod", "create" if _is_node(e["metadata"]["name"]) else "other", request=e)
            for e in self._pods.created
        ]

    @property
    def nodes(self):
        pods = {pod.name: pod for pod in self._live() if _is_node(pod.name)}
        names = {*pods, *(folder.name for folder in self._on_claim(".sky-ext/*"))}
        return [PodNode(name, pods.get(name)) for name in sorted(names)]

    def node_at(self, address):
        return (pod := self._pods.at(address)) and PodNode(pod.name, pod)

    def free_gpus(self, address):
        """A pod sees only the GPUs that it was granted, so with one, "all" is that one too."""
        return {"0", "all"} if self._pods.at(address).gpu_count == 1 else set()

    def is_billing(self, node):
        return any(pod.host and pod.gpu_count for pod in self._live(node))

    def halts(self, node):
        """How often its pod has said that it is ending itself, which it may be unable to do."""
        return self.site.admin("logs", node.id, check=False).count("sky-ext: halting: ")

    def holdings(self):
        objects = [each for each in self.site.objects() if each not in self._furniture]
        return objects + [f"the folder {each.name}" for each in self._on_claim(".sky-ext/*")]

    def traces(self, *own):
        left = [f"{each.name} is on the claim" for each in self._on_claim("*")]
        for host in self.workers:
            tasks = host.run("ctr -n k8s.io tasks list -q").split()
            left += [f"{host.hostname} still has the container {each}" for each in tasks]
        return super().traces(*own) + left

    def stop_node(self, node):
        """Its pod goes at once, with no grace period."""
        for pod in self._live(node):
            pod.kill()
            self._pods.force_delete(pod)

    def restart_node(self, node):
        """The kubelet starts a container again when it is killed, and keeps the pod's volumes."""
        for pod in self._live(node):
            pod.kill()

    def preempt(self, node, notice=0):
        """With notice, its pod is evicted, as when a node is drained."""
        if not notice:
            return self.stop_node(node)
        for pod in self._live(node):
            self.site.evict(pod.name)
            eventually(lambda pod=pod: not pod.running, 2 * NOTICE, self.site.log)
        return None

    def delete_node(self, node):
        self.stop_node(node)
        for folder in self._on_claim(f".sky-ext/{node.id}"):
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.parent.rmdir()

    def _prepare(self, stack):
        self._claim = self.site.claim("work") if self.keeps_disks else None
        self._furniture = self.site.objects()
        self._pods = stack.enter_context(contextlib.closing(Pods(self.site)))

    def _live(self, node=None):
        live = [pod for pod in self._pods.now() if not pod.has_ended]
        return [pod for pod in live if node is None or pod.name == node.id]

    def _on_claim(self, pattern):
        return _glob(self._claim, pattern) if self._claim else []


def _is_node(pod_name):
    """The other pods only remove a cluster's folders from the claim."""
    return not pod_name.endswith("-sweep")


def _glob(folder, *patterns):
    """Folders come and go while they are listed."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            return [path for each in patterns for path in folder.glob(each) if path.is_dir()]


def _runs(host, home):
    """Whether the node has booted on this host, and one of its processes is still there."""
    with contextlib.suppress(AssertionError, OSError):  # The host is off, or lacks the node.
        memory = host.path(os.readlink(host.path(f"{home}/.sky_ext/memory")))
        if (memory / "ready").exists() and not (memory / "offline").exists():
            return any(_works_in(process, home) for process in host.path("/proc").glob("[0-9]*"))
    return False


def _works_in(process, home):
    with contextlib.suppress(OSError):
        is_users = process.stat().st_uid == USER_ID
        return is_users and Path(os.readlink(process / "cwd")).is_relative_to(home)
    return False
