"""Looking at services and gateways, and ending them. deploy.py starts and updates them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from sky_ext import errors, names, waiting
from sky_ext.events import Output, Report, harmless, ignore
from sky_ext.serve import desk, routing
from sky_ext.serve.views import Gateway, Service

_FOLLOW_SECONDS = 1.0


def serve_status(patterns: Sequence[str] = (), *, refresh: bool = True) -> list[Service]:
    """The services that these names or wildcards select, or all, as their controller sees them.

    Without `refresh`, a rented controller is not asked.
    """
    return routing.service_status(tuple(patterns), refresh)


def serve_token(name: str, *, token_name: str = "default", rotate: bool = False) -> str:
    """A token for the service's requests. It is made if none has that name yet.

    With `rotate`, a new one takes the old one's place.
    """
    return routing.of_service(name).call(desk.token, name, names.check(token_name, "token"), rotate)


def serve_token_names(name: str) -> list[str]:
    """The names of the tokens that the service accepts."""
    return routing.of_service(name).call(desk.token_names, name)


def serve_revoke(name: str, token_name: str) -> None:
    """Return once the gateway refuses this token. The others go on working."""
    routing.of_service(name).call(desk.revoke, name, token_name)


def serve_logs(
    name: str,
    of: int | Literal["controller", "gateway"] | None = None,
    *,
    follow: bool = True,
    tail: int = 0,
    report: Report = ignore,
) -> None:
    """Report a log as `Output` events: a replica's, by default the newest, or one of the others."""
    if not isinstance(of, str):
        _replica_log(name, of, follow, tail, report)
        return
    read, offset = {"controller": desk.controller_log, "gateway": desk.gateway_log}[of], 0
    while True:
        text, offset = routing.of_service(name).call(read, name, offset, tail)
        if text:
            report(Output(text.encode()))
        if not follow:
            return
        tail = 0
        waiting.sleep(_FOLLOW_SECONDS)


def _replica_log(name: str, replica: int | None, follow: bool, tail: int, report: Report) -> None:
    place = routing.of_service(name)
    piece = place.call(desk.replica_log, name, replica, 0, tail)
    while piece.text or (follow and piece.growing):
        if piece.text:
            report(Output(piece.text.encode("latin-1")))
        else:
            waiting.sleep(_FOLLOW_SECONDS)
        piece = place.call(desk.replica_log, name, piece.replica, piece.position, 0)


def serve_down(
    name: str,
    *,
    replica: int | None = None,
    purge: bool = False,
    force: bool = False,
    report: Report = ignore,
) -> None:
    """Delete a service, and return once its replicas are confirmed gone.

    A replica with files that its buckets lack is stopped and kept, unless `force`.
    Given a `replica`, only that one is drained and replaced, in the background.
    """
    if replica is not None and (purge or force):
        raise errors.UsageError("`purge` and `force` are for a whole service.", "Leave them out.")
    place = routing.of_service(name)
    try:
        if replica is None:
            place.call(desk.down, name, purge, force, harmless(report))
        else:
            place.call(desk.replace_replica, name, replica)
    finally:
        place.catch_up()


def gateway_status(patterns: Sequence[str] = (), *, refresh: bool = True) -> list[Gateway]:
    """The rented gateways that these names or wildcards select, or all."""
    return routing.gateway_status(tuple(patterns), refresh)


def gateway_down(name: str, *, purge: bool = False, report: Report = ignore) -> None:
    """Delete a rented gateway with its address. Refuses while a service is on it."""
    place = routing.of_gateway(name)
    try:
        place.call(desk.gateway_down, name, purge, harmless(report))
    finally:
        place.catch_up()
