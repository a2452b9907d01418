"""Registry logins and templates, and finding them when no record does."""

import pytest

from sky_ext import names
from sky_ext.errors import CredentialsRejected, InvalidRequest, TeardownIncomplete
from sky_ext.provision import runpod as provisioner
from sky_ext.provision.runpod import api, lifecycle
from sky_ext.task.spec import RegistryLogin
from tests.clouds.runpod.conftest import prepare, prepare_cluster
from tests.fakes import faults, images

PRIVATE = {"docker_image": images.PRIVATE, "login": RegistryLogin("docker.io", *images.LOGIN)}
SETTINGS = provisioner.Settings()


def kinds(cloud):
    return sorted(holding.rpartition(" ")[0] for holding in cloud.holdings())


@pytest.mark.parametrize(
    ("make", "held"),
    [
        (prepare, ["pod", "registry login"]),
        (prepare_cluster, ["cluster", "pod", "pod", "registry login", "template"]),
    ],
)
def test_a_private_image_is_pulled_and_down_removes_the_login(cloud, make, held):
    launch = make(**PRIVATE)
    rendered = launch.provider
    launch.up().run()
    assert kinds(cloud) == held
    assert cloud.pods[0].machine.run("cat /etc/private-image") == "private\n"
    assert images.LOGIN[1] not in repr([launch.provider, launch.config.node_config])
    cloud.delete_delay = 0.15

    provisioner.terminate_instances(launch.name, rendered)

    assert cloud.holdings() == []


def test_a_wrong_login_ends_the_wait_with_the_registrys_words(cloud, monkeypatch):
    monkeypatch.setattr(lifecycle, "LOG_INTERVAL", 0)
    launch = prepare(docker_image=images.PRIVATE, login=RegistryLogin("docker.io", "robot", "no"))

    with pytest.raises(InvalidRequest, match=r"cannot pull the image.*pull access denied"):
        launch.up()


def test_lost_replies_make_one_login_and_one_template(idle_cloud):
    for name in ("POST /v2/registries", "POST /v2/templates"):
        idle_cloud.inject(faults.lost_reply(), on=name)
    idle_cloud.inject(faults.lost_reply(), on="DELETE /v2/registries/{id}")
    launch = prepare_cluster(**PRIVATE)

    launch.run()
    assert kinds(idle_cloud) == ["cluster", "pod", "pod", "registry login", "template"]
    launch.down()
    assert idle_cloud.holdings() == []


def test_deleting_an_unknown_login_succeeds_although_runpod_says_400(cloud):
    api.Api().delete(api.REGISTRIES, "unknown")

    assert [call.name for call in cloud.calls] == ["DELETE /v2/registries/{id}"]


def test_a_refusal_that_quotes_the_password_does_not_pass_it_on(cloud):
    body = {"title": "", "status": 400, "detail": f"bad password {images.LOGIN[1]}"}
    cloud.inject(faults.status(400, body), on="POST /v2/registries")

    with pytest.raises(InvalidRequest, match=r"bad password \*\*\*"):
        prepare(**PRIVATE).run()


def test_a_key_that_may_not_store_logins_fails_cleanly(cloud):
    cloud.denied = {"registries:read", "registries:write"}
    launch = prepare(**PRIVATE)

    with pytest.raises(CredentialsRejected, match="may not list registry logins"):
        launch.run()
    launch.down()

    assert cloud.holdings() == []


def test_a_login_that_cannot_be_deleted_is_named_after_the_pod_has_gone(idle_cloud):
    launch = prepare(**PRIVATE)
    launch.run()
    idle_cloud.inject(faults.status(500), on="DELETE /v2/registries/{id}", times=None)

    with pytest.raises(TeardownIncomplete, match=f"registry login {launch.name}-login"):
        launch.down()

    assert kinds(idle_cloud) == ["registry login"]


def test_a_login_that_is_hidden_from_the_key_is_not_taken_for_gone(idle_cloud):
    launch = prepare(**PRIVATE)
    launch.run()
    idle_cloud.denied = {"registries:read"}

    with pytest.raises(CredentialsRejected, match="may not list registry logins"):
        launch.down()

    assert kinds(idle_cloud) == ["registry login"]


def test_everything_of_ours_is_found_without_a_record_and_nothing_else_is_touched(idle_cloud):
    group, lone = prepare_cluster(**PRIVATE), prepare(**PRIVATE, owner="ffffffff")
    group.run()
    lone.run()
    idle_cloud.delete_node(idle_cloud.pods[-1])
    by_hand = {"name": "sx-notebook", "image": "x", "gpu": {"id": "NVIDIA L4", "count": 1}}
    strangers = api.Api().create(api.PODS, by_hand)
    idle_cloud.calls.clear()

    found = {each.name_on_cloud: each for each in provisioner.list_clusters(SETTINGS)}

    assert len(idle_cloud.calls) == 4
    assert {names.parse(name).owner for name in found} == {"0123abcd", "ffffffff"}
    assert (len(found[group.name].instances), found[group.name].region) == (2, "RO")
    assert found[group.name].leftovers == (
        f"template {group.name}-template",
        f"registry login {group.name}-login",
    )
    assert not found[lone.name].instances
    for name, each in found.items():
        provisioner.terminate_instances(name, each.provider_config)
    assert idle_cloud.holdings() == [f"pod {strangers}"]
