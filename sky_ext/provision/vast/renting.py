"""Rents one offer, exactly once. Vast has no idempotency token, and a failed create may rent."""

from __future__ import annotations

import shlex
from typing import Any

from sky_ext import names, waiting
from sky_ext.errors import BadHost, CloudError, OfferUnavailable, TeardownIncomplete
from sky_ext.provision.instances import ProvisionConfig
from sky_ext.provision.retry import Throttled, Transient
from sky_ext.provision.vast import listings, nodes, refusals, search_cache
from sky_ext.provision.vast.api import Row, VastApi
from sky_ext.task.model import RegistryLogin

LOOKUP_SECONDS = 3.0  # for an instance to be listed after a create whose outcome is unknown
DESTROY_SECONDS = 60.0


def rent(api: VastApi, name_on_cloud: str, rank: int, config: ProvisionConfig) -> int:
    """Create the node of this rank, and return its instance id."""
    ask = config.node_config["asks"][rank]
    name = names.node(name_on_cloud, rank)
    template = config.node_config["create"]
    body = {
        **template,
        "label": name,
        "env": {**template["env"], nodes.NAME_VARIABLE: name},
        "price": ask["bid"],
        "image_login": _image_login(config.registry_login),
    }
    try:
        _check_quote(api, ask)
        instance_id = _create(api, ask["id"], body)
    except OfferUnavailable:
        search_cache.mark_taken(ask["id"])
        raise
    search_cache.mark_taken(ask["id"])
    return instance_id


def _image_login(login: RegistryLogin | None) -> str | None:
    """Vast takes the arguments of `docker login`, as one line."""
    if login is None:
        return None
    return shlex.join(["-u", login.username, "-p", login.password, login.server or "docker.io"])


def _check_quote(api: VastApi, ask: dict[str, Any]) -> None:
    """Refuse an offer that has changed since the plan: a create names no price or GPU.

    No answer, or no row, proves nothing. The create then decides, and the rented machine is
    checked in any case.
    """
    query = listings.same_machine(ask)
    try:
        rows = api.search(query, patient=False)
    except (Transient, refusals.QuotaExhausted):
        return
    for row in rows:
        if row["id"] == ask["id"] and (change := listings.change_since(ask, row)):
            raise OfferUnavailable(f"Offer {ask['id']} on Vast.ai has changed: {change}.")


def _create(api: VastApi, offer_id: int, body: Row) -> int:
    try:
        return _send(api, offer_id, body)
    except Throttled:
        raise
    except Transient:
        if found := _look_for(api, body["label"]):
            return found[0]
    # Nothing came of the first, unless it lands late: then it takes the offer, or makes a twin.
    try:
        instance_id = _send(api, offer_id, body)
    except (Transient, OfferUnavailable):
        if not (found := _look_for(api, body["label"])):
            raise
        instance_id = found[0]
    for twin in _named(api, body["label"]):
        if twin != instance_id:
            discard(api, twin)
    return instance_id


def _send(api: VastApi, offer_id: int, body: Row) -> int:
    try:
        return api.create(offer_id, body)
    except refusals.RentedAnyway as error:
        discard(api, error.contract)
        raise
    except refusals.Declined as error:
        for instance_id in _look_for(api, body["label"]):
            discard(api, instance_id)
        raise BadHost(error.message) from error


def _look_for(api: VastApi, name: str) -> list[int]:
    for _ in waiting.poll(LOOKUP_SECONDS, first=1.0):
        if found := _named(api, name):
            return found
    return []


def _named(api: VastApi, name: str) -> list[int]:
    return [node.id for node in nodes.on_account(api) if node.name == name]


def discard(api: VastApi, instance_id: int) -> None:
    """Destroy an instance that nobody wanted, and see it gone."""
    cause = "it is still listed"
    try:
        api.destroy(instance_id)
        for _ in waiting.poll(DESTROY_SECONDS):
            if not api.exists(instance_id):
                return
    except CloudError as error:
        cause = error.message.rstrip(".")
    raise TeardownIncomplete(
        f"A failed create on Vast.ai left instance {instance_id}, which may be billing: {cause}.",
        f"Run `sky-ext down` for this cluster, or `vastai destroy instance {instance_id}`.",
    )
