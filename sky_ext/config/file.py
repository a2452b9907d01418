"""Reads config.yaml, with the same forms as task files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sky_ext.config import Config
from sky_ext.errors import UsageError
from sky_ext.task import limits, values, yaml_file
from sky_ext.task.forms import Either, Key, ListOf, Scalar, Section, Settings, suggest
from sky_ext.task.problems import Invalid, Report
from sky_ext.task.tree import Node


def _installed() -> list[str]:
    from sky_ext.provision import registry  # slow, and many files name no cloud

    return registry.installed()


def _cloud(text: str) -> str:
    if text.lower() not in (clouds := _installed()):
        fix = suggest(text, clouds, f"List some of these, one to a line: {', '.join(clouds)}.")
        raise Invalid("is not an installed cloud", fix)
    return text.lower()


_CLOUD = Scalar(_cloud, "a cloud", "Write a list, such as [runpod, vast].")
_WAIT = values.duration(bare=1)
KEYS = {
    "owner_id": Key(values.WORD, "Marks your machines on the clouds."),
    "allowed_clouds": Key(Either(_CLOUD, ListOf(_CLOUD, "")), "The only clouds to rent from."),
    **limits.KEYS,
    "provision_timeout": Key(_WAIT, "How long a machine may take to come up."),
    "plan_timeout": Key(_WAIT, "How long a plan waits for slower clouds once one has offers."),
    "boot_guard": Key(_WAIT, "When a node that no launcher has claimed stops itself."),
    "grace_period": Key(values.duration(bare=1, zero=True), "From SIGTERM to SIGKILL at a limit."),
    "bucket_sync_interval": Key(_WAIT, "Between write-backs to a bucket."),
    "rclone_url": Key(values.URL, "Where nodes fetch rclone: a .zip or .tar.gz."),
    "rclone_sha256": Key(values.SHA256, "The checksum of that file."),
}
_MISPLACED = {
    "resources": "Write autostop, max_cost and max_duration at the top level.",
    **dict.fromkeys(("down", "idle_minutes", "wait_for"), "It belongs under `autostop`."),
}


def read(path: Path, lenient: bool = False) -> Config:
    """With `lenient`, the keys that are wrong are left out, and the others count."""
    report = Report(str(path), UsageError)
    documents = yaml_file.documents(path, report) or [Node({})]
    if len(documents) > 1:
        report.problem(documents[1].line, "A second YAML document starts.", "Remove the `---`.")
    root = documents[0]
    fields = _form(root).read(root, "", report)
    if fields and "allowed_clouds" in fields and fields.nodes["allowed_clouds"].value == []:
        fix = "Name a cloud, or remove the key to allow all."
        report.problem(fields.line_of("allowed_clouds"), "allowed_clouds allows no cloud.", fix)
    try:
        report.raise_problems()
    except UsageError as error:
        if not (lenient and fields):
            raise
        report.notice(0, f"Going on without the settings that are wrong. {error.message}")
    plain = {key: item for key, item in fields.items() if key in KEYS and key not in limits.KEYS}
    if (allowed := plain.get("allowed_clouds")) is not None:
        plain["allowed_clouds"] = (allowed,) if isinstance(allowed, str) else tuple(allowed)
    clouds: dict[str, dict[str, Any]] = {}
    for name in (name for name in fields if name not in KEYS):
        clouds.setdefault(name.lower(), {}).update(fields[name])
    return Config(**plain, limits=limits.build(fields), clouds=clouds, notices=report.notices)


def _form(root: Node) -> Section:
    """The fixed keys, and a section for each installed cloud, in any letter case."""
    others = [key for key in root.value if key not in KEYS] if isinstance(root.value, dict) else []
    clouds = _installed() if others else []
    names = [*clouds, *(key for key in others if key.lower() in clouds)]
    return Section({**KEYS, **dict.fromkeys(names, Key(Settings(), ""))}, _MISPLACED)
