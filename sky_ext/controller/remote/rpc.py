"""Calls of our functions as messages, and the server that answers them on the rented controller.

A function that is called this way is a handler. Its annotations must resolve at run time, since
`codec` reads its arguments and result by them, and a parameter named `report` takes events. Both
sides run the same code, so the messages need no version.
"""

from __future__ import annotations

import importlib
import inspect
import os
import threading
import time
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sky_ext import codec, errors, events
from sky_ext.agent import node
from sky_ext.agent.jobs import records
from sky_ext.agent.limits import activity
from sky_ext.agent.wire import HEARTBEAT_SECONDS, Link

Message = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """One call of a handler, as its caller holds it."""

    module: str
    function: str
    arguments: dict[str, Any]
    returns: Any
    report: events.Report = events.ignore

    @classmethod
    def of(cls, handler: Callable[..., Any], *given: Any, **named: Any) -> Call:
        arguments = dict(inspect.signature(handler).bind(*given, **named).arguments)
        report = arguments.pop("report", events.ignore)
        returns = typing.get_type_hints(handler)["return"]
        return cls(handler.__module__, handler.__name__, arguments, returns, report)

    def request(self) -> Message:
        arguments = codec.encode(self.arguments)
        return {"module": self.module, "function": self.function, "arguments": arguments}

    def pass_on(self, event: Message) -> None:
        """Report an event that the handler has sent."""
        kinds = {kind.__name__: kind for kind in typing.get_args(events.Event)}
        self.report(codec.decode(kinds[event["event"]], event["fields"]))

    def result(self, reply: Message) -> Any:
        """Return what the handler returned, or raise what it raised."""
        if "result" in reply:
            return codec.decode(self.returns, reply["result"])
        module, name, text, hint = reply["failure"]
        if module.startswith("sky_ext."):
            kind = getattr(importlib.import_module(module), name, None)
            if isinstance(kind, type) and issubclass(kind, errors.SkyExtError):
                raise kind(text, hint)
        raise errors.SkyExtError(text, hint)


def serve() -> None:
    """Answer the calls of one connection, on stdin and stdout."""
    link = Link.over(0, os.dup(1))
    os.dup2(2, 1)  # A library that prints must not garble the messages.
    link.greet()
    threading.Thread(target=_send_heartbeats, args=(link,), daemon=True).start()
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = link.receive()
            assert isinstance(request, dict)
            link.send(_reply(request, link))
    os._exit(0)


def _reply(request: Message, link: Link) -> Message:
    """Answer a call. Only that counts as activity, so an open connection keeps nothing billing.

    Work that arrives as the machine stops would sleep with it, so the caller must start it again.
    """
    activity.hold()
    try:
        reply = {} if _is_stopping() else {"result": codec.encode(_run_handler(request, link))}
    except errors.SkyExtError as error:
        reply = _failure(error)
    except Exception as error:
        node.log_exception()
        text = f"The rented controller failed: {type(error).__name__}: {error}"
        reply = _failure(errors.SkyExtError(text, "This is a bug. See ~/.sky_ext/agent.log there."))
    finally:
        activity.touch()
        activity.release()
    return {"stopping": True} if _is_stopping() else reply


def _run_handler(request: Message, link: Link) -> object:
    def report(event: events.Event) -> None:
        link.send({"event": type(event).__name__, "fields": codec.encode(event)})

    assert request["module"].startswith("sky_ext.")
    handler = getattr(importlib.import_module(request["module"]), request["function"])
    hints = typing.get_type_hints(handler)
    arguments = {key: codec.decode(hints[key], item) for key, item in request["arguments"].items()}
    if "report" in hints:
        arguments["report"] = report
    return handler(**arguments)


def _failure(error: errors.SkyExtError) -> Message:
    return {"failure": [type(error).__module__, type(error).__name__, error.message, error.hint]}


def _is_stopping() -> bool:
    return os.path.exists(records.HALTING)


def _send_heartbeats(link: Link) -> None:
    """Send heartbeats until the caller leaves. A call that is under way then runs to its end."""
    with suppress(OSError):
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            link.send({})
