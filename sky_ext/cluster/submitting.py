"""Gets a task's files onto the nodes, and hands its scripts to the head as a job."""

from __future__ import annotations

import hashlib
import json
import os
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

from sky_ext import errors, parallel
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config
from sky_ext.events import JobSubmitted, Notice, Report, Step
from sky_ext.remote import transfer
from sky_ext.state import database
from sky_ext.state.records import Record
from sky_ext.task.model import Bucket, GitSource, Task

SetupRule = Literal["if-changed", "always", "never"]

WORKDIR = "~/sky_workdir"
_REGISTRY_PASSWORD = "SKYPILOT_DOCKER_PASSWORD"
_LARGEST_SETUP_INPUT = 1 << 20
# The address goes through the environment, since it may hold a token.
_CLONE = """
set -e
git init -q .
export GIT_TERMINAL_PROMPT=0 GIT_CONFIG_COUNT=2
export GIT_CONFIG_KEY_0=remote.sky-ext.url GIT_CONFIG_VALUE_0="$URL"
export GIT_CONFIG_KEY_1=credential.helper
export GIT_CONFIG_VALUE_1='!f() { echo username=x-access-token; echo "password=$GIT_TOKEN"; }; f'
if git fetch -q --depth 1 -- sky-ext "$REF"; then commit=FETCH_HEAD; else
  git fetch -q -- sky-ext '+refs/heads/*:refs/remotes/origin/*'
  commit=$(git rev-parse --verify --end-of-options "$REF^{commit}")
fi
git checkout -q --detach "$commit"
[ ! -e .gitmodules ] || git submodule -q update --init --recursive
"""


def uploads(task: Task, mounts: bool = True) -> list[transfer.Upload]:
    """Reads the local folders, so a path that cannot be read fails before anything is rented."""
    pairs = {WORKDIR: task.workdir} if isinstance(task.workdir, Path) else {}
    pairs.update(task.file_mounts if mounts else {})
    return [transfer.Upload.of(source, destination) for destination, source in pairs.items()]


def send_files(nodes: Fleet, task: Task, config: Config, report: Report, mounts: bool) -> None:
    if isinstance(source := task.workdir, GitSource):
        report(Step("Fetching the workdir from git"))
        token = task.secrets.get("GIT_TOKEN", task.envs.get("GIT_TOKEN", ""))
        env = {"URL": source.url, "REF": source.ref or "HEAD", "GIT_TOKEN": token}
        timeout = config.provision_timeout
        parallel.map_all(lambda agent: agent.run("git", _CLONE, env, timeout), nodes.agents)
    for upload in uploads(task, mounts):
        transfer.sync(nodes.agents, upload, report)
    if mounts and task.buckets:
        from sky_ext.cluster import buckets

        buckets.attach(nodes, task, config, report)


def remember(record: Record, task: Task) -> None:
    """Keep what `start` must repeat. Of secrets, only the names."""
    if not (task.setup or task.file_mounts or task.buckets):
        return
    buckets = [{**asdict(bucket), "uploads": []} for bucket in task.buckets]
    record.preparation = {
        "setup": task.setup,
        "key": _setup_key(task),
        "envs": {key: value for key, value in task.envs.items() if key != _REGISTRY_PASSWORD},
        "secrets": [key for key in task.secrets if not key.startswith("SKYPILOT_DOCKER_")],
        "file_mounts": {path: str(source.absolute()) for path, source in task.file_mounts.items()},
        "buckets": buckets,
    }
    database.save(record)


def secrets_needed(record: Record) -> list[str]:
    kept = record.preparation
    return list(kept["secrets"]) if kept.get("setup") or kept.get("buckets") else []


def recall(record: Record, secrets: dict[str, str], report: Report) -> Task:
    """The part of the latest launch that prepares the nodes."""
    if not (kept := record.preparation):
        return Task()
    if missing := [name for name in secrets_needed(record) if name not in secrets]:
        raise errors.UsageError(
            f"Secrets do not outlast a stop, and {record.name!r} needs {', '.join(missing)}.",
            f"Add --secret {missing[0]}, or skip setup and mounts with --no-setup.",
        )
    mounts = {path: Path(source) for path, source in kept["file_mounts"].items()}
    for gone in [source for source in mounts.values() if not source.exists()]:
        report(Notice(f"{gone} no longer exists here, so it is not sent again.", warning=True))
    buckets = [Bucket(**{**bucket, "uploads": ()}) for bucket in kept["buckets"]]
    secrets = {name: secrets[name] for name in kept["secrets"] if name in secrets}  # only its own
    task = Task(name="setup", setup=kept["setup"], envs=kept["envs"], secrets=secrets)
    present = {path: source for path, source in mounts.items() if source.exists()}
    return replace(task, file_mounts=present, buckets=tuple(buckets))


def submit(
    nodes: Fleet, task: Task, size: tuple[int, float], setup: SetupRule, report: Report
) -> int | None:
    """Queue a job on `size`: nodes, and GPUs per node. None if the task has nothing to run."""
    record = nodes.record
    script = None if setup == "never" else task.setup
    if not (script or task.run):
        return None
    user = os.environ.get("USER") or os.environ.get("LOGNAME") or str(os.getuid())
    place = {key: record.offer[key] or None for key in ("cloud", "region", "zone")}
    info = json.dumps({"cluster_name": record.name, **place})
    env = {**task.envs, **task.secrets, "SKYPILOT_USER": user, "SKYPILOT_CLUSTER_INFO": info}
    spec: dict[str, Any] = {
        "name": task.name,
        "user": user,
        "num_nodes": size[0],
        "gpus": size[1],
        "setup": script,
        "setup_key": record.preparation.get("key"),
        "repeat_setup": setup == "always",
        "run": task.run,
        "env": env,
        "has_secrets": bool(task.secrets),
    }
    job_id = int(nodes.head.call("submit", spec=spec))
    report(JobSubmitted(record.name, job_id))
    return job_id


def _setup_key(task: Task) -> str:
    """Changes with the script, its variables, and workdir files that it names, such as a
    requirements.txt."""
    digest = hashlib.sha256(json.dumps([task.setup, sorted(task.envs.items())]).encode())
    if isinstance(task.workdir, Path):
        for word in sorted(set(re.findall(r"[\w./-]{1,200}", task.setup or ""))):
            path = os.path.join(task.workdir, word.lstrip("/"))
            readable = os.path.isfile(path) and os.access(path, os.R_OK)
            if readable and os.path.getsize(path) < _LARGEST_SETUP_INPUT:
                digest.update(Path(path).read_bytes())
    return digest.hexdigest()
