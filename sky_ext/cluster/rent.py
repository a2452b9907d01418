"""Rents machines and claims them (steps 1 and 2 of a launch), for a new cluster or an old one.

A cluster that exists is used as it is, or started if it is stopped. No node of it is ever replaced.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sky_ext import errors, home, names, parallel, waiting
from sky_ext.cluster import (
    cloud_state,
    connect,
    container,
    messages,
    queueing,
    reach,
    refresh,
    release,
)
from sky_ext.cluster.cloud_state import Verdict, judge, judge_node
from sky_ext.cluster.connect import verify
from sky_ext.cluster.enforcement import check_not_refused, confirm_limits
from sky_ext.cluster.failover import Confirm, until_up
from sky_ext.cluster.fleet import Fleet, expect_restart, locate_survivors, update_addresses
from sky_ext.cluster.limits import (
    arm_limits,
    check_not_used_up,
    final_deadline,
    guard_arguments,
    merge_limits,
    read_back_limits,
)
from sky_ext.cluster.race import is_bad_machine, is_refusal
from sky_ext.cluster.submit import fitting_gpus
from sky_ext.config import Config
from sky_ext.events import Notice, Report, Step, harmless
from sky_ext.offers import Feature
from sky_ext.planner import caveats
from sky_ext.planner.caveats import unenforceable
from sky_ext.planner.plans import Choice, Plan
from sky_ext.provision import boot, registry, template
from sky_ext.provision.instances import InstanceState, ProvisionConfig, ProvisionRecord
from sky_ext.provision.registry import Cloud
from sky_ext.remote import ssh_files
from sky_ext.state import controller, machines, rentals
from sky_ext.state.records import Phase, Rental
from sky_ext.task.spec import Limits, RegistryLogin
from sky_ext.task.task import Task

T = TypeVar("T")
log = logging.getLogger(__name__)
_STARTING_SECONDS = 60  # A node that is still off after this long has failed to start.
# After these, an unfinished launch gives way to a new one, which has its own plan and flags.
_START_OVER = (
    errors.OfferUnavailable,
    errors.RegionUnavailable,
    errors.Unsupported,
    errors.NodeError,
)


def begin(
    name: str, task: Task, choice: Choice, limits: Limits, config: Config, racing: bool = False
) -> Rental:
    """Record the intent to rent this offer. Nothing bills yet."""
    offer = choice.offer
    settings = dict(task.cloud_settings.get(offer.cloud, {}))
    cloud = registry.load(offer.cloud, config, settings)
    if limits.idle_seconds is None:
        limits = replace(limits, idle_seconds=cloud.traits.idle_seconds)
    is_waived = bool(unenforceable(limits, cloud, offer))
    rental = Rental(
        name=name,
        name_on_cloud=names.on_cloud(name, config.owner),
        account=cloud.api.get_account(cloud.settings),
        offer=offer,
        request=choice.request,
        running_cost=choice.hourly_cost,
        entrant=racing,
        is_free=cloud.traits.is_free,
        may_install=cloud.traits.may_install,
        may_power_off=cloud.traits.may_power_off,
        cloud_settings=settings,
        labels=choice.labels,
        purpose=_purpose(name, task),
        volumes=tuple(sorted(task.volumes.values())),
        limits=Limits() if is_waived else limits,
        limits_waived=is_waived,
    )
    try:
        provider_config = _render(rental, cloud, config, task.registry_login).provider_config
        rental = rentals.begin(replace(rental, provider_config=provider_config))
    except BaseException:
        ssh_files.remove_keys(rental.name_on_cloud)
        raise
    if racing:  # The controller deletes the attempts of a race that exits early or is killed.
        controller.revive_controller()
    return rental


def _purpose(name: str, task: Task) -> str:
    """Say what the rental is for: its owner's title, its task's name, or both."""
    if not (owner := machines.owner_of(name)):
        return task.name or ""
    named = not task.name or owner.title.endswith(f" {task.name}")
    return owner.title if named else f"{owner.title} ({task.name})"


def rent_machines(
    rental: Rental,
    login: RegistryLogin | None,
    config: Config,
    report: Report,
    accept_unenforced: bool = False,
) -> Fleet:
    """Take step 1: return the rental's machines, running, connected and verified.

    It adopts what exists, starts what is stopped and, unless the rental is claimed, creates the
    rest. Nodes that are queued are returned offline.
    """
    cloud = cloud_state.cloud_of(rental, config)
    region, name = rental.offer.region, rental.name_on_cloud
    wanted = _render(rental, cloud, config, login)
    if rental.claimed:
        report(Step(f"Starting {rental.name} on {rental.offer.infra}"))
        wanted = replace(wanted, provider_config=rental.provider_config, create_missing=False)
    else:
        if not accept_unenforced:
            check_not_refused(rental.name, cloud)
        size = f"{rental.num_nodes} x {rental.offer.machine}"
        report(Step(f"Launching {size} on {rental.offer.infra} at ${rental.running_cost:.2f}/h"))
        wanted = _call_to_the_end(cloud.api.bootstrap_instances, region, name, wanted)
        rental = rentals.bootstrapped(rental, wanted.provider_config)
        rental = confirm_limits(rental, cloud, accept_unenforced, report)
    allowed = config.provision_timeout
    if rental.is_race_loser:  # Its nodes enforce no limit before the claim.
        allowed = rental.limits.allow(allowed, rental.running_cost)
    began, deadline = time.time(), time.monotonic() + allowed
    made = _run_instances(rental, cloud, wanted)
    for node in rental.nodes:
        if node.instance_id in made.resumed_instance_ids:
            expect_restart(node)
    if cloud.traits.queues:
        if (rental := queueing.after_request(rental, cloud, config, report)).queued:
            if nodes := _connect_queued(rental, cloud):
                return nodes
            rental = queueing.wait(rental, cloud, config, report)
        began, deadline = time.time(), time.monotonic() + allowed
    with Fleet(rentals.billing(rental, began)).closed_on_failure() as nodes:
        connector = connect.Connector(nodes, cloud, deadline, config.ssh_timeout, report)
        connect.StartWatcher(connector, allowed, config.pull_timeout).wait()
        nodes.rental = confirm_limits(nodes.rental, cloud, accept_unenforced, report)
        connector.connect(login)
        verify(nodes, connector.time_left, report)
    return nodes


def _connect_queued(rental: Rental, cloud: Cloud) -> Fleet | None:
    """Connect to queued nodes' files. Return None if there is no way, or they have just started."""
    if not (rental := update_addresses(rental, cloud)).is_offline:
        return None
    with Fleet(rental).closed_on_failure() as nodes:
        if not nodes.connect():
            return nodes
    nodes.close()
    return None


def _run_instances(rental: Rental, cloud: Cloud, wanted: ProvisionConfig) -> ProvisionRecord:
    """Create or start the nodes. After a failure, the clean-up meters those that run."""
    region, name = rental.offer.region, rental.name_on_cloud
    rental = rentals.asking(rental)
    try:
        return _call_to_the_end(cloud.api.run_instances, region, rental.name, name, wanted)
    except errors.CloudError as error:
        if is_refusal(error) and wanted.count == 1:  # Of several nodes, some may have been given.
            rentals.answered(rental, running=0)
        raise


def _render(
    rental: Rental, cloud: Cloud, config: Config, login: RegistryLogin | None
) -> ProvisionConfig:
    """Render the cloud's node template for this rental."""
    request, name = rental.request, rental.name_on_cloud
    pulls = cloud.traits.runs_image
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
        boot=boot.build(setup, ssh_files.public_key(name), config.guard_seconds, container=pulls),
        labels=rental.labels,
        guard_seconds=config.guard_seconds,
        queue_timeout=config.queue_timeout,
        deadline=final_deadline(rental, config),
    )
    rendered = template.render(cloud.api.TEMPLATE, context)
    return replace(rendered, registry_login=login if pulls else None)


def _call_to_the_end(call: Callable[..., T], *arguments: object) -> T:
    """Make the call in a thread, so that after Ctrl-C a request lands before the clean-up looks."""
    return parallel.map_all(lambda _: call(*arguments), [None])[0]


def claim(nodes: Fleet, config: Config, was_stopped: bool = False) -> Fleet:
    """Take step 2: arm the limits, and bind the cluster's name to the rental.

    A launcher that dies in here leaves nodes that have their limits, or that stop themselves.
    Neither kind holds data before the last line.
    """
    with nodes.closed_on_failure():
        rental = nodes.rental
        rates = [node.hourly_cost for node in rental.nodes if node.hourly_cost is not None]
        if len(rates) == rental.num_nodes:
            rental = rentals.priced(rental, sum(rates))
        nodes.rental = rentals.armed(rental, None)
        if was_stopped:
            nodes.call_all("confirm_stop")
        nodes.join(guard_arguments(rental, rental.limits, config), busy=True)
        around = {"rank": 0, "own": not rental.may_install, "on_boot": container.ON_BOOT}
        parallel.map_all(
            lambda vm: vm.call("claim", settings=around, guarding=None, busy=False),
            nodes.vms.values(),
        )
        while nodes.vms:
            nodes.vms.popitem()[1].close()
        if rental.claimed:
            nodes.head.call("settle", cause=reach.interruption_cause(rental))
        if rental.limits.any or rental.limits.watches_gpus:
            read_back_limits(nodes)
            if rental.claimed:
                check_not_used_up(nodes.rental, rental.limits, certain=True)
        nodes.rental = rentals.claim(nodes.rental)
    return nodes


@contextmanager
def deleted_on_failure(rental: Rental, config: Config, report: Report) -> Iterator[None]:
    """Delete the rental if the block fails before the claim, since it holds no data yet.

    After any error but `TeardownIncomplete`, an unclaimed rental is gone.
    """
    try:
        yield
    except BaseException as error:
        with waiting.uninterruptible(), home.writes_optional():
            log.debug("The attempt failed.", exc_info=True)
            if not (rental := rentals.current(rental)).claimed:
                cloud = cloud_state.cloud_of(rental, config)
                _delete_attempt(rental, cloud, harmless(report), error)
        raise


def _delete_attempt(rental: Rental, cloud: Cloud, report: Report, cause: BaseException) -> None:
    """Delete a failed attempt, and record a host that was at fault."""
    if not is_refusal(cause):
        report(Step("Deleting what this attempt made"))
    if is_bad_machine(cause):
        rental = rentals.host_failed(rental, f"{messages.of_error(cause)}.")
    lost = isinstance(cause, errors.LostRace)
    try:
        note = "lost the race" if lost else f"launch failed: {messages.of_error(cause)}"
        release.delete(rental, cloud, note)
    except errors.CloudError as error:
        failure = errors.TeardownIncomplete(
            f"The launch failed: {messages.of_error(cause)}.\nIts clean-up is not confirmed: "
            f"{error.message}",
            f"Something may {messages.risk(rental)}, so {rental.name!r} stays in `sky-ext status`. "
            f"Run `sky-ext down {rental.name}`.",
        )
        if isinstance(cause, errors.LoginNeeded):
            failure = failure.for_lack_of(cause)
        elif error.obstacle == "credentials":
            failure = failure.for_lack_of(error)
        if isinstance(cause, Exception):
            raise failure from cause
        report(Notice(str(failure), warning=True))


def reuse_plan(rental: Rental, limits: Limits) -> Plan:
    """Return the plan of a launch on a cluster that exists."""
    choice = Choice(rental.offer, rental.request, rental.labels)
    notice = f"{rental.name} exists and is {rental.status}, so its machines are reused."
    return Plan((choice,), choice.hourly_cost, limits, notices=(notice,))


def reuse(
    rental: Rental,
    task: Task,
    config: Config,
    accept_unenforced: bool,
    confirm: Confirm | None,
    report: Report,
    retry_until_up: bool = False,
) -> Fleet | None:
    """Return an existing cluster's connected nodes, or None once its name is free again."""
    if rental.phase is Phase.DELETING:
        cloud = cloud_state.cloud_of(rental, config)
        rental = cloud_state.confirm_account(rental, cloud)
        report(Step(f"Finishing the deletion of the old {rental.name}"))
        release.delete(rental, cloud)
        return None
    nodes = reach.try_recorded(rental, None, offline=True)
    seen = None if nodes else refresh.one(rental, config, report)
    if (rental := seen.rental if seen else rental).ended:
        return None
    with (nodes or Fleet(rental)).closed_on_failure():
        fitting_gpus(task, rental)
        ports = _new_ports(rental, task, config)
        limits = merge_limits(rental, task.limits, config, accept_unenforced)
        if task.limits.any and not limits:
            rentals.waived(rental)
        if nodes:
            _hold_running(nodes, task, limits, config, report)
    if seen:
        bills_again = rental.phase is not Phase.UP and rental.meter.rate < rental.running_cost
        if bills_again and confirm and not confirm(reuse_plan(rental, limits or rental.limits)):
            raise errors.Cancelled("Not confirmed, so nothing was started.")
        terms = (seen, limits or rental.limits, task.registry_login, config, report)
        if rental.claimed:
            nodes = until_up(partial(resume, *terms), retry_until_up, report)
        else:
            nodes = _finish_launch(*terms)
    if nodes and ports:
        with nodes.closed_on_failure():
            cloud = cloud_state.cloud_of(rental, config)
            rental = cloud_state.confirm_account(nodes.rental, cloud)
            cloud.optional.open_ports(rental.name_on_cloud, ports, rental.provider_config)
            nodes.rental = update_addresses(rentals.ports_opened(rental, ports), cloud)
    return nodes


def _new_ports(rental: Rental, task: Task, config: Config) -> list[int]:
    """Return the task's ports that are not open yet. Raise if the cloud cannot open them."""
    wanted = {port for candidate in task.candidates for port in candidate.ports}
    if ports := sorted(wanted - set(rental.request.ports)):
        cloud, offer = cloud_state.cloud_of(rental, config), rental.offer
        if reason := cloud.lacks(Feature.PORTS, offer) or cloud.lacks(Feature.PORTS_LATER, offer):
            raise errors.ClusterError(
                f"The task does not fit the cluster {rental.name!r}:\n  ports: {ports[0]} is not "
                f"open. {reason}",
                f"Forward it with `sky-ext ssh {rental.name} -L {ports[0]}:localhost:{ports[0]}`, "
                "or launch a new cluster.",
            )
    return ports


def _hold_running(
    nodes: Fleet, task: Task, limits: Limits | None, config: Config, report: Report
) -> None:
    """Keep a running cluster from idling out under the launch, and arm any new limits."""
    report(Notice(f"Reusing {nodes.rental.name} on {nodes.rental.offer.infra}."))
    nodes.head.call("hold")
    if limits:
        for warning in caveats.limit_warnings(limits, task):
            report(Notice(warning, warning=True))
        arm_limits(nodes, limits, config)


def _finish_launch(
    seen: refresh.Seen, limits: Limits, login: RegistryLogin | None, config: Config, report: Report
) -> Fleet | None:
    """Complete a launch that died before its claim. Return None if its machines are given up."""
    rental = rentals.starting(seen.rental, limits)
    try:
        with deleted_on_failure(rental, config, report):
            return claim(rent_machines(rental, login, config, report), config)
    except _START_OVER as error:
        report(Notice(f"The unfinished launch could not be completed: {error.message}"))
        return None


def resume(
    seen: refresh.Seen,
    limits: Limits,
    login: RegistryLogin | None,
    config: Config,
    report: Report,
    head_suffices: bool = False,
) -> Fleet:
    """Take steps 1 and 2 again. A failure stops the cluster, unless some nodes were running.

    With `head_suffices`, a cluster that has lost a worker is started for its files, as DEGRADED.
    """
    rental, states = seen.rental, [each.state for each in seen.instances.values()]
    if frozen := next((each for each in seen.instances.values() if each.is_suspended), None):
        raise errors.ClusterError(  # A start that timed out would stop it, and so end its jobs.
            f"Cluster {rental.name!r} cannot answer now. {frozen.reason}.",
            f"Try again once it is resumed, or end its jobs with `sky-ext stop {rental.name}`.",
        )
    is_whole = sum(state is not InstanceState.DELETING for state in states) >= rental.num_nodes
    if not (is_whole or (head_suffices and seen.is_down(0) and _has_head(seen))):
        raise not_whole(rental)
    check_not_used_up(rental, limits)
    rental = rentals.starting(rentals.current(rental), limits)
    try:
        was_stopped = all(judge_node(each).is_at_rest for each in seen.instances.values())
        if is_whole:
            return claim(rent_machines(rental, login, config, report), config, was_stopped)
        nodes = claim(_start_survivors(rental, config, report), config, was_stopped)
        nodes.rental = rentals.degraded(nodes.rental, "a worker is missing")
        return nodes
    except BaseException as error:
        with waiting.uninterruptible(), home.writes_optional():
            rental, note = rentals.current(rental), "the last start failed"
            if InstanceState.RUNNING in states or InstanceState.QUEUED in states:
                rentals.degraded(rental, note)
            else:
                _stop_again(rental, f"{note}: {messages.of_error(error)}", config, harmless(report))
        raise


def not_whole(rental: Rental) -> errors.ClusterError:
    """Return the error for a cluster that has lost a node."""
    name = rental.name
    first = "Save" if rental.meter.running else f"After `sky-ext start {name} --no-setup`, save"
    return errors.ClusterError(
        f"Cluster {name!r} cannot be made whole: {messages.reason(rental)}.",
        f"A lost node is never replaced. {first} what you need with `sky-ext download`. Then run "
        f"`sky-ext down {name}`, and launch again.",
    )


def _has_head(seen: refresh.Seen) -> bool:
    return judge(seen.rental, seen.instances) is not Verdict.GONE


def _start_survivors(rental: Rental, config: Config, report: Report) -> Fleet:
    """Start the nodes that are left of a cluster, and return them with the head connected."""
    cloud = cloud_state.cloud_of(rental, config)
    name = rental.name_on_cloud
    wanted = replace(_render(rental, cloud, config, None), count=1, create_missing=False)
    wanted = replace(wanted, provider_config=rental.provider_config)
    report(Step(f"Starting what is left of {rental.name} on {rental.offer.infra}"))
    began, allowed = time.time(), config.provision_timeout
    _run_instances(rental, cloud, wanted)
    expect_restart(rental.nodes[0])
    rental = rentals.billing(rental, began)
    for _ in waiting.poll(allowed, 0.2, 5):  # A cloud's own wait would miss the lost node.
        verdict = judge(rental, cloud.api.query_instances(name, rental.provider_config))
        if verdict is Verdict.BROKEN:
            with suppress(errors.BadHost):  # It may have no address yet.
                nodes = Fleet(rental := locate_survivors(rental, cloud))
                if not nodes.connect([0]):
                    return nodes
        elif time.time() - began > _STARTING_SECONDS:
            break
    raise errors.WaitTimeout(f"The head of {rental.name!r} did not come up.", "Try again later.")


def _stop_again(rental: Rental, note: str, config: Config, report: Report) -> None:
    """Stop a cluster whose start has failed, and warn if that fails too."""
    name = rental.name
    try:
        cloud = cloud_state.cloud_of(rental, config)
        with suppress(errors.CloudUnreachable):  # The stop may get through all the same.
            if not cloud.api.query_instances(rental.name_on_cloud, rental.provider_config):
                rentals.degraded(rental, note)  # The next refresh closes it.
                return
        release.stop(rental, cloud, config.provision_timeout, report, note)
        report(Notice(f"{name} is stopped again, and its disk is kept."))
    except errors.CloudError as error:
        rentals.degraded(rental, note)
        text = f"Stopping {name} again failed, so it may {messages.risk(rental)}: {error.message}"
        login = f" {error.hint}\n" if error.obstacle == "credentials" else " "
        report(Notice(f"{text}{login}Run `sky-ext stop {name}`.", warning=True))
