"""Decides how long a plan waits for the user's own hardware, and says what to expect of it.

cluster/failover.py does the waiting.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from sky_ext import on_controller
from sky_ext.config import Config
from sky_ext.errors import UsageError
from sky_ext.names import duration
from sky_ext.planner.plans import Choice, Plan, Purpose
from sky_ext.task import usage
from sky_ext.task.spec import Limits, Recovery, Resources
from sky_ext.task.task import Task

# Without race_after, a queue gets this long. A scheduler may take minutes even with free nodes.
QUEUE_SECONDS = 600.0

_RUN_TASKS = (Purpose.CLUSTER, Purpose.JOBS, Purpose.REPLICA)


def places(config: Config, purpose: Purpose) -> tuple[Resources, ...]:
    """Return the places of `use_first` that apply. A rented controller cannot reach them."""
    return config.use_first if purpose in _RUN_TASKS and not on_controller.is_here() else ()


def with_wait(plan: Plan, race_after: float | None, task: Task, config: Config) -> Plan:
    """Return the plan with its wait: `race_after`, or else none unless there is a queue.

    Raises if the launch would give up before that wait is over.
    """
    deadlines = {"queue_timeout": config.queue_timeout} if plan.may_queue else {}
    if plan.purpose is Purpose.JOBS:
        max_wait = (task.recovery or Recovery()).max_wait
        deadlines = {key: config.for_job(max_wait).queue_timeout for key in deadlines}
        deadlines = {"max_wait": max_wait, **deadlines}
    for key, seconds in deadlines.items():
        if race_after and race_after >= seconds:
            raise UsageError(
                f"It would rent after {duration(race_after)} (--race-after), but {key} ends the "
                f"wait after {duration(seconds)}.",
                f"Lower --race-after, or raise {key}.",
            )
    return replace(plan, own_wait=race_after or (QUEUE_SECONDS if plan.may_queue else 0.0))


def notes(choice: Choice, task: Task, limits: Limits, purpose: Purpose) -> Iterator[str]:
    """Yield the notes on when the site, or our own default, takes the nodes away."""
    if seconds := choice.offer.time_limit:
        yield f"Its time limit is {duration(seconds)}. {_at_time_limit(task, purpose)}"
    idle = choice.traits.idle_seconds
    if idle is not None and limits.idle_seconds is None and purpose is Purpose.CLUSTER:
        yield f"After {duration(idle)} idle it is given back, and keeps its files. -i changes that."


def _at_time_limit(task: Task, purpose: Purpose) -> str:
    if purpose is Purpose.REPLICA or task.pool:
        return "It is then replaced."
    if purpose is not Purpose.JOBS:
        return "The job then ends, and only `sky-ext jobs launch` would go on in a new allocation."
    if task.recovery and task.recovery.runs_once:
        return "The job then fails, since its job_recovery is none."
    if task.checkpoints:
        return "The job then goes on from its checkpoint, in a new allocation."
    return "The job then starts again from the beginning, unless it has `checkpoints`."


def notices(plan: Plan, task: Task, config: Config, may_rent: bool) -> Iterator[str]:
    """Yield what happens while the user's own hardware is busy, and why any is passed over."""
    leading = [each for each in plan.choices if each.leads]
    offered = {each.offer.cloud for each in plan.choices}
    for each in plan.ruled_out if plan.choices else ():
        if each.leads and not each.is_fault and each.cloud not in offered:
            yield f"{each.cloud} is passed over: {each.reason} {each.hint}".strip()
    if leading and may_rent and not plan.rented:
        yield "No cloud has an offer (-v says why), so nothing is rented if your hardware is busy."
    if any(each.traits.queues for each in leading) and (text := _while_queued(plan, task, config)):
        is_managed = task.recovery and plan.purpose is Purpose.JOBS
        own = config.for_job(task.recovery.max_wait) if task.recovery and is_managed else config
        yield f"{text} It waits up to {duration(own.queue_timeout)} in the queue."


def _while_queued(plan: Plan, task: Task, config: Config) -> str:
    """Say whether the job needs this computer when its turn in the queue comes."""
    if plan.purpose is Purpose.REPLICA or task.pool or not (task.run or task.setup):
        return ""
    keep = "this command running" if plan.purpose is Purpose.CLUSTER else "this computer awake"
    if plan.fallback:
        return f"While it is queued, keep {keep}: the job goes to whichever machine is ready first."
    if not all(each.traits.stages for each in plan.choices if each.traits.queues):
        return f"While it is queued, keep {keep}, since only a running node takes the job."
    if needs := usage.needs_running_node(task, bool(config.notify)):
        return f"A queued job waits for {needs}, which only a running node takes, so keep {keep}."
    return "A queued job starts even with this computer closed, since its files are sent first."
