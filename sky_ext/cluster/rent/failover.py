"""Walks a plan, one offer at a time or several, until one gives a working cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from sky_ext import errors, waiting
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.rent.commentary import Commentary
from sky_ext.cluster.rent.race import Entrant, Field, TryOffer
from sky_ext.cluster.rent.tally import SUSPICION, Tally, is_bad_machine, place
from sky_ext.events import Notice, Report, Step
from sky_ext.planner.model import Choice, Plan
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
        self._tally, self._commentary = Tally(), Commentary(report)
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
        with Field(self._name, plan, self._try_offer, self._commentary) as field:
            while True:
                if not field.running:  # else the entrants notice, and one may have won
                    waiting.checkpoint()
                if field.has_room and (choice := self._next(plan, field.running, ask_again)):
                    field.enter(choice)
                elif not field.running:
                    return None
                elif (done := field.next_ended()) and (fleet := self._settle(done, field.running)):
                    return fleet

    def _settle(self, entrant: Entrant, rivals: Sequence[Entrant]) -> Fleet | None:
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

    def _next(self, plan: Plan, running: Sequence[Entrant], ask_again: bool) -> Choice | None:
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
