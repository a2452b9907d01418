"""Ends a cluster's bill: `down`, `stop` and `autostop`.

`down` and `stop` need only a credential, whatever state the home is in. They end a machine's owner
too, or the controller would rent another. gate.py decides whether a disk may be deleted.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from sky_ext import errors, home, names, on_controller, parallel, waiting
from sky_ext.cluster import buckets, cloud_state, lookup, orphans, refresh, release, sharing
from sky_ext.cluster.fleet import Fleet, ask_head
from sky_ext.cluster.gate import MisplacedResults, ResultsAtRisk, delete_if_safe, save_logs
from sky_ext.cluster.limits import arm_limits, check_within_deadline, merge_limits
from sky_ext.cluster.reach import reach
from sky_ext.config import Config, reader
from sky_ext.errors import StateError
from sky_ext.events import Notice, Report, Step, harmless, ignore
from sky_ext.offers import Feature
from sky_ext.provision.instances import CloudCluster
from sky_ext.provision.registry import Cloud
from sky_ext.remote.connection import Agent
from sky_ext.state import (
    controller,
    controller_process,
    database,
    jobs,
    locks,
    machines,
    managed,
    rentals,
)
from sky_ext.state.machines import Cancel, KeepCause, MachinePhase, Owner
from sky_ext.state.records import Phase, Rental
from sky_ext.task.spec import Limits

_LOCK_SECONDS = 900  # An interrupted launch deletes its own attempt first.
_PROMPT_SECONDS = 3  # A launch that has no record yet may sit at its prompt for ever.
_ASK_SECONDS = 4
_MOST_JOBS = 5

_COLLECT_SECONDS = 3600
_OBEY_SECONDS = 10  # A controller that has not acted on a cancel by then is not working.


def down(name: str, *, purge: bool = False, force: bool = False, report: Report = ignore) -> None:
    """Delete a cluster or an orphan, and return once its cloud confirms that it is gone.

    `force` goes ahead although a bucket could not be saved, or results could not be fetched.
    `purge` forgets the record even if the deletion cannot be confirmed.
    """
    report = harmless(report)
    config = reader.load(report, lenient=True)
    with _writes_optional(name, report), ExitStack() as stack:
        was_waiting = locks.capacity_wait(names.check(name))
        cancel = Cancel.FORCED_DOWN if force or purge else Cancel.DOWN
        owner = _end_owner(name, cancel, report)
        was_kept = bool(owner and machines.find(name).keep)
        guards_jobs = bool(owner) and cancel is Cancel.DOWN and _await_collection(name, report)
        stack.enter_context(locks.going_down(name, _LOCK_SECONDS))
        existed = _records(name, report)
        waiting = Step(f"Interrupting the command that is working on {name}")
        try:
            seconds = _LOCK_SECONDS if existed or was_waiting else _PROMPT_SECONDS
            stack.enter_context(locks.exclusive(name, seconds, lambda: report(waiting)))
        except locks.Busy:
            if _records(name, ignore):
                stack.enter_context(locks.exclusive(name, _LOCK_SECONDS))
        if any(rental.is_race_loser for rental in _records(name, ignore) or ()):
            release.await_creates(name)
        if found := _records(name, ignore):
            if guards_jobs:
                _refuse_for_jobs(found[0], was_kept, config)
            parallel.finish_all(lambda rental: _down(rental, config, purge, force, report), found)
        elif not (existed or owner or was_waiting):
            _down_orphans(name, config, existed is not None, report)


def _down(rental: Rental, config: Config, purge: bool, force: bool, report: Report) -> None:
    """Delete one rental. If its results cannot be fetched, stop it and raise."""
    try:
        delete_if_safe(rental, config, report, force, purge)
    except ResultsAtRisk as error:
        raise _refuse_down(rental, error, config, report) from error
    except MisplacedResults as error:
        raise _keep(rentals.current(rental), error.message, config) from error


@contextmanager
def down_if_unrecorded(held: Sequence[str], force: bool, report: Report) -> Iterator[None]:
    """Take these machines down if the block cannot record their owner's end, and then raise."""
    try:
        yield
    except StateError as error:
        if isinstance(error, database.TooNew) or not held:
            raise
        parallel.finish_all(lambda name: down(name, force=force, report=report), held)
        cause = f"Its machines are deleted, and the rest waits for this computer. {error.message}"
        raise StateError(cause, error.hint) from error


def _refuse_down(
    rental: Rental, error: ResultsAtRisk, config: Config, report: Report
) -> errors.ClusterError:
    """Return the error of a `down` that could not fetch the results.

    The user wants the bill to end, so the cluster is first stopped, if a stop keeps them.
    """
    rental, name = rentals.current(rental), rental.name
    save_logs(rental, True, ignore, fetches=False)
    state = _stop_in_place_of_down(rental, error.may_stop, config, report)
    waiting = [each for each in jobs.awaited(rental.name_on_cloud) if each.paths]
    paths = ", ".join(dict.fromkeys(path for each in waiting for path in each.paths))
    uploads = [each.command(name) for each in waiting if each.uploads]
    again = f"`{uploads[0]}` saves them" if uploads else f"`sky-ext down {name}` tries again"
    return errors.ClusterError(
        f"{name} was not deleted, since its results ({paths}) are not saved. {error.message}",
        f"{state} Once that is mended, {again}. `sky-ext down {name} --force` deletes them too.",
    )


def _stop_in_place_of_down(rental: Rental, may_stop: bool, config: Config, report: Report) -> str:
    """Stop a cluster whose disk must be kept, and say how it is now."""
    controller.request_cancel(rental.name, Cancel.STOP)
    if not rental.is_active or (may_stop and stop_and_keep(rental.name, config, report)):
        return "It is stopped." if rental.is_free else "It is stopped, and only its disk bills."
    return f"No stop would keep them, so it still runs, at ${rental.running_cost:.2f}/h."


def _await_collection(name: str, report: Report) -> bool:
    """Wait while the controller collects the managed jobs on a machine that is to go.

    Returns whether there were any. It gives up as soon as the controller cannot do that.
    """
    if not _managed_keys(name):
        return False
    report(Step(f"Collecting the jobs that have ended on {name}"))
    with suppress(errors.StateError):
        if not machines.find(name).cancel_requested:  # The home could not be written.
            return True
        controller.send_secrets({})
        if not _is_obeyed(name):
            controller_process.replace_it()
            controller.send_secrets({})
        for _ in waiting.poll(_COLLECT_SECONDS if _is_obeyed(name) else 0, 0.05, 0.5):
            wait = machines.find(name).wait
            is_stuck = wait and wait.cause in ("credentials", "network", "other")
            if is_stuck or controller.failure() or not _managed_keys(name):
                break
            controller.revive_controller()
    return True


def _is_obeyed(name: str) -> bool:
    """Wait until the controller has acted on the cancel of a machine. Return whether it did."""
    return any(machines.find(name).cancel_done for _ in waiting.poll(_OBEY_SECONDS, 0.05, 0.2))


def _managed_keys(name: str) -> list[str]:
    """Return the keys of the unsettled managed jobs that a machine's head may have."""
    with suppress(errors.StateError):
        attempts = (job.attempt for job in managed.jobs_on(name))
        return [each.key for each in attempts if each and each.sent]
    return []


def _refuse_for_jobs(rental: Rental, was_kept: bool, config: Config) -> None:
    """Stop a machine and raise, if it may hold managed jobs' work that the user has not seen."""
    machine, name = machines.find(rental.name), rental.name
    cause = machine.keep.cause if machine.keep else None
    reason = "it may hold finished jobs that could not be collected"
    if machine.keep and cause is KeepCause.MISPLACED_RESULTS and not was_kept:
        is_in_doubt, reason = True, machine.keep.detail
    elif machine.phase >= MachinePhase.LEAVING:
        is_in_doubt = cause is KeepCause.UNASKED
    else:  # The controller could not do its part.
        is_in_doubt = _may_have_ended(rental, _managed_keys(name))
    if is_in_doubt and not (rental := refresh.one(rental, config, ignore).rental).ended:
        raise _keep(rental, reason, config)


def _keep(rental: Rental, reason: str, config: Config) -> errors.ClusterError:
    """Stop a cluster whose disk the user should see first, and return the error that says so."""
    name, state = rental.name, _stop_in_place_of_down(rental, True, config, ignore)
    way = f"{on_controller.command()} start {name} --no-setup"
    if rentals.current(rental).meter.running and not on_controller.is_here():
        way = f"sky-ext download {name}"
    return errors.ClusterError(
        f"{name} was not deleted, since {reason}.",
        f"{state} `{way}` gets at its files, and `sky-ext down {name} --force` deletes them.",
    )


def _may_have_ended(rental: Rental, keys: list[str]) -> bool:
    """Return whether one of these jobs has run to its end, or the head does not say."""

    def has_ended(head: Agent) -> bool:
        found = head.call("by_keys", keys=keys).values()
        return any(job.get("cause") == "exit" or job.get("exit") for job in found)

    return bool(keys) and ask_head(rental, _OBEY_SECONDS, has_ended) is not False


def _down_orphans(name: str, config: Config, has_state: bool, report: Report) -> None:
    """Delete the orphans that the name selects."""
    found = orphans.named(name, config, has_state, report)
    for orphan in found:
        report(Step(f"Deleting the orphan {name} on {orphan.infra}: {orphan.contents}"))
    parallel.finish_all(orphans.Orphan.delete, found)


def down_effects(name: str) -> str:
    """Say what `down` would end that its name does not tell: jobs, kept files or an orphan."""
    found = _records(names.check(name), ignore)
    with suppress(errors.StateError):
        if owner := machines.owner_of(name):
            kept = _kept_files(found[0]) if found else ""
            return f"Deleting {name} also ends {owner.title}. {kept}".rstrip()
    if found:
        running = _running_jobs(found[0]) if found[0].claimed and found[0].is_active else ""
        return " ".join(filter(None, (running, _kept_files(found[0]), sharing.effects(found[0]))))
    if locks.capacity_wait(name):
        return f"{name} has no machine yet. This ends the launch that waits for one."
    return "\n".join(
        f"{name} is an orphan: {each.name.name_on_cloud} on {each.infra} ({each.contents}) has no "
        "record here. It may be in use from another computer that has your owner_id."
        for each in orphans.named(name, reader.load(lenient=True), found is not None, ignore)
    )


def _running_jobs(rental: Rental) -> str:
    """Say which jobs a deletion would end, asking the head for a few seconds at most."""

    def unfinished(head: Agent) -> list[str]:
        queue = [job for job in head.call("queue") if job["ended"] is None]
        return [f"{job['id']} ({job['name'] or 'unnamed'}, {job['status']})" for job in queue]

    found = ask_head(rental, _ASK_SECONDS, unfinished)
    if isinstance(found, Exception):
        return f"{rental.name} does not answer, so it may be running jobs."
    more = f" and {len(found) - _MOST_JOBS} more" if found[_MOST_JOBS:] else ""
    noun = "jobs" if len(found) > 1 else "job"
    listed = f"{noun} {', '.join(found[:_MOST_JOBS])}{more}"
    return f"Deleting {rental.name} ends {listed}." if found else ""


def _kept_files(rental: Rental) -> str:
    """Say which results `down` would fetch first, or why the cluster was kept."""
    with suppress(errors.StateError):
        if paths := sorted({path for each in jobs.at_risk(rental) for path in each.paths}):
            start = "" if rental.meter.running or rental.is_offline else ", for which it is started"
            return f"Its results ({', '.join(paths)}) are fetched first{start}."
        if reason := controller.reason_to_keep(rental):
            return f"{rental.name} was kept, since {reason}."
    return ""


def stop(name: str, *, force: bool = False, report: Report = ignore) -> None:
    """End the compute bill of a cluster or an orphan, and keep its disk."""
    report = harmless(report)
    config = reader.load(report, lenient=True)
    with _writes_optional(name, report), ExitStack() as stack, ExitStack() as lock:
        lock.enter_context(lookup.locked(name, config, report))
        if not (found := _records(name, report)):
            return _stop_orphan(name, config, found is not None, report)
        rental = found[0]
        cloud = cloud_state.cloud_of(rental, config)
        _check_can_stop(rental, cloud)
        stack.enter_context(_naming_the_bill(name, rental.meter.running and not rental.is_free))
        rental = cloud_state.confirm_account(rental, cloud)
        if _end_owner(name, Cancel.STOP, report):
            lock.close()  # The controller needs it.
            _await_collection(name, report)
            lock.enter_context(lookup.locked(name, config, report))
            rental = rentals.current(rental)
        if not _may_have_nodes(rental, cloud):
            raise errors.ClusterError(
                f"Cluster {name!r} has no nodes left to stop.", f"Run `sky-ext down {name}`."
            )
        with Fleet(rental) as nodes:
            if rental.writes_back:
                buckets.save(nodes, config, force or rental.phase is Phase.STOPPED, report)
            wipes = cloud.capabilities.stop_loses
            is_off = nodes.rental.phase is Phase.STOPPED or nodes.rental.is_offline
            if (rental.armed or wipes) and not is_off:
                _tell_nodes(nodes, force, report)
        save_logs(nodes.rental, True, report)
        release.stop(nodes.rental, cloud, config.provision_timeout, report)
    return None


def _may_have_nodes(rental: Rental, cloud: Cloud) -> bool:
    """Ask the cloud. One host of the user's own that is off must not keep the others running."""
    try:
        return bool(cloud.api.query_instances(rental.name_on_cloud, rental.provider_config))
    except errors.CloudUnreachable:
        if rental.is_free and rental.num_nodes > 1 and not cloud.traits.queues:
            return True
        raise


@contextmanager
def _naming_the_bill(name: str, is_running: bool = True) -> Iterator[None]:
    """Have the error of a stop that the cloud has not confirmed say that the bill goes on."""
    try:
        yield
    except errors.CloudError as error:
        if not is_running or isinstance(error, errors.AccountMismatch):
            raise
        outcome = f"Cluster {name!r} is not confirmed stopped, so it may still be billing."
        raise error.framed(outcome, f"Run `sky-ext stop {name}` again.") from error


def stop_and_keep(name: str, config: Config, report: Report = ignore) -> bool:
    """Stop a cluster that is kept for its files. Return False if it cannot be stopped."""
    with lookup.locked(name, config, ignore):
        if not (rental := rentals.cluster(name)):
            return True
        cloud = cloud_state.cloud_of(rental, config)
        rental = refresh.one(rental, config, ignore).rental
        if rental.ended or not rental.is_active:
            return True
        if cloud.lacks(Feature.STOP, rental.offer):
            return False
        with _naming_the_bill(name, not rental.is_free):
            release.stop(rental, cloud, config.provision_timeout, report)
    return True


def _check_can_stop(rental: Rental, cloud: Cloud) -> None:
    """Raise `Unsupported` if the cloud cannot stop the rental."""
    reason = cloud.lacks(Feature.STOP, rental.offer)
    if rental.phase is Phase.DELETING:
        reason = "It is being deleted."
    if reason or not cloud.has("stop_instances"):
        raise errors.Unsupported(
            f"Cluster {rental.name!r} cannot be stopped. {reason or ''}".strip(),
            f"Save your results with `sky-ext download`, then run `sky-ext down {rental.name}`.",
        )


def _tell_nodes(nodes: Fleet, force: bool, report: Report) -> None:
    """Warn the nodes of a stop, and raise if it would lose files, unless `force` is set.

    They keep what the stop would wipe, and their guards do not take the gap for a restart.
    """
    lost = ""
    with suppress(errors.NodeError, errors.StateError):
        nodes.connect()
        for agent, problems in zip(nodes.agents, nodes.call_all("expect_stop"), strict=True):
            lost += "".join(f"\n  {agent.label}: {problem}." for problem in problems)
    message = f"Stopping {nodes.rental.name!r} would lose files:{lost}"
    if lost and force:
        report(Notice(message, warning=True))
    elif lost:
        state = "runs" if nodes.rental.is_free else "bills"
        hint = f"It still {state}. Make room, or `sky-ext download` them. To go ahead, add --force."
        raise errors.ClusterError(message, hint)


def _stop_orphan(name: str, config: Config, has_state: bool, report: Report) -> None:
    """Stop the orphan that the name selects."""
    orphan, cluster = _stoppable_orphan(name, config, has_state, report)
    with _naming_the_bill(name, not orphan.cloud.traits.is_free):
        release.stop_unrecorded(cluster, orphan.cloud, config.provision_timeout, report)
    who = "the computer that launched it"
    who = who if orphan.cloud.traits.is_free else f"{orphan.cloud.title}'s console, or {who},"
    report(Notice(f"{name} has no record here, so only {who} can start it again."))


def _stoppable_orphan(
    name: str, config: Config, has_state: bool, report: Report
) -> tuple[orphans.Orphan, CloudCluster]:
    """Return the orphan that the name selects, and raise unless it can be stopped."""
    if not (found := orphans.named(name, config, has_state, report)):
        raise lookup.not_found(name)
    orphan, hint = found[0], f"`sky-ext down {name}` deletes it."
    if not (isinstance(orphan.thing, CloudCluster) and orphan.num_nodes):
        raise errors.ClusterError(f"The orphan {name!r} has no nodes to stop.", hint)
    if (reason := orphan.cloud.lacks(Feature.STOP)) or not orphan.cloud.has("stop_instances"):
        message = f"The orphan {name!r} cannot be stopped. {reason or ''}"
        raise errors.Unsupported(message.strip(), hint)
    return orphan, orphan.thing


def stop_effects(name: str) -> str:
    """Say what a stop loses and still costs. Raise if the cluster cannot stop."""
    config = reader.load(lenient=True)
    if not (found := _records(names.check(name), ignore)):
        return _orphan_effects(name, _stoppable_orphan(name, config, found is not None, ignore)[0])
    rental = found[0]
    cloud = cloud_state.cloud_of(rental, config)
    _check_can_stop(rental, cloud)
    loses, owner = cloud.capabilities.stop_loses, None
    with suppress(errors.StateError):  # A damaged state must not keep a bill running.
        owner = machines.owner_of(name)
    rate = rental.stopped_cost
    cost = f" Storage then costs ${rate:.3f}/h (${rate * 730:.2f} a month)."
    return (
        f"Stopping {name} ends its jobs and keeps the workdir."
        + (f" It also ends {owner.title}." if owner else "")
        + (f" It wipes {loses}." if loses else "")
        + ("" if rental.is_free else cost)
    )


def _orphan_effects(name: str, orphan: orphans.Orphan) -> str:
    """Say what stopping an orphan does, from what holds for its whole cloud."""
    declared = orphan.cloud.capabilities
    return (
        f"{name} is an orphan: {orphan.name.name_on_cloud} on {orphan.infra} has no record here. "
        "Stopping it ends its jobs, and saves no bucket."
        + (f" It wipes {declared.stop_loses}." if declared.stop_loses else "")
        + f" {declared.caveats.get(Feature.STOP, '')}".rstrip()
    )


def autostop(name: str, limits: Limits | None, *, report: Report = ignore) -> Limits:
    """Change the limits that `limits` names, or with None remove all. Return those now armed."""
    config = reader.load(report)
    with lookup.locked(name, config, report), _connect_answering(name, report) as nodes:
        if limits is not None:
            limits = merge_limits(nodes.rental, limits, config) or nodes.rental.limits
        else:
            check_within_deadline(nodes.rental, Limits(), config)
        arm_limits(nodes, limits or Limits(), config)
        rentals.waived(nodes.rental, False)
        ranks = set(range(nodes.rental.num_nodes)) - nodes.by_rank.keys()
        if silent := ", ".join(map(names.label, sorted(ranks))):
            text = f"No answer from {silent}, where the old limits still hold."
            report(Notice(f"{text} Run this again once the cluster is UP.", warning=True))
        return nodes.rental.limits


def _connect_answering(name: str, report: Report) -> Fleet:
    """Connect to all nodes or, failing that, to those that answer."""
    rental = lookup.find(name)
    try:
        return reach(rental, None, report, offline=bool(rental.queued))
    except errors.NodeUnreachable:
        with Fleet(rentals.current(rental)).closed_on_failure() as nodes:
            nodes.connect()
            if not nodes.by_rank:
                raise
        return nodes


@contextmanager
def _writes_optional(name: str, report: Report) -> Iterator[None]:
    """Let the block go on when the home cannot be written, and say so at the end."""
    with home.writes_optional() as failures:
        try:
            yield
        finally:
            if failures:
                text = f"What happened to {name} could not be recorded. {failures[0].message}"
                fix = "Once that is mended, `sky-ext status --refresh` puts the record right."
                report(Notice(f"{text} {fix}", warning=True))


def _records(name: str, report: Report) -> list[Rental] | None:
    """Return the rentals of that name, or None if the state file cannot be read."""
    try:
        return rentals.all_named(name)
    except database.TooNew:  # The newer release knows what a deletion would lose.
        raise
    except StateError as error:
        text = (
            f"Looking for {name} on the clouds instead: no bucket is saved, and nothing recorded."
        )
        report(Notice(f"{error.message} {text}", warning=True))
        return None


def _end_owner(name: str, cancel: Cancel, report: Report) -> Owner | None:
    """End the job, pool or service that the cluster belongs to, and return it if there is one.

    Otherwise the controller would rent another machine, and the bill would go on.
    """
    if owner := controller.request_cancel(name, cancel):
        report(Notice(f"{name} belongs to {owner.title}, which ends with it."))
    return owner
