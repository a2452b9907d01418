"""A cloud's warning that it is about to take this node, from the script that the cloud supplied."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from .. import node, processes, programs

REASON = "its cloud gave notice that it is taking the machine"
_SCRIPT = f"{node.MEMORY}/notice"
# It holds when jobs must have ended, on the monotonic clock.
_HEARD = f"{node.MEMORY}/notice-heard"
_GAP = 1.0
_ASKING_SECONDS = 3
# A feed of notices may be off after a boot or a day unused, and take two minutes to wake.
_WAKING_SECONDS = 180
_LINGER_SECONDS = 10

signalled = 0.0  # A shutdown sets this to the time, and has then signalled the job too.


def prepare() -> None:
    """Let this process see a job through a notice, which may come as a shutdown."""

    def note(*_: object) -> None:
        global signalled
        signalled = signalled or time.monotonic()

    if os.path.exists(_SCRIPT):
        signal.signal(signal.SIGTERM, note)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # systemd sends it too. Jobs inherit this.
        node.stamp("notice-wanted")
        node.start_daemon("notice", _listen)


def heard() -> bool:
    return os.path.exists(_HEARD)


def ask() -> bool:
    """Check for a notice now, since a shutdown may end a job before the listener has looked."""
    _run_script(_ASKING_SECONDS)
    return heard()


def _run_script(seconds: float) -> bool:
    """Run the cloud's script and record any notice. Return False if the time ran out."""
    if os.path.exists(_SCRIPT) and not heard():
        with suppress(OSError, ValueError):
            done = programs.run_script('sh "$SCRIPT" 2>/dev/null', {"SCRIPT": _SCRIPT}, seconds)
            if done["code"] == 0:  # The other half of the time is for the buckets.
                node.save(_HEARD, time.monotonic() + float(done["output"]) / 2)
            return done["code"] is not None
    return True


def grace() -> float:
    """Return the seconds that jobs have left."""
    return max(0.0, float(node.load(_HEARD)) - time.monotonic())


def _listen() -> None:
    """Ask until a notice comes. A question that is cut short is repeated with time to wake."""
    is_awake = False
    while True:
        is_awake = _run_script(_ASKING_SECONDS if is_awake else _WAKING_SECONDS)
        if heard():
            return
        node.exit_daemon_if(_is_unwanted)
        time.sleep(_GAP)


def _is_unwanted() -> bool:
    if node.age("notice-wanted") <= _LINGER_SECONDS:
        return False
    return not (processes.any_job_lives() or node.is_held("busy"))
