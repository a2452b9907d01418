"""The controller's process, which `revive_controller` starts with its lock and its inbox.

This is the one place that joins the controller to the packages above it.
"""

from sky_ext.controller import collector, loop
from sky_ext.managed import scaling
from sky_ext.serve import reconcile

loop.serve([collector.work, scaling.work, reconcile.work])
