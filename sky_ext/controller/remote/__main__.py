"""The entry point on the rented controller.

`attend` keeps the controller's process alive, and `rpc` answers the user's computer. Any other verb
goes to the command. The first name must stay, since a running agent of a release calls it.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress

from sky_ext import home, on_controller
from sky_ext.agent import controller_install, node
from sky_ext.agent.limits import activity
from sky_ext.controller.remote import rpc
from sky_ext.state import controller, controller_process, gateways

_PAUSE = 1.0


def main() -> None:
    _enter_home()
    if sys.argv[1:] == ["attend"]:
        _keep_alive()
    elif sys.argv[1:] == ["rpc"]:
        rpc.serve()
    else:
        os.execv(sys.executable, [sys.executable, "-Im", "sky_ext", *sys.argv[1:]])


def _enter_home() -> None:
    """Give this process the controller's keys and its home."""
    memory = f"{node.MEMORY}/controller"
    os.makedirs(f"{memory}/locks", 0o700, exist_ok=True)
    os.environ.update(node.load(controller_install.KEYS), HOME=controller_install.HOME)
    os.environ["SKY_EXT_HOME"] = f"{controller_install.FOLDER}/state"
    os.environ[on_controller.MEMORY_VARIABLE] = memory
    with node.locked("controller-home"):  # A network volume may have neither locks nor named pipes.
        if not (locks := home.folder() / "locks").is_symlink():
            locks.symlink_to(f"{memory}/locks")


def _keep_alive() -> None:
    """Keep the controller's process running, and the machine awake, while there is work.

    This returns when the code or the keys have changed. The agent then starts it again.
    """
    edition = node.load(controller_install.EDITION)
    while node.load(controller_install.EDITION) == edition:
        controller.revive_controller()
        if controller.has_work() or gateways.present():  # Asleep, it would leave a gateway unseen.
            activity.touch()
        time.sleep(_PAUSE)
    if pid := controller_process.pid():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)  # It keeps nothing in memory that it cannot lose.


main()
