"""Puts into words what the nodes said of their disks, mounts and webhook when we connected."""

from __future__ import annotations

from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.task.spec import NOTIFY_SECRET


def troubles(nodes: Fleet) -> list[str]:
    """A clause for each, with the way out."""
    name, found = nodes.rental.name, []
    secrets = "".join(f" --secret {secret}" for secret in nodes.rental.secrets_needed)
    for agent in nodes.agents:
        found += [
            f"the disk at {path} on {agent.label} is full; `sky-ext download` and "
            f"`sky-ext exec {name} 'rm …'` still work"
            for path in agent.full_disks
        ]
        found += [
            f"on {agent.label}, {mount.problem}"
            if mount.problem
            else f"{mount.path} on {agent.label} is not being saved to {mount.url}, since the "
            f"node has restarted; `sky-ext start {name}{secrets}` resumes that"
            for mount in agent.unsaving
        ]
        if agent.lost_webhook:
            found.append(
                "the head has restarted, which lost the `notify` address; a task with `notify` "
                f"gives it again, as does `sky-ext start {name} --secret {NOTIFY_SECRET}=URL`"
            )
    return found
