"""Looking at services and gateways, and ending them. deploy.py starts and updates them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from sky_ext import waiting
from sky_ext.events import Notice, Output, Report, Step, harmless, ignore
from sky_ext.serve import desk
from sky_ext.serve.views import Gateway, Service

_FOLLOW_SECONDS = 1.0


def serve_status(patterns: Sequence[str] = ()) -> list[Service]:
    """The services that these names or wildcards select, or all, as they were last seen."""
    return desk.status(tuple(patterns))


def serve_token(name: str, *, rotate: bool = False) -> str:
    """The bearer token that requests need. With `rotate`, a new one takes the old one's place."""
    return desk.token(name, rotate)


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
        text, offset = read(name, offset, tail)
        if text:
            report(Output(text.encode()))
        if not follow:
            return
        tail = 0
        waiting.sleep(_FOLLOW_SECONDS)


def _replica_log(name: str, replica: int | None, follow: bool, tail: int, report: Report) -> None:
    piece = desk.replica_log(name, replica, 0, tail)
    while piece.text or (follow and piece.growing):
        if piece.text:
            report(Output(piece.text.encode("latin-1")))
        else:
            waiting.sleep(_FOLLOW_SECONDS)
        piece = desk.replica_log(name, piece.replica, piece.position, 0)


def serve_down(
    name: str, *, replica: int | None = None, purge: bool = False, report: Report = ignore
) -> None:
    """Delete a service, and return once its replicas are confirmed gone.

    Given a `replica`, only that one is drained and replaced, in the background.
    """
    if replica is None:
        _tell(f"Deleting the service {name}", partial(desk.down, name, purge), harmless(report))
    else:
        desk.replace_replica(name, replica)


def gateway_status(patterns: Sequence[str] = ()) -> list[Gateway]:
    """The rented gateways that these names or wildcards select, or all."""
    return desk.gateway_status(tuple(patterns))


def gateway_down(name: str, *, purge: bool = False, report: Report = ignore) -> None:
    """Delete a rented gateway with its address. Refuses while a service is on it."""
    _tell(f"Deleting the gateway {name}", partial(desk.gateway_down, name, purge), harmless(report))


def _tell(step: str, work: Callable[[], list[str]], report: Report) -> None:
    report(Step(step))
    for warning in work():
        report(Notice(warning, warning=True))
