"""`sky_ext.testing` passes the built-in clouds, and catches plugins that break a promise."""

import contextlib
import sys

import pytest

from sky_ext import gpus, testing
from sky_ext.provision import registry, retry
from sky_ext.provision.offers import OfferRequest
from sky_ext.task.spec import Accelerator
from tests.fakes import cloud as fakes
from tests.fakes import faults

LOCAL = """
import dataclasses
from sky_ext.provision import local
from sky_ext.provision.local import *

def list_offers(request, settings):
    return [dataclasses.replace(local.list_offers(request, settings)[0], cloud="acme")]
"""
BAD_PACKAGES = {
    "lacks wait_instances": "del wait_instances",
    "query_instances must take": "def query_instances(name, config): pass",
    "Add stop_instances": "del stop_instances",
    "TEMPLATE is no file": "TEMPLATE = TEMPLATE.with_name('lost')",
    "frozen dataclass": "class Settings: pass",
}
BAD_LIFECYCLES = {
    "Offer.cloud must be 'acme'": "list_offers = local.list_offers",
    "must give the same id": "get_account = lambda settings: 'other'",
    "must call `progress`": "wait_instances = lambda *_: None",
    "list_clusters gives None": "list_clusters = lambda settings: []",
    "must go by rank": """
def get_cluster_info(*given):
    info = local.get_cluster_info(*given)
    return dataclasses.replace(info, instances=info.instances[::-1])
""",
    "despite create_missing": """
def run_instances(*given):
    return local.run_instances(*given[:3], dataclasses.replace(given[3], create_missing=True))
""",
    "still lists the cluster": """
def terminate_instances(name, config):
    if "recorded" in config:
        local.terminate_instances(name, config)

def bootstrap_instances(region, name, config):
    return dataclasses.replace(config, provider_config={"recorded": True})
""",
    "stop_instances works.*oops": "def stop_instances(*_): raise KeyError('oops')",
}


@pytest.fixture
def acme(install, cloud_env):
    yield lambda change: install("acme", "acme_plugin", f"{LOCAL}\n{change}")
    sys.modules.pop("acme_plugin", None)


@pytest.mark.parametrize("name", registry.installed())
def test_each_built_in_package_declares_what_the_contract_asks(name):
    testing.check_package(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", fakes.names())
def test_each_built_in_cloud_keeps_the_contract(name, start_fake, cloud_env, monkeypatch):
    cloud = start_fake(name)
    cloud.boot_delay = 0
    cloud_env()
    monkeypatch.setattr(retry, "ATTEMPTS", 1)
    model, _, count = cloud.one_node["accelerators"].partition(":")
    request = OfferRequest(
        gpus=gpus.select(Accelerator(model, int(count))),
        gpu_count=int(count),
        region=cloud.one_node["infra"].partition("/")[2] or None,
    )

    @contextlib.contextmanager
    def outage():
        cloud.inject(faults.status(503), times=None)
        yield
        cloud.clear_faults()

    testing.check_lifecycle(name, request, cloud.settings, outage=outage, timeout=60)

    assert any(call.kind == "create" for call in cloud.calls)
    assert cloud.holdings() == []


def test_local_keeps_the_contract(cli, cloud_env):
    testing.check_lifecycle("local", OfferRequest(num_nodes=2))

    assert list((cli.state / "local").iterdir()) == []


@pytest.mark.parametrize("words", BAD_PACKAGES)
def test_a_wrong_declaration_is_named(acme, words):
    acme(BAD_PACKAGES[words])

    with pytest.raises(testing.ContractBroken, match=words):
        testing.check_package("acme")


@pytest.mark.slow
@pytest.mark.parametrize("words", BAD_LIFECYCLES)
def test_a_broken_promise_is_named_and_the_nodes_are_deleted(acme, cli, words):
    acme(BAD_LIFECYCLES[words])

    with pytest.raises(testing.ContractBroken, match=words):
        testing.check_lifecycle("acme", OfferRequest(num_nodes=2), timeout=30)

    assert list(cli.state.glob("local/*")) == []


def test_an_answer_during_an_outage_is_caught(acme):
    acme("")

    with pytest.raises(testing.ContractBroken, match="query_instances must raise"):
        testing.check_lifecycle("acme", OfferRequest(), outage=contextlib.nullcontext)
