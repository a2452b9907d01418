"""Walks a plan, one offer at a time or several, until one gives a working cluster.

What has failed in a launch, what that rules out, and the error when nothing is left.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from sky_ext import errors, waiting
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.race import (
    Attempt,
    RaceProgress,
    RaceRunner,
    TryOffer,
    is_bad_machine,
    is_refusal,
    place,
)
from sky_ext.events import Notice, Report, Step
from sky_ext.planner.plans import Choice, Plan
from sky_ext.state import waits

# Asked about the first plan, and again about what is left of it before a dearer offer is tried.
Confirm = Callable[[Plan], bool]

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
_NEAR = 1.25  # times the best price that is left


class Failover:
    def __init__(
        self, name: str, try_offer: TryOffer, report: Report, confirm: Confirm | None
    ) -> None:
        self._name, self._try_offer, self._report, self._confirm = name, try_offer, report, confirm
        self._ceiling: float | None = None  # the highest hourly cost that the user has approved
        self._tally, self._commentary = Failures(), RaceProgress(report)
        self._unconfirmed: errors.TeardownIncomplete | None = None

    def run(self, make_plan: Callable[[], Plan], retry_until_up: bool, num_nodes: int) -> Fleet:
        self._report(Step("Finding offers"))
        pauses = _pauses()
        with ExitStack() as stack:
            wait: waits.Posted | None = None
            while True:
                plan = make_plan()
                self._tally.failures.clear()
                if fleet := self._walk(plan, ask_again=not retry_until_up):
                    return fleet
                self._commentary.refusals()  # what follows tells them
                if fatal := self._unconfirmed or self._tally.network_suspected():
                    raise fatal
                if not (retry_until_up and self._tally.worth_retrying(plan)):
                    raise self._tally.failure(plan, self._ceiling)
                why = self._tally.in_a_line(plan)
                wait = wait or stack.enter_context(waits.posted(self._name, num_nodes))
                wait.update(why, pause := next(pauses))
                _pause(why, pause, self._report)

    def _walk(self, plan: Plan, ask_again: bool) -> Fleet | None:
        if plan.choices and self._ceiling is None:
            if self._confirm and not self._confirm(plan):
                raise errors.Cancelled("Not confirmed, so nothing was rented.")
            self._ceiling = plan.ceiling
            if plan.race:
                self._report(Step(f"Racing up to {plan.race.size} offers"))
        with RaceRunner(self._name, plan, self._try_offer, self._commentary) as field:
            while True:
                if not field.running:  # else the entrants notice, and one may have won
                    waiting.checkpoint()
                if field.has_room and (choice := self._next(plan, field.running, ask_again)):
                    field.enter(choice)
                elif not field.running:
                    return None
                elif (done := field.next_ended()) and (fleet := self._settle(done, field.running)):
                    return fleet

    def _settle(self, entrant: Attempt, rivals: Sequence[Attempt]) -> Fleet | None:
        outcome = entrant.outcome
        if isinstance(outcome, Fleet):
            if entrant.racing:
                with outcome.closed_on_failure():
                    cost = f"${outcome.rental.running_cost:.2f}/h"
                    self._commentary.say(Notice(f"{place(entrant.choice)} won, at {cost}."))
                    entrant.report.won()
            return outcome
        assert outcome
        if isinstance(outcome, errors.TeardownIncomplete):
            self._unconfirmed = self._unconfirmed or outcome
        elif isinstance(outcome, errors.InvalidRequest):
            raise outcome
        elif isinstance(outcome, errors.CloudError | errors.NodeError | errors.PluginError):
            warned = self._tally.network_suspected()
            self._tally.note(entrant.choice, outcome)
            self._commentary.failed(entrant.choice, outcome)
            if rivals and not warned and self._tally.network_suspected():
                self._commentary.say(Notice(f"{SUSPICION} No more are rented.", warning=True))
        else:
            raise outcome
        entrant.report.out()
        return None

    def _next(self, plan: Plan, running: Sequence[Attempt], ask_again: bool) -> Choice | None:
        """The offer to enter now, if any. A dearer one needs consent, and an empty field."""
        tally = self._tally
        if (
            self._unconfirmed
            or tally.network_suspected()
            or (running and tally.network_in_doubt)
            or tally.race_is_spent(plan, len(running))
        ):
            return None
        entered = [entrant.choice for entrant in running]
        busy = {(each.offer.cloud, each.offer.host) for each in entered if each.offer.host}
        left = [
            each for each in tally.left(plan) if (each.offer.cloud, each.offer.host) not in busy
        ]
        if not left:
            return None
        assert self._ceiling is not None
        if within := [choice for choice in left if choice.hourly_cost <= self._ceiling + 1e-9]:
            bad = [choice for choice, error in tally.failures if is_bad_machine(error)]
            return _spread(within, entered + bad) if plan.race else within[0]
        reach = left[0].hourly_cost * _NEAR
        ceiling = max(choice.hourly_cost for choice in left if choice.hourly_cost <= reach)
        dearer = Plan(tuple(left), ceiling, plan.limits, dearer=True, race=plan.race)
        if running or not (ask_again and self._confirm and self._confirm(dearer)):
            return None
        self._ceiling = ceiling
        return self._next(plan, running, ask_again)


def _spread(offers: Sequence[Choice], entered: Sequence[Choice]) -> Choice:
    """Of those about as good as the best, the one on the least used cloud, and then place.

    Hosts of one place tend to be slow together, but the winner's price holds for the whole job.
    """
    best = offers[0]
    near = [o for o in offers if o.tier == best.tier and o.hourly_cost <= best.hourly_cost * _NEAR]
    clouds = Counter(each.offer.cloud for each in entered)
    return min(near, key=lambda o: (clouds[o.offer.cloud], sum(each is o for each in entered)))


def until_up(resume: Callable[[], Fleet], retry: bool, report: Report) -> Fleet:
    """A stopped cluster cannot move, so all that it can do about no capacity is wait."""
    pauses = _pauses()
    while True:
        try:
            return resume()
        except errors.OfferUnavailable as error:
            if not retry or isinstance(error, errors.BadHost):
                raise
            _pause(error.message, next(pauses), report)


def _pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(pause * 2, _LONGEST_PAUSE)


def _pause(why: str, seconds: float, report: Report) -> None:
    report(Step(f"{why} Trying again in {seconds:.0f} s; Ctrl-C gives up"))
    waiting.sleep(seconds)


# Each of these was rented and billed. More in a row point to the task, not to bad luck.
BAD_MACHINES_PER_CLOUD = 8
SUSPICION = "Running machines could not be reached, so suspect your own network."
_SILENT_PLACES, _SILENT_MACHINES = 2, 3  # either is enough for that
_CENT = 0.005


@dataclass
class Failures:
    failures: list[tuple[Choice, errors.SkyExtError]] = field(default_factory=list)  # this round's
    rented: int = 0  # attempts of all rounds that failed, and may have been billed
    _bad_hosts: set[tuple[str, str | None]] = field(default_factory=set)
    _bad_machines: Counter[str] = field(default_factory=Counter)
    _silent: list[tuple[Choice, errors.NoLogin]] = field(default_factory=list)
    _logged_in: bool = False

    def note(self, choice: Choice, error: errors.SkyExtError) -> None:
        offer = choice.offer
        self.failures.append((choice, error))
        self.rented += not is_refusal(error)
        if is_bad_machine(error):
            self._bad_machines[offer.cloud] += 1
            if offer.host:
                self._bad_hosts.add((offer.cloud, offer.host))
        if isinstance(error, errors.NoLogin):
            self._silent.append((choice, error))
        self._logged_in |= isinstance(error, errors.FallsShort | errors.NodeError)

    def left(self, plan: Plan) -> list[Choice]:
        return [choice for choice in plan.choices if not self._ruled_out(choice, bool(plan.race))]

    @property
    def network_in_doubt(self) -> bool:
        """One more silent machine would settle it, so a race should hear its entrants first."""
        return not self._logged_in and len(self._silent) >= _SILENT_MACHINES - 1

    def network_suspected(self) -> errors.LaunchFailed | None:
        places = {(choice.offer.infra, choice.offer.host) for choice, _ in self._silent}
        enough = len(places) >= _SILENT_PLACES or len(self._silent) >= _SILENT_MACHINES
        if self._logged_in or not enough:
            return None
        rows = [f"{place(choice)}: {error.message}" for choice, error in self._silent]
        return errors.LaunchFailed(
            "\n  ".join([f"{SUSPICION} Nothing is billing.", *rows]),
            "A firewall or VPN may block SSH. Try another network, or set ssh_proxy_command in "
            "config.yaml. If the network is fine, launch again, or raise ssh_timeout there.",
        )

    def worth_retrying(self, plan: Plan) -> bool:
        if not plan.choices:
            return plan.worth_retrying
        if self.race_is_spent(plan):
            return False
        bad = self._bad_machines
        spent = {cloud for cloud in bad if bad[cloud] >= BAD_MACHINES_PER_CLOUD}
        for choice, error in self.failures:
            if _ends_cloud(error) and not isinstance(error, errors.CloudUnreachable):
                spent.add(choice.offer.cloud)
        hoped = {choice.offer.cloud for choice in plan.choices}
        return bool((hoped | {item.cloud for item in plan.ruled_out if item.may_change}) - spent)

    def race_is_spent(self, plan: Plan, running: int = 0) -> bool:
        return bool(plan.race and self.rented + running >= plan.race.most_rented)

    def failure(self, plan: Plan, ceiling: float | None) -> errors.LaunchFailed:
        rows = self._rows(plan)
        width = max((len(where) for where, _, _ in rows), default=0)
        table = [f"  {where:<{width}}  {reason}" for where, reason, _ in rows]
        hints = [hint for _, _, hint in rows if hint]
        if self.race_is_spent(plan):
            hints.append(f"The race has rented all {self.rented} machines that its plan allows.")
        elif left := self.left(plan):
            hints.append(
                f"The next offer costs ${left[0].hourly_cost:.2f}/h, above the approved "
                f"${ceiling:.2f}/h. To allow it, set resources.max_hourly_cost to "
                f"{left[0].hourly_cost + _CENT:.2f} or more."
            )
        if self.worth_retrying(plan):
            hints.append("Allow other GPUs, regions or clouds, or wait with --retry-until-up.")
        title = "Every offer that was tried failed" if self.failures else "No offer fits the task"
        return errors.LaunchFailed(
            "\n".join([f"{title}, and nothing is billing.", *table]),
            "\n".join(itertools.islice(dict.fromkeys(hints), 8)),
        )

    def in_a_line(self, plan: Plan) -> str:
        """Why this round gave no machine."""
        firsts: dict[str, str] = {}
        for choice, error in self.failures:
            firsts.setdefault(choice.offer.cloud, error.message)
        counts = Counter(choice.offer.cloud for choice, _ in self.failures)
        parts = [f"{cloud}, {counts[cloud]} tried: {said}" for cloud, said in firsts.items()]
        parts += [f"{item.cloud}: {item.reason}" for item in plan.ruled_out if item.may_change]
        return " ".join(" ".join(parts).split()) or "No offer is within the approved price."

    def _rows(self, plan: Plan) -> list[tuple[str, str, str]]:
        """Offers of one cloud that got the same answer share a row."""
        alike: dict[tuple[str, str, str], list[Choice]] = {}
        for choice, error in self.failures:
            alike.setdefault((choice.offer.cloud, error.message, error.hint), []).append(choice)
        rows = []
        for (cloud, reason, hint), choices in alike.items():
            where = place(choices[0]) if len(set(map(place, choices))) == 1 else cloud
            count = len(set(map(id, choices)))
            rows.append((f"{where} ({count} offers)" if count > 1 else where, reason, hint))
        news = [item for item in plan.ruled_out if not item.routine]
        shown = news if rows or news else plan.ruled_out
        return rows + [(item.cloud, item.reason, item.hint) for item in shown]

    def _ruled_out(self, choice: Choice, racing: bool) -> bool:
        offer = choice.offer
        if (offer.cloud, offer.host) in self._bad_hosts:
            return True
        if self._bad_machines[offer.cloud] >= BAD_MACHINES_PER_CLOUD:
            return True
        for failed, error in self.failures:
            # An offer that names no host stands for many, so a race may draw from it again.
            if failed is choice and not (racing and is_bad_machine(error)):
                return True
            if failed.offer.cloud == offer.cloud and _ends_cloud(error):
                return True
            same_region = (failed.offer.cloud, failed.offer.region) == (offer.cloud, offer.region)
            if same_region and isinstance(error, errors.RegionUnavailable):
                return True
        return False


def _ends_cloud(error: errors.SkyExtError) -> bool:
    return not (is_refusal(error) or is_bad_machine(error))
