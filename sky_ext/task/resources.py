"""The keys of `resources`."""

from __future__ import annotations

from sky_ext.task import limits, managed, values
from sky_ext.task.accelerators import NO_TPUS, Accelerators
from sky_ext.task.forms import Either, Key, ListOf, MapOf, Scalar, Section, ignored, refused
from sky_ext.task.ports import Ports
from sky_ext.task.problems import Invalid

PLACE = ("cloud", "region", "zone")
# Their second part is a context or a pool, whose name may hold slashes.
_NO_ZONES = ("k8s", "kubernetes", "ssh")
_RECOVERY = Key(managed.RECOVERY, "For `jobs launch`: a strategy, or a mapping.")
_NO_PRIORITY = "Jobs run in the order of their arrival."
INTERNAL = "SkyPilot writes it for its own use."


def _cloud(text: str) -> str:
    if "/" in text:
        raise Invalid("names more than a cloud", "Use `infra` for cloud/region/zone.")
    return values.match(r"\*|[a-z][-\w]*", text)[0].lower()


def _infra(text: str) -> dict[str, str]:
    first, _, rest = text.strip("/").partition("/")
    cloud = _cloud(first.strip())
    others = [] if not rest else [rest] if cloud in _NO_ZONES else rest.split("/")
    parts = [cloud, *(values.word(part.strip()) for part in others)]
    return dict(zip(PLACE, parts + ["*"] * (len(PLACE) - len(parts)), strict=True))


def _image(text: str) -> str:
    prefix, name = values.match(r"(docker: ?)?(\S+)", text).groups()
    if name.lower() == "docker:" or name.startswith("-"):
        raise ValueError
    return ("docker:" if prefix else "") + values.word(name)


_IMAGE = Scalar(_image, "an image", "Write docker:IMAGE, with no spaces, or a cloud's image id.")
_GPUS = Key(Accelerators(), "GPUs per node: H100, H100:8, 80GB+:2, a set or an ordered list.")

KEYS = {
    "infra": Key(
        Scalar(_infra, "a place", "Write cloud, cloud/region or cloud/region/zone."),
        "cloud, cloud/region or cloud/region/zone; * stands for any.",
    ),
    "cloud": Key(Scalar(_cloud, "a cloud", "Name one cloud; for several, use any_of."), "A cloud."),
    "region": Key(values.WORD, "A region of the cloud."),
    "zone": Key(values.WORD, "A zone or data centre."),
    "accelerators": _GPUS,
    "gpus": _GPUS,
    "cpus": Key(values.CPUS, "vCPUs per node: 8, or 8+ for a minimum."),
    "memory": Key(values.MEMORY, "Memory per node, in GB: 32, or 32+ for a minimum."),
    "instance_type": Key(values.WORD, "The cloud's own name for the machine."),
    "use_spot": Key(values.BOOLEAN, "Rent machines that the cloud may take back."),
    "disk_size": Key(values.DISK, "What a job can write in its workdir: 200, 200GB or 1TB."),
    "ephemeral_storage": Key(values.DISK, "As disk_size; the larger of the two counts."),
    "disk_tier": Key(values.choice("low", "medium", "high", "ultra", "best"), "The disk's speed."),
    "image_id": Key(
        Either(_IMAGE, MapOf(_IMAGE, "")), "docker:IMAGE, a cloud's image id, or one per region."
    ),
    "min_cuda": Key(values.CUDA, "The oldest CUDA version that the driver may have: 12.4."),
    "max_hourly_cost": Key(values.DOLLARS, "Dollars an hour for the whole cluster, with disks."),
    "ports": Key(Ports(), "TCP ports to publish: 8080 or 8000-8010."),
    "labels": Key(MapOf(values.TEXT, "Write `name: value` lines."), "Tags for the machines."),
    **limits.KEYS,
    "network_tier": ignored("Nodes get the network that comes with their machine."),
    "local_disk": ignored("Use disk_size for the space that a job needs."),
    "job_recovery": _RECOVERY,
    "spot_recovery": _RECOVERY,
    "priority": ignored(_NO_PRIORITY),
    "priority_class": ignored(_NO_PRIORITY),
    "accelerator_args": refused(NO_TPUS),
    "volumes": refused("Run `sky-ext volumes create`, and use `volumes` at the top level."),
    "_docker_login_config": refused("Set SKYPILOT_DOCKER_USERNAME, _PASSWORD and _SERVER."),
    "_cluster_config_overrides": refused("Use `config` at the top level."),
    "_is_image_managed": ignored(INTERNAL),
    "_requires_fuse": ignored(INTERNAL),
    "_no_missing_accel_warnings": ignored(INTERNAL),
}

_MISPLACED = {
    **dict.fromkeys(
        ("name", "num_nodes", "workdir", "setup", "run", "envs", "secrets", "file_mounts"),
        "It belongs at the top level: remove its indentation.",
    ),
    **dict.fromkeys(("race", "race_after"), "It belongs at the top level: remove its indentation."),
    **dict.fromkeys(("down", "idle_minutes", "wait_for"), "It belongs under `autostop`."),
    **dict.fromkeys(("any_of", "ordered"), "any_of and ordered cannot be nested: make one list."),
    "disk": "Did you mean 'disk_size'?",
}
_ALTERNATIVES = ListOf(Section(KEYS, _MISPLACED), "Start each alternative with '- '.")

FORM = Section(
    {
        **KEYS,
        "any_of": Key(_ALTERNATIVES, "Alternatives; the cheapest is taken."),
        "ordered": Key(_ALTERNATIVES, "Alternatives, tried in this order."),
    },
    _MISPLACED,
)
