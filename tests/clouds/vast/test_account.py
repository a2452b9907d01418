"""Finding the key, and telling what is wrong with it."""

import sys

import pytest

from sky_ext.errors import CredentialsMissing, CredentialsRejected, ExtraMissing
from sky_ext.provision import vast as provisioner
from tests.clouds.vast.conftest import Rental, offers


def check():
    return provisioner.check_credentials(provisioner.Settings())


@pytest.fixture
def save_key(quick, cli, monkeypatch):
    monkeypatch.delenv("VAST_API_KEY")

    def save(text, name=".config/vastai/vast_api_key"):
        (cli.home / name).parent.mkdir(parents=True, exist_ok=True)
        (cli.home / name).write_bytes(text.encode())
        return str(cli.home / name)

    return save


def test_check_gives_the_account_its_balance_and_where_the_key_came_from(quick):
    account = check()

    assert (account.id, account.balance, account.source) == ("4242", 25.5, "VAST_API_KEY")
    assert {call.kind for call in quick.calls} == {"read"}


def test_check_warns_that_an_account_without_credit_loses_its_instances(quick):
    quick.credit = 0

    assert "deletes them" in check().notes[0]


def test_a_404_for_a_bad_key_never_means_that_the_instance_is_gone(quick, cloud_env):
    rental = Rental()
    rental.run()
    quick.use_wrong_key()
    cloud_env()

    assert offers()  # the search takes any key, so it proves nothing
    for call in (check, rental.statuses, rental.terminate, rental.stop):
        with pytest.raises(CredentialsRejected, match=r"from VAST_API_KEY.*Invalid user key") as e:
            call()
        assert quick.key not in str(e.value)
    assert len(quick.nodes) == 1


@pytest.mark.parametrize("name", [".config/vastai/vast_api_key", ".vast_api_key"])
def test_the_key_is_found_in_vasts_files(quick, save_key, name):
    path = save_key(quick.key, name)

    assert check().source == path


def test_without_a_key_the_error_says_how_to_set_one(save_key):
    save_key("\n")

    with pytest.raises(CredentialsMissing, match="vastai set api-key"):
        check()


def test_without_the_sdk_the_error_gives_the_install_command(quick, monkeypatch):
    monkeypatch.setitem(sys.modules, "vastai", None)

    with pytest.raises(ExtraMissing, match=r"pip install '\.\[vast\]'"):
        check()


def test_with_two_factor_on_the_session_key_is_asked_for_and_then_used(quick, save_key):
    quick.two_factor = True
    save_key(quick.key)
    with pytest.raises(CredentialsRejected, match="vastai tfa login"):
        check()

    quick.sessions.add(session := quick.new_key())
    path = save_key(session, ".config/vastai/vast_tfa_key")

    assert check().source == path


def test_an_expired_session_falls_back_on_the_plain_key(quick, save_key):
    quick.expired_sessions.add("stale")
    save_key("stale", ".config/vastai/vast_tfa_key")
    with pytest.raises(CredentialsRejected, match=r"(?s)Session expired.*tfa login"):
        check()

    path = save_key(quick.key)

    assert check().source == path


@pytest.mark.parametrize("permission", ["user_read", "instance_read"])
def test_a_scoped_key_is_told_which_permissions_it_needs(quick, permission):
    quick.withheld_permissions.add(permission)

    with pytest.raises(CredentialsRejected, match=permission):
        check()


def test_the_account_outlives_its_key_and_differs_from_another(quick, cloud_env):
    def account():
        cloud_env()
        return provisioner.get_account(provisioner.Settings())

    first = account()
    quick.rotate_key()
    assert account() == first
    quick.switch_account()
    assert account() != first
