"""On the rented controller: answers the calls of one connection, on stdin and stdout."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress

from sky_ext.agent import node
from sky_ext.agent.jobs import records
from sky_ext.agent.limits import activity
from sky_ext.agent.wire import HEARTBEAT_SECONDS, Link
from sky_ext.controller.remote import rpc
from sky_ext.errors import SkyExtError


def serve() -> None:
    link = Link.over(0, os.dup(1))
    os.dup2(2, 1)  # a library that prints must not garble the line
    link.greet()
    threading.Thread(target=_beat, args=(link,), daemon=True).start()
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = link.receive()
            assert isinstance(request, dict)
            link.send(_answer(request, link))
    os._exit(0)


def _answer(request: rpc.Message, link: Link) -> rpc.Message:
    """Only a call counts as activity, so a connection that is left open keeps nothing billing.

    Work that arrives as the machine stops would sleep with it. So the caller must start it again.
    """
    activity.hold()
    try:
        reply = {} if _is_stopping() else rpc.answer(request, link.send)
    except Exception as error:
        node.log_exception()
        text = f"The rented controller failed: {type(error).__name__}: {error}"
        reply = rpc.of_error(SkyExtError(text, "This is a bug. See ~/.sky_ext/agent.log there."))
    finally:
        activity.touch()
        activity.release()
    return {"stopping": True} if _is_stopping() else reply


def _is_stopping() -> bool:
    return os.path.exists(records.HALTING)


def _beat(link: Link) -> None:
    """A call that is under way when the caller leaves runs to its end."""
    with suppress(OSError):
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            link.send({})
