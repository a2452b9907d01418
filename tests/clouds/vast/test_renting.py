"""Creating instances: exactly once, at the quoted terms, and never left behind."""

import pytest

from sky_ext.errors import (
    BadHost,
    InvalidRequest,
    LowBalance,
    OfferUnavailable,
    TeardownIncomplete,
    WaitTimeout,
)
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.vast import api
from sky_ext.task.spec import RegistryLogin
from tests.clouds.vast.conftest import CREATE, SEARCH, Rental, calls, wanting
from tests.fakes import faults, images


def test_the_create_asks_for_what_was_planned_and_carries_no_account_key(quick):
    rental = Rental(wanting(disk_gb=250, ports=(22, 8080)))

    record = rental.run()

    (node,) = quick.nodes
    assert record.head_instance_id == node.id and record.created_instance_ids == (node.id,)
    assert (node.label, node.body["disk"], node.bid) == (f"{rental.name}-head", 250, None)
    assert node.wanted_ports == [8080]
    assert quick.key not in str(node.body)


def test_a_disk_under_vasts_least_is_raised_to_it_and_priced_so(quick):
    rental = Rental(wanting(disk_gb=5))
    rental.run()

    assert quick.nodes[0].body["disk"] == rental.offer.disk_gb == 8


def test_the_boot_script_fits_the_lowest_limit_and_a_longer_one_is_never_sent(quick):
    rental = Rental(wanting(spot=True))
    create = rental.config.node_config["create"]
    assert len(create["onstart"]) < 3900  # leaves room for a longer endpoint and key comment

    create["onstart"] += "#" * 2000
    with pytest.raises(InvalidRequest, match="4000"):
        rental.run()
    assert calls(quick, CREATE) == []


def test_running_again_adopts_what_exists_and_creates_the_rest(quick):
    rental = Rental(wanting(num_nodes=3))
    quick.inject(faults.status(400, {"error": "insufficient_credit"}), on="create", nth=3)
    with pytest.raises(LowBalance):
        rental.run()

    record = rental.run()

    assert len(quick.nodes) == 3 and record.created_instance_ids == (quick.nodes[2].id,)
    assert [len(node.ssh_keys) for node in quick.nodes] == [1, 1, 1]


def test_a_200_with_success_false_and_a_contract_is_destroyed(quick):
    quick.failed_creates = 1

    with pytest.raises(OfferUnavailable, match="did not rent"):
        Rental().run()
    assert quick.holdings() == [] and len(calls(quick, CREATE)) == 1


def test_a_200_with_success_false_and_no_contract_is_looked_for_and_destroyed(quick):
    quick.inject(faults.Fault("status", True, 200, {"success": False}), on="create")

    with pytest.raises(BadHost, match="did not rent"):
        Rental().run()
    assert quick.holdings() == []


def test_a_failed_creates_contract_is_named_if_it_cannot_be_destroyed(quick):
    quick.failed_creates = 1
    quick.inject(faults.status(503), on="delete", times=None)

    with pytest.raises(TeardownIncomplete) as error:
        Rental().run()
    assert f"vastai destroy instance {quick.nodes[0].id}" in error.value.hint


@pytest.mark.parametrize(
    "fault", [faults.lost_reply(), faults.garbled(), faults.status_after_effect(503)]
)
def test_a_create_whose_reply_is_lost_is_found_and_not_sent_again(quick, fault):
    quick.inject(fault, on="create")

    record = Rental().run()

    assert [node.id for node in quick.nodes] == [record.head_instance_id]
    assert len(calls(quick, CREATE)) == 1


def test_an_offer_that_cannot_start_is_not_created_stopped(quick):
    quick.sold_out = True

    with pytest.raises(OfferUnavailable, match="no longer available"):
        Rental().run()
    assert quick.holdings() == []


def test_an_offer_that_another_launch_took_is_unavailable_and_not_a_bad_request(quick):
    first, second = Rental(), Rental()
    first.run()

    with pytest.raises(OfferUnavailable, match="no longer available"):
        second.run()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dph_base": 2.4}, r"now costs \$2.400/h, up from \$0.300/h"),
        ({"storage_cost": 1.0}, "disk now costs"),
        ({"disk_space": 10}, "only 10 GB"),
        ({"gpu_name": "Tesla T4"}, "now 1 x Tesla T4"),
    ],
)
def test_an_offer_that_has_changed_since_the_plan_is_not_rented(quick, change, words):
    (listing,) = quick.market.only({})
    rental = Rental()
    listing.row |= change

    with pytest.raises(OfferUnavailable, match=words):
        rental.run()
    assert calls(quick, CREATE) == []


def test_a_throttled_search_does_not_hold_up_the_create(quick):
    rental = Rental()
    rule = quick.inject(faults.throttled(30), on=SEARCH, times=None)

    rental.run()

    assert rule.hits == 1 and len(quick.nodes) == 1


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [
        (400, "insufficient_credit", LowBalance),
        (403, "spend_rate_limit", LowBalance),
        (400, "invalid_args", InvalidRequest),
    ],
)
def test_a_refusal_that_is_not_about_stock_is_not_reported_as_sold_out(quick, status, code, error):
    quick.inject(faults.status(status, {"error": code, "msg": "Vast's words"}), on="create")

    with pytest.raises(error, match="Vast's words"):
        Rental().run()


def test_creates_slow_down_to_vasts_pace_once_it_complains(quick):
    quick.gaps[CREATE], api.GAPS["create"] = 0.4, 0.45

    Rental(wanting(num_nodes=3)).run()

    assert len(quick.nodes) == 3
    assert len(calls(quick, CREATE)) <= 5


def test_a_private_image_is_pulled_with_the_login(quick):
    login = RegistryLogin("registry.example.invalid", *images.LOGIN)
    rental = Rental(wanting(docker_image=images.PRIVATE), login).up(quick)

    assert rental.ssh("cat /etc/private-image") == "private\n"


def test_a_registry_password_that_vast_quotes_back_is_hidden(quick):
    quick.inject(faults.status(400, {"error": "invalid_args", "msg": "bad hunter2"}), on="create")

    with pytest.raises(InvalidRequest, match=r"bad \*\*\*"):
        Rental(login=RegistryLogin("", "robot", "hunter2")).run()


@pytest.mark.parametrize("image", [images.MISSING, images.PRIVATE])
def test_an_image_that_cannot_be_pulled_is_the_requests_fault(quick, image):
    rental = Rental(wanting(docker_image=image))
    rental.run()

    with pytest.raises(InvalidRequest, match=image.split(":")[0]):
        rental.wait()


@pytest.mark.parametrize(
    "message",
    [
        "Error response from daemon: failed to create task: failed to inject CDI devices",
        "OCI runtime create failed: runc create failed",
        "docker_build() error writing dockerfile",
        "error response from daemon: could not select device driver",
        "Failed to pull image: context deadline exceeded",
        "write /var/lib/docker/tmp/blob: No space left on device",
        "unexpected EOF",
        "unauthorized: incorrect username or password",
    ],
)
def test_a_host_that_cannot_start_containers_fails_at_once_with_its_message(quick, message):
    quick.market.only({})[0].status_msg = message
    rental = Rental()
    rental.run()

    with pytest.raises(BadHost) as error:
        rental.wait()
    assert message in error.value.message


@pytest.mark.parametrize("message", ["docker login failed", "Unauthorized: bad token"])
def test_a_refused_login_for_the_tasks_own_image_is_the_requests_fault(quick, message):
    quick.market.only({})[0].status_msg = message
    rental = Rental(wanting(docker_image="acme/train:1"))
    rental.run()

    with pytest.raises(InvalidRequest, match=message):
        rental.wait()


def test_a_login_is_not_quoted_where_it_need_not_be(quick):
    Rental(login=RegistryLogin("registry.example.invalid", "$oauthtoken", "a!b")).run()

    assert quick.nodes[0].body["image_login"] == "-u $oauthtoken -p a!b registry.example.invalid"


def test_the_word_error_in_build_progress_is_no_failure_and_the_deadline_quotes_it(quick):
    quick.spoil_next(never_starts=True)
    rental, seen = Rental(), []
    rental.run()

    with pytest.raises(WaitTimeout, match=r"loading: .*liberror-perl"):
        rental.wait(timeout=0.2, progress=seen.append)
    assert seen[-1][quick.nodes[0].id].state is InstanceState.PENDING


@pytest.mark.parametrize(
    "mishap",
    [
        lambda vast, node: node.overrides.update(actual_status="offline"),
        lambda vast, node: node.overrides.update(actual_status="unknown"),
        lambda vast, node: vast.stop_node(node),
        lambda vast, node: vast.crash(node),
        lambda vast, node: vast.delete_node(node),
    ],
    ids=["offline", "silent", "stopped", "crashed", "vanished"],
)
def test_a_node_that_dies_while_loading_ends_the_wait(quick, mishap):
    quick.spoil_next(never_starts=True)
    rental = Rental()
    rental.run()
    (node,) = quick.nodes

    with pytest.raises(BadHost):
        rental.wait(progress=lambda statuses: mishap(quick, node))
