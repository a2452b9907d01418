"""Bad answers from RunPod: what they mean, and that none of them loses or doubles a pod."""

import pytest

from sky_ext import errors, waiting
from sky_ext.provision import runpod as provisioner
from sky_ext.provision.runpod import api
from tests.clouds.runpod.conftest import prepare
from tests.fakes import faults

LIST = "GET /v2/pods"
SETTINGS = provisioner.Settings()


def problem(status, detail, **more):
    return faults.status(status, {"title": "", "status": status, "detail": detail, **more})


def creates(cloud):
    return [call for call in cloud.calls if call.kind == "create"]


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (problem(400, "no instances available"), errors.OfferUnavailable, "no capacity"),
        (
            problem(400, "This machine does not have the resources to deploy your pod."),
            errors.OfferUnavailable,
            "no capacity",
        ),
        (problem(400, "mounts conflict"), errors.OfferUnavailable, "refused this offer: mounts"),
        (problem(401, "bad"), errors.CredentialsRejected, "key in RUNPOD_API_KEY"),
        (problem(402, "too low"), errors.LowBalance, "an hour's credit"),
        (problem(403, "access denied"), errors.OfferUnavailable, "may not create the pod"),
        (faults.status(403, "error code: 1010"), errors.CloudUnreachable, "other than RunPod"),
        (problem(404, "volume not found"), errors.InvalidRequest, "volume not found"),
        (problem(410, "gone"), errors.CloudUnreachable, "Update sky-ext"),
        (problem(413, "too large"), errors.InvalidRequest, "too large"),
        (problem(422, "Failed.", errors=["$: no 'x'"]), errors.InvalidRequest, "no 'x'"),
    ],
)
def test_a_refused_create_names_the_next_move_and_is_not_repeated(cloud, fault, error, words):
    cloud.inject(fault, on="create", times=None)

    with pytest.raises(errors.CloudError, match=words) as raised:
        prepare().run()

    assert type(raised.value) is error
    assert len(creates(cloud)) == 1


@pytest.mark.parametrize(
    "fault", [faults.lost_reply(), faults.garbled(), faults.status_after_effect(500)]
)
def test_a_create_that_worked_without_saying_so_is_found_by_name(idle_cloud, fault):
    idle_cloud.inject(fault, on="create")

    record = prepare().run()

    assert [pod.id for pod in idle_cloud.pods] == [record.head_instance_id]
    assert len(creates(idle_cloud)) == 1


def test_twins_are_deleted_only_before_setup_has_begun(idle_cloud):
    launch = prepare()
    first = launch.run().head_instance_id
    idle_cloud.pods[0].created_at = "2026-01-01T00:00:00.000Z"
    api.Api().create(api.PODS, launch.config.node_config)

    launch.run(create_missing=False)
    assert len(idle_cloud.pods) == 2
    launch.run(create_missing=True)
    assert [pod.id for pod in idle_cloud.pods] == [first]


@pytest.mark.parametrize("page_size", [1, None])
def test_listings_follow_pages_and_accept_their_absence(idle_cloud, page_size):
    launches = [prepare() for _ in range(3)]
    for launch in launches:
        launch.run()
    idle_cloud.page_size = page_size

    found = provisioner.list_clusters(SETTINGS)

    assert {cluster.name_on_cloud for cluster in found} == {launch.name for launch in launches}


@pytest.mark.parametrize(
    "fault",
    [
        faults.garbled(),
        faults.status(200, {}),
        faults.status(200, []),
        faults.status(200, {"pods": {}}),
        faults.status(200, {"pods": [{"id": "a", "status": "RUNNING", "name": None}]}),
        faults.status(200, {"pods": [], "pagination": {"hasNextPage": True, "nextCursor": None}}),
        faults.status(200, {"pods": [], "pagination": {"hasNextPage": True, "nextCursor": "a"}}),
        faults.status(404, "<html>Not Found</html>"),
        faults.status(302, "", {"Location": "/login"}),
    ],
)
def test_a_bad_listing_never_means_gone(cloud, fault, monkeypatch):
    monkeypatch.setattr(waiting, "sleep", lambda seconds: None)
    launch = prepare()
    cloud.inject(fault, on=LIST, times=None)

    for call in (launch.query, launch.down, lambda: provisioner.list_clusters(SETTINGS)):
        with pytest.raises(errors.CloudUnreachable):
            call()


def test_a_delete_whose_reply_was_lost_is_a_success(idle_cloud):
    launch = prepare()
    launch.run()
    idle_cloud.inject(faults.lost_reply(), on="delete")

    launch.down()

    assert idle_cloud.holdings() == []


def test_a_terminated_pod_that_is_still_listed_is_gone(idle_cloud):
    launch = prepare()
    launch.run()
    idle_cloud.pods[0].status = "TERMINATED"

    assert launch.query() == {}
