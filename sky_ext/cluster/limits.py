"""Arms limits on the nodes, reads back what they enforce, and works out why a node stopped."""

from __future__ import annotations

import math
import re
import time
from contextlib import suppress
from dataclasses import asdict, fields, replace
from typing import Any

from sky_ext import errors, names, parallel
from sky_ext.agent.wire import SAVED_MARK, TRAFFIC_MARK
from sky_ext.cluster import cloud_state, traffic
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config
from sky_ext.errors import CloudError, StateError
from sky_ext.offers import Feature
from sky_ext.planner.caveats import unenforceable
from sky_ext.provision.boot import HALTED_MARK, READY_MARK
from sky_ext.provision.registry import Cloud
from sky_ext.state import jobs, machines, rentals
from sky_ext.state.meter import Meter
from sky_ext.state.records import BY_USER, Cause, Rental, Stop
from sky_ext.task.spec import Limits

_SHORTEST_IDLE = 60.0  # This is what --down means with no other limit.
_RESTART_ALLOWANCE = 300.0

_CLOCK_SKEW = 120
_CAUSES = "|".join(cause.value for cause in Cause)
_UNSEEN_SECONDS = 60
_LOGGED = rf"(?m){re.escape(HALTED_MARK)}({_CAUSES})(.*?)(?: at (\d+))?\s*$"
_LOGGED_TRAFFIC = rf"{re.escape(TRAFFIC_MARK)}((?:\d{{1,9}}\.\d{{6}} ?)+)"


def merge_limits(
    rental: Rental, given: Limits, config: Config, accept_unenforced: bool = False
) -> Limits | None:
    """Lay the given limits over the rental's. Return None if there is nothing to arm."""
    if given == Limits():
        return None
    if given.idle_seconds is not None:  # As with `sky`, an idle time by itself means a stop.
        given = replace(given, down=bool(given.down))
    limits = given.over(rental.limits)
    if given.down and not limits.any:
        limits = replace(limits, idle_seconds=_SHORTEST_IDLE)
    if reason := unenforceable(limits, cloud_state.cloud_of(rental, config), rental.offer):
        if accept_unenforced:
            return None
        raise errors.Unsupported(
            f"Cluster {rental.name!r} cannot enforce these limits. {reason}",
            f"Its limits are unchanged. `sky-ext down {rental.name}` ends "
            f"{'it' if rental.is_free else 'its bill'}.",
        )
    check_not_used_up(rental, limits)
    check_within_deadline(rental, limits, config)
    if any(each.results for each in jobs.awaited(rental.name_on_cloud)):
        check_results_outlast(rental, limits, config)
    return limits


def check_results_outlast(rental: Rental, limits: Limits, config: Config) -> None:
    """Raise if a limit would delete local results, on a cluster that cannot stop instead."""
    may_wait = rental.is_free and limits.max_duration is None
    if limits.any and limits.down and not may_wait and _cannot_stop(rental, config):
        raise errors.Unsupported(
            f"Cluster {rental.name!r} cannot stop, so its limit would delete results that this "
            "computer has not fetched in time.",
            "Send the results to a bucket, or use a cluster that can stop.",
        )


def final_deadline(rental: Rental, config: Config) -> float | None:
    """Return the seconds after which starting nodes have had all their time, and time to save."""
    if (allowed := rental.limits.max_duration) is None:
        return None
    ending = config.grace_period + config.save_timeout + config.guard_seconds
    return max(allowed - rental.meter.totals()[1], 0) + ending


def check_within_deadline(rental: Rental, limits: Limits, config: Config) -> None:
    """Raise if the limits promise time that the deadline behind the old max_duration would take."""
    if rental.limits.max_duration is None or not (rental.ends_at and rental.meter.running):
        return
    cloud = cloud_state.cloud_of(rental, config)
    left = rental.ends_at - time.time() - config.grace_period - config.save_timeout
    most = max(rental.meter.totals()[1] + left, rental.limits.max_duration)
    if cloud.traits.keeps_deadline and (limits.max_duration or math.inf) > most:
        again = "stop it, and give the limit to `start`"
        if cloud.lacks(Feature.STOP, rental.offer):
            again = "save your work, and launch a new cluster"
        raise errors.Unsupported(
            f"{cloud.title} holds a deadline behind the max_duration of {rental.name!r}, and lets "
            f"nobody put it off. So the limit can be at most {names.duration(most)}.",
            f"Its limits are unchanged. For more time, {again}.",
        )


def check_not_used_up(rental: Rental, limits: Limits, certain: bool = False) -> None:
    """Raise if the rental has already spent its budget or its time.

    Unless `certain`, a cluster that may have stopped early gets the benefit of the doubt.
    """
    if rental.stop and len(rental.stop.causes) > 1 and not certain:
        return
    spent, ran = rental.spent, rental.meter.totals()[1]
    if limits.max_cost is not None and spent >= limits.max_cost:
        raise errors.ClusterError(
            f"Cluster {rental.name!r} has spent ${spent:.2f} of its ${limits.max_cost:g} budget.",
            "Give a higher --max-cost, which counts what is already spent.",
        )
    if limits.max_duration is not None and ran >= limits.max_duration:
        raise errors.ClusterError(
            f"Cluster {rental.name!r} has run for {ran:.0f} s of its {limits.max_duration:g} s.",
            "Give a longer --max-duration, which counts the time already used.",
        )


def arm_limits(nodes: Fleet, limits: Limits, config: Config) -> None:
    """Arm the limits on the nodes that are connected, and record what the head enforces."""
    order = guard_arguments(nodes.rental, limits, config)
    if 0 in nodes.by_rank:
        # The head comes first, since it may answer that it is too late.
        nodes.head.call("arm", **order)
    nodes.rental = rentals.limited(nodes.rental, limits)
    workers = [agent for rank, agent in nodes.by_rank.items() if rank]
    parallel.map_all(lambda agent: agent.call("arm", **order), workers)
    trouble = read_back_limits(nodes) if 0 in nodes.by_rank else ""
    if len(nodes.by_rank) == nodes.rental.num_nodes:
        nodes.rental = rentals.up(nodes.rental, trouble)


def guard_arguments(rental: Rental, limits: Limits, config: Config) -> dict[str, Any]:
    """Return the arguments with which the agent's `arm` enforces these limits."""
    spent, ran = rental.meter.totals()
    idles = limits.idle_seconds is not None and limits.idle_seconds >= 0
    enforced = {
        **asdict(limits),
        "idle_seconds": limits.idle_seconds if idles else None,
        "wait_for": limits.wait_for or "jobs_and_ssh",
        "down": bool(limits.down),
        "gpu_idle": limits.gpu_idle if limits.watches_gpus else None,
        "can_stop": not (limits.down and _cannot_stop(rental, config)),
        "save_timeout": config.save_timeout,
        # A stop that strands no results need not hold the GPUs for them.
        "results_wait": 0 if rental.has_storage_route and not limits.down else config.results_wait,
        "grace": config.grace_period,
        "hourly_cost": rental.running_cost,
        "stopped_cost": rental.stopped_cost,
        "restart_allowance": min(_RESTART_ALLOWANCE, config.guard_seconds),
    }
    wanted = limits.any or limits.watches_gpus
    used = {"spent": spent, "ran": ran, "known_traffic": traffic.known(rental)}
    return {"limits": enforced if wanted else None, **used}


def _cannot_stop(rental: Rental, config: Config) -> bool:
    return bool(cloud_state.cloud_of(rental, config).lacks(Feature.STOP, rental.offer))


def read_back_limits(nodes: Fleet) -> str:
    """Store what the head really enforces, and return what is wrong with that, if anything."""
    traffic.exchange(nodes)
    rental, state = nodes.rental, nodes.head.call("guard")
    if said := state["limits"]:
        limits = Limits(**{item.name: said.get(item.name) for item in fields(Limits)})
        rental = rentals.armed(rental, limits, said["grace"])
    else:
        rental = rentals.armed(rental, None)
    if ledger := state["ledger"]:  # The node saw stops and restarts that we did not.
        rental = rentals.metered(rental, rental.meter.corrected(ledger["spent"], ledger["ran"]))
    nodes.rental = rental
    if halting := state["halting"]:
        if halting["problem"] and Feature.STOP in rental.offer.lacks and rental.is_free:
            return (
                f"it has reached its limit ({halting['reason']}), and runs on since it cannot stop "
                f"and holds work that is not saved; `sky-ext down {rental.name}` saves that first"
            )
        refused = f", but the cloud refuses: {halting['problem']}" if halting["problem"] else ""
        return f"it is shutting itself off ({halting['reason']}){refused}"
    if (rental.limits.any or rental.limits.watches_gpus) and not rental.armed:
        return f"its limits are not armed; run `sky-ext autostop {rental.name}`"
    return ""


def record_stop(rental: Rental, cloud: Cloud, head_id: str) -> Rental:
    """Record a stop that we have just seen, by what the head logged or else by its limits."""
    if rental.stop == BY_USER:
        return rentals.stopped(rental, BY_USER)
    armed = rental.armed
    console = _console(rental, cloud, head_id) if armed or not rental.claimed else ""
    if counts := re.findall(_LOGGED_TRAFFIC, console):
        rental = traffic.record_counts(rental, [float(word) for word in counts[-1].split()])
    if logged := _logged_halt(rental, console):
        cause, saved, when = logged
        meter = stopped_meter(rental, rental.stopped_cost, when)
        if armed and cause is Cause.BUDGET:  # The node's word beats our estimate.
            for_time = (armed.max_cost or 0) - rental.traffic.total
            meter = replace(meter, spent=max(meter.spent, for_time))
        if armed and cause is Cause.DURATION:
            meter = replace(meter, ran=max(meter.ran, armed.max_duration or 0))
        rental, stop = rentals.flushed(rental, saved), Stop((cause,))
    else:
        hard = limit_reached(rental)[0]
        idle_seconds = armed.idle_seconds if armed else None
        had_time = idle_seconds is not None and time.time() - rental.up_since >= idle_seconds
        idle = Cause.IDLE if had_time else None
        meter = stopped_meter(rental, rental.stopped_cost)
        stop = Stop(tuple(filter(None, (hard, idle))), certain=False)
    return rentals.stopped(rentals.metered(rental, meter), stop)


def stopped_meter(rental: Rental, rate: float, when: float | None = None) -> Meter:
    """Return the meter of a rental that is found off, and went off at `when` if that is known.

    Otherwise it may have billed up to now, or up to a hard limit. For a machine of the controller,
    which notes each answer, only the time up to the last one counts as spent.
    """
    meter, machine = rental.meter, machines.named(rental.name)
    if when and when > meter.now() + _UNSEEN_SECONDS:  # The node's clock and ours disagree.
        when = None
    if when or not meter.running:
        return meter.changed(rate, False, when)
    latest = limit_reached(rental)[1]
    if machine and machine.is_held and machine.owner.runs_jobs and rental.claimed:
        return meter.stopped_between(rate, machine.seen or meter.at, latest)
    return meter.changed(rate, False, latest)


def ended_meter(rental: Rental, rate: float) -> Meter:
    """Return the meter of a rental whose stop or deletion the cloud has just confirmed.

    A job's machine that has not answered lately may have gone off long before that.
    """
    meter, machine = rental.meter, None
    with suppress(StateError):  # A damaged state must not keep a bill running.
        machine = machines.named(rental.name)
    if machine and machine.owner.runs_jobs and meter.now() - machine.seen > _UNSEEN_SECONDS:
        return stopped_meter(rental, rate)
    return meter.changed(rate, running=False)


def halted_itself(rental: Rental, cloud: Cloud, instance_id: str) -> bool:
    """Return whether the node logged a halt of its own in its latest boot."""
    if rental.claimed and not rental.armed:
        return False
    latest = _console(rental, cloud, instance_id).rpartition(READY_MARK)[2]
    return bool(re.search(_LOGGED, latest))


def limit_reached(rental: Rental) -> tuple[Cause | None, float | None]:
    """Estimate which hard limit was reached first, and when the node then halted."""
    armed, meter, ends = rental.armed, rental.meter, {}
    if armed and armed.max_cost is not None and meter.rate:
        left = max(0.0, armed.max_cost - meter.spent - rental.traffic.total)
        ends[Cause.BUDGET] = meter.at + left / meter.rate * 3600
    if armed and armed.max_duration is not None:
        ends[Cause.DURATION] = meter.at + armed.max_duration - meter.ran
    first = min(ends, key=ends.__getitem__, default=None)
    if first is None or ends[first] > meter.now():
        return None, None
    return first, ends[first] + rental.grace


def _logged_halt(rental: Rental, console: str) -> tuple[Cause, bool, float | None] | None:
    """Return the head's logged halt: its cause, whether the buckets were saved, and its time."""
    if not (marks := re.findall(_LOGGED, console)):
        return None
    cause, detail, when = marks[-1]
    current = float(when) > rental.up_since - _CLOCK_SKEW if when else not rental.claimed
    is_saved = detail == SAVED_MARK or not (detail or rental.writes_back)
    return (Cause(cause), is_saved, float(when) if when else None) if current else None


def _console(rental: Rental, cloud: Cloud, instance_id: str) -> str:
    """Return a node's console output, or nothing if the cloud does not give it."""
    if cloud.has("read_console"):
        with suppress(CloudError):  # The stop is known even without its reason.
            return cloud.optional.read_console(instance_id, rental.provider_config)
    return ""
