"""A submission keeps its account, and the controller's network follows the newest shell."""

import contextlib
import re
from urllib.parse import urlsplit

import pytest

from tests.fakes import network
from tests.fakes.forwarding import Forwarder
from tests.fakes.waiting import eventually
from tests.support.jobs import L4

pytestmark = pytest.mark.slow

RUN = "echo began; sleep 600"


@contextlib.contextmanager
def proxy_to(cloud):
    """Yield the variables of a proxy that is gone once the block ends."""
    url = urlsplit(cloud.url)
    with contextlib.closing(Forwarder((network.HUB, 0), (url.hostname, url.port))) as proxy:
        address = "http://{}:{}".format(*proxy.public)
        yield dict.fromkeys(("http_proxy", "HTTP_PROXY", "HTTPS_PROXY"), address)


@pytest.fixture(params=["the first launch", "a later launch", "a listing"])
def job_after_a_proxy(request, cli, jobs, pods):
    """Run job 1, and give one command a proxy that is then gone."""
    with proxy_to(pods) as variables:
        jobs.launch("-d", *L4, RUN, env=variables if request.param == "the first launch" else {})
        jobs.until_logged("began")
        if request.param == "a later launch":
            jobs.launch(*L4, "true", env=variables)
        elif request.param == "a listing":
            cli.run("jobs", "queue", env=variables)


def test_a_proxy_that_is_gone_stops_no_later_job(jobs, job_after_a_proxy):
    jobs.launch("-d", *L4, "true")

    jobs.until("SUCCEEDED", job=len(jobs.rows()), timeout=60)


def test_a_proxy_that_is_gone_stops_no_cancel(cli, jobs, pods, job_after_a_proxy):
    cli.run("jobs", "cancel", 1, timeout=60)

    assert not pods.holdings()


@pytest.fixture
def waiting_job(jobs, pods):
    """Submit job 1, which waits until the test ends the shortage."""
    pods.sold_out = True
    jobs.launch("-d", *L4, RUN)
    jobs.until_waiting()


def creates_with(pods, key):
    calls = (call for call in pods.calls if call.kind == "create")
    return [call for call in calls if key in call.request.headers["Authorization"]]


def test_a_listing_under_another_account_moves_no_job_there(cli, jobs, pods, waiting_job):
    pods.switch_account()
    cli.run("jobs", "queue")
    pods.sold_out = False

    jobs.until_logged("began")

    assert not creates_with(pods, pods.key) and len(pods.nodes) == 1


@pytest.mark.parametrize("change", ["switch_account", "remove_key", "rotate_key"])
def test_a_job_names_the_key_that_it_lacks_and_any_command_supplies_it(
    cli, jobs, pods, waiting_job, change
):
    own_key = pods.key
    if change != "rotate_key":  # A controller that lives on still has the good key.
        cli.kill_controller()
    getattr(pods, change)()
    if change == "rotate_key":
        cli.env["RUNPOD_API_KEY"] = own_key
    pods.sold_out = False

    def names_the_key():
        row = jobs.row()
        assert row["status"] != "RUNNING" and not row["ended"], row
        return re.search(r"(?i)\bkey|_KEY|account", row["details"]) and row["details"]

    assert "capacity" not in eventually(names_the_key, 60, jobs.story)
    assert not pods.nodes

    cli.env.clear()
    pods.restore_key()
    cli.run("status")

    jobs.until_logged("began")
    assert len(pods.nodes) == 1
