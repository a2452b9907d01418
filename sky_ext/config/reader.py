"""Reads config.yaml, with the same forms as task files."""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sky_ext import codec, home, names, on_controller
from sky_ext.config import Config
from sky_ext.errors import UsageError, WrongSettings
from sky_ext.events import Notice, Report, ignore
from sky_ext.provision import registry
from sky_ext.task import mounts, parsing, policies, resources, values
from sky_ext.task.forms import (
    Either,
    Fields,
    Key,
    ListOf,
    MapOf,
    Scalar,
    Section,
    Settings,
    suggest,
)
from sky_ext.task.parsing import Invalid, Node, ProblemReport
from sky_ext.task.spec import Resources


def _cloud(text: str, otherwise: str = "") -> str:
    if names.cloud(text) not in (clouds := registry.installed()):
        usual = f"List some of these, one to a line: {', '.join(clouds)}."
        raise Invalid("is not an installed cloud", suggest(text, clouds, otherwise or usual))
    return names.cloud(text)


def _own_place(text: str) -> Resources:
    place = resources.split_infra(text)
    region, zone = (None if place[key] == "*" else place[key] for key in ("region", "zone"))
    fix = "Name a pool of hosts as ssh/NAME, and a cluster as slurm/NAME or k8s/CONTEXT."
    return Resources(_cloud(place["cloud"], fix), region, zone)


def _proxy(text: str) -> str:
    """Check that a command means the same to us and, as one line of an ssh config, to OpenSSH."""
    if not text or not text.isprintable():
        raise Invalid("is not one line of text", _PROXY_USAGE)
    if unknown := {*re.findall("%.?", text)} - {"%h", "%p", "%r", "%%"}:
        raise Invalid(f"has {min(unknown)}", "Use %h, %p and %r, or %% for a percent sign.")
    return text


_PROXY_KEY = "ssh_proxy_command"
_PROXY_USAGE = "Write a command on one line, such as `ssh -W %h:%p me@jump-host`."
_PROXY = Scalar(_proxy, "a command", _PROXY_USAGE)
_CLOUD_PROXY = Either(_PROXY, MapOf(_PROXY, "Write `REGION: COMMAND` for each region."))
_CLOUD = Scalar(_cloud, "a cloud", "Write a list, such as [runpod, vast].")
_PLACE_USAGE = "Write a list, such as [ssh/lab, slurm/lab]."
_PLACE = Scalar(_own_place, "a place", _PLACE_USAGE)
KEYS = {
    "owner_id": Key(values.WORD, "Marks your machines on the clouds."),
    "allowed_clouds": Key(Either(_CLOUD, ListOf(_CLOUD, "")), "The only clouds to rent from."),
    "use_first": Key(
        Either(_PLACE, ListOf(_PLACE, _PLACE_USAGE)), "Your own hardware, tried before renting."
    ),
    **policies.LIMIT_KEYS,
    "provision_timeout": Key(values.WAIT, "How long a machine may take to come up."),
    "pull_timeout": Key(
        values.WAIT, "How long an image pull may go on while the GPU is not billed."
    ),
    "ssh_timeout": Key(
        values.WAIT, "How long a new machine that runs may leave its SSH port silent."
    ),
    "queue_timeout": Key(values.WAIT, "How long a request may wait in a queue, such as Slurm's."),
    **policies.RACE_KEYS,
    "plan_timeout": Key(
        values.WAIT, "How long a plan waits for slower clouds once one has offers."
    ),
    "boot_guard": Key(values.WAIT, "When a node that no launcher has claimed stops itself."),
    "grace_period": Key(values.DELAY, "From SIGTERM to SIGKILL at a limit."),
    "save_timeout": Key(
        values.WAIT, "How long a node at a hard limit may save, past the grace period."
    ),
    "results_wait": Key(
        values.WAIT, "How long a node at its limit waits for results to be fetched."
    ),
    "notify": Key(mounts.NOTIFY, "A webhook that is told when a job ends or a limit fires."),
    "bucket_sync_interval": Key(values.WAIT, "Between write-backs to a bucket."),
    _PROXY_KEY: Key(_PROXY, "A command that leads to the nodes' SSH ports."),
    "rclone_url": Key(values.URL, "Where nodes fetch rclone: a .zip or .tar.gz."),
    "rclone_sha256": Key(values.SHA256, "The checksum of that file."),
    "caddy_url": Key(values.URL, "Where gateways fetch Caddy: a .zip or .tar.gz."),
    "caddy_sha256": Key(values.SHA256, "The checksum of that file."),
    "acme_url": Key(values.URL, "The ACME directory for rented gateways' certificates."),
    "acme_ca_file": Key(values.WORD, "A PEM file by which gateways trust that directory."),
}
_MISPLACED = {
    "resources": "Write autostop, max_cost, max_duration and gpu_idle at the top level.",
    **dict.fromkeys(("down", "idle_minutes", "wait_for"), "It belongs under `autostop`."),
}


def load(report: Report = ignore, lenient: bool = False) -> Config:
    """Return this home's settings. Ending a bill passes `lenient`, so that no file can block it."""
    if on_controller.is_here():
        sent = json.loads(on_controller.settings_path().read_bytes())
        return replace(codec.decode(Config, sent), lenient=lenient)
    path = home.path() / "config.yaml"
    if not os.path.exists(path):
        return Config(lenient=lenient)

    try:
        if path.is_fifo():  # Opening it would wait for ever.
            raise UsageError(f"{path} is a pipe.", "Put a plain file in its place.")
        config = read(path, lenient)
    except UsageError as error:
        if not lenient:
            raise WrongSettings(error.message, error.hint) from None
        config = Config(notices=(f"Going on with the default settings. {error.message}",))
    for notice in config.notices:
        report(Notice(notice, warning=True))
    return replace(config, lenient=lenient)


def read(path: Path, lenient: bool = False) -> Config:
    """Read a file of settings. With `lenient`, the wrong keys are left out and the others count."""
    report = ProblemReport(str(path), UsageError)
    documents = parsing.read_yaml(path, report) or [Node({})]
    if len(documents) > 1:
        report.problem(documents[1].line, "A second YAML document starts.", "Remove the `---`.")
    root = documents[0]
    fields = _form(root).read(root, "", report)
    if fields and "allowed_clouds" in fields and fields.nodes["allowed_clouds"].value == []:
        fix = "Name a cloud, or remove the key to allow all."
        report.problem(fields.line_of("allowed_clouds"), "allowed_clouds allows no cloud.", fix)
    proxies = _cloud_proxies(fields, report) if fields else {}
    try:
        report.raise_problems()
    except UsageError as error:
        if not (lenient and fields):
            raise
        report.notice(0, f"Going on without the settings that are wrong. {error.message}")
    plain = {
        key: item for key, item in fields.items() if key in KEYS and key not in policies.LIMIT_KEYS
    }
    for key in ("allowed_clouds", "use_first"):
        if (given := plain.get(key)) is not None:
            plain[key] = tuple(given) if isinstance(given, list | tuple) else (given,)
    clouds: dict[str, dict[str, Any]] = {}
    for name in (name for name in fields if name not in KEYS):
        clouds.setdefault(names.cloud(name), {}).update(fields[name])
        clouds[names.cloud(name)].pop(_PROXY_KEY, None)
    plain.update(limits=policies.build_limits(fields), clouds=clouds, cloud_proxies=proxies)
    return Config(**plain, notices=report.notices)


def _cloud_proxies(fields: Fields, report: ProblemReport) -> dict[str, Any]:
    """Read each cloud's `ssh_proxy_command`, which is ours so that it works for every plugin."""
    found = {}
    for name in (name for name in fields if name not in KEYS):
        section = fields.nodes[name].value
        if isinstance(section, dict) and (node := section.get(_PROXY_KEY)):
            value = _CLOUD_PROXY.read(node, f"{name}.{_PROXY_KEY}", report)
            if isinstance(value, dict):
                value = {region.lower(): command for region, command in value.items()}
            if value:
                found[names.cloud(name)] = value
    return found


def _form(root: Node) -> Section:
    """Return the form of the fixed keys, and of a section for each cloud in any letter case."""
    others = [key for key in root.value if key not in KEYS] if isinstance(root.value, dict) else []
    clouds = registry.installed() if others else []
    sections = [*clouds, *(key for key in others if names.cloud(key) in clouds)]
    return Section({**KEYS, **dict.fromkeys(sections, Key(Settings(), ""))}, _MISPLACED)
