"""Calls the provisioner in this process, in the launcher's order, against the fake."""

import pytest

from sky_ext import gpus, names, waiting
from sky_ext.provision import azure as provisioner
from sky_ext.provision import boot, template
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.offers import OfferRequest

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl"
OWNER = "0123abcd"
T4 = "Standard_NC4as_T4_v3"
H100 = "Standard_ND96isr_H100_v5"


def request(gpu=None, **fields):
    """By default, for one T4 VM in eastus."""
    models = {"gpus": (gpus.identify(gpu),), "gpu_count": 1} if gpu else {"instance_type": T4}
    return OfferRequest(**{"region": "eastus", **models, **fields})


def offers(settings=None, **fields):
    return provisioner.list_offers(request(**fields), provisioner.Settings(**settings or {}))


class Cluster:
    """A planned cluster, of which nothing exists yet."""

    def __init__(self, settings=None, labels=None, guard=600, **fields):
        self.name = names.on_cloud("train", OWNER)
        self.settings = settings = provisioner.Settings(**settings or {})
        wanted = request(**fields)
        self.offer = offer = min(provisioner.list_offers(wanted, settings), key=lambda o: o.price)
        setup = provisioner.node_setup(self.name, offer, wanted, settings)
        script = boot.build(setup, KEY, guard, container=False)
        account = provisioner.get_account(settings)
        context = template.TemplateContext(
            "train", self.name, OWNER, account, offer, wanted, settings, script, labels or {}
        )
        self.config = template.render(provisioner.TEMPLATE, context)
        self.provider = self.config.provider_config
        self.seen = []  # each poll's statuses

    def bootstrap(self):
        provisioner.bootstrap_instances(self.offer.region, self.name, self.config)

    def run(self):
        self.bootstrap()
        return provisioner.run_instances(self.offer.region, "train", self.name, self.config)

    def wait(self, state=InstanceState.RUNNING, timeout=60):
        provisioner.wait_instances(
            self.offer.region, self.name, state, self.provider, timeout, self.seen.append
        )

    def up(self):
        self.run()
        self.wait()
        return self

    def stop(self):
        provisioner.stop_instances(self.name, self.provider)
        self.wait(InstanceState.STOPPED)

    def down(self, **options):
        provisioner.terminate_instances(self.name, self.provider, **options)

    def statuses(self):
        return list(provisioner.query_instances(self.name, self.provider).values())

    def states(self):
        return [status.state for status in self.statuses()]

    def info(self):
        return provisioner.get_cluster_info(self.offer.region, self.name, self.provider).instances


@pytest.fixture
def pauses(monkeypatch):
    """Shortens the provisioner's pauses, and records how long it meant them to be."""
    asked, sleep = [], waiting.sleep

    def brief(seconds):
        asked.append(seconds)
        sleep(min(seconds, 0.02))

    monkeypatch.setattr(waiting, "sleep", brief)
    return asked


@pytest.fixture
def real_machines():
    """Asked for by the tests that look inside a VM. The others save the time of booting one."""


@pytest.fixture
def cloud(azure, cloud_env, pauses, request, monkeypatch):
    """The fake, answering at once, with this process logged in to it."""
    if "real_machines" not in request.fixturenames:
        monkeypatch.setattr("tests.fakes.machine.Machine.start", lambda machine: None)
    monkeypatch.setattr("sky_ext.provision.kit.create.LAG", 0)
    azure.boot_delay = 0
    return azure


def called(cloud, text):
    return [call for call in cloud.calls if text in call.name]


def kinds(cloud):
    return sorted(holding.split()[0] for holding in cloud.holdings())
