"""Finding a credential, and saying at once what is wrong with it."""

import asyncio
import json
import subprocess
import sys

import pytest
import yaml

from sky_ext.errors import CloudUnreachable, CredentialsMissing, CredentialsRejected, ExtraMissing
from sky_ext.provision import nebius as provisioner
from sky_ext.provision.nebius import Settings, api
from tests.clouds.nebius.conftest import wish
from tests.fakes import faults
from tests.fakes.nebius.iam import Tenant


@pytest.fixture
def save(cloud, cloud_env, cli):
    """Takes the token out of the environment, and writes a file into ~/.nebius."""
    cloud.remove_key()
    cloud_env()

    def write(name, text, encoding="utf-8"):
        path = cli.home / ".nebius" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding)
        return str(path)

    return write


def check(**settings):
    return provisioner.check_credentials(Settings(**settings))


def profiles(**by_name):
    return yaml.safe_dump({"default": next(iter(by_name)), "profiles": by_name})


def test_a_token_works_and_is_said_to_expire(cloud):
    account = check()

    assert (account.id, account.source) == (cloud.tenant.id, "NEBIUS_IAM_TOKEN")
    assert ["expires" in note for note in account.notes] == [True]


def test_a_service_account_key_works_and_draws_no_note(cloud, save):
    path = save("credentials.json", cloud.iam.issue_key(cloud.tenant.subject), "utf-8-sig")

    account = check()

    assert (account.id, account.source, account.notes) == (cloud.tenant.id, path, ())


def test_a_token_file_may_have_a_byte_order_mark_and_a_line_end(cloud, save):
    path = save("NEBIUS_IAM_TOKEN.txt", f"{cloud.token}\r\n", "utf-8-sig")

    assert check().source == path


def test_the_profile_setting_picks_among_the_cli_profiles(cloud, save):
    other = Tenant(cloud.store)
    logins = {
        name: {
            "auth-type": "service account",
            "service-account-credentials-file-path": save(name, cloud.iam.issue_key(t.subject)),
        }
        for name, t in {"home": cloud.tenant, "work": other}.items()
    }
    save("config.yaml", profiles(**logins))

    assert provisioner.get_account(Settings()) == cloud.tenant.id
    assert provisioner.get_account(Settings(profile="work")) == other.id


def test_no_credential_says_how_to_get_one_and_makes_no_call(cloud, save):
    with pytest.raises(CredentialsMissing, match="get-access-token"):
        check()
    assert cloud.calls == []


BROWSER = {"auth-type": "federation", "federation-endpoint": "auth.invalid", "federation-id": "f"}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("credentials.json", "{}", "no field 'subject-credentials'"),
        ("credentials.json", '{"subject-credentials": SECRET', "line 1 column 25"),
        ("NEBIUS_IAM_TOKEN.txt", "Error: log in first, SECRET\n", "one word"),
        ("config.yaml", profiles(me=BROWSER), "through a browser"),
        ("config.yaml", "profiles: {a: SECRET: [}", "while parsing"),
    ],
)
def test_an_unusable_file_is_named_and_never_quoted(save, name, text, cause):
    path = save(name, text)

    with pytest.raises(CredentialsRejected, match=cause) as error:
        check()

    assert path in error.value.message
    assert "SECRET" not in str(error.value)


def test_a_configured_key_file_that_is_missing_is_not_passed_over(cloud):
    with pytest.raises(CredentialsRejected, match=r"Cannot read /nowhere/key\.json"):
        check(credentials_file="/nowhere/key.json")


def test_a_rejected_token_is_not_tried_again(cloud, cloud_env):
    cloud.use_wrong_key()
    cloud_env()

    with pytest.raises(CredentialsRejected, match=r"(?s)UNAUTHENTICATED.*tokens expire"):
        check()
    assert len(cloud.calls) == 1


def test_a_rejected_key_gives_its_true_cause_and_not_the_sdks_long_timeout(cloud, save):
    save("credentials.json", cloud.iam.issue_key(cloud.tenant.subject))
    cloud.iam.keys.clear()

    with pytest.raises(CredentialsRejected, match="the public key is not known"):
        check()


@pytest.mark.parametrize("fault", [faults.status(500), faults.garbled()], ids=["500", "garbled"])
def test_a_failing_token_service_is_not_blamed_on_the_key(cloud, save, no_pauses, fault):
    save("credentials.json", cloud.iam.issue_key(cloud.tenant.subject))
    failing = cloud.inject(fault, on="TokenExchange/Exchange", times=None)
    with pytest.raises(CloudUnreachable):
        check()

    failing.cancel()
    assert check().id == cloud.tenant.id


def test_a_dead_endpoint_is_not_blamed_on_the_key(cloud, monkeypatch, no_pauses):
    monkeypatch.setenv("SKY_EXT_NEBIUS_URL", "http://127.0.0.1:1")  # in the private network

    with pytest.raises(CloudUnreachable, match="UNAVAILABLE"):
        check()


def test_a_call_that_hangs_ends_at_its_deadline_and_is_not_repeated(cloud, monkeypatch):
    check()
    monkeypatch.setattr(api, "CALL_TIMEOUT", 0.5)
    hanging = cloud.inject(faults.hang(), times=None)

    with pytest.raises(CloudUnreachable):
        check()
    assert hanging.hits <= 1


def test_calls_work_inside_an_event_loop(cloud):
    async def in_a_notebook():
        return provisioner.get_account(Settings())

    assert asyncio.run(in_a_notebook()) == cloud.tenant.id


def test_a_missing_sdk_gives_the_install_command(cloud, monkeypatch):
    monkeypatch.setitem(sys.modules, "nebius.sdk", None)

    with pytest.raises(ExtraMissing, match=r"\[nebius\]"):
        check()


def test_the_snapshot_is_read_without_the_sdk(tmp_path):
    script = (
        "import json, sys; from sky_ext.provision import nebius, offers;"
        "found = nebius.catalog_offers(offers.OfferRequest(), nebius.Settings());"
        "print(json.dumps([bool(found), 'nebius' in sys.modules, 'grpc' in sys.modules]))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env={"HOME": str(tmp_path)})

    assert json.loads(output) == [True, False, False]


@pytest.mark.parametrize(("role", "group"), [("viewer", "`editors`"), ("editor", "`admins`")])
def test_a_lesser_role_is_told_which_group_it_lacks(cloud, role, group):
    cloud.tenant.permit["role"] = role

    assert group in check().notes[-1]


def test_a_login_in_several_tenants_must_choose_one(cloud):
    other = Tenant(cloud.store)
    [group] = cloud.iam.groups_of(other.subject)
    membership = {"member_id": cloud.tenant.subject}
    cloud.store.add("GroupMembership", group["metadata"]["id"], spec=membership)

    with pytest.raises(CredentialsRejected, match=f"(?s)several tenants.*{other.id}"):
        check()
    with pytest.raises(CredentialsRejected, match="cannot see tenant-typo"):
        check(tenant_id="tenant-typo")
    assert check(tenant_id=other.id).id == other.id


def test_the_default_project_is_found_on_any_page(cloud):
    cloud.longest_page = 10
    for number in range(11):
        cloud.tenant.add_project(f"team-{number}", "eu-north1")
    cloud.store.remove(cloud.tenant.projects["eu-north1"])
    wanted = cloud.tenant.add_project("default-project", "eu-north1")

    [offer] = provisioner.list_offers(wish("H100"), Settings())

    assert offer.details["project_id"] == wanted


def test_an_account_with_rights_in_one_project_works_once_that_is_named(cloud):
    project = cloud.tenant.permit["resource_id"] = cloud.tenant.projects["eu-west1"]

    with pytest.raises(CredentialsRejected, match=r"nebius\.projects"):
        check()
    [offer] = provisioner.list_offers(wish("H200"), Settings(projects=(project,)))

    assert check(projects=(project,)).id == cloud.tenant.id
    assert (offer.region, offer.stock) == ("eu-west1", None)


def test_named_projects_must_exist_and_differ_in_region(cloud):
    twins = cloud.tenant.projects["eu-west1"], cloud.tenant.add_project("twin", "eu-west1")

    with pytest.raises(CredentialsRejected, match="share a region"):
        check(projects=twins)
    with pytest.raises(CredentialsRejected, match="project-typo is out of reach"):
        check(projects=("project-typo",))
