"""Calls the provisioner in this process, in the launcher's order."""

import dataclasses
import types

import pytest

from sky_ext import gpus, names, waiting
from sky_ext.provision import boot, retry, template
from sky_ext.provision import nebius as provisioner
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.nebius.credentials import close_all
from sky_ext.provision.offers import Feature, OfferRequest
from tests.fakes.nebius.market import PLATFORMS

PUBLIC_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
OWNER = "0123abcd"
AUTODOWN = frozenset({Feature.SELF_DELETE})


def wish(gpu="L40S", count=1, **fields):
    """An offer request."""
    return OfferRequest((gpus.identify(gpu),) if gpu else (), count if gpu else 0, **fields)


def quick_offer(cloud, request, settings):
    """From the snapshot, which is much quicker than asking. test_commands.py rents live ones."""
    offer = next(
        offer
        for offer in provisioner.catalog_offers(request, settings)
        if offer.details["platform"] in PLATFORMS and request.region in (None, offer.region)
    )
    live = {"project_id": cloud.tenant.projects[offer.region], "identity": bool(request.needs)}
    return dataclasses.replace(offer, details=offer.details | live)


class Cluster:
    def __init__(self, cloud, request=None, settings=None, name="train", labels=None, guard=600):
        request, settings = request or wish(), settings or provisioner.Settings()
        self.name = names.on_cloud(name, OWNER)
        self.offer = quick_offer(cloud, request, settings)
        setup = provisioner.node_setup(self.name, self.offer, request, settings)
        script = boot.build(setup, PUBLIC_KEY, guard, container=False)
        context = template.TemplateContext(
            name, self.name, OWNER, "tenant", self.offer, request, settings, script, labels or {}
        )
        self.config = template.render(provisioner.TEMPLATE, context)
        self.seen = []

    @property
    def provider(self):
        return self.config.provider_config

    def bootstrap(self):
        self.config = provisioner.bootstrap_instances(self.offer.region, self.name, self.config)
        return self

    def run(self, **changes):
        config = dataclasses.replace(self.config, **changes)
        return provisioner.run_instances(self.offer.region, "train", self.name, config)

    def wait(self, state=InstanceState.RUNNING, timeout=60):
        provisioner.wait_instances(
            self.offer.region, self.name, state, self.provider, timeout, self.seen.append
        )
        return self

    def up(self):
        self.bootstrap().run()
        return self.wait()

    def stop(self):
        provisioner.stop_instances(self.name, self.provider)
        return self.wait(InstanceState.STOPPED)

    def statuses(self):
        return list(provisioner.query_instances(self.name, self.provider).values())

    def info(self):
        return provisioner.get_cluster_info(self.offer.region, self.name, self.provider).instances

    def down(self, **options):
        provisioner.terminate_instances(self.name, self.provider, **options)


@pytest.fixture
def cloud(nebius, cloud_env, monkeypatch):
    """The fake, with no delays, and this process logged in to it."""
    monkeypatch.setattr("sky_ext.provision.kit.create.LAG", 0)
    nebius.boot_delay = 0
    yield nebius
    close_all()


@pytest.fixture
def no_pauses(monkeypatch):
    """Retries follow each other at once."""
    monkeypatch.setattr(
        retry,
        "waiting",
        types.SimpleNamespace(
            sleep=lambda seconds: None, poll=waiting.poll, backoff=waiting.backoff
        ),
    )
