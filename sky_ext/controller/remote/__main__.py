"""The entry point on the rented controller. Any verb but its own two goes to the command."""

from __future__ import annotations

import os
import sys

from sky_ext import home, on_controller
from sky_ext.agent import controller_install, node
from sky_ext.controller.remote import keepalive, rpc_server

memory = f"{node.MEMORY}/controller"
os.makedirs(f"{memory}/locks", 0o700, exist_ok=True)
os.environ.update(node.load(controller_install.KEYS), HOME=controller_install.HOME)
os.environ.update(
    {"SKY_EXT_HOME": f"{controller_install.FOLDER}/state", on_controller.MEMORY_VARIABLE: memory}
)
with node.locked("controller-home"):  # a network volume may have neither locks nor named pipes
    if not (locks := home.folder() / "locks").is_symlink():
        locks.symlink_to(f"{memory}/locks")

if sys.argv[1:] == ["attend"]:
    keepalive.attend()
elif sys.argv[1:] == ["desk"]:
    rpc_server.serve()
else:
    os.execv(sys.executable, [sys.executable, "-Im", "sky_ext", *sys.argv[1:]])
