"""Finding the key, and saying what it may do."""

import subprocess
import sys

import pytest

from sky_ext.errors import CredentialsMissing, CredentialsRejected
from sky_ext.provision import runpod as provisioner
from sky_ext.provision.kit import Key
from sky_ext.provision.runpod.api import find_key
from tests.clouds.runpod.conftest import offers, prepare, prepare_cluster

SETTINGS = provisioner.Settings()


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RUNPOD_API_KEY", raising=False)
    (tmp_path / ".runpod").mkdir()
    return tmp_path / ".runpod" / "config.toml"


@pytest.mark.parametrize(
    "text",
    [
        '[default]\napi_key = "rpa_1"\n',
        'apiKey = "rpa_1"\napiUrl = "https://example.invalid"\n',
        "apikey = 'rpa_1'\n[default]\n",
        '\ufeff[default]\r\napi_key = "rpa_1 "  # mine\r\n',
    ],
)
def test_the_key_is_read_in_each_layout(key_file, text):
    key_file.write_bytes(text.encode())

    assert find_key() == Key("rpa_1", str(key_file))


def test_no_key_says_where_to_put_one(key_file):
    key_file.write_text("[default]\n")

    with pytest.raises(CredentialsMissing, match=r"RUNPOD_API_KEY or .*config.toml"):
        find_key()


def test_a_broken_key_file_is_named_without_showing_the_key(key_file):
    key_file.write_text("api_key = rpa_secret")

    with pytest.raises(CredentialsRejected, match=r"Cannot read .*line 1") as raised:
        find_key()

    assert "rpa_secret" not in str(raised.value)


def test_check_makes_only_reads_and_identifies_the_key_without_showing_it(cloud, cloud_env):
    account = provisioner.check_credentials(SETTINGS)

    assert {call.kind for call in cloud.calls} == {"read"}
    assert (account.source, account.notes) == ("RUNPOD_API_KEY", ())
    assert account.id == provisioner.get_account(SETTINGS)
    assert cloud.key[4:] not in account.id
    cloud.switch_account()
    cloud_env()
    assert provisioner.get_account(SETTINGS) != account.id


def test_a_wrong_key_and_a_missing_scope_are_told_apart(cloud, cloud_env):
    cloud.denied = {"pods:read"}
    with pytest.raises(CredentialsRejected, match="may not list pods"):
        provisioner.check_credentials(SETTINGS)

    cloud.use_wrong_key()
    cloud_env()
    with pytest.raises(CredentialsRejected, match="rejects the API key"):
        provisioner.check_credentials(SETTINGS)


def test_a_key_for_pods_alone_is_enough_for_a_pod(idle_cloud):
    idle_cloud.denied = {
        f"{kind}:read" for kind in ("catalog", "clusters", "templates", "registries")
    }

    assert len(provisioner.check_credentials(SETTINGS).notes) == 3
    assert {offer.price_date for offer in offers()} == {"2026-11-03"}
    with pytest.raises(CredentialsRejected, match="may not list Instant Clusters"):
        prepare_cluster()
    idle_cloud.gpus["NVIDIA L4"].cuda = "13.0"  # what the first offer asks for
    prepare().run()
    [found] = provisioner.list_clusters(SETTINGS)
    provisioner.terminate_instances(found.name_on_cloud, found.provider_config)
    assert idle_cloud.holdings() == []


def test_loading_the_provisioner_imports_no_heavy_library():
    script = "import sys, sky_ext.provision.runpod; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert not {"requests", "runpod", "pydantic", "yaml", "jinja2"} & set(loaded)
