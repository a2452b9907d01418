"""Walks a plan until one offer gives a working cluster."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sky_ext import errors, waiting
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.events import Notice, Report, Step
from sky_ext.planner.model import Choice, Plan
from sky_ext.task.model import Limits

# Asked about the first plan, and again about what is left of it before a dearer offer is tried.
Confirm = Callable[[Plan], bool]

# Each of these was rented and billed. More in a row point to the task, not to bad luck.
BAD_MACHINES_PER_CLOUD = 8
_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
_CENT = 0.005


@dataclass
class Failover:
    try_offer: Callable[[Choice, Limits], Fleet]  # leaves nothing behind when it fails
    report: Report
    confirm: Confirm | None
    ceiling: float | None = None  # the highest hourly cost that the user has approved
    bad_hosts: set[tuple[str, str]] = field(default_factory=set)
    bad_machines: Counter[str] = field(default_factory=Counter)
    failures: list[tuple[Choice, errors.SkyExtError]] = field(default_factory=list)

    def run(self, make_plan: Callable[[], Plan], retry_until_up: bool) -> Fleet:
        pauses = _pauses(self.report)
        while True:
            self.report(Step("Finding offers"))
            plan = make_plan()
            self.failures.clear()
            if fleet := self._walk(plan, ask_again=not retry_until_up):
                return fleet
            if not (retry_until_up and self._worth_retrying(plan)):
                raise self._failure(plan)
            self.report(Notice(self._failure(plan).message))
            next(pauses)

    def _walk(self, plan: Plan, ask_again: bool) -> Fleet | None:
        if plan.choices and self.ceiling is None:
            if self.confirm and not self.confirm(plan):
                raise errors.Cancelled("Not confirmed, so nothing was rented.")
            self.ceiling = plan.ceiling
        for choice in self._approved(plan, ask_again):
            waiting.checkpoint()
            try:
                return self.try_offer(choice, plan.limits)
            except (errors.InvalidRequest, errors.TeardownIncomplete):
                raise
            except (errors.CloudError, errors.NodeError, errors.PluginError) as error:
                self._note(choice, error)
        return None

    def _approved(self, plan: Plan, ask_again: bool) -> Iterator[Choice]:
        while left := self._left(plan):
            assert self.ceiling is not None
            within = [choice for choice in left if choice.hourly_cost <= self.ceiling + 1e-9]
            if within:
                yield within[0]
                continue
            reach = left[0].hourly_cost * 1.25
            ceiling = max(choice.hourly_cost for choice in left if choice.hourly_cost <= reach)
            dearer = Plan(tuple(left), ceiling, plan.limits, dearer=True)
            if not (ask_again and self.confirm and self.confirm(dearer)):
                return
            self.ceiling = ceiling

    def _left(self, plan: Plan) -> list[Choice]:
        return [choice for choice in plan.choices if not self._ruled_out(choice)]

    def _ruled_out(self, choice: Choice) -> bool:
        offer = choice.offer
        if (offer.cloud, offer.host) in self.bad_hosts:
            return True
        if self.bad_machines[offer.cloud] >= BAD_MACHINES_PER_CLOUD:
            return True
        for failed, error in self.failures:
            if failed is choice or (failed.offer.cloud == offer.cloud and _ends_cloud(error)):
                return True
            same_region = (failed.offer.cloud, failed.offer.region) == (offer.cloud, offer.region)
            if same_region and isinstance(error, errors.RegionUnavailable):
                return True
        return False

    def _note(self, choice: Choice, error: errors.SkyExtError) -> None:
        offer = choice.offer
        self.failures.append((choice, error))
        self.report(Notice(f"{_place(choice)}: {error.message}"))
        if isinstance(error, errors.BadHost | errors.WaitTimeout | errors.NodeError):
            self.bad_machines[offer.cloud] += 1
            if offer.host:
                self.bad_hosts.add((offer.cloud, offer.host))

    def _worth_retrying(self, plan: Plan) -> bool:
        if not plan.choices:
            return plan.worth_retrying
        spent = {cloud for cloud, bad in self.bad_machines.items() if bad >= BAD_MACHINES_PER_CLOUD}
        for choice, error in self.failures:
            if _ends_cloud(error) and not isinstance(error, errors.CloudUnreachable):
                spent.add(choice.offer.cloud)
        hoped = {choice.offer.cloud for choice in plan.choices}
        return bool((hoped | {item.cloud for item in plan.ruled_out if item.may_change}) - spent)

    def _failure(self, plan: Plan) -> errors.LaunchFailed:
        tried = Counter(
            (_place(choice), error.message, error.hint) for choice, error in self.failures
        )
        rows = [
            (f"{place} ({count} offers)" if count > 1 else place, reason, hint)
            for (place, reason, hint), count in tried.items()
        ]
        news = [item for item in plan.ruled_out if not item.routine]
        shown = news if rows or news else plan.ruled_out
        rows += [(item.cloud, item.reason, item.hint) for item in shown]
        width = max((len(place) for place, _, _ in rows), default=0)
        table = [f"  {place:<{width}}  {reason}" for place, reason, _ in rows]
        hints = [hint for _, _, hint in rows if hint]
        if left := self._left(plan):
            hints.append(
                f"The next offer costs ${left[0].hourly_cost:.2f}/h, above the approved "
                f"${self.ceiling:.2f}/h. To allow it, set resources.max_hourly_cost to "
                f"{left[0].hourly_cost + _CENT:.2f} or more."
            )
        if self._worth_retrying(plan):
            hints.append("Allow other GPUs, regions or clouds, or wait with --retry-until-up.")
        title = "Every offer that was tried failed" if self.failures else "No offer fits the task"
        return errors.LaunchFailed(
            "\n".join([f"{title}, and nothing is billing.", *table]),
            "\n".join(itertools.islice(dict.fromkeys(hints), 8)),
        )


def until_up(resume: Callable[[], Fleet], retry: bool, report: Report) -> Fleet:
    """A stopped cluster cannot move, so all that it can do about no capacity is wait."""
    pauses = _pauses(report)
    while True:
        try:
            return resume()
        except errors.OfferUnavailable as error:
            if not retry or isinstance(error, errors.BadHost):
                raise
            report(Notice(error.message))
            next(pauses)


def _pauses(report: Report) -> Iterator[None]:
    pause = _FIRST_PAUSE
    while True:
        report(Step(f"Trying again in {pause:.0f} s; Ctrl-C gives up"))
        waiting.sleep(pause)
        yield
        pause = min(pause * 2, _LONGEST_PAUSE)


def _ends_cloud(error: errors.SkyExtError) -> bool:
    narrower = errors.OfferUnavailable | errors.RegionUnavailable | errors.NodeError
    return not isinstance(error, narrower)


def _place(choice: Choice) -> str:
    return f"{choice.offer.infra} {choice.offer.machine}"
