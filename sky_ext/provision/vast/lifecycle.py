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
from sky_ext.provision.instances import InstanceState, NodeSetup, ProviderConfig, ProvisionConfig
from sky_ext.provision.kit.create import look_for
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.provision.retry import Transient
from sky_ext.provision.vast.account import Settings
from sky_ext.provision.vast.api import (
    GAPS,
    Api,
    Declined,
    InstanceGone,
    QuotaExhausted,
    RentedAnyway,
    StartQueued,
    base_url,
    is_contended,
    load_ahead,
)
from sky_ext.provision.vast.catalog import (
    change_since,
    expire_cache,
    mark_taken,
    same_machine_query,
)
from sky_ext.provision.vast.nodes import (
    EXITED,
    NAME_VARIABLE,
    STOPPED_MARK,
    Instance,
    expire_instances,
    instances_since,
    list_instances,
    start_error,
    start_is_queued,
)

ONSTART_LIMIT = 4000  # the lowest of the limits that Vast's documents give


# Vast's hook in .bashrc would put every login into tmux, and its images activate their Python only
# in an entrypoint that is skipped. That is a conda environment, which uv refuses as VIRTUAL_ENV.
_PRELUDE = """\
touch ~root/.no_auto_tmux
if [ -d /venv/main/bin ]; then
export PATH=/venv/main/bin:$PATH
[ -d /venv/main/conda-meta ] && export CONDA_PREFIX=/venv/main || export VIRTUAL_ENV=/venv/main
fi
"""

# This is terse, since it counts towards the 4,000 characters. CONTAINER_API_KEY is Vast's key for
# this one instance. It may start, stop and destroy it, but not label it.
_HALT_SCRIPT = """\
import json,os,sys,urllib.request as u
url=os.environ["VAST_SELF"]
key=os.environ.get("CONTAINER_API_KEY") or sys.exit("Vast.ai gave this instance no key")
def call(method,**body):
 head={"Authorization":"Bearer "+key,"Content-Type":"application/json","User-Agent":"sky-ext"}
 try:
  reply=json.load(u.urlopen(u.Request(url,json.dumps(body).encode(),head,method=method),timeout=30))
  return None if reply["success"] else "Vast.ai refused: %s"%reply.get("msg")
 except Exception as error:return "Vast.ai refused: %s"%error
if sys.argv[1]=="down":sys.exit(call("DELETE"))
sys.exit(call("PUT",state="stopped"))"""
_HALT_FALLBACK = """
if [ "$1" = down ]; then set -- -XDELETE -d {}; else set -- -XPUT -d '{"state":"stopped"}'; fi
echo "Authorization: Bearer $CONTAINER_API_KEY" |
curl -fm 20 -A sky-ext -H @- -H "Content-Type: application/json" "$@" "$VAST_SELF" |
grep '"success": *true'
"""


class Instances(kit.Primitives[Instance]):
    """One cluster's instances."""

    cloud = "Vast.ai"
    size_key = "count"
    one_at_a_time = True  # Vast takes a create every few seconds, and the first failure ends it
    unsettled = ()  # a start simply replaces a stop that is under way

    def __init__(self, name: str, provider: ProviderConfig) -> None:
        super().__init__(name, provider)
        self.api = Api()
        self.woke: set[str] = set()
        self.looked = time.monotonic()

    def nodes(self) -> list[Instance]:
        return self._own(list_instances(self.api))

    def look(self) -> list[Instance]:
        found = instances_since(self.api, self.looked)
        self.looked = time.monotonic()
        return self._own(found)

    def lately(self) -> list[Instance]:
        return self._own(instances_since(self.api, time.monotonic() - GAPS["list"]))

    def pause(self, pause: kit.Pause) -> None:
        """Leave the waiting to `look`, or most turns to other commands that want listings too."""
        pause.sleep(self.poll_gap if is_contended() else pause.gap - GAPS["list"])

    def _own(self, listed: Sequence[Instance]) -> list[Instance]:
        return [node for node in listed if node.cluster == self.name]

    def rent(self, rank: int, config: ProvisionConfig) -> str:
        """Rent this rank's offer at its quoted terms, and hide it from later searches."""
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
            mark_taken(ask["id"])
            raise
        mark_taken(ask["id"])
        return instance_id

    def _check_quote(self, ask: dict[str, Any]) -> None:
        """Refuse an offer that has changed since the plan: a create names no price or GPU.

        No answer, or no row, proves nothing. The create then decides, and the rented machine is
        checked in any case.
        """
        with suppress(Transient, QuotaExhausted):
            for row in self.api.search(same_machine_query(ask), patient=False):
                if row["id"] == ask["id"] and (change := change_since(ask, row)):
                    raise OfferUnavailable(f"Offer {ask['id']} on Vast.ai has changed: {change}.")

    def create(self, rank: int, config: ProvisionConfig) -> str:
        """Send one create, and destroy whatever it rented if it reports failure."""
        ask, body = config.node_config["asks"][rank], config.node_config["create"]
        name, login = names.node(self.name, rank), config.registry_login
        env = {**body["env"], NAME_VARIABLE: name}
        body = {**body, "label": name, "env": env, "price": ask["bid"], "image_login": None}
        if login:  # Vast takes the arguments of `docker login`, as one line.
            words = ["-u", login.username, "-p", login.password, login.server or "docker.io"]
            body["image_login"] = " ".join(map(_quoted, words))
        try:
            return self.api.create(ask["id"], body)
        except RentedAnyway as error:
            self.discard(str(error.contract))
            raise
        except Declined as error:
            for instance_id in look_for(lambda: self.ids_of(rank)):
                self.discard(instance_id)
            raise BadHost(error.message) from error

    def discard(self, node_id: str) -> None:
        """Destroy an instance by its id, since the list may not show it yet."""
        destroy = functools.partial(self.api.destroy, node_id)
        stray = kit.Doomed(node_id, f"instance {node_id}, left by a failed create", destroy)
        hint = f"Run `sky-ext down` for this cluster, or `vastai destroy instance {node_id}`."
        kit.delete_and_confirm(
            self.cloud, lambda: [stray] if self.api.exists(node_id) else [], hint
        )

    def equip(self, ids: Sequence[str], config: ProvisionConfig) -> None:
        """Attach the cluster's key, since Vast rewrites the boot script's file after some hours."""
        expire_instances(self.api)
        for node_id in ids if config.create_missing else ():
            self.api.attach_key(node_id, config.node_config["public_key"])

    def delete(self, node: Instance) -> None:
        self.api.destroy(node.id)
        expire_cache()  # Its offer is back on the market.

    def needs_start(self, node: Instance) -> bool:
        stopping = node.state is InstanceState.STOPPING
        return stopping or start_is_queued(node.row) or super().needs_start(node)

    def start(self, node: Instance, config: ProvisionConfig) -> None:
        """Start an instance, and cancel the start if Vast only queues it."""
        if node.row.get("label") == node.name + STOPPED_MARK:
            self.api.relabel(node.id, node.name)
        try:
            self.api.start(node.id)
        except StartQueued as refusal:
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
        """Stop even a node at rest, which cancels a queued start or an outbid node's return."""
        with suppress(InstanceGone):
            self.api.stop(node.id)
            if node.row.get("is_bid"):
                self.api.relabel(node.id, node.name + STOPPED_MARK)
        expire_cache()

    def starting(self, node: Instance) -> kit.Outlook:
        text = f"Vast.ai could not start {self.title(node)}, which is {node.reason}."
        alive = node.state in (InstanceState.PENDING, InstanceState.RUNNING)
        if not alive and (fault := start_error(node.row)):
            hint = "Check the image's name and tag, and for a private image the registry login."
            return kit.Dead(fault(text, hint if fault is InvalidRequest else ""))
        if node.state is InstanceState.PREEMPTED:
            return kit.Dead(
                OfferUnavailable(f"On Vast.ai, {self.title(node)} was outbid before it was ready.")
            )
        # `exited` is also how a resumed instance reads at first, so only a return to it is a crash.
        if node.state is InstanceState.HALTED and node.id in self.woke:
            return kit.Dead(BadHost(text))
        if node.row.get("actual_status") not in EXITED:
            self.woke.add(node.id)
        return super().starting(node)


LIFECYCLE = kit.Lifecycle(Instances)


def node_setup(
    cluster_name_on_cloud: str, offer: Offer, request: OfferRequest, settings: Settings
) -> NodeSetup:
    url = shlex.quote(f"{base_url()}/api/v0/instances/")
    return NodeSetup(
        hidden_variables=("CONTAINER_API_KEY", "VAST_SELF"),
        start_sshd=False,
        prelude=f"{_PRELUDE}VAST_SELF={url}$CONTAINER_ID/",
        halt_script=_HALT_SCRIPT,
        halt_fallback=_HALT_FALLBACK,
    )


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    return Api().logs(instance_id)


def _quoted(word: str) -> str:
    """Quote a word only if it must be, since bare ones, even `$oauthtoken`, are known to work."""
    return word if re.fullmatch(r"""[^\s'"\\]+""", word) else shlex.quote(word)
