"""What `serve up`, `serve update` and `gateway up` hand to the desk."""

from __future__ import annotations

from dataclasses import dataclass, field

from sky_ext.state.services import Version
from sky_ext.task.spec import Limits


@dataclass(frozen=True)
class Order:
    name: str
    version: Version
    is_update: bool
    most_at_once: int  # replicas, as planned
    own_limits: Limits  # the task's
    default_limits: Limits  # from the user's config.yaml
    gateway: str | None = None  # counts for a new service
    port: int | None = None
    needs_ssh: bool = True
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    tls: tuple[str, str] | None = field(default=None, repr=False)  # a certificate and its key


@dataclass(frozen=True)
class GatewayWish:
    name: str
    infra: str
    domain: str | None = None  # for these two, None keeps what the gateway has
    email: str | None = None
    instance_type: str | None = None
    acme_root: str | None = None  # the text of acme_ca_file
