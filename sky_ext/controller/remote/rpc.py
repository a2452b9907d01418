"""A call of a desk's function as messages: its arguments, its events, and its result or error.

A desk is a module named `desk`. The annotations of its functions must resolve at run time, since
`codec` reads by them. A parameter named `report` takes events.
"""

from __future__ import annotations

import importlib
import inspect
import typing
from collections.abc import Callable
from typing import Any

from sky_ext import codec, errors, events

Message = dict[str, Any]


def request(function: Callable[..., Any], *given: Any, **named: Any) -> tuple[Message, Any]:
    """With the caller's `report`, if the function takes one."""
    arguments = inspect.signature(function).bind(*given, **named).arguments
    report = arguments.pop("report", None)
    place = {"desk": function.__module__, "function": function.__name__}
    return {**place, "arguments": codec.encode(arguments)}, report


def answer(message: Message, send: Callable[[Message], None]) -> Message:
    assert message["desk"].endswith(".desk")
    function = getattr(importlib.import_module(message["desk"]), message["function"])
    hints = typing.get_type_hints(function)
    arguments = {key: codec.decode(hints[key], item) for key, item in message["arguments"].items()}
    if "report" in hints:
        arguments["report"] = lambda event: send(_of_event(event))
    try:
        return {"result": codec.encode(function(**arguments))}
    except errors.SkyExtError as error:
        return of_error(error)


def of_error(error: errors.SkyExtError) -> Message:
    kind = type(error)
    return {"failure": [kind.__module__, kind.__name__, error.message, error.hint]}


def result(function: Callable[..., Any], message: Message) -> Any:
    """Raises the error that the function raised there."""
    if "result" in message:
        return codec.decode(typing.get_type_hints(function)["return"], message["result"])
    module, name, text, hint = message["failure"]
    ours = module.startswith("sky_ext.")
    kind = getattr(importlib.import_module(module), name, None) if ours else None
    known = isinstance(kind, type) and issubclass(kind, errors.SkyExtError)
    raise (kind if kind and known else errors.SkyExtError)(text, hint)


def event(message: Message) -> events.Event:
    if message["event"] == "Output":
        return events.Output(message["fields"].encode("latin-1"))
    kinds = {kind.__name__: kind for kind in typing.get_args(events.Event)}
    return typing.cast(events.Event, codec.decode(kinds[message["event"]], message["fields"]))


def _of_event(event: events.Event) -> Message:
    if isinstance(event, events.Output):
        return {"event": "Output", "fields": event.data.decode("latin-1")}
    return {"event": type(event).__name__, "fields": codec.encode(event)}
