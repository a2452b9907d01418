"""A cluster on Vast.ai: an instance for each rank, each rented from an offer of its own."""

from __future__ import annotations

import functools
import re
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sky_ext import names
from sky_ext.errors import BadHost, CloudError, InvalidRequest, OfferUnavailable
from sky_ext.provision import kit
from sky_ext.provision.instances import InstanceState, ProviderConfig, ProvisionConfig
from sky_ext.provision.kit.create import look_for
from sky_ext.provision.retry import Transient
from sky_ext.provision.vast import inventory, listings, nodes, pacing, refusals, search_cache
from sky_ext.provision.vast.api import VastApi, load_ahead
from sky_ext.provision.vast.nodes import Instance

ONSTART_LIMIT = 4000  # the lowest of the limits that Vast's documents give


class Instances(kit.Primitives[Instance]):
    cloud = "Vast.ai"
    one_at_a_time = True  # Vast takes a create every few seconds, and the first failure ends it
    unsettled = ()  # a start simply replaces a stop that is under way

    def __init__(self, name: str, provider: ProviderConfig) -> None:
        super().__init__(name, provider)
        self.api = VastApi()
        self.woke: set[str] = set()
        self.looked = time.monotonic()

    @property
    def size(self) -> int:
        return int(self.provider["count"])

    def nodes(self) -> list[Instance]:
        return self._own(inventory.on_account(self.api))

    def look(self) -> list[Instance]:
        found = inventory.newer_than(self.api, self.looked)
        self.looked = time.monotonic()
        return self._own(found)

    def lately(self) -> list[Instance]:
        return self._own(inventory.newer_than(self.api, time.monotonic() - pacing.GAPS["list"]))

    def pause(self, pause: kit.Pause) -> None:
        """`look` waits for its turn. When others want listings too, most turns are left to them."""
        pause.sleep(self.poll_gap if pacing.is_contended() else pause.gap - pacing.GAPS["list"])

    def _own(self, listed: Sequence[Instance]) -> list[Instance]:
        return [node for node in listed if node.cluster == self.name]

    def rent(self, rank: int, config: ProvisionConfig) -> str:
        if (length := len(config.node_config["create"]["onstart"])) > ONSTART_LIMIT:
            raise InvalidRequest(
                f"The boot script has {length} characters, and Vast.ai takes {ONSTART_LIMIT}.",
                "Undo any additions to the boot script.",
            )
        ask = config.node_config["asks"][rank]
        load_ahead()
        try:
            self._check_quote(ask)
            instance_id = super().rent(rank, config)
        except OfferUnavailable:
            search_cache.mark_taken(ask["id"])
            raise
        search_cache.mark_taken(ask["id"])
        return instance_id

    def _check_quote(self, ask: dict[str, Any]) -> None:
        """Refuse an offer that has changed since the plan: a create names no price or GPU.

        No answer, or no row, proves nothing. The create then decides, and the rented machine is
        checked in any case.
        """
        with suppress(Transient, refusals.QuotaExhausted):
            for row in self.api.search(listings.same_machine(ask), patient=False):
                if row["id"] == ask["id"] and (change := listings.change_since(ask, row)):
                    raise OfferUnavailable(f"Offer {ask['id']} on Vast.ai has changed: {change}.")

    def create(self, rank: int, config: ProvisionConfig) -> str:
        """Even a create that reports failure may have rented."""
        ask, body = config.node_config["asks"][rank], config.node_config["create"]
        name, login = names.node(self.name, rank), config.registry_login
        env = {**body["env"], nodes.NAME_VARIABLE: name}
        body = {**body, "label": name, "env": env, "price": ask["bid"], "image_login": None}
        if login:  # the arguments of `docker login`, as one line
            words = ["-u", login.username, "-p", login.password, login.server or "docker.io"]
            body["image_login"] = " ".join(map(_quoted, words))
        try:
            return self.api.create(ask["id"], body)
        except refusals.RentedAnyway as error:
            self.discard(str(error.contract))
            raise
        except refusals.Declined as error:
            for instance_id in look_for(lambda: self.ids_of(rank)):
                self.discard(instance_id)
            raise BadHost(error.message) from error

    def discard(self, node_id: str) -> None:
        """By id, since the list may not show it yet."""
        destroy = functools.partial(self.api.destroy, node_id)
        stray = kit.Doomed(node_id, f"instance {node_id}, left by a failed create", destroy)
        hint = f"Run `sky-ext down` for this cluster, or `vastai destroy instance {node_id}`."
        kit.delete_and_confirm(
            self.cloud, lambda: [stray] if self.api.exists(node_id) else [], hint
        )

    def equip(self, ids: Sequence[str], config: ProvisionConfig) -> None:
        """The boot script writes the key too, but Vast rewrites that file after some hours."""
        inventory.outdated(self.api)
        for node_id in ids if config.create_missing else ():
            self.api.attach_key(node_id, config.node_config["public_key"])

    def delete(self, node: Instance) -> None:
        self.api.destroy(node.id)
        search_cache.expire()  # its offer is back on the market

    def needs_start(self, node: Instance) -> bool:
        stopping = node.state is InstanceState.STOPPING
        return stopping or nodes.start_is_queued(node.row) or super().needs_start(node)

    def start(self, node: Instance, config: ProvisionConfig) -> None:
        if node.row.get("label") == node.name + nodes.STOPPED_MARK:
            self.api.relabel(node.id, node.name)
        try:
            self.api.start(node.id)
        except refusals.StartQueued as refusal:
            taken = f"Another renter has the GPU of {self.title(node)}. {refusal.message}"
            try:
                self.stop(node)
            except CloudError as error:
                raise CloudError(
                    f"{taken} The start is still queued, and may bill later. {error.message}",
                    "Run `sky-ext stop` for this cluster to cancel it.",
                ) from error
            raise OfferUnavailable(
                f"{taken} The queued start was cancelled, so it stays stopped.",
                "Start it again later; its disk is kept.",
            ) from refusal

    def stop(self, node: Instance) -> None:
        """A node at rest is told too, which cancels a queued start or an outbid node's return."""
        with suppress(refusals.InstanceGone):
            self.api.stop(node.id)
            if node.row.get("is_bid"):
                self.api.relabel(node.id, node.name + nodes.STOPPED_MARK)
        search_cache.expire()

    def starting(self, node: Instance) -> kit.Outlook:
        text = f"Vast.ai could not start {self.title(node)}, which is {node.reason}."
        alive = node.state in (InstanceState.PENDING, InstanceState.RUNNING)
        if not alive and (fault := nodes.fault(node.row)):
            hint = "Check the image's name and tag, and for a private image the registry login."
            return kit.Dead(fault(text, hint if fault is InvalidRequest else ""))
        if node.state is InstanceState.PREEMPTED:
            return kit.Dead(
                OfferUnavailable(f"On Vast.ai, {self.title(node)} was outbid before it was ready.")
            )
        # `exited` is also how a resumed instance reads at first, so only a return to it is a crash.
        if node.state is InstanceState.HALTED and node.id in self.woke:
            return kit.Dead(BadHost(text))
        if node.row.get("actual_status") not in nodes.EXITED:
            self.woke.add(node.id)
        return super().starting(node)


def _quoted(word: str) -> str:
    """Only where it must be: bare words, `$oauthtoken` included, are what is known to work."""
    return word if re.fullmatch(r"""[^\s'"\\]+""", word) else shlex.quote(word)


LIFECYCLE = kit.Lifecycle(Instances)


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    return VastApi().logs(instance_id)
