"""Step 1 of a launch: from an offer to connected, verified machines."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from sky_ext import errors, home, names, parallel, waiting
from sky_ext.cluster import lookup
from sky_ext.cluster.nodes import addresses, connect, container, starting
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.cluster.nodes.verify import verify
from sky_ext.cluster.rent import release, tally
from sky_ext.cluster.status import words
from sky_ext.config import Config
from sky_ext.events import Notice, Report, Step, harmless
from sky_ext.planner.limits import unenforceable
from sky_ext.planner.model import Choice
from sky_ext.provision import boot, registry
from sky_ext.provision.instances import ProvisionConfig
from sky_ext.provision.registry import Cloud
from sky_ext.remote import keys
from sky_ext.state import controller, keepers, rentals
from sky_ext.state.records import Rental
from sky_ext.task.spec import Limits, RegistryLogin
from sky_ext.task.task import Task

T = TypeVar("T")
log = logging.getLogger(__name__)


def begin(
    name: str, task: Task, choice: Choice, limits: Limits, config: Config, entrant: bool = False
) -> Rental:
    """Record the intent to rent this offer. Nothing bills yet."""
    offer = choice.offer
    settings = dict(task.cloud_settings.get(offer.cloud, {}))
    cloud = registry.load(offer.cloud, config, settings)
    rental = Rental(
        name=name,
        name_on_cloud=names.on_cloud(name, config.owner),
        account=cloud.api.get_account(cloud.settings),
        offer=offer,
        request=choice.request,
        running_cost=choice.hourly_cost,
        entrant=entrant,
        own_machines=cloud.capabilities.machines == "own",
        cloud_settings=settings,
        labels=choice.labels,
        purpose=_purpose(name, task),
        volumes=tuple(sorted(task.volumes.values())),
        limits=Limits() if unenforceable(limits, cloud, offer) else limits,
    )
    try:
        provider_config = _render(rental, cloud, config, task.registry_login).provider_config
        rental = rentals.begin(replace(rental, provider_config=provider_config))
    except BaseException:
        keys.remove(rental.name_on_cloud)
        raise
    if entrant:  # it deletes the entrants of a launch that exits early or is killed
        controller.revive_controller()
    return rental


def _purpose(name: str, task: Task) -> str:
    if not (keeper := keepers.of(name)):
        return task.name or ""
    named = not task.name or keeper.title.endswith(f" {task.name}")
    return keeper.title if named else f"{keeper.title} ({task.name})"


def rent(rental: Rental, login: RegistryLogin | None, config: Config, report: Report) -> Fleet:
    """Adopt what exists, start what is stopped and, unless it is claimed, create the rest."""
    cloud = lookup.cloud_of(rental, config)
    region, name = rental.offer.region, rental.name_on_cloud
    wanted = _render(rental, cloud, config, login)
    if rental.claimed:
        report(Step(f"Starting {rental.name} on {rental.offer.infra}"))
        wanted = replace(wanted, provider_config=rental.provider_config, create_missing=False)
    else:
        size = f"{rental.num_nodes} x {rental.offer.machine}"
        report(Step(f"Launching {size} on {rental.offer.infra} at ${rental.running_cost:.2f}/h"))
        wanted = _to_the_end(cloud.api.bootstrap_instances, region, name, wanted)
        rental = rentals.bootstrapped(rental, wanted.provider_config)
    allowed = config.provision_timeout
    if rental.is_spare:  # its nodes enforce no limit before the claim
        allowed = rental.limits.allow(allowed, rental.running_cost)
    began, deadline = time.time(), time.monotonic() + allowed
    made = _to_the_end(cloud.api.run_instances, region, rental.name, name, wanted)
    for node in rental.nodes:
        if node.instance_id in made.resumed_instance_ids:
            addresses.expect_restart(node)
    with Fleet(rentals.billing(rental, began)).closed_on_failure() as nodes:
        connector = connect.Connector(nodes, cloud, deadline, config.ssh_timeout, report)
        starting.Starting(connector, allowed, config.pull_timeout).wait()
        connector.connect(login)
        verify(nodes, connector.time_left, report)
    return nodes


@contextmanager
def deleted_on_failure(rental: Rental, config: Config, report: Report) -> Iterator[None]:
    """An unclaimed rental holds no data. After any error but `TeardownIncomplete`, it is gone."""
    try:
        yield
    except BaseException as error:
        with waiting.uninterruptible(), home.writes_optional():
            log.debug("The attempt failed.", exc_info=True)
            if not (rental := rentals.current(rental)).claimed:
                _delete(rental, lookup.cloud_of(rental, config), harmless(report), error)
        raise


def _delete(rental: Rental, cloud: Cloud, report: Report, cause: BaseException) -> None:
    if not tally.is_refusal(cause):
        report(Step("Deleting what this attempt made"))
    if tally.is_bad_machine(cause):
        rental = rentals.host_failed(rental, f"{words.of_error(cause)}.")
    lost = isinstance(cause, errors.LostRace)
    try:
        note = "lost the race" if lost else f"launch failed: {words.of_error(cause)}"
        release.delete(rental, cloud, note)
    except errors.CloudError as error:
        failure = errors.TeardownIncomplete(
            f"The launch failed: {words.of_error(cause)}.\nIts clean-up is not confirmed: "
            f"{error.message}",
            f"Something may be billing, so {rental.name!r} stays in `sky-ext status`. Run "
            f"`sky-ext down {rental.name}`.",
        )
        if isinstance(cause, Exception):
            raise failure from cause
        report(Notice(str(failure), warning=True))


def _render(
    rental: Rental, cloud: Cloud, config: Config, login: RegistryLogin | None
) -> ProvisionConfig:
    from sky_ext.provision import template

    request, name = rental.request, rental.name_on_cloud
    pulls = cloud.capabilities.machines == "container"
    if container.is_needed(request, cloud):
        request = replace(request, ports=(*request.ports, container.SSH_PORT))
    setup = cloud.api.node_setup(name, rental.offer, request, cloud.settings)
    context = template.TemplateContext(
        cluster_name=rental.name,
        cluster_name_on_cloud=name,
        owner=config.owner,
        account=rental.account,
        offer=rental.offer,
        request=request,
        settings=cloud.settings,
        boot=boot.build(setup, keys.public(name), config.guard_seconds, container=pulls),
        labels=rental.labels,
    )
    rendered = template.render(cloud.api.TEMPLATE, context)
    return replace(rendered, registry_login=login if pulls else None)


def _to_the_end(call: Callable[..., T], *arguments: object) -> T:
    """In a thread, so that Ctrl-C lets a request on the wire land before the clean-up looks."""
    return parallel.map_all(lambda _: call(*arguments), [None])[0]
