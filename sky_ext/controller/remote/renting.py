"""Renting the controller's machine and equipping it. Safe to repeat."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from sky_ext import errors
from sky_ext.cluster import failover, launch, lookup, rent, volumes
from sky_ext.cluster.failover import Failures
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config, reader
from sky_ext.controller.remote import desk, installing, rpc_client
from sky_ext.events import Notice, Report, Step
from sky_ext.offers import Hosting
from sky_ext.planner import planning
from sky_ext.planner.plans import Plan, Purpose
from sky_ext.provision import registry
from sky_ext.state import database, rentals, rented
from sky_ext.state.rented import NAME
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task

_IDLE_SECONDS = 600.0
_DISK_GB = 32
_VOLUME_GB = 10
_MEMORY = "2+"  # GB: the process and a command each load the clouds' SDKs
_ENDPOINT = r"SKY_EXT_(?!SECRET_)\w+_URL"  # a variable that overrides a cloud's address
_HOW_TO = "Make a separate key for it, and pass that with --key, --keys or --key-file."
_KEYS_NOTICE = (
    "The keys that you pass are stored on its disk, so that it works on after a reboot. Whoever "
    "gets at that disk can spend with them until you revoke them."
)
_IDLE_NOTICE = "It counts as idle only with no job to look after. A `jobs` command starts it again."


@dataclass(frozen=True)
class Wish:
    infra: str | None
    instance_type: str | None
    disk_gb: int | None
    idle_seconds: float | None
    identity: str | None
    keys: Mapping[str, str]
    files: Mapping[str, str]  # their texts, by their place in the controller's home
    accept_unenforced: bool


def bring_up(wish: Wish, confirm: failover.Confirm | None, report: Report) -> None:
    config = replace(reader.load(report), limits=Limits())
    with lookup.locked(NAME, config, report):
        nodes = None
        if old := rentals.cluster(NAME):
            _check_is_same(wish, old.cloud_settings)
            task = replace(_sized(wish), limits=Limits(wish.idle_seconds))
            nodes = rent.reuse(old, task, config, wish.accept_unenforced, confirm, report)
        with nodes or _rent(wish, config, confirm, report) as nodes:
            _equip(nodes, wish, config, report)


def remove_volume(purge: bool = False) -> None:
    if not rentals.all_named(NAME):
        with suppress(errors.UsageError):  # it has none
            volumes.delete_volume(NAME, purge=purge)


def _check_is_same(wish: Wish, settings: Mapping[str, object]) -> None:
    if wish.identity and wish.identity not in settings.values():
        hint = "Run `sky-ext controller down` first."
        raise errors.ClusterError("The controller's identity cannot be changed.", hint)


def _sized(wish: Wish) -> Task:
    resources = {"infra": wish.infra, "instance_type": wish.instance_type}
    return Task.from_dict({"resources": {**resources, "disk_size": wish.disk_gb}})


def _rent(wish: Wish, config: Config, confirm: failover.Confirm | None, report: Report) -> Fleet:
    task, hosting = _task(wish, config)
    notices = (_IDLE_NOTICE, *[_KEYS_NOTICE] * bool(wish.keys or wish.files))
    accept = wish.accept_unenforced

    def told(plan: Plan) -> Plan:
        return replace(plan, notices=(*plan.notices, *notices))

    if not hosting.needs_volume:
        return launch.obtain(
            NAME, task, config, False, accept, confirm, report, told, Purpose.CONTROLLER
        )
    size = wish.disk_gb or _VOLUME_GB
    plan = told(planning.plan(replace(task, limits=Limits()), config, purpose=Purpose.CONTROLLER))
    placed = tuple(each for each in plan.choices if each.offer.zone)
    if not placed:
        raise Failures().failure(replace(plan, choices=()))
    text = f"Its records are on a volume of {size} GB, which bills until `controller down`."
    shown = replace(plan, choices=placed[:1], limits=task.limits, notices=(*plan.notices, text))
    if confirm and not confirm(shown):
        raise errors.Cancelled("Not confirmed, so nothing was rented.")

    def approved(later: Plan) -> Plan:
        return replace(told(later), ceiling=plan.ceiling)

    try:
        remove_volume()  # that of a controller that is gone, or of a try that was cut short
        volumes.create_volume(NAME, placed[0].offer.cloud, placed[0].offer.zone or "", size)
        task = replace(task, volumes={"/controller": NAME})
        return launch.obtain(
            NAME, task, config, False, accept, None, report, approved, Purpose.CONTROLLER
        )
    except BaseException:
        with suppress(errors.SkyExtError):  # `controller down` tries again
            remove_volume()
        raise


def _task(wish: Wish, config: Config) -> tuple[Task, Hosting]:
    advice = "Use --infra azure, nebius or runpod. Its jobs can run on any cloud."
    if not (cloud := _sized(wish).candidates[0].cloud):
        raise errors.UsageError("There is no rented controller yet, so name its cloud.", advice)
    declared = registry.load(cloud, config).capabilities
    if not (hosting := declared.controller):
        cause = f"{declared.title} cannot hold a controller, whose keys need a cloud's own machine."
        raise errors.UsageError(cause, advice)
    if wish.identity and not hosting.identity_setting:
        raise errors.UsageError(f"A controller on {declared.title} takes no identity.", _HOW_TO)
    if not (wish.keys or wish.files or wish.identity):
        raise errors.UsageError(
            "The controller needs keys or an identity to rent with, and never takes this "
            "computer's unasked.",
            _HOW_TO + " Or give it an identity with --identity." * bool(hosting.identity_setting),
        )
    settings = dict(hosting.settings)
    if hosting.identity_setting and wish.identity:
        settings[hosting.identity_setting] = wish.identity
    resources = {
        "infra": wish.infra,
        "instance_type": wish.instance_type,
        "memory": None if wish.instance_type else _MEMORY,
        "disk_size": _VOLUME_GB if hosting.needs_volume else wish.disk_gb or _DISK_GB,
    }
    idle = _IDLE_SECONDS if wish.idle_seconds is None else wish.idle_seconds
    task = Task.from_dict({"resources": resources})
    return replace(task, cloud_settings={cloud: settings}, limits=Limits(idle), race=1), hosting


def _equip(nodes: Fleet, wish: Wish, config: Config, report: Report) -> None:
    rental = nodes.rental
    record = rented.record()
    if not record or record.name_on_cloud != rental.name_on_cloud:
        record = rented.Record(rental.name_on_cloud)
        with database.transaction() as state:
            rented.put(state, "controller", {"": record})
    keys = {name: url for name, url in os.environ.items() if re.fullmatch(_ENDPOINT, name)}
    if wish.identity:
        cloud = lookup.cloud_of(rental, config)
        keys |= cloud.optional.identity_variables(rental.account, rental.offer, cloud.settings)

    def install(extras: tuple[str, ...]) -> list[desk.Access]:
        installing.install(nodes.head, extras, {**keys, **wish.keys}, wish.files, report)
        rpc_client.hang_up()
        report(Step("Checking the controller's keys"))
        return rpc_client.call(desk.access)

    found = install(record.extras)
    if missing := [each.cloud for each in found if each.lacks_extra]:
        found = install(tuple(sorted({*record.extras, *missing})))
    problems = [f"On {each.cloud}: {each.problem}" for each in found if each.problem]
    if not (clouds := tuple(each.cloud for each in found if not each.problem)):
        raise errors.CredentialsRejected(
            " ".join(["The controller is up and billing, and can rent on no cloud.", *problems]),
            "Run this command again with other keys, or `sky-ext controller down`.",
        )
    for problem in problems:
        report(Notice(f"The controller cannot rent everywhere. {problem}", warning=True))
    rented.change(clouds=clouds)
