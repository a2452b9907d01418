"""What `serve up` and `serve update` hand to the desk."""

from __future__ import annotations

from dataclasses import dataclass, field

from sky_ext.state.services import Version


@dataclass(frozen=True)
class Order:
    name: str
    version: Version
    is_update: bool
    gateway: str | None = None  # these two count for a new service
    port: int | None = None
    needs_ssh: bool = True
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    tls: tuple[str, str] | None = field(default=None, repr=False)  # a certificate and its key
