"""Asks several clouds at once: whether their credentials work, and what their GPUs cost.

A slow cloud is left behind. Prices are live where a cloud answers, and else from its snapshot.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from sky_ext import errors, gpus, waiting
from sky_ext.config import Config, reader
from sky_ext.errors import Cancelled, CloudUnreachable, PluginError, SkyExtError, UsageError
from sky_ext.events import Notice, Report, ignore
from sky_ext.names import cloud as cloud_name
from sky_ext.planner import fit
from sky_ext.planner.candidates import canonical_region, namesakes
from sky_ext.provision import kit, registry, retry, sdks
from sky_ext.provision.instances import Account
from sky_ext.provision.offers import Feature, NodeHome, Offer, OfferRequest
from sky_ext.provision.registry import Cloud
from sky_ext.task.forms import suggest
from sky_ext.task.spec import Resources
from sky_ext.task.task import Task, read_mapping

READY = "ready"
_STATUSES = (
    (errors.CredentialsMissing, "not set up"),
    (errors.ExtraMissing, "extra missing"),
    (errors.CredentialsRejected, "refused"),
    (errors.LowBalance, "low balance"),
    (errors.CloudUnreachable, "unreachable"),
    (errors.PluginError, "broken"),
    (errors.UsageError, "bad setting"),
)

LISTING_TIMEOUT = 15.0  # This is shorter than a plan's, since the snapshot can stand in.
REFRESH_TIMEOUT = 900.0

T = TypeVar("T")

LAST_HOPE = 30.0  # Slow clouds get this long when the others had nothing.
SOLE_CLOUD = 120.0
LOADING_ALLOWANCE = 10.0  # Our own imports put off the grace by this much at most.


@dataclass(frozen=True)
class Checked:
    """The outcome of checking one cloud's credentials."""

    cloud: str
    account: Account | None = None
    problem: errors.SkyExtError | None = None
    own: bool = False  # These are the user's machines, which need no account.
    is_here: bool = False  # They are this computer, which is always ready.

    @property
    def status(self) -> str:
        """Return "ready", or a word or two for the kind of problem."""
        if self.problem is None:
            return READY
        return next((word for kind, word in _STATUSES if isinstance(self.problem, kind)), "failed")


def check(clouds: Sequence[str] = (), *, report: Report = ignore) -> list[Checked]:
    """Prove the credentials of these clouds, or of all that are allowed, with a read-only call."""
    results = _check_accounts(reader.load(report), clouds)
    left_out = sorted({*registry.installed()} - {each.cloud for each in results})
    if left_out and not clouds:
        report(Notice(f"Not among allowed_clouds in config.yaml: {', '.join(left_out)}."))
    return results


def _check_accounts(config: Config, named: Sequence[str] = ()) -> list[Checked]:
    """Check the credentials of the named clouds, or of all that are allowed."""

    def ask(name: str) -> Checked:
        cloud = registry.load(name, config)
        account = cloud.api.check_credentials(cloud.settings)
        if not isinstance(account, Account):
            raise TypeError(f"check_credentials returned {type(account).__name__}")
        is_here = cloud.traits.node_home is NodeHome.HERE
        return Checked(name, account, own=cloud.traits.named_only, is_here=is_here)

    answers = ask_all(enabled_clouds(config, named), ask)
    return [
        answer if isinstance(answer, Checked) else Checked(name, problem=answer)
        for name, answer in answers.items()
    ]


@dataclass(frozen=True)
class Listing:
    """GPU prices across clouds."""

    offers: list[Offer]  # The cheapest is first.
    not_live: dict[str, errors.SkyExtError]  # This says why a cloud has no live price.
    hint: str = ""  # With no offers, it may suggest another GPU.
    is_own: bool = False  # The offers are the user's own hardware, host by host, and have no price.


@dataclass(frozen=True)
class _Query:
    """Which GPUs to list, and where."""

    models: tuple[gpus.Gpu, ...]
    count: float | None = None
    cloud: str | None = None
    region: str | None = None
    zone: str | None = None
    spot: bool = False


def list_gpus(
    gpu: str | None = None,
    *,
    infra: str | None = None,
    spot: bool = False,
    every_size: bool = False,
    all_regions: bool = False,
    report: Report = ignore,
) -> Listing:
    """Return each cloud's cheapest offer of each model. `gpu` and `infra` are as in a task.

    For the user's own hardware, it returns every host or partition, and raises if none answers.
    """
    query, config = _query(gpu, infra, spot), reader.load(report)
    if own := _list_own(query, config):
        return own
    found = _list_prices(query, config)
    hint = "" if found.offers else _namesake_hint(query, config)
    by_count = every_size or query.models != gpus.known()
    offers = _cheapest(
        found.offers,
        lambda offer: (
            (offer.cloud, offer.gpu, by_count and offer.gpu_count),
            every_size and (offer.cpus, offer.memory_gb),
            all_regions and offer.infra,
        ),
    )
    return Listing(offers, found.not_live, hint)


def _list_own(query: _Query, config: Config) -> Listing | None:
    """Return what the user's own hardware has, if that is what the query names."""
    if query.cloud not in registry.installed():
        return None
    try:
        cloud = registry.load(query.cloud, config)
    except PluginError:  # The listing of prices reports it.
        return None
    if not (cloud.traits.is_free and cloud.traits.states_hardware):
        return None
    request = replace(_request(query, cloud), disk_gb=0)
    offers = cloud.api.list_offers(request, cloud.settings)
    if query.models == gpus.known():  # A model that we have no name for is shown too.
        return Listing([each for each in offers if each.gpu], {}, is_own=True)
    try:
        return Listing(list(fit.fitting(offers, request)), {}, is_own=True)
    except errors.OfferUnavailable as error:
        return Listing([], {}, error.message if offers else "", is_own=True)


def _namesake_hint(query: _Query, config: Config) -> str:
    """Suggest a GPU of nearly the same name that is on offer, if there is one."""
    if not (models := namesakes(query.models)):
        return ""
    offers = _list_prices(replace(query, models=models), config).offers
    return f"Did you mean {offers[0].gpu}?" if offers else ""


def gpu_models(gpu: str | None = None) -> tuple[gpus.Gpu, ...]:
    """Return the models that a name such as H100 or 24GB+ selects, or all. It needs no network."""
    return _query(gpu, None, False).models


def _query(gpu: str | None, infra: str | None, spot: bool) -> _Query:
    """Parse a GPU and an infra as a task file would."""
    wanted = Resources()
    if given := {key: value for key, value in {"gpus": gpu, "infra": infra}.items() if value}:
        task = read_mapping({}, given, label=lambda key: "GPU" if key == "gpus" else f"--{key}")
        wanted = task.candidates[0]
    accelerator = wanted.accelerator
    counted = gpu and ":" in gpu and gpu.rstrip()[-1].isdigit()
    return _Query(
        models=gpus.select(accelerator) if accelerator else gpus.known(),
        count=accelerator.count if accelerator and counted else None,
        cloud=wanted.cloud,
        region=wanted.region,
        zone=wanted.zone,
        spot=spot,
    )


def _list_prices(query: _Query, config: Config) -> Listing:
    """Return the clouds' offers for the query, from the snapshot where a cloud does not answer."""
    names = enabled_clouds(config, [query.cloud] if query.cloud else ())
    answers = ask_all(
        names,
        lambda name: _offers(name, query, config, live=True),
        grace=config.plan_timeout,
        timeout=max(LISTING_TIMEOUT, config.plan_timeout),
    )
    offers: list[Offer] = []
    not_live: dict[str, errors.SkyExtError] = {}
    for name, answer in answers.items():
        if isinstance(answer, errors.UsageError):
            raise answer
        if isinstance(answer, errors.SkyExtError):
            not_live[name] = answer
            if isinstance(answer, errors.Unsupported):
                continue
            answer = _answer_or_error(name, functools.partial(_offers, name, query, config, False))
            if isinstance(answer, errors.SkyExtError):
                not_live[name] = answer
                continue
        offers += answer
    return Listing(sorted(offers, key=lambda offer: offer.price), not_live)


def _offers(name: str, query: _Query, config: Config, live: bool) -> list[Offer]:
    """Return one cloud's offers for the query, live or from its snapshot."""
    cloud = registry.load(name, config)
    if cloud.traits.named_only and query.cloud is None:
        return []
    request = _request(query, cloud)
    if live:
        offers = cloud.api.list_offers(request, cloud.settings)
    elif cloud.has("catalog_offers"):
        offers = [
            replace(offer, price_date=offer.price_date or "undated", stock=None)
            for offer in cloud.optional.catalog_offers(request, cloud.settings)
        ]
    else:
        return []
    try:
        return list(fit.fitting(offers, replace(request, disk_gb=0)))
    except errors.OfferUnavailable:
        return []


def _request(query: _Query, cloud: Cloud) -> OfferRequest:
    if query.spot and (reason := cloud.lacks(Feature.SPOT)):
        raise errors.Unsupported(reason)
    return OfferRequest(
        gpus=query.models,
        gpu_count=query.count,
        region=canonical_region(cloud, query.region),
        zone=query.zone,
        spot=query.spot,
        needs=frozenset({Feature.SPOT} if query.spot else ()),
        prices_only=True,
    )


def _cheapest(offers: Iterable[Offer], kind: Callable[[Offer], object]) -> list[Offer]:
    """Return one offer of each kind, in stock if any is, with the cheapest first."""
    best: dict[object, Offer] = {}
    for offer in sorted(offers, key=lambda offer: (offer.stock == "none", offer.price)):
        best.setdefault(kind(offer), offer)
    return sorted(best.values(), key=lambda offer: offer.price)


def refresh_catalog(
    clouds: Sequence[str] = (), *, report: Report = ignore
) -> dict[str, int | SkyExtError]:
    """Fetch price snapshots. Return each cloud's count of prices, or why it keeps the old ones."""
    return _refresh_snapshots(reader.load(report), clouds)


def _refresh_snapshots(
    config: Config, named: Sequence[str] = ()
) -> dict[str, int | errors.SkyExtError]:
    """Fetch and save each cloud's prices. A cloud that fails keeps its old snapshot."""

    def fetch(name: str) -> list[dict[str, str]] | None:
        cloud = registry.load(name, config)
        if not cloud.has("fetch_catalog"):
            if named:
                raise errors.Unsupported("It has no price list to fetch.")
            return None
        rows = cloud.optional.fetch_catalog(cloud.settings)
        if not rows:
            raise errors.CloudUnreachable("It returned no prices.")
        if not all(row.get("date") and row.get("source") for row in rows):
            raise errors.PluginError(f"The {name} plugin gave prices without a date or a source.")
        return rows

    answers = ask_all(enabled_clouds(config, named), fetch, timeout=REFRESH_TIMEOUT)
    saved: dict[str, int | errors.SkyExtError] = {}
    for name, answer in answers.items():
        if isinstance(answer, errors.SkyExtError):
            saved[name] = answer
        elif answer is not None:
            saved[name] = _answer_or_error(name, functools.partial(_save, name, answer))
    return saved


def _save(name: str, rows: list[dict[str, str]]) -> int:
    kit.write_snapshot(name, rows)
    return len(rows)


class TooSlow(CloudUnreachable):
    """The cloud had not answered when we stopped waiting."""


def begin_logins(task: Task) -> None:
    """Begin to log in to the user's own hosts that a task names, while its launch gets ready."""
    with suppress(SkyExtError):  # The launch meets the same trouble, and reports it.
        config = reader.load()
        for name, region in {(each.cloud, each.region) for each in task.candidates}:
            if name and name in config.clouds and name in enabled_clouds(config):
                cloud = registry.load(name, config, task.cloud_settings.get(name))
                if cloud.has("begin_login"):
                    cloud.optional.begin_login(region, cloud.settings)


def enabled_clouds(config: Config, named: Sequence[str] = ()) -> list[str]:
    """Return the clouds named on the command line, or else all that config.yaml allows."""
    installed = registry.installed()
    for name in named:
        if cloud_name(name) not in installed:
            hint = f"{suggest(name, installed, '')} The clouds are: {', '.join(installed)}."
            raise UsageError(f"There is no cloud named {name!r}.", hint.strip())
    wanted = [cloud_name(name) for name in named]
    return [name for name in installed if (name in wanted if wanted else config.allows(name))]


def ask_all(
    names: Sequence[str],
    ask: Callable[[str], T],
    grace: float | None = None,
    useful: Callable[[T], object] = bool,
    timeout: float | None = None,
    awaited: Callable[[str], bool] = lambda name: False,
) -> dict[str, T | SkyExtError]:
    """Ask the clouds side by side, and return each one's answer or error in the order of `names`.

    Once one answer is `useful`, the others get `grace` more seconds. After a cloud's word that it
    has nothing, so do those that have not replied to a single call. One that is `awaited` has until
    the timeout. The threads are daemons, so a cloud that is left behind does not hold up the
    process's exit: ask only to read.
    """
    arrivals: queue.SimpleQueue[tuple[str, T | SkyExtError]] = queue.SimpleQueue()
    over = threading.Event()
    heard: set[str] = set()

    def check() -> None:
        if over.is_set():
            raise Cancelled("Nobody waits for this answer any more.")

    def work(name: str) -> None:
        with waiting.interruptible(check), retry.listening(lambda: heard.add(name)):
            arrivals.put((name, _answer_or_error(name, lambda: ask(name))))

    started = time.monotonic()
    useful_at = answered_at = math.inf
    deadline = started + (timeout or max(grace or 0, LAST_HOPE if names[1:] else SOLE_CLOUD))
    answers: dict[str, T | SkyExtError] = {}
    try:
        for name in names:
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(work, name), daemon=True).start()
        while len(answers) < len(names):
            at_work = any(name in heard for name in names if name not in answers)
            since = useful_at if at_work else min(useful_at, answered_at)
            if any(awaited(name) for name in names if name not in answers):
                since = math.inf
            if time.monotonic() >= min(deadline, _grace_end(since, grace or 0)):
                break
            waiting.checkpoint()
            try:
                name, answer = arrivals.get(timeout=0.1)
            except queue.Empty:
                continue
            if isinstance(answer, Cancelled):
                raise answer
            answers[name] = answer
            if grace is not None and not isinstance(answer, SkyExtError):
                if useful(answer):
                    useful_at = min(useful_at, time.monotonic())
                elif name in heard:  # A cloud that was passed over without a call does not count.
                    answered_at = min(answered_at, time.monotonic())
    finally:
        over.set()
    waited = f"It did not answer within {time.monotonic() - started:.0f} s."
    hint = (
        "To wait longer, name it alone or raise plan_timeout in config.yaml." if names[1:] else ""
    )
    return {name: answers.get(name, TooSlow(waited, hint if grace else "")) for name in names}


def _grace_end(since: float, grace: float) -> float:
    """Return when the grace ends. It pauses while SDKs load, which is no fault of a cloud."""
    return min(max(since, sdks.loaded_at()), since + LOADING_ALLOWANCE) + grace


def _answer_or_error(name: str, call: Callable[[], T]) -> T | SkyExtError:
    """Return the call's answer or error. A plugin's bug becomes that cloud's error alone."""
    try:
        return call()
    except SkyExtError as error:
        return error
    except (Exception, SystemExit) as error:
        logging.getLogger(__name__).debug("The %s plugin failed.", name, exc_info=True)
        return PluginError(f"The {name} plugin failed: {error!r}.", "Report this to its author.")
