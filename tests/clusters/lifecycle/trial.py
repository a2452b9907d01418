"""One cloud, the command and a cluster's name: what every scenario works with."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sky_ext.config import Config
from sky_ext.provision import registry
from sky_ext.provision.offers import Feature
from tests.fakes import cloud as fakes
from tests.fakes.sites import as_cloud
from tests.fakes.waiting import eventually
from tests.support import tiers

NAME = "train"
CLOUDS = ["local", *fakes.names()]


def capabilities(place):
    declared = registry.load(as_cloud.provisioner(place), Config()).capabilities
    if place != "k8s_plain":
        return declared
    # Its offers lack these, and their reason names this setting.
    no_stop = dict.fromkeys((Feature.STOP, Feature.SELF_STOP), "workdir_claim")
    return replace(declared, lacks={**declared.lacks, **no_stop})


def _fitting(places, having=None, lacking=None, rented=False):
    def applies(place):
        declared = capabilities(place)
        return (
            having not in declared.lacks
            and (lacking is None or lacking in declared.lacks)
            and not (rented and declared.traits.is_free)
        )

    return list(filter(applies, places))


def every_cloud(**needs):
    """Run a scenario on each cloud whose declared capabilities call for it."""
    return pytest.mark.parametrize("trial", _fitting(CLOUDS, **needs), indirect=True)


def every_cloud_and_pod(rented=False, **needs):
    """Run it on Kubernetes too, whose pods are whole containers although they are free."""
    pods = [pytest.param(each, marks=pytest.mark.full) for each in _fitting(as_cloud.PODS, **needs)]
    clouds = _fitting(CLOUDS, rented=rented, **needs)
    return pytest.mark.parametrize("trial", clouds + pods, indirect=True)


def everywhere(in_ci=(), **needs):
    """Run it on each kind of site too. CI draws one site for each provisioner in `in_ci`."""

    def decorate(test):
        places, dice = _fitting(as_cloud.PLACES, **needs), tiers.dice(test.__name__)
        drawn = {as_cloud.provisioner(each): each for each in dice.sample(places, len(places))}
        kept = [drawn.get(name) for name in in_ci]
        tier = {place: pytest.mark.slow if place in kept else pytest.mark.full for place in places}
        sites = [pytest.param(place, marks=mark) for place, mark in tier.items()]
        clouds = _fitting(CLOUDS, **needs)
        return pytest.mark.parametrize("trial", clouds + sites, indirect=True)(test)

    return decorate


class LocalMachines:
    """As much of a fake cloud's interface as makes sense for `local`, which needs no fake."""

    name = "local"
    one_node = two_nodes = {"infra": "local"}  # noqa: RUF012
    calls = ()

    def __init__(self, cli):
        self._cli = cli
        self._root = cli.state / "local"

    @property
    def nodes(self):
        folders = sorted(path for path in self._root.glob("*/*") if path.is_dir())
        return [SimpleNamespace(id=f"{f.parent.name}/{f.name}", folder=f) for f in folders]

    def holdings(self):
        return [path.name for path in self._root.glob("*")]

    def is_billing(self, node):
        return (node.folder / ".sky_ext/memory/ready").exists()

    def stop_node(self, node):
        self._act("stop", node)

    def delete_node(self, node):
        self._act("delete", node)

    def restart_node(self, node):
        self._act("stop", node)
        self._act("start", node)

    def _act(self, verb, node):
        from sky_ext.provision.local import machine

        getattr(machine, verb)(node.folder)


class Trial:
    def __init__(self, cli, cloud):
        self.cli = cli
        self.cloud = cloud
        self.is_site = isinstance(cloud, as_cloud.SiteCloud)
        self.is_pod = isinstance(cloud, as_cloud.KubernetesCloud)
        self.capabilities = capabilities(cloud.place if self.is_site else cloud.name)
        # An allocation whose machine goes off is taken away, as by a preemption.
        self.status_when_off = "DEGRADED" if self.capabilities.traits.queues else "STOPPED"
        if self.is_pod:  # Of a pod that is gone, only the files on a claim remain.
            self.status_when_off = "STOPPED" if cloud.keeps_disks else None
        # On a busy machine, a slow fake must not be left out of the plan.
        cli.configure(plan_timeout=120)

    def task(self, run="echo hello from $SKYPILOT_NODE_RANK", num_nodes=1, resources=(), **keys):
        """Write a task for this cloud, and return the arguments that launch it."""
        shape = self.cloud.one_node if num_nodes == 1 else self.cloud.two_nodes
        task = {"num_nodes": num_nodes, "resources": shape | dict(resources), "run": run, **keys}
        (self.cli.cwd / "task.yaml").write_text(json.dumps(task, indent=1))
        return "launch", "task.yaml", "-c", NAME, "-y"

    def launch(self, check=True, **task):
        return self.cli.run(*self.task(**task), check=check)

    def cheapest(self):
        """`resources` that leave few offers, for a failure that would repeat on every one."""
        best = self.cli.run(*self.task(), "--dryrun", "-o", "json").json["choices"][0]
        return {"infra": best["infra"], "max_hourly_cost": best["hourly_cost"] + 0.00001}

    def run(self, verb, *arguments, **options):
        confirmed = ["-y"] if verb in ("stop", "start", "down") else []
        return self.cli.run(verb, NAME, *confirmed, *arguments, **options)

    def jobs(self):
        return self.run("queue", "-o", "json").json

    def row(self, refresh=True):
        """The cluster's row in `status`, or None."""
        return self.cli.status(refresh).get(NAME)

    def status(self, refresh=True):
        return (self.row(refresh) or {}).get("status")

    def node_ids(self):
        return [node.id for node in self.cloud.nodes]

    def billing(self):
        return [node.id for node in self.cloud.nodes if self.cloud.is_billing(node)]

    def creates(self):
        return [call for call in self.cloud.calls if call.kind == "create"]

    def until_back(self):
        """Wait for a cluster whose machine has rebooted. On a host, the user must start it."""
        if self.is_site and not self.is_pod:
            eventually(lambda: self.status() == self.status_when_off, explain=self.row)
            self.run("start")
        eventually(lambda: self.status() == "UP", explain=self.row)

    def down(self):
        self.run("down")
        self.assert_nothing_is_left()

    def assert_nothing_is_left(self):
        assert self.cloud.holdings() == []
        assert self.cli.status() == {}
        self.assert_site_is_as_it_was()

    def assert_site_is_as_it_was(self):
        if self.is_site:
            eventually(lambda: not self.cloud.traces(), 15, self.cloud.traces)


def assert_explains(result, cause, exit_code=1):
    """A failure ends in a short error that names its cause, and a line with the next step."""
    assert result.exit_code == exit_code, result
    assert re.search(cause, result.stderr, re.IGNORECASE), result
    assert "Error:" in result.stderr, result
    error = result.stderr.rpartition("Error:")[2].splitlines()
    error = [line for line in error if line.strip() and not line.startswith("Debug log")]
    assert 2 <= len(error) <= 12, result
    assert "<html" not in result.stderr, result
