"""Retires a service proxy of an older format, which finishes its requests beside the new one."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from .. import node
from ..serve import service_proxy
from ..wire import Refusal

_QUIET_SECONDS = 2
_TAKEOVER_SECONDS = 60  # Past this, the replicas are beyond the old proxy's reach too.
_LONGEST_SECONDS = 3600


class OldProxy:
    """The proxy that `service_proxy.sync` has moved aside, as the new one's daemon sees it."""

    def __init__(self) -> None:
        self._folder = f"../{service_proxy.RETIRING}{os.path.basename(os.getcwd())}"
        self.exists = os.path.isdir(self._folder)
        self._first_call = self._unable_at = self._since = self._busy_at = 0.0

    def retire(self, can_take_over: bool) -> None:
        """Take it off the port once we can serve in its place, and end it once it is quiet.

        Call this while our Caddy answers, which it does a moment before it listens on the port.
        """
        if not self.exists:
            return
        now, path = time.monotonic(), f"{self._folder}/{service_proxy.ORDERS}"
        self._first_call = self._first_call or now
        self._unable_at = self._unable_at if can_take_over and self._unable_at else now
        is_settled = now - self._unable_at > _QUIET_SECONDS
        if not (self._since or is_settled or now - self._first_call > _TAKEOVER_SECONDS):
            return
        if not self._since:
            self._since = self._busy_at = now
            if (orders := node.load(path)) and not orders["settings"]["socket"]:
                orders["settings"]["socket"] = "unused.sock"  # It then leaves the shared port.
                node.save(path, orders)
        with suppress(OSError, Refusal):
            if any(service_proxy.in_flight(self._folder).values()):
                self._busy_at = now
        if now - self._busy_at > _QUIET_SECONDS or now - self._since > _LONGEST_SECONDS:
            service_proxy.end(self._folder)
            self.exists = False
