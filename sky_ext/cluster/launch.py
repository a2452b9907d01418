"""A launch in five steps, each safe to repeat: rent, claim, prepare, submit, follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace

from sky_ext.cluster import lookup, prepare, reach, reused, volumes
from sky_ext.cluster.jobs import collect
from sky_ext.cluster.jobs.follow import follow
from sky_ext.cluster.jobs.model import Result
from sky_ext.cluster.jobs.results import reach_again
from sky_ext.cluster.jobs.submit import SetupRule, fitting_gpus, submit
from sky_ext.cluster.limits import arm
from sky_ext.cluster.nodes import files
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.rent import attempt, failover, leftovers, race, reuse
from sky_ext.cluster.rent.claim import claim
from sky_ext.cluster.status import orphans, refresh
from sky_ext.config import Config, reader
from sky_ext.events import Notice, Report, harmless, ignore
from sky_ext.planner import planning
from sky_ext.planner.model import Plan
from sky_ext.state import rentals
from sky_ext.state.records import Phase
from sky_ext.task import mounts, usage
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task


def launch(
    task: Task,
    name: str | None = None,
    *,
    detach: bool = False,
    setup: SetupRule = "if-changed",
    retry_until_up: bool = False,
    accept_unenforced: bool = False,
    confirm: failover.Confirm | None = None,
    report: Report = ignore,
) -> Result:
    """Rent or reuse machines, sync, set up, run, and report the log until the job ends.

    `confirm` is asked before anything is rented or started, and again before an offer above
    the plan's ceiling. Without it the plan is accepted, and its ceiling is final.
    """
    config, name = reader.load(report), lookup.cluster_name(task, name)
    _review(task, name, config, report)
    prepare.check_inputs(task)
    with ExitStack() as stack:
        with lookup.locked(name, config, report):
            stack.callback(leftovers.see_off, name, harmless(report))
            if not (old := rentals.cluster(name)):
                orphans.warn_of_namesakes(name, config, report)
            retry = retry_until_up
            nodes = stack.enter_context(
                (old and reuse.reuse(old, task, config, accept_unenforced, confirm, report, retry))
                or bring_up(name, task, config, retry, accept_unenforced, confirm, report)
            )  # 1 and 2
            fill = files.apart(nodes, task, report) if old else None
            shared = replace(task, workdir=None) if fill else task
            prepare.prepare(nodes, shared, config, report)  # 3
            rental, whole = nodes.rental, nodes.rental.gpus_per_node
            gpus = fitting_gpus(task, rental) if old else rental.request.gpu_count or whole
            size = (rental.num_nodes, min(gpus, whole))
            job = submit(nodes, task, size, setup, config, report, fill=fill)  # 4
        return follow(nodes, job, task, detach, report)  # 5


def _review(task: Task, name: str, config: Config, report: Report) -> None:
    """Raise for what a launch cannot obey, and report what it leaves unused."""
    notices = [*task.cluster_notices, *usage.review(task, "launch")]
    if task.service:
        notices.append(
            "This runs one cluster, with no gateway. `sky-ext serve up` makes a service."
        )
    old = rentals.cluster(name)
    limits = task.limits.over(old.limits if old else config.limits)
    if task.limits.wait_for and (limits.idle_seconds is None or limits.idle_seconds < 0):
        notices.append("Ignored here: wait_for. It needs an idle limit, such as -i 30.")
    for notice in notices:
        report(Notice(notice))
    if old and old.phase is not Phase.DELETING:
        reused.mention_keys(task, "reuse", old, report)


def bring_up(
    name: str,
    task: Task,
    config: Config,
    retry_until_up: bool = False,
    accept_unenforced: bool = False,
    confirm: failover.Confirm | None = None,
    report: Report = ignore,
    amend: Callable[[Plan], Plan] = lambda plan: plan,
) -> Fleet:
    """Steps 1 and 2 for a new cluster, in turn or in a race, until an offer works.

    Hold the name's lock. A race is several rents and one claim. `amend` may reorder the
    offers, or leave some out.
    """

    def try_offer(entrant: race.Entrant) -> Fleet:
        rental = attempt.begin(name, task, entrant.choice, entrant.limits, config, entrant.racing)
        with attempt.deleted_on_failure(rental, config, entrant.report):
            nodes = attempt.rent(rental, task.registry_login, config, entrant.report)  # 1
            with nodes.closed_on_failure(), entrant.finish_line():
                return claim(nodes, config)  # 2

    leftovers.clear(name, config, report)
    mounted = volumes.resolve(task, config)
    return failover.Failover(name, try_offer, report, confirm).run(
        lambda: amend(planning.plan(task, config, mounted, accept_unenforced)),
        retry_until_up,
        task.num_nodes or 1,
    )


def plan(
    task: Task, name: str | None = None, *, accept_unenforced: bool = False, report: Report = ignore
) -> Plan:
    """What `launch` would rent or, for a cluster that exists, reuse. Creates nothing."""
    config, name = reader.load(report), lookup.cluster_name(task, name)
    _review(task, name, config, report)
    if (rental := rentals.cluster(name)) and rental.phase is not Phase.DELETING:
        fitting_gpus(task, rental)
        return reuse.plan(rental, task.limits.over(rental.limits))
    return planning.plan(task, config, volumes.resolve(task, config), accept_unenforced)


def start(
    name: str,
    *,
    secrets: Mapping[str, str] | None = None,
    limits: Limits | None = None,
    setup: bool = True,
    retry_until_up: bool = False,
    report: Report = ignore,
) -> Result:
    """The same steps for a stopped cluster, with the mounts and setup of its latest launch."""
    config = reader.load(report)
    with ExitStack() as stack:
        with lookup.locked(name, config, report):
            rental = lookup.find(name)
            task = prepare.recall(rental, secrets or {}, report) if setup else Task()
            reused.mention_values(secrets or {}, task, report)
            task = replace(task, notify=mounts.webhook_in(secrets or {}))
            seen = refresh.one(rental, config, report)
            if (rental := seen.rental).ended:
                raise lookup.not_found(name)
            if rental.phase is Phase.DELETING or rental.is_spare:
                raise reach.not_up(rental)
            wanted = arm.merged(rental, limits or Limits(), config) or rental.limits
            nodes = failover.until_up(
                lambda: reuse.resume(seen, wanted, None, config, report), retry_until_up, report
            )
            reach_again(stack.enter_context(nodes), secrets or {}, config, report)
            collect.awaited(nodes, report)  # results that a stop has kept
            prepare.prepare_again(nodes, task, config, report)
            job = submit(nodes, task, (rental.num_nodes, 0), "always", config, report)
        return follow(nodes, job, task, False, report)


def start_needs(name: str) -> tuple[float, tuple[str, ...]]:
    """What a cluster costs an hour once started, and the names of the secrets that it needs."""
    rental = lookup.find(name)
    return rental.running_cost, rental.secrets_needed
