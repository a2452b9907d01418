"""Asks the clouds that a task can use for offers, and makes a plan of those that fit."""

from __future__ import annotations

import functools
import heapq
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sky_ext import errors
from sky_ext.config import Config
from sky_ext.offers import Feature, Offer, OfferRequest
from sky_ext.planner import caveats, dead_ends, fit, misfits, own_hardware
from sky_ext.planner.candidates import (
    Candidate,
    Volumes,
    is_named_only,
    offer_request,
    read_candidates,
    used_first,
)
from sky_ext.planner.caveats import unenforceable
from sky_ext.planner.clouds import ask_all, enabled_clouds
from sky_ext.planner.plans import (
    TYPICAL_SECONDS,
    Choice,
    Plan,
    Purpose,
    Race,
    Ranking,
    RuledOut,
)
from sky_ext.provision import registry
from sky_ext.provision.registry import Cloud
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

# Each failed try takes from seconds to minutes, so failover never gets further than this.
KEPT_PER_REQUEST = 100

_MAY_CHANGE = (errors.OfferUnavailable, errors.RegionUnavailable, errors.CloudUnreachable)
# Any other error keeps a cloud from saying what it has.
_ANSWERS = (errors.OfferUnavailable, errors.RegionUnavailable, errors.Unsupported)

# A race replaces this many failed machines and no more, so that its cost has a bound.
REPLACEMENTS = 7


def plan(
    task: Task,
    config: Config,
    volumes: Volumes | None = None,
    accept_unenforced: bool = False,
    purpose: Purpose = Purpose.CLUSTER,
) -> Plan:
    """Return the ranked offers for a task. When nothing fits, `ruled_out` says why.

    Raises `UsageError` for a request or a setting that is wrong in itself.
    """

    def plan_for(each: Task) -> Plan:
        return _plan(each, config, volumes or {}, accept_unenforced, purpose)

    found = plan_for(task)
    if not found.choices:
        return dead_ends.explained(found, task, config, plan_for)
    return _race_within_budget(found.without_dear_traffic())


def _race_within_budget(plan: Plan) -> Plan:
    """Cut a race to the entrants whose image pulls max_cost can pay for."""
    if (most := plan.machines_affordable()) >= plan.machines_at_once:
        return plan
    outcome = f"The race has only {most:g} entrants" if most > 1 else "There is no race"
    notice = f"{outcome}, since the traffic of more would use up max_cost."
    return replace(plan.racing_at_most(int(most)), notices=(*plan.notices, notice))


def _plan(
    task: Task, config: Config, volumes: Volumes, accept_unenforced: bool, purpose: Purpose
) -> Plan:
    wanted, notices = read_candidates(task)
    wanted = [*used_first(wanted, own_hardware.places(config, purpose)), *wanted]
    limits = task.limits.over(config.limits)
    search = _Search(task, config, volumes, limits, accept_unenforced, purpose)
    by_cloud, passed_over = _clouds_to_ask(wanted, config, search.volumes)
    found = {name: _Findings() for name in by_cloud}
    answers = ask_all(
        list(by_cloud),
        lambda name: search.cloud(name, by_cloud[name], found[name]),
        grace=config.plan_timeout,
        awaited=lambda name: found[name].own,
    )
    ruled_out: list[RuledOut] = []
    ranks = {name: min(each.rank for each in by_cloud[name]) for name in by_cloud}
    for_rent = [ranks[name] for name, each in found.items() if each.is_asked and not each.own]
    for name, answer in answers.items():
        if isinstance(answer, errors.UsageError):
            raise answer
        reasons = list(found[name].ruled_out)
        if isinstance(answer, errors.SkyExtError):
            reasons.append(_ruled_out(name, answer))
        if found[name].own:
            leads = ranks[name] <= min(for_rent, default=ranks[name])
            queues = found[name].queues
            reasons = [replace(e, leads=leads, queues=queues, routine=False) for e in reasons]
        ruled_out += reasons
    ranked = Ranking([entry for each in found.values() for entry in each.choices])
    made = Plan(ranked.choices(), ranked.ceiling(purpose), limits, (*ruled_out, *passed_over))
    made, about_race = _with_race(replace(made, purpose=purpose), task, config)
    notices += own_hardware.notices(made, task, config, bool(for_rent))
    warnings: list[str] = []
    remarks = list(ranked.remarks())
    if purpose is Purpose.CLUSTER:  # The others' limits are ours, and their owners explain them.
        warnings += caveats.limit_warnings(limits, task)
        if not limits.any and made.rented:
            notices.append(caveats.NO_LIMIT_IF_RENTED if made.fallback else caveats.NO_LIMIT)
            remarks.append(caveats.default_limit_remark())
    notices += [*ranked.notices(), *about_race]
    return replace(made, notices=tuple(notices), warnings=tuple(warnings), remarks=tuple(remarks))


def _clouds_to_ask(
    wanted: Sequence[Candidate], config: Config, volumes: Volumes
) -> tuple[dict[str, list[Candidate]], list[RuledOut]]:
    """Return the candidates for each cloud to ask, and why the other clouds are passed over.

    It loads no cloud, since each import takes time.
    """
    homes = sorted({f"{cloud}/{volume.zone}" for cloud, volume in volumes.values()})
    if homes[1:]:
        raise errors.TaskError(
            f"The task's volumes are in different places: {', '.join(homes)}.",
            "A machine can mount only the volumes of its own zone.",
        )
    by_cloud: dict[str, list[Candidate]] = {}
    passed_over: list[RuledOut] = []
    for name in registry.installed():
        usable = [each for each in wanted if each.resources.cloud in (None, name)]
        skip = functools.partial(
            RuledOut, name, routine=all(each.resources.cloud is None for each in usable)
        )
        if not usable:
            passed_over.append(skip("The task names another cloud."))
        elif name not in enabled_clouds(config):
            passed_over.append(skip("It is not among allowed_clouds in config.yaml."))
        elif any(cloud != name for cloud, _ in volumes.values()):
            passed_over.append(skip(f"The task's volume is in {homes[0]}."))
        else:
            by_cloud[name] = usable
    return by_cloud, passed_over


@dataclass
class _Findings:
    """One cloud's offers. Its thread adds as it goes, so a slow cloud's early offers count."""

    # Each choice comes with its candidate's rank.
    choices: list[tuple[int, Choice]] = field(default_factory=list)
    ruled_out: list[RuledOut] = field(default_factory=list)
    is_asked: bool = False
    own: bool = False  # It is the user's own hardware, and is asked.
    queues: bool = False


@dataclass(frozen=True)
class _Search:
    """Finds the offers of one cloud that fit a task and its limits."""

    task: Task
    config: Config
    volumes: Volumes
    limits: Limits
    accept_unenforced: bool
    purpose: Purpose

    def cloud(self, name: str, wanted: Sequence[Candidate], found: _Findings) -> bool:
        """Add a cloud's offers for each candidate to `found`. Return whether any is for rent."""
        overrides = self.task.cloud_settings.get(name)
        is_named = any(each.resources.cloud == name for each in wanted)
        if overrides and not is_named and is_named_only(name):
            overrides = None  # They count for nothing, so a wrong one must not stop the launch.
        cloud = registry.load(name, self.config, overrides)
        if not cloud.traits.is_free and any(each.is_from_config for each in wanted):
            raise errors.UsageError(
                f"use_first in config.yaml names {name}, whose machines are rented.",
                "List only your own hardware there. A task's `ordered` puts one cloud first.",
            )
        if cloud.traits.named_only:
            wanted = [each for each in wanted if each.resources.cloud == name]
        found.is_asked, found.own = bool(wanted), bool(wanted) and cloud.traits.is_free
        found.queues = cloud.traits.queues
        if not wanted:
            hint = f"Name it with --infra {name}."
            found.ruled_out.append(RuledOut(name, "It is used only when named.", hint, True))
        for candidate in wanted:
            try:
                found.choices += [(candidate.rank, one) for one in self._choices(cloud, candidate)]
            except _ANSWERS as error:
                label = f"For {candidate.label}: " if wanted[1:] else ""
                found.ruled_out.append(_ruled_out(name, error, label))
        return not found.own and any(choice.offer.stock != "none" for _, choice in found.choices)

    def _choices(self, cloud: Cloud, candidate: Candidate) -> list[Choice]:
        """Return the cloud's best offers for one candidate, each with its notes."""
        request = offer_request(candidate, cloud, self.task, self.volumes)
        for feature in Feature:
            if feature in request.needs and (reason := cloud.lacks(feature)):
                raise errors.Unsupported(reason)
        guarding = (
            *caveats.limit_needs(self.limits),
            *caveats.result_needs(self.task, self.limits),
        )
        asked = replace(request, needs=request.needs.union(guarding))
        try:
            offers = self._listed(cloud, asked, request)
        except (errors.OfferUnavailable, errors.Unsupported) as error:
            error.hint = self._plus_hint(cloud, asked, request) or error.hint
            raise
        offers = _shortlist([*offers, *self._newer_gpus(cloud, asked, request, offers)])
        choices = (self._choice(offer, cloud, asked, request, candidate) for offer in offers)
        best = heapq.nsmallest(KEPT_PER_REQUEST, choices, key=lambda choice: choice.order)
        launch = caveats.Circumstances(self.task, self.limits, self.config, self.purpose)
        return [caveats.annotated(choice, cloud, launch) for choice in best]

    def _choice(
        self, offer: Offer, cloud: Cloud, asked: OfferRequest, plain: OfferRequest, of: Candidate
    ) -> Choice:
        """Judge one offer. `asked` is the `plain` request with what the limits need."""
        enforced = not unenforceable(self.limits, cloud, offer)
        return Choice(
            offer,
            asked if enforced else plain,
            of.resources.labels,
            is_unguarded=not enforced and not cloud.traits.is_free,
            misfit=misfits.find(offer, plain, cloud, self.task.survey),
            ranked_seconds=self.limits.allow(TYPICAL_SECONDS, offer.node_cost * plain.num_nodes),
            traits=cloud.traits,
        )

    def _listed(self, cloud: Cloud, asked: OfferRequest, request: OfferRequest) -> fit.Offers:
        return self._fitting(cloud.api.list_offers(asked, cloud.settings), request, cloud)

    def _newer_gpus(
        self, cloud: Cloud, asked: OfferRequest, request: OfferRequest, found: fit.Offers
    ) -> fit.Offers:
        """Ask again without the old GPUs if only those came, since a market lists its cheapest."""
        survey = self.task.survey
        newer = tuple(gpu for gpu in request.gpus if not misfits.old_gpu(gpu, request, survey))
        names = {gpu.name for gpu in newer}
        if not newer or any(each.gpu in names for each in found):
            return ()
        try:
            return self._listed(cloud, replace(asked, gpus=newer), replace(request, gpus=newer))
        except errors.CloudError:
            return ()

    def _plus_hint(self, cloud: Cloud, asked: OfferRequest, request: OfferRequest) -> str:
        """Say how to allow a larger machine, if one fits. The cloud is asked again for those."""
        if cloud.traits.is_free or (larger := fit.at_least(request)) == request:
            return ""
        try:
            offers = self._listed(cloud, fit.at_least(asked), larger)
        except errors.CloudError:
            return ""
        return fit.plus_hint(min(offers, key=lambda offer: offer.node_cost), request)

    def _fitting(self, offers: fit.Offers, request: OfferRequest, cloud: Cloud) -> fit.Offers:
        """Return the offers that pass every check, or raise with the one that none passes."""
        own, is_stated = cloud.traits.is_free, cloud.traits.states_hardware
        try:  # A larger machine of one's own costs no more.
            offers = fit.fitting(offers, fit.at_least(request) if own else request, is_stated)
        except errors.OfferUnavailable as error:
            if own and is_stated and offers:  # Unlike a market, it will have no more tomorrow.
                raise errors.Unsupported(error.message, error.hint) from error
            raise
        offers = fit.proxied(offers, self.config.proxied_regions(cloud.name))
        # A default in config.yaml is there to end a bill, and so are the controller's limits.
        # One's own machines have no bill.
        is_asked_for = self.task.limits.any and not self.purpose.is_unattended
        if self.limits.any and (is_asked_for or not own):
            offers = caveats.offers_enforcing(
                offers, self.limits, cloud, self.accept_unenforced, self.purpose
            )
            offers = caveats.offers_keeping_results(offers, self.task, self.limits, cloud)
        return fit.affordable(offers, request)


def _shortlist(offers: fit.Offers) -> fit.Offers:
    """Keep the cheapest among offers that only their price could rank, since judging takes time."""
    alike: defaultdict[object, list[Offer]] = defaultdict(list)
    for each in offers:
        kind = (each.gpu, each.cuda, each.stock == "none", each.traffic, *each.lacks)
        alike[kind].append(each)
    by_cost = operator.attrgetter("node_cost")
    return [
        each
        for group in alike.values()
        for each in heapq.nsmallest(KEPT_PER_REQUEST, group, by_cost)
    ]


def _ruled_out(cloud: str, error: errors.SkyExtError, label: str = "") -> RuledOut:
    return RuledOut(
        cloud,
        label + error.message,
        error.hint,
        routine=isinstance(error, errors.CredentialsMissing),
        may_change=isinstance(error, _MAY_CHANGE),
        obstacle=error.obstacle,
        is_fault=not isinstance(error, (*_ANSWERS, errors.CredentialsMissing)),
    )


def _with_race(plan: Plan, task: Task, config: Config) -> tuple[Plan, list[str]]:
    """Return the plan with its race and its wait for own hardware, and what it must say of them."""
    asked = task.race is not None or task.race_after is not None
    size, after = (task.race, task.race_after) if asked else (config.race, config.race_after)
    if plan.fallback:  # The time is the wait before renting, so it delays no rented entrant.
        plan, after = own_hardware.with_wait(plan, after, task, config), None
    if size is None:
        size = 2 if after else 1
    if size < 2:
        return plan, []
    if plan.choices and not plan.rented:
        return plan, ["There is no race, since the machines are your own."] if asked else []
    if task.volumes:
        return plan, ["There is no race, since every entrant would be given the task's volume."]
    longest = config.provision_timeout
    race = Race(size, after or 0.0, size + REPLACEMENTS, longest, max(longest, config.pull_timeout))
    login = ["Every entrant of the race is given the registry login, to pull the image."]
    return replace(plan, race=race), login if task.registry_login else []
