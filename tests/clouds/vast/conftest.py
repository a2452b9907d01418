"""Calls the provisioner as the launcher does, for the traps that need no whole launch."""

import dataclasses
import io

import paramiko
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sky_ext import gpus, names
from sky_ext.provision import boot, kit, retry, template
from sky_ext.provision import vast as provisioner
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.offers import OfferRequest
from sky_ext.provision.vast.api import GAPS
from sky_ext.task.spec import Accelerator
from tests.fakes.waiting import eventually

CREATE = "PUT /api/v0/asks/{id}/"
LIST = "GET /api/v1/instances/"
SEARCH = "POST /api/v0/bundles/"


def wanting(gpu="L4", count=1, **request):
    return OfferRequest(gpus.select(Accelerator(gpu)), count, **request)


def offers(request=None, **settings):
    return provisioner.list_offers(request or wanting(), provisioner.Settings(**settings))


def calls(vast, name):
    return [call.request for call in vast.calls if call.name == name]


class Rental:
    """The cheapest offer for a request, rendered and ready to run."""

    def __init__(self, request=None, login=None, guard_seconds=600):
        request, settings = request or wanting(), provisioner.Settings(allow_multi_node=True)
        self.name = names.on_cloud("train", "0123abcd")
        self.offer = provisioner.list_offers(request, settings)[0]
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
        self.key = paramiko.Ed25519Key.from_private_key(io.StringIO(pem.decode()))
        setup = provisioner.node_setup(self.name, self.offer, request, settings)
        script = boot.build(setup, f"ssh-ed25519 {self.key.get_base64()}", guard_seconds, True)
        context = template.TemplateContext(
            "train", self.name, "0123abcd", "4242", self.offer, request, settings, script
        )
        config = template.render(provisioner.TEMPLATE, context)
        self.config = dataclasses.replace(config, registry_login=login)
        self.provider = config.provider_config

    def run(self, create_missing=True):
        config = dataclasses.replace(self.config, create_missing=create_missing)
        config = provisioner.bootstrap_instances("US", self.name, config)
        return provisioner.run_instances("US", "train", self.name, config)

    def wait(self, state=InstanceState.RUNNING, timeout=60, progress=lambda statuses: None):
        provisioner.wait_instances("US", self.name, state, self.provider, timeout, progress)

    def up(self, vast):
        self.run()
        self.wait()
        self.until_booted(vast)
        return self

    def until_booted(self, vast):
        eventually(
            lambda: all(
                node.machine.console().count("sky-ext: ready") == node.machine.boots
                for node in vast.nodes
            )
        )

    def stop(self, **options):
        provisioner.stop_instances(self.name, self.provider, **options)

    def terminate(self, **options):
        provisioner.terminate_instances(self.name, self.provider, **options)

    def statuses(self):
        return provisioner.query_instances(self.name, self.provider)

    @property
    def status(self):
        (only,) = self.statuses().values()
        return only

    @property
    def head(self):
        return provisioner.get_cluster_info("US", self.name, self.provider).instances[0]

    def ssh(self, command, endpoint=None):
        with paramiko.Transport(tuple(endpoint or self.head.ssh[0])) as transport:
            transport.connect(username="root", pkey=self.key)
            self.banner = transport.get_banner().decode()
            channel = transport.open_session()
            channel.set_combine_stderr(True)
            channel.exec_command(command)
            return channel.makefile().read().decode()


@pytest.fixture
def quick(vast, cloud_env, monkeypatch):
    """The fake for this process, with the waits that guard against a slow Vast cut short."""
    vast.boot_delay = 0.05
    monkeypatch.setattr("sky_ext.provision.vast.api.GAPS", dict.fromkeys(GAPS, 0.02))
    monkeypatch.setattr(kit.create, "LAG", 0.05)
    monkeypatch.setattr(retry, "ATTEMPTS", 2)
    return vast
