"""Step 2 of a launch: arm the limits, and bind the cluster's name to the rental."""

from __future__ import annotations

from sky_ext import parallel
from sky_ext.cluster.jobs.follow import cause_of_death
from sky_ext.cluster.limits import arm
from sky_ext.cluster.nodes import container
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.config import Config
from sky_ext.state import rentals


def claim(nodes: Fleet, config: Config) -> Fleet:
    """A launcher that dies in here leaves nodes that have their limits, or that stop themselves.

    Neither kind holds data before the last line.
    """
    with nodes.closed_on_failure():
        rental = nodes.rental
        rates = [node.hourly_cost for node in rental.nodes if node.hourly_cost is not None]
        if len(rates) == rental.num_nodes:
            rental = rentals.priced(rental, sum(rates))
        nodes.rental = rentals.armed(rental, None)
        nodes.join(arm.arguments(rental, rental.limits, config), busy=True)
        around = {"rank": 0, "own": rental.own_machines, "on_boot": container.ON_BOOT}
        parallel.map_all(
            lambda vm: vm.call("claim", settings=around, guarding=None, busy=False),
            nodes.vms.values(),
        )
        while nodes.vms:
            nodes.vms.popitem()[1].close()
        if rental.claimed:
            nodes.head.call("settle", cause=cause_of_death(rental))
        if rental.limits.any or rental.limits.watches_gpus:
            arm.read_back(nodes)
            if rental.claimed:
                arm.check_not_used_up(nodes.rental, rental.limits, certain=True)
        nodes.rental = rentals.claim(nodes.rental)
    return nodes
