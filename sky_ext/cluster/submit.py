"""Hands a task's scripts to the head, once, and declares its results (step 4 of a launch)."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from sky_ext import errors
from sky_ext.cluster import buckets, cloud_state, conflicts, messages, reach
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.limits import check_results_outlast
from sky_ext.config import Config
from sky_ext.errors import NodeError, TaskError
from sky_ext.events import JobSubmitted, Notice, Report
from sky_ext.planner import caveats, fit
from sky_ext.state import jobs, rentals
from sky_ext.state.jobs import Awaited, Job
from sky_ext.state.records import PendingJob, Rental
from sky_ext.task.spec import Bucket, Resources
from sky_ext.task.task import StoredTask, Task

SetupRule = Literal["if-changed", "always", "never"]
_COPIES = "~/.sky_ext/workdirs"  # This is on the disk that outlasts a stop.


def submit(
    nodes: Fleet,
    task: Task,
    size: tuple[int, float],
    setup: SetupRule,
    config: Config,
    report: Report,
    isolated: bool = False,
    fill: Callable[[str], None] | None = None,
    is_server: bool = False,
) -> Job | None:
    """Queue a job of `size`: nodes, and GPUs per node. Return None if there is nothing to run.

    With `isolated` or `fill`, the job gets its own copy of the workdir, to which `fill` adds files.
    With `is_server`, the job is started again whenever it ends.
    """
    isolated = isolated or bool(fill)
    if task.local_results:
        check_results_outlast(nodes.rental, nodes.rental.limits, config)
    if any(agent.unsaving for agent in nodes.agents):
        buckets.resume(nodes, task, config, report)
    if notify := task.notify or config.notify:
        nodes.head.call("notify", url=notify)
        nodes.head.lost_webhook = False
    for trouble in messages.node_troubles(nodes):
        report(Notice(f"{nodes.rental.name}: {trouble}.", warning=True))
    if nodes.head.lost_webhook:
        nodes.head.call("forget_notify")  # The user has been told, and may not want it back.
    spec = spec_of(nodes.rental, task, size, setup)
    if not (spec["setup"] or spec["run"]):
        return None
    spec.update(declare_results(nodes, task, config, report))
    if is_server:
        spec["server"] = True
    key = _key(nodes, [spec, isolated])
    workdir = f"{_COPIES}/{key[:8]}" if isolated else None
    if workdir:
        nodes.call_all("isolate", folder=workdir)
        if fill:
            fill(workdir)
    jobs.await_job(awaited_record(key, nodes.rental, task))
    spec.update(key=key, workdir=workdir, notify=notify, env={**task.secrets, **spec["env"]})
    try:
        answer = nodes.head.call("submit", spec=spec)
    except errors.NodeUnreachable:
        reach.again(nodes, report)
        answer = nodes.head.call("submit", spec=spec)
    nodes.rental = rentals.submitting(nodes.rental, None)
    job = Job.from_json(answer)
    report(JobSubmitted(nodes.rental.name, job.id))
    return job


def spec_of(
    rental: Rental, task: Task, size: tuple[int, float], setup: SetupRule
) -> dict[str, Any]:
    """Build the job's spec for the agent, without its secrets and results."""
    user = os.environ.get("USER") or os.environ.get("LOGNAME") or str(os.getuid())
    place = {key: getattr(rental.offer, key) or None for key in ("cloud", "region", "zone")}
    info = json.dumps({"cluster_name": rental.name, **place})
    envs = {name: value for name, value in task.envs.items() if name not in task.secrets}
    share = size[0] / rental.num_nodes * (size[1] / (rental.gpus_per_node or 1) or 1)
    return {
        "name": task.name,
        "hourly_cost": rental.running_cost * share,
        "user": user,
        "num_nodes": size[0],
        "gpus": size[1],
        "setup": None if setup == "never" else task.setup,
        "setup_key": rental.setup_key,
        "repeat_setup": setup == "always",
        "run": task.run,
        "env": {**envs, "SKYPILOT_USER": user, "SKYPILOT_CLUSTER_INFO": info},
        "given_envs": StoredTask.of(task).task.envs,
        "has_secrets": bool(task.secrets),
        "secret_names": list(task.secrets),
        "awaited": bool(rental.armed),
    }


def _key(nodes: Fleet, job: object) -> str:
    """Return the job's submit key, after storing it.

    A second run of the command gets the same key, and so finds the first run's job.
    """
    digest = hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()
    pending = nodes.rental.pending
    if not pending or pending.digest != digest:
        pending = PendingJob(os.urandom(8).hex(), digest)
    nodes.rental = rentals.submitting(nodes.rental, pending)
    return pending.key


def fitting_gpus(task: Task, rental: Rental, for_exec: bool = False) -> float:
    """Return the GPUs per node that the task's job gets. Raise if it does not fit the cluster."""
    if all(node.login.route for node in rental.nodes):  # One with its own sshd is alone on a host.
        conflicts.check_outputs(task, rental.offer)
    if task.candidates == (Resources(),) and not task.volumes and not task.num_nodes:
        return 0

    def differences(task: Task) -> list[str]:
        return fit.differences(task, rental.offer, rental.request, for_exec)

    for candidate in task.candidates:
        if not differences(replace(task, candidates=(candidate,))):
            if candidate.accelerator:
                return min(candidate.accelerator.count, rental.gpus_per_node)
            return rental.gpus_per_node if candidate.instance_type else 0
    lines = "".join(f"\n  {each}" for each in differences(task))
    raise errors.ClusterError(
        f"The task does not fit the cluster {rental.name!r}:{lines}",
        f"Launch it under another name with -c, or run `sky-ext down {rental.name}` first.",
    )


def declare_results(nodes: Fleet, task: Task, config: Config, report: Report) -> dict[str, Any]:
    """Check where the task's results go, and return the part of the job's spec about them."""
    rental = nodes.rental
    if task.local_results and rental.armed and rental.armed.down:
        caveats.offers_keeping_results(
            [rental.offer], task, rental.armed, cloud_state.cloud_of(rental, config)
        )
    folders = list(map(os.path.realpath, task.local_results.values()))
    return {
        "local_results": list(task.local_results),
        # The head learns which results share a folder, but not its name.
        "destinations": dict(
            zip(task.local_results, (str(folders.index(f)) for f in folders), strict=True)
        ),
        "bucket_results": send_bucket_keys(nodes, task, config, report),
        "volumes": list(task.volumes),
    }


def awaited_record(key: str, rental: Rental, task: Task) -> Awaited:
    """Return the record by which a job of this task is collected, whatever happens meanwhile."""
    to_buckets = {path: to for path, to in task.results.items() if isinstance(to, Bucket)}
    uploads = StoredTask.of(Task(envs=task.envs, secrets=task.secrets, results=to_buckets))
    record = Awaited(key, rental.name_on_cloud, task.local_results, drives=task.drives)
    return replace(record, uploads=uploads) if to_buckets else record


def result_buckets(task: Task) -> dict[str, tuple[Bucket, buckets.Access]]:
    """Return the bucket of each result that goes to one. Raise if the task cannot write there."""
    places = {path: place for path, place in task.results.items() if isinstance(place, Bucket)}
    return {path: (place, writing_access(place, task, "Results")) for path, place in places.items()}


def writing_access(bucket: Bucket, task: Task, what: str) -> buckets.Access:
    """Return the task's way into a bucket that `what` go to. Raise if it has no credentials."""
    access = buckets.resolve_access(bucket, {**task.envs, **task.secrets})
    if access.public_url:
        raise TaskError(f"{what} that go to {access.url} need credentials.", access.hint)
    return access


def send_bucket_keys(
    nodes: Fleet, task: Task, config: Config, report: Report
) -> list[dict[str, str]]:
    """Give the head the keys of the buckets that results go to, and return those places."""
    places = []
    for path, (bucket, access) in result_buckets(task).items():
        places.append({"path": path, "url": access.url, "location": buckets.location(bucket)})
        source = {"rclone_url": config.rclone_url, "rclone_sha256": config.rclone_sha256}
        said = nodes.head.call(
            "reach_results", None, place=places[-1], options=access.options, **source
        )
        for warning in said:
            report(Notice(warning, warning=True))
    return places


def resend_bucket_keys(
    nodes: Fleet, secrets: Mapping[str, str], config: Config, report: Report
) -> None:
    """Give the head the keys for results that it has yet to upload, since a stop wipes them."""
    waiting = (each.uploads for each in jobs.awaited(nodes.rental.name_on_cloud))
    for uploads in (each for each in waiting if each and secrets.keys() >= {*each.secret_names}):
        try:
            send_bucket_keys(nodes, uploads.restored(secrets), config, report)
        except NodeError as error:
            report(Notice(error.message, warning=True))
