"""Community Cloud, through the real `runpod` SDK."""

import os
import subprocess
import sys

import pytest

from sky_ext import errors
from sky_ext.task.spec import RegistryLogin
from tests.clouds.runpod.conftest import offers, prepare
from tests.fakes import faults, images
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow

OPT_IN = {"community_cloud": True}


def prepare_community(**more):
    return prepare("RTX4090", settings=OPT_IN, **more)


def test_community_hosts_are_offered_only_to_those_who_ask(cloud):
    def types(**more):
        return {(offer.instance_type, offer.price) for offer in offers("RTX4090", 2, **more)}

    secure, community = ("2x_RTX4090_SECURE", 1.48), ("2x_RTX4090_COMMUNITY", 0.68)
    assert types() == types(settings=OPT_IN, zone="EU-RO-1") == {secure}
    assert types(settings=OPT_IN) == {secure, community}
    assert types(settings=OPT_IN, region="RO") == {secure}
    assert types(instance_type=community[0]) == {community}


def test_a_community_pod_boots_with_a_public_port_and_is_managed_over_rest(cloud):
    login = RegistryLogin("docker.io", *images.LOGIN)
    launch = prepare_community(
        count=2, region="DE", min_cuda=(12, 1), docker_image=images.PRIVATE, login=login
    ).up()
    [pod] = cloud.pods

    eventually(lambda: "sky-ext: ready" in pod.machine.console())
    [query] = [call.request.json["query"] for call in cloud.calls if call.kind == "create"]
    assert 'countryCode: "DE"' in query
    assert pod.body["gpu"]["allowedCudaVersions"] == ["12.8"]
    assert (pod.body["cloud"], pod.cost) == ("COMMUNITY", launch.offer.price)
    assert launch.info().instances[0].ssh == (pod.machine.published[22],)
    assert "RUNPOD_API_BASE_URL" not in os.environ
    launch.down()
    assert cloud.holdings() == []


def test_text_survives_the_sdks_unescaped_query(idle_cloud):
    image = 'x", gpuCount: 8, y: "\\\n é 🙂'

    prepare_community(docker_image=image).run()

    [pod] = idle_cloud.pods
    assert (pod.body["image"], pod.body["gpu"]["count"]) == (image, 1)


@pytest.mark.parametrize(
    ("trouble", "error", "words"),
    [
        ("sold_out", errors.OfferUnavailable, "no capacity"),
        ("low_balance", errors.LowBalance, "balance is too low"),
        ("graphql_retired", errors.OfferUnavailable, "retired its GraphQL API(.|\n)*Secure Cloud"),
    ],
)
def test_graphql_refusals_name_the_next_move(cloud, trouble, error, words):
    setattr(cloud, trouble, True)

    with pytest.raises(error, match=words):
        prepare_community().run()


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (faults.throttled(), errors.CloudUnreachable, "rate-limited"),
        (faults.html_502(), errors.CloudUnreachable, "GraphQL API failed"),
        (faults.status(401), errors.CredentialsRejected, "rejects the key"),
    ],
)
def test_statuses_that_the_sdk_swallows_are_errors(cloud, fault, error, words):
    cloud.inject(fault, on="POST /graphql", times=None)

    with pytest.raises(error, match=words):
        prepare_community().run()


@pytest.mark.parametrize("fault", [faults.lost_reply(), faults.garbled()])
def test_a_create_whose_reply_was_spoiled_gives_one_pod(idle_cloud, fault):
    idle_cloud.inject(fault, on="create")

    record = prepare_community().run()

    assert [pod.id for pod in idle_cloud.pods] == [record.head_instance_id]


def test_without_the_extra_secure_works_and_community_says_how_to_install(idle_cloud, monkeypatch):
    monkeypatch.setitem(sys.modules, "runpod", None)

    prepare().run()

    assert len(idle_cloud.pods) == 1
    with pytest.raises(errors.ExtraMissing, match=r"pip install .*\[runpod\]"):
        prepare_community()


def test_a_key_file_that_breaks_the_sdks_import_is_named(cloud, cli):
    (cli.home / ".runpod").mkdir()
    (cli.home / ".runpod" / "config.toml").write_text("[default]\n")
    script = (
        "from sky_ext.provision.runpod import api, community; community.create_pod(api.Api(), {})"
    )

    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert "has [default] without api_key" in result.stderr


def test_loading_the_sdk_leaves_a_programs_logging_alone(cli):
    code = "import logging; from sky_ext.provision.runpod import community; community._import_sdk()"
    code += "; assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)"

    subprocess.run([sys.executable, "-c", code], env=cli.environment(), check=True)
