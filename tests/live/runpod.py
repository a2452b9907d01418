"""Probes for the assumptions in docs/clouds/runpod.md."""

import contextlib
import time

import sky_ext
from sky_ext import errors
from sky_ext.provision.boot import HALTED_MARK
from sky_ext.provision.runpod.api import PODS, Api, find_key
from sky_ext.provision.runpod.catalog import running_disk_price
from sky_ext.provision.runpod.nodes import list_pods
from tests.live import spying
from tests.live.findings import Unavailable, experiment, judged, unsettled
from tests.live.run import gpus, private_image

_CLUSTER = "An Instant Cluster has at least 16 GPUs, which is far more than this run may spend."
OUT_OF_REACH = {"cluster-template": _CLUSTER, "member-cost": _CLUSTER}
CPU_POD = {"cpus": "2+", "disk_size": 20, "down": True}
NOT_ROOT = "nginxinc/nginx-unprivileged:stable"  # Debian, with USER 101


def secrets(run):
    return [find_key().secret]


def _raw(path, **params):
    return Api().call("answer a probe", "GET", f"/v2{path}", dict, params=params)


@experiment(
    *("create-fields", "start-command", "listed-soon", "pod-cost", "workspace-size", "no-fuse"),
    *("self-stop", "log-after-stop", "self-delete"),
)
def gpu_pod(run):
    """A GPU pod runs jobs, stops itself, starts again and deletes itself."""

    def time_listing(pod_id, api, kind, body):
        began = time.monotonic()
        with contextlib.suppress(errors.CloudError):  # which must not pass for a failed create
            listed = run.until(lambda: any(pod.id == pod_id for pod in list_pods(api)), 60)
            return body, listed, time.monotonic() - began

    with spying.after(Api, "create", time_listing) as creates:
        pod = run.rent(accelerators=gpus(), cpus="2+", memory="4+", disk_size=64)
    body, listed, seconds = creates[-1]
    sent = {"minRamPerGpu", "minVcpuCountPerGpu"} <= body["gpu"].keys()
    yield judged("create-fields", sent, f"A pod booted with gpu={sorted(body['gpu'])} and cmd.")
    length = len(body["cmd"][-1])
    yield judged("start-command", length <= 4000, f"A command of {length} characters ran.")
    seen = f"It was {'listed' if listed else 'not listed'} after {seconds:.1f} s."
    yield judged("listed-soon", listed and seconds <= 6, seen)
    yield _cost(pod, body)
    size = int(pod.shell("df -Pk /workspace | awk 'NR == 2 {print $2}'")) / 2**20
    yield judged("workspace-size", 56 <= size <= 72, f"df shows {size:.0f} GB of the 64 rented.")
    yield pod.lacks_fuse("no-fuse")

    stopped, seen = pod.halts_itself(down=False)
    yield judged("self-stop", stopped, seen)
    if not stopped:
        raise Unavailable("The pod could not stop itself.")
    log = pod.console()
    seen = f"The stopped pod's log has {len(log.splitlines())} lines"
    found = HALTED_MARK in log
    yield judged("log-after-stop", found, f"{seen}, {'with' if found else 'without'} the reason.")
    pod.restart()
    yield judged("self-delete", *pod.halts_itself(down=True))


def _cost(pod, body):
    cost, quote = _raw(f"/pods/{pod.id}")["cost"], pod.offer.price
    disks = running_disk_price(body["disk"] + body["mounts"]["persistent"]["size"])
    seen = f"`cost` is {cost}; the GPU was quoted at {quote}, and the disks at {disks:.4f}."
    if min(abs(cost - quote), abs(cost - quote - disks)) > disks / 2:
        return unsettled("pod-cost", f"{seen} It matches neither sum.")
    return judged("pod-cost", cost < quote + disks / 2, seen)


@experiment("four-volumes", "volume-files", "paging")
def volumes(run):
    """A CPU pod mounts four volumes of 10 GB, and is stopped while a second one is listed."""
    choices = sky_ext.plan(run.task(**CPU_POD)).choices
    if not (zone := next(filter(None, (choice.offer.zone for choice in choices)), None)):
        raise Unavailable("No data centre reports CPU pods in stock.")
    mounts = {f"/data{number}": run.volume(zone, 10) for number in range(4)}
    pod = run.rent(cpus="2+", disk_size=10, volumes=mounts)
    count = pod.shell("grep -c ' /data[0-3] ' /proc/mounts")
    yield judged("four-volumes", count == "4", f"{count} volumes are mounted.")
    script = "cd /data1; echo a >file; ln -s file link; cat link; flock file flock -n file true"
    said = pod.shell(f"{script}; echo $?").split()
    seen = f"Reading `a` through a link, and the status of locking a locked file: {said}."
    yield judged("volume-files", said == ["a", "1"], seen)

    sky_ext.stop(pod.name)
    ours = {pod.id, run.rent(**CPU_POD).id}
    first = _raw("/pods", limit=1)
    listed = Api().listing(PODS, lambda reply: reply["id"], limit=1)
    seen = (
        f"With limit=1, a page has {len(first['pods'])} pods and the keys {sorted(first)}. "
        f"Following the cursor found {len(ours & set(listed))} of this run's 2 pods."
    )
    yield judged("paging", len(first["pods"]) == 1 and ours <= set(listed), seen)


@experiment("root-user")
def other_user(run):
    """A CPU pod runs an image whose USER is not root."""
    user = run.rent(**CPU_POD, image_id=f"docker:{NOT_ROOT}").shell("stat -c %U /proc/1")
    yield judged("root-user", user == "root", f"In {NOT_ROOT}, process 1 belongs to {user}.")


@experiment("cpu-disk")
def cpu_disks(run):
    """Three CPU pods are rented in turn, each with its largest disk."""
    sizes = {"cpu5g-2-8": 30, "cpu5m-2-16": 30, "cpu3m-2-16": 20}
    for kind, size in sizes.items():
        sky_ext.down(run.rent(instance_type=kind, disk_size=size, down=True).name)
    yield judged("cpu-disk", True, f"Each of these booted with a disk of so many GB: {sizes}.")


@experiment("community-command", "community-login")
def community(run):
    """A Community Cloud pod runs a job, from your private image if you gave one."""
    wanted = {"instance_type": "1x_RTX4090_COMMUNITY", "disk_size": 20}
    try:
        image, login = private_image()
        wanted |= {"image_id": image, "secrets": login}
    except Unavailable as error:
        yield unsettled("community-login", str(error))
    run.rent(**wanted)
    yield judged("community-command", True, "The pod ran the boot script and a job.")
    if "secrets" in wanted:
        yield judged("community-login", True, "The pod pulled the private image.")


@experiment("refused-pull")
def wrong_password(run):
    """If you gave a private image, a CPU pod is asked to pull it with a wrong password."""
    image, login = private_image()
    wrong = login | {"SKYPILOT_DOCKER_PASSWORD": "wrong-on-purpose"}
    try:
        run.rent(**CPU_POD, image_id=image, secrets=wrong)
    except errors.InvalidRequest as error:
        if "cannot pull the image" not in error.message:
            raise
        yield judged("refused-pull", True, error.message)
    else:
        raise Unavailable("The image was pulled with a wrong password, so it is not private.")


EXPERIMENTS = [gpu_pod, volumes, other_user, cpu_disks, community, wrong_password]
