"""The rented controller is deleted in the console, and its machines go on billing."""

import pytest

from tests.fakes import faults
from tests.services import driver
from tests.support.jobs import L4, billing
from tests.support.rented import NAME, up, working

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("index")]

RUN = "touch /tmp/begun; sleep 900"


@pytest.fixture
def controller(cli, pods):
    return up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")[1]


def test_its_machines_stay_listed_and_a_cancel_ends_them(cli, jobs, pods, controller):
    jobs.launch("-d", "-n", "plain", *L4, RUN)
    plain = working(pods, controller)
    jobs.launch("-d", "-n", "model", *L4, "--results", "out", RUN)  # It is not seen to be rented.
    model = working(pods, controller, plain)
    pods.delete_node(controller)

    for refresh in (True, False):
        rows = cli.status(refresh=refresh)
        assert {name: row["keeper"] for name, row in rows.items()} == {
            "plain-1-1": "managed job 1",
            "model-2-1": "managed job 2",
        }
    assert "may be billing" in cli.run("jobs", "queue").stderr

    outage = pods.inject(faults.status(500), times=None)
    assert cli.run("jobs", "cancel", 1, check=False, timeout=300).exit_code == 1
    outage.cancel()
    cancelled = cli.run("jobs", "cancel", 1, 2)

    assert pods.nodes == [model] and not billing(pods)
    assert "model-2-1 is stopped and kept" in cancelled.stderr
    assert [row["status"] for row in jobs.rows()] == ["CANCELLED", "CANCELLED"]
    assert cli.status().keys() == {"model-2-1"}
    cli.run("down", "-y", "model-2-1")
    cli.run("controller", "down", "-y")
    assert pods.holdings() == [] and cli.status() == {}


def test_a_cancel_that_is_the_first_to_notice_ends_the_bill(cli, jobs, pods, controller):
    jobs.launch("-d", *L4, RUN)
    working(pods, controller)
    pods.delete_node(controller)

    cli.run("jobs", "cancel", "-y", "--all", timeout=300)

    assert pods.nodes == [] and cli.status() == {}
    assert jobs.row()["status"] == "CANCELLED"


def test_a_key_of_another_account_proves_nothing_about_its_machines(cli, jobs, pods, controller):
    jobs.launch("-d", "-n", "plain", *L4, RUN)
    working(pods, controller)
    cli.status(refresh=True)
    pods.delete_node(controller)
    cli.status(refresh=True)

    pods.switch_account()
    refused = cli.run("jobs", "cancel", 1, check=False, timeout=300)

    assert refused.exit_code == 1 and "controller's account" in refused.stderr
    assert cli.status(refresh=True).keys() == {"plain-1-1"} and billing(pods)
    pods.restore_key()
    cli.run("jobs", "cancel", 1)
    assert pods.nodes == [] and cli.status() == {}


def test_machines_that_went_with_it_are_forgotten(cli, jobs, pods, controller):
    jobs.launch("-d", *L4, RUN)
    worker = working(pods, controller)
    pods.delete_node(controller)
    pods.delete_node(worker)

    assert cli.status(refresh=True) == {}


def test_down_all_ends_its_machines_and_no_other_orphan(cli, jobs, pods, controller, task_file):
    cli.run("jobs", "pool", "apply", "-y", "-p", "gpus", pool_of(pods, task_file))
    jobs.launch("-d", "--pool", "gpus", RUN)
    worker = working(pods, controller)
    jobs.launch("-d", *L4, "--results", "out", RUN)
    first = working(pods, controller, worker)
    controller.machine.run(f"~/.sky_ext/controller/sky-ext launch -y -c other {' '.join(L4)}")
    (other,) = [node for node in pods.nodes if node not in (controller, worker, first)]
    pods.delete_node(controller)

    cli.run("down", "-y", "--all", timeout=300)

    assert pods.nodes == [other] and cli.status() == {}
    cli.run("down", "-y", "other")
    assert pods.holdings() == []


def pool_of(pods, task_file):
    return task_file(pool={"workers": 1}, resources=pods.one_node)


def test_down_all_takes_a_controller_whose_last_job_it_has_just_ended(cli, jobs, pods, controller):
    jobs.launch("-d", *L4, RUN)
    working(pods, controller)

    cli.run("down", "-y", "--all", timeout=300)

    assert pods.holdings() == [] and cli.status() == {}
    assert jobs.row()["status"] == "CANCELLED"


def test_its_replicas_and_gateway_stay_listed_and_can_be_ended(cli, azure, pods, authority):
    azure.add_identity("renter", "Owner")
    keys = ("--key", "REQUESTS_CA_BUNDLE=/etc/ssl/certs/ca-certificates.crt")
    _, controller = up(cli, azure, "--identity", "renter", *keys, "--key", "RUNPOD_API_KEY")
    cli.run("gateway", "up", "front", "--infra", "azure", "-y", timeout=300)
    web = driver.Service(cli, resources=pods.one_node)
    web.up("--gateway", "front")
    azure.delete_node(controller)

    refused = cli.run("controller", "down", "-y", check=False, timeout=300)

    assert refused.exit_code == 1 and "billing" in refused.stderr
    for refresh in (False, True):
        assert cli.status(refresh=refresh).keys() - {NAME} == {"gateway-front", "web-replica-1"}
    cli.run("serve", "down", "-y", "--all")
    assert pods.holdings() == []
    cli.run("gateway", "down", "front", "-y")
    assert azure.holdings() == [] and cli.status() == {}
