"""Gets a task's workdir and file mounts onto the nodes."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from sky_ext import parallel
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config
from sky_ext.events import Report, Step
from sky_ext.remote import transfer
from sky_ext.state import rentals
from sky_ext.task.model import GitSource, Task

WORKDIR = "~/sky_workdir"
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
before=$(git rev-parse -q --verify HEAD || echo none)
git checkout -q --detach "$commit"
[ ! -e .gitmodules ] || git submodule -q update --init --recursive
echo "$before" "$(git rev-parse HEAD)"
"""


class Sent(NamedTuple):
    commit: str  # if the workdir comes from git
    changed_workdir: bool


def uploads(task: Task) -> list[transfer.Upload]:
    """Reads the local folders, so a path that cannot be read fails before anything is rented."""
    pairs = {WORKDIR: task.workdir} if isinstance(task.workdir, Path) else {}
    pairs.update(task.file_mounts)
    return [transfer.Upload.of(source, destination) for destination, source in pairs.items()]


def send(nodes: Fleet, task: Task, config: Config, report: Report) -> Sent:
    commit, changed = "", False
    if isinstance(source := task.workdir, GitSource):
        report(Step("Fetching the workdir from git"))
        token = task.secrets.get("GIT_TOKEN", task.envs.get("GIT_TOKEN", ""))
        env = {"URL": source.url, "REF": source.ref or "HEAD", "GIT_TOKEN": token}
        timeout = config.provision_timeout
        said = parallel.map_all(lambda agent: agent.run("git", _CLONE, env, timeout), nodes.agents)
        before, commit = said[0].split()[-2:]
        changed = before != commit
    for upload in uploads(task):
        moved = transfer.sync(nodes.agents, upload, report)
        changed = changed or (moved and upload.destination == WORKDIR)
    if task.workdir:
        folder = task.workdir.absolute() if isinstance(task.workdir, Path) else None
        nodes.rental = rentals.synced(nodes.rental, folder)
    return Sent(commit, changed)
