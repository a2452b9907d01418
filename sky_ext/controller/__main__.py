"""Started by `revive_controller`, which hands it the lock."""

from __future__ import annotations

import os

from sky_ext.controller import loop
from sky_ext.state import controller

os.set_inheritable(controller.LOCK_DESCRIPTOR, False)
if loop.serve():
    os.close(controller.LOCK_DESCRIPTOR)
    controller.revive_controller()  # work that arrived under the lock has started no other
