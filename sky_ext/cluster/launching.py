"""`launch` and `start`: get a cluster up, whatever state it is in, and prepare it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack

from sky_ext import errors, names
from sky_ext.cluster import (
    access,
    addresses,
    autostop,
    executing,
    failover,
    guards,
    provisioning,
    refresh,
    stored,
    submitting,
    teardown,
    volumes,
)
from sky_ext.cluster.executing import Result
from sky_ext.cluster.fleet import Fleet, gpus_per_node
from sky_ext.config import Config
from sky_ext.config import reader as config_file
from sky_ext.events import Notice, Report, Step, ignore
from sky_ext.planner import limits as limit_rules
from sky_ext.planner import planning
from sky_ext.planner.model import Plan
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.offers import Feature
from sky_ext.state import database, locks
from sky_ext.state.records import Record, Status
from sky_ext.task.model import Limits, Task


def cluster_name(task: Task, name: str | None) -> str:
    """The name given, else the task's, else a new one."""
    if name is None and task.name:
        # A task may be named "7b-finetune", and a cluster may not.
        name = f"sky-{task.name}" if task.name[0].isdigit() else task.name
    return f"sky-{os.urandom(3).hex()}" if name is None else names.check(name)


def plan(task: Task, name: str | None = None, *, accept_unenforced: bool = False) -> Plan:
    """What `launch` would rent or, for a cluster that exists, reuse. Creates nothing."""
    config = config_file.load()
    record = database.cluster(cluster_name(task, name))
    if record and record.status is not Status.DELETING:
        executing.fitting_gpus(task, record)
        return _plan_to_reuse(record, task.limits.over(Limits(**record.limits)))
    return planning.plan(task, config, volumes.resolve(task, config), accept_unenforced)


def launch(
    task: Task,
    name: str | None = None,
    *,
    detach: bool = False,
    setup: submitting.SetupRule = "if-changed",
    retry_until_up: bool = False,
    accept_unenforced: bool = False,
    confirm: failover.Confirm | None = None,
    report: Report = ignore,
) -> Result:
    """Rent or reuse machines, sync, set up, run, and report the log until the job ends.

    `confirm` is asked before anything is rented or started, and again before an offer above
    the plan's ceiling. Without it the plan is accepted, and its ceiling is final.
    """
    config, name = config_file.load(), cluster_name(task, name)
    for notice in task.notices:
        report(Notice(notice))
    _check_inputs(task)
    with ExitStack() as stack:
        with stored.locked(name, config, report), locks.yields_to_down(name):
            record = database.cluster(name)
            nodes = record and _reuse(record, task, config, accept_unenforced, confirm, report)
            if not nodes:
                mounted = volumes.resolve(task, config)
                nodes = failover.Failover(name, task, config, report, confirm).run(
                    lambda: planning.plan(task, config, mounted, accept_unenforced), retry_until_up
                )
            stack.enter_context(nodes)
            submitting.remember(nodes.record, task)
            submitting.send_files(nodes, task, config, report, mounts=True)
            size = (nodes.record.num_nodes, _gpus(task, nodes.record, is_new=record is None))
            job_id = submitting.submit(nodes, task, size, setup, report)
        return executing.attach(nodes, job_id, task, detach, report)


def start(
    name: str,
    *,
    secrets: Mapping[str, str] | None = None,
    limits: Limits | None = None,
    setup: bool = True,
    retry_until_up: bool = False,
    report: Report = ignore,
) -> Result:
    """Start a stopped cluster, then send its mounts and run its setup again."""
    config = config_file.load()
    with ExitStack() as stack:
        with stored.locked(name, config, report), locks.yields_to_down(name):
            record = stored.find(name)
            task = submitting.recall(record, dict(secrets or {}), report) if setup else Task()
            if (instances := refresh.one(record, config, report)) is None:
                raise stored.not_found(name)
            if record.status is Status.DELETING:
                raise access.not_up(record)
            autostop.adopt(record, limits or Limits(), config)
            _check_can_resume(record, instances)
            resumed = failover.until_up(
                lambda: provisioning.resume(record, _is_off(instances), None, config, report),
                retry_until_up,
                report,
            )
            nodes = stack.enter_context(resumed)
            submitting.send_files(nodes, task, config, report, mounts=True)
            job_id = submitting.submit(nodes, task, (record.num_nodes, 0), "always", report)
        return executing.attach(nodes, job_id, task, False, report)


def _check_inputs(task: Task) -> None:
    submitting.uploads(task)
    if task.buckets:
        from sky_ext.cluster import buckets

        buckets.check(task)


def _gpus(task: Task, record: Record, is_new: bool) -> float:
    if not is_new:
        return executing.fitting_gpus(task, record)
    return min(record.request["gpu_count"] or gpus_per_node(record), gpus_per_node(record))


def _reuse(
    record: Record,
    task: Task,
    config: Config,
    accept_unenforced: bool,
    confirm: failover.Confirm | None,
    report: Report,
) -> Fleet | None:
    """The cluster's connected nodes, or None once its name is free for a new one."""
    if record.status is Status.DELETING:
        cloud = stored.cloud_of(record, config)
        stored.confirm_account(record, cloud)
        report(Step(f"Finishing the deletion of the old {record.name}"))
        teardown.terminate(record, cloud)
        return None
    with ExitStack() as undo:
        if nodes := access.try_recorded(record, None):
            undo.enter_context(nodes)
        elif (instances := refresh.one(record, config, report)) is None:
            return None
        executing.fitting_gpus(task, record)
        ports = _new_ports(record, task, config)
        changed = autostop.adopt(record, task.limits, config, accept_unenforced)
        if not nodes:
            bills_again = record.status is not Status.UP and record.meter.rate < record.running_cost
            reuse = _plan_to_reuse(record, Limits(**record.limits))
            if bills_again and confirm and not confirm(reuse):
                raise errors.Cancelled("Not confirmed, so nothing was started.")
            if not (nodes := _revive(record, instances or {}, task, config, report)):
                return None
            undo.enter_context(nodes)
        else:
            report(Notice(f"Reusing {record.name} on {record.infra}."))
            nodes.head.call("hold")
            if changed:
                for warning in limit_rules.warnings(Limits(**record.limits), task):
                    report(Notice(warning, warning=True))
                autostop.arm(nodes, config)
        if ports:
            _open_ports(record, ports, config)
        undo.pop_all()
        return nodes


def _revive(
    record: Record, instances: refresh.Instances, task: Task, config: Config, report: Report
) -> Fleet | None:
    if record.setup_begun:
        _check_can_resume(record, instances)
        return provisioning.resume(record, _is_off(instances), task.registry_login, config, report)
    try:
        return provisioning.adopt(record, task.registry_login, config, report)
    except (errors.OfferUnavailable, errors.RegionUnavailable, errors.NodeError) as error:
        report(Notice(f"The unfinished launch could not be completed: {error.message}"))
        return None


def _is_off(instances: refresh.Instances) -> bool:
    return all(each.state is not InstanceState.RUNNING for each in instances.values())


def _check_can_resume(record: Record, instances: refresh.Instances) -> None:
    alive = [each for each in instances.values() if each.state is not InstanceState.DELETING]
    if len(alive) < record.num_nodes:
        raise errors.ClusterError(
            f"Cluster {record.name!r} cannot be made whole: {record.reason}.",
            f"A lost node is never replaced. Save what you need with `sky-ext download`, then run "
            f"`sky-ext down {record.name}` and launch again.",
        )
    guards.check_not_used_up(record, Limits(**record.limits))


def _plan_to_reuse(record: Record, limits: Limits) -> Plan:
    choice = provisioning.choice_of(record)
    notice = f"{record.name} exists and is {record.status}, so its machines are reused."
    return Plan((choice,), choice.hourly_cost, limits, notices=(notice,))


def _new_ports(record: Record, task: Task, config: Config) -> list[int]:
    wanted = {port for candidate in task.candidates for port in candidate.ports}
    if ports := sorted(wanted - set(record.request["ports"])):
        cloud, offer = stored.cloud_of(record, config), stored.offer_of(record)
        if reason := cloud.lacks(Feature.PORTS, offer) or cloud.lacks(Feature.PORTS_LATER, offer):
            raise errors.ClusterError(
                f"The task does not fit the cluster {record.name!r}:\n  ports: {ports[0]} is not "
                f"open. {reason}",
                f"Forward it with `sky-ext ssh {record.name} -L {ports[0]}:localhost:{ports[0]}`, "
                "or launch a new cluster.",
            )
    return ports


def _open_ports(record: Record, ports: list[int], config: Config) -> None:
    cloud = stored.cloud_of(record, config)
    stored.confirm_account(record, cloud)
    cloud.optional.open_ports(record.name_on_cloud, ports, record.provider_config)
    record.request["ports"] = sorted({*record.request["ports"], *ports})
    addresses.update(record, cloud)
    database.save(record)
