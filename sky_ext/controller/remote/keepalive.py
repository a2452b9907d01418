"""On the rented controller: keeps its process alive, and the machine awake, while there is work."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from sky_ext.agent import controller_install, node
from sky_ext.agent.limits import activity
from sky_ext.state import controller, gateways

_GAP = 1.0


def attend() -> None:
    """Returns when the code or the keys have changed. The agent then starts it again."""
    edition = node.load(controller_install.EDITION)
    while node.load(controller_install.EDITION) == edition:
        controller.revive_controller()
        if controller.has_work() or gateways.present():  # asleep, it would leave one unseen
            activity.touch()
        time.sleep(_GAP)
    if pid := controller.controller_status().pid:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)  # it keeps nothing in memory that it cannot lose
