"""What has failed in a launch, what that rules out, and the error when nothing is left."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field

from sky_ext import errors
from sky_ext.planner.model import Choice, Plan

# Each of these was rented and billed. More in a row point to the task, not to bad luck.
BAD_MACHINES_PER_CLOUD = 8
SUSPICION = "Running machines could not be reached, so suspect your own network."
_SILENT_PLACES, _SILENT_MACHINES = 2, 3  # either is enough for that
_CENT = 0.005


@dataclass
class Tally:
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


def is_bad_machine(error: BaseException) -> bool:
    return isinstance(error, errors.BadHost | errors.WaitTimeout | errors.NodeError)


def is_refusal(error: BaseException) -> bool:
    """The cloud would not rent the offer, so no machine has run."""
    refused = isinstance(error, errors.OfferUnavailable | errors.RegionUnavailable)
    return refused and not is_bad_machine(error)


def place(choice: Choice) -> str:
    return f"{choice.offer.infra} {choice.offer.machine}"


def _ends_cloud(error: errors.SkyExtError) -> bool:
    return not (is_refusal(error) or is_bad_machine(error))
