"""Slurm: a cluster is one allocation, made through a login node. See docs/clouds/slurm.md.

The package `host` runs on the site's own machines, and the other files run on this computer.
"""

# ruff: noqa: F401 (the contract says what a cloud exports)

from __future__ import annotations

from sky_ext import errors, parallel
from sky_ext.provision.instances import Account
from sky_ext.provision.offers import Capabilities, Feature, Traits
from sky_ext.provision.slurm.api import Place
from sky_ext.provision.slurm.host import login
from sky_ext.provision.slurm.lifecycle import (
    LIFECYCLE,
    node_setup,
    open_ports,
    read_console,
    run_instances,
    stop_instances,
)
from sky_ext.provision.slurm.nodes import list_clusters
from sky_ext.provision.slurm.offers import list_offers
from sky_ext.provision.slurm.settings import Settings
from sky_ext.provision.template import bundled_template

CAPABILITIES = Capabilities(
    title="Slurm",
    traits=Traits(runs_image=True, is_free=True, queues=True, idle_seconds=600),
    lacks={
        Feature.VOLUMES: "Slurm has no volumes. Jobs see the cluster's own shared folders.",
        Feature.FUSE: "Nothing is mounted on a Slurm cluster's nodes.",
        Feature.MOUNT_ANYWHERE: "A Slurm node writes only inside its own home, so a mount's path "
        "must start with ~ or be relative.",
        Feature.RESULTS_ANYWHERE: "On Slurm other jobs share all that is outside the node's home, "
        "so the path of a result, checkpoints or metrics must start with ~ or be relative.",
        Feature.LABELS: "Slurm jobs have no labels.",
    },
    caveats={
        Feature.STOP: "A stop gives the allocation back, and `start` waits in the queue again.",
        Feature.PORTS: "Ports are the compute node's own, and others on the cluster can reach "
        "them. From this computer, use `sky-ext ssh -L`.",
    },
    credential_settings=("ssh_config", "clusters"),
)
TEMPLATE = bundled_template("slurm")


def get_account(settings: Settings) -> str:
    """Return a constant. Each cluster's own record has its login node and its user."""
    return "your own logins"


def check_credentials(settings: Settings) -> Account:
    """Ask every site for its partitions. One that answers is enough."""
    places = [Place.of_site(name, site) for name, site in settings.sites().items()]
    outcomes = parallel.attempt_all(lambda at: at.ask(login.survey, folder=at.folder), places)
    failures = errors.cloud_failures(outcomes, one_must_work=True)
    notes = tuple(" ".join(str(each).splitlines()) for each in failures)
    source = f"ssh to {', '.join(place.host for place in places)}"
    return Account(get_account(settings), source, notes=notes)


LIFECYCLE.export(globals())
