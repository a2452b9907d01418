from collections.abc import Sequence

from sky_ext.controller.loop import Work
from sky_ext.state.machines import Machine


def work(held: Sequence[Machine]) -> Work:
    return {}
