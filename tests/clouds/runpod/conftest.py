"""Calls the provisioner as the launcher does, against the fake."""

from dataclasses import dataclass

import pytest

from sky_ext import gpus, names
from sky_ext.provision import boot, kit, retry, template
from sky_ext.provision import runpod as provisioner
from sky_ext.provision.instances import InstanceState, ProvisionConfig
from sky_ext.provision.offers import Feature, Offer, OfferRequest
from sky_ext.task.spec import Accelerator

OWNER = "0123abcd"
PUBLIC_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA test"


def wish(gpu="L4", count=1, **more):
    models = gpus.select(Accelerator(gpu)) if gpu else ()
    return OfferRequest(gpus=models, gpu_count=count if gpu else 0, **more)


def offers(gpu="L4", count=1, settings=None, **more):
    return provisioner.list_offers(wish(gpu, count, **more), provisioner.Settings(**settings or {}))


@dataclass
class Launch:
    name: str
    offer: Offer
    config: ProvisionConfig

    @property
    def provider(self):
        return self.config.provider_config

    def run(self, **changes):
        config = ProvisionConfig(**vars(self.config) | changes)
        self.config = provisioner.bootstrap_instances(self.offer.region, self.name, config)
        return provisioner.run_instances(self.offer.region, "train", self.name, self.config)

    def wait(self, state=InstanceState.RUNNING, timeout=60, progress=lambda statuses: None):
        region = self.offer.region
        provisioner.wait_instances(region, self.name, state, self.provider, timeout, progress)

    def up(self, **changes):
        self.run(**changes)
        self.wait()
        return self

    def info(self):
        return provisioner.get_cluster_info(self.offer.region, self.name, self.provider)

    def query(self):
        return provisioner.query_instances(self.name, self.provider)

    def stop(self):
        provisioner.stop_instances(self.name, self.provider)
        self.wait(InstanceState.STOPPED)

    def down(self):
        provisioner.terminate_instances(self.name, self.provider)


def prepare(gpu="L4", count=1, settings=None, login=None, guard=600, owner=OWNER, **more):
    """All of a launch up to the first call that could create something."""
    request = wish(gpu, count, needs=frozenset([Feature.PRIVATE_IMAGE] if login else []), **more)
    chosen = provisioner.Settings(**settings or {})
    offer = min(provisioner.list_offers(request, chosen), key=lambda each: each.node_cost)
    name = names.on_cloud("train", owner)
    setup = provisioner.node_setup(name, offer, request, chosen)
    script = boot.build(setup, PUBLIC_KEY, guard, container=True)
    context = template.TemplateContext("train", name, owner, "", offer, request, chosen, script)
    config = template.render(provisioner.TEMPLATE, context)
    return Launch(name, offer, ProvisionConfig(**vars(config) | {"registry_login": login}))


def prepare_cluster(**more):
    return prepare("H100-SXM", 8, num_nodes=2, **more)


@pytest.fixture
def cloud(runpod, cloud_env, monkeypatch):
    """A fake that answers at once, and a provisioner that is not patient with it."""
    runpod.boot_delay = 0
    monkeypatch.setattr(retry, "ATTEMPTS", 2)
    monkeypatch.setattr(retry, "OUTAGE", 0)
    monkeypatch.setattr(kit.create, "LAG", 0.05)
    return runpod


@pytest.fixture
def idle_cloud(cloud):
    """Its pods never boot, for tests that look only at the API."""
    cloud.spoil_next(20, never_starts=True)
    return cloud
