"""Started by `revive_controller`, which hands it the lock and the inbox."""

from __future__ import annotations

from sky_ext.controller import loop

loop.serve()
