"""What can go wrong with one API call, and the rules that say which calls it hits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

PROXY_PAGE = "<html><head><title>502 Bad Gateway</title></head><body>Bad Gateway</body></html>"


@dataclass(frozen=True)
class Call:
    name: str  # the operation, with no ids in it: "DELETE /v2/pods/{id}"
    kind: str = "other"  # read, create, delete, stop, start or other; create is of nodes
    from_node: bool = False
    request: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Fault:
    kind: str  # status, lost or garbled; with "none" the true reply is sent
    takes_effect: bool = False
    status: int = 0
    body: Any = None  # None: the cloud's own shape of error
    headers: dict[str, str] = field(default_factory=dict)
    seconds: float = 0
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None


class Injected(Exception):
    """Tells the transport to send this fault in place of the reply."""

    def __init__(self, fault):
        super().__init__(fault)
        self.fault = fault


@dataclass(eq=False)
class Rule:
    fault: Fault
    on: str | Callable[[Call], bool] | None
    nth: int
    times: int | None
    seen: int = 0
    hits: int = 0

    def cancel(self):
        self.times = 0

    def takes(self, call):
        if callable(self.on):
            matches = self.on(call)
        else:
            matches = not call.from_node and self.on in (None, call.kind, call.name)
        self.seen += bool(matches)
        hit = matches and self.seen >= self.nth and (self.times is None or self.hits < self.times)
        self.hits += bool(hit)
        return hit


def status(code, body=None, headers=None):
    return Fault("status", status=code, body=body, headers=headers or {})


def status_after_effect(code):
    return Fault("status", takes_effect=True, status=code)


def html_502():
    return status(502, PROXY_PAGE, {"Content-Type": "text/html"})


def throttled(retry_after=None):
    return status(429, headers=None if retry_after is None else {"Retry-After": str(retry_after)})


def garbled():
    """The call works, and its reply is cut short."""
    return Fault("garbled", takes_effect=True)


def lost_reply():
    """The call works, and the connection closes with no reply."""
    return Fault("lost", takes_effect=True)


def hang(seconds=600):
    """No effect and no reply."""
    return Fault("lost", seconds=seconds)


def before(callback):
    return Fault("none", takes_effect=True, before=callback)


def after(callback):
    """Call back between the effect and the reply."""
    return Fault("none", takes_effect=True, after=callback)
