"""Brings one cluster's machines up, and undoes exactly its own work when that fails."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TypeVar

from sky_ext import errors, names, parallel, waiting
from sky_ext.cluster import addresses, booting, guards, stored, teardown
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.nodes import container
from sky_ext.config import Config
from sky_ext.events import Notice, Report, Step, harmless
from sky_ext.planner import existing, planning
from sky_ext.planner.model import Choice
from sky_ext.provision import boot, registry
from sky_ext.provision.instances import InstanceInfo, InstanceState, ProvisionConfig
from sky_ext.provision.offers import Offer
from sky_ext.provision.registry import Cloud
from sky_ext.remote import keys
from sky_ext.state import database
from sky_ext.state.records import Record, Status
from sky_ext.task.model import Limits, RegistryLogin, Task

T = TypeVar("T")
log = logging.getLogger(__name__)


def choice_of(record: Record) -> Choice:
    return Choice(
        stored.offer_of(record), existing.request_from_json(record.request), record.labels
    )


def machine_text(offer: Offer) -> str:
    what = f"{offer.gpu}:{offer.gpu_count:g}" if offer.gpu else offer.instance_type
    return f"{what} spot" if offer.spot else what


def create(
    name: str, task: Task, choice: Choice, limits: Limits, config: Config, report: Report
) -> Fleet:
    """Rent one offer. After any failure but `TeardownIncomplete`, nothing of it is left."""
    offer, count = choice.offer, choice.request.num_nodes
    settings = dict(task.cloud_settings.get(offer.cloud, {}))
    cloud = registry.load(offer.cloud, config, settings)
    record = Record(
        name=name,
        name_on_cloud=names.on_cloud(name, config.owner),
        cloud=cloud.name,
        account=cloud.api.get_account(cloud.settings),
        infra=offer.infra,
        machine=machine_text(offer),
        num_nodes=count,
        running_cost=choice.hourly_cost,
        stopped_cost=offer.stopped_price * count,
        offer=offer.to_json(),
        request=existing.request_to_json(choice.request),
        provider_config={},
        own_machines=cloud.capabilities.machines == "own",
        cloud_settings=settings,
        labels=dict(choice.labels),
        volumes=sorted(task.volumes.values()),
        limits={} if planning.unenforceable(limits, cloud, offer) else asdict(limits),
    )
    try:
        rendered = _render(record, cloud, config, task.registry_login)
        record.provider_config = rendered.provider_config
        database.save(record)  # the intent, before any call that can bill
    except BaseException:
        keys.remove(record.name_on_cloud)
        raise
    return _finish(record, cloud, rendered, task.registry_login, config, report)


def adopt(record: Record, login: RegistryLogin | None, config: Config, report: Report) -> Fleet:
    """Finish a launch that died before setup. It fails as `create` does."""
    cloud = stored.cloud_of(record, config)
    return _finish(record, cloud, _render(record, cloud, config, login), login, config, report)


def resume(
    record: Record, was_off: bool, login: RegistryLogin | None, config: Config, report: Report
) -> Fleet:
    """Start the stopped nodes of a cluster that may hold data. Nothing is replaced or deleted."""
    cloud = stored.cloud_of(record, config)
    rendered = _render(record, cloud, config, login)
    rendered = replace(rendered, provider_config=record.provider_config, create_missing=False)
    record.status, record.reason = Status.INIT, "starting"
    database.save(record)
    report(Step(f"Starting {record.name} on {record.infra}"))
    try:
        return _bring_up(record, cloud, rendered, login, config, report)
    except BaseException as error:
        if was_off:  # else other nodes are at work, and must be left alone
            _stop_again(record, cloud, config, harmless(report), error)
        else:
            record.status, record.reason = Status.DEGRADED, "the last start failed"
            database.save(record)
        raise


def _finish(
    record: Record,
    cloud: Cloud,
    rendered: ProvisionConfig,
    login: RegistryLogin | None,
    config: Config,
    report: Report,
) -> Fleet:
    size = f"{record.num_nodes} x {record.machine}"
    report(Step(f"Launching {size} on {record.infra} at ${record.running_cost:.2f}/h"))
    try:
        region, name = record.offer["region"], record.name_on_cloud
        completed = _to_the_end(lambda: cloud.api.bootstrap_instances(region, name, rendered))
        record.provider_config = completed.provider_config
        database.save(record)
        return _bring_up(record, cloud, completed, login, config, report)
    except BaseException as error:
        log.debug("The attempt failed.", exc_info=True)
        if not record.setup_begun:
            _delete_attempt(record, cloud, harmless(report), error)
        raise


def _bring_up(
    record: Record,
    cloud: Cloud,
    rendered: ProvisionConfig,
    login: RegistryLogin | None,
    config: Config,
    report: Report,
) -> Fleet:
    region, name = record.offer["region"], record.name_on_cloud
    starting = booting.Boot(record, cloud, time.monotonic() + config.provision_timeout, report)
    began = record.up_since = time.time()
    made = _to_the_end(lambda: cloud.api.run_instances(region, record.name, name, rendered))
    record.meter.change(record.running_cost, True, began)
    for node in record.nodes:
        if node.instance_id in made.resumed_instance_ids:
            addresses.expect_restart(node)
    database.save(record)
    progress, running = booting.progress_of(report), InstanceState.RUNNING
    cloud.api.wait_instances(
        region, name, running, record.provider_config, starting.time_left, progress
    )
    instances = addresses.update(record, cloud)
    nodes = Fleet(record)
    try:
        with Fleet(record) as vms:
            starting.connect(nodes, vms, login)
            if not record.setup_begun and not record.own_machines:
                _verify(nodes, instances, report)
            _claim(nodes, vms, instances, config)
    except BaseException:
        nodes.close()
        raise
    return nodes


def _claim(nodes: Fleet, vms: Fleet, instances: list[InstanceInfo], config: Config) -> None:
    record = nodes.record
    rates = [each.hourly_cost for each in instances if each.hourly_cost is not None]
    if len(rates) == record.num_nodes:
        record.running_cost = sum(rates)
    record.meter.change(record.running_cost, True)
    # A launcher that dies in here leaves nodes that are claimed and have their limits, or
    # unclaimed ones that stop themselves. Neither kind holds data before the save below.
    nodes.join(guards.arming(record, config), busy=True)
    around = {"rank": 0, "own": record.own_machines, "on_boot": container.ON_BOOT}
    parallel.map_all(
        lambda vm: vm.call("claim", settings=around, guarding=None, busy=False), vms.agents
    )
    record.armed, record.stop_cause = None, ""
    if Limits(**record.limits).any:
        guards.read_back(nodes)
        if record.setup_begun:
            guards.check_not_used_up(record, Limits(**record.limits), certain=True)
    record.status, record.reason, record.stale, record.setup_begun = Status.UP, "", "", True
    database.save(record)


def _verify(nodes: Fleet, instances: list[InstanceInfo], report: Report) -> None:
    from sky_ext.planner import verification

    report(Step("Checking the machines against the offer"))
    choice = choice_of(nodes.record)

    def check(rank: int) -> None:
        done = nodes.by_rank[rank].call("run", script=verification.PROBE, env={}, timeout=120)
        facts = verification.read_facts(done["output"])
        if found := verification.shortfalls(choice, facts, instances[rank].hourly_cost):
            text = "; ".join(each.rstrip(".") for each in found)
            raise errors.BadHost(f"The {names.label(rank)} node falls short: {text}.")

    parallel.map_all(check, nodes.by_rank)


def _render(
    record: Record, cloud: Cloud, config: Config, login: RegistryLogin | None
) -> ProvisionConfig:
    from sky_ext.provision import template

    choice, name = choice_of(record), record.name_on_cloud
    request, pulls = choice.request, cloud.capabilities.machines == "container"
    if container.is_needed(request, cloud):
        request = replace(request, ports=(*request.ports, container.SSH_PORT))
    setup = cloud.api.node_setup(name, choice.offer, request, cloud.settings)
    context = template.TemplateContext(
        cluster_name=record.name,
        cluster_name_on_cloud=name,
        owner=config.owner,
        account=record.account,
        offer=choice.offer,
        request=request,
        settings=cloud.settings,
        boot=boot.build(setup, keys.public(name), config.guard_seconds, container=pulls),
        labels=record.labels,
    )
    rendered = template.render(cloud.api.TEMPLATE, context)
    return replace(rendered, registry_login=login if pulls else None)


def _to_the_end(call: Callable[[], T]) -> T:
    """In a thread, so that Ctrl-C lets a request on the wire land before the clean-up looks."""
    return parallel.map_all(lambda _: call(), [None])[0]


def _delete_attempt(record: Record, cloud: Cloud, report: Report, cause: BaseException) -> None:
    report(Step("Deleting what this attempt made"))
    with waiting.uninterruptible():
        try:
            teardown.terminate(record, cloud, f"launch failed: {_words(cause)}")
        except errors.CloudError as error:
            failure = errors.TeardownIncomplete(
                f"The launch failed: {_words(cause)}.\nIts clean-up is not confirmed: "
                f"{error.message}",
                f"Something may be billing, so {record.name!r} stays in `sky-ext status`. Run "
                f"`sky-ext down {record.name}`.",
            )
            if isinstance(cause, Exception):
                raise failure from cause
            report(Notice(str(failure), warning=True))


def _stop_again(
    record: Record, cloud: Cloud, config: Config, report: Report, cause: BaseException
) -> None:
    with waiting.uninterruptible():
        try:
            teardown.halt(record, cloud, config, report)
            report(Notice(f"{record.name} is stopped again, and its disk is kept."))
        except errors.CloudError as error:
            text = f"Stopping {record.name} again failed, so it may be billing: {error.message}"
            report(Notice(f"{text} Run `sky-ext stop {record.name}`.", warning=True))
    record.reason = f"the last start failed: {_words(cause)}"
    database.save(record)


def _words(error: BaseException) -> str:
    if isinstance(error, errors.SkyExtError):
        return error.message.rstrip(".")
    return repr(error) if isinstance(error, Exception) else "interrupted"
