import json

import pytest

from sky_ext import codec, gpus
from sky_ext.planner import fit
from sky_ext.provision.offers import Feature, OfferRequest, Volume
from sky_ext.task.spec import Accelerator, Amount, Resources
from tests.planning.planner.stub_cloud import offer, task, wants

OFFER = offer(4.0, count=4, cloud="one", cuda=(12, 4))
REQUEST = OfferRequest(
    gpus=gpus.select(Accelerator("H100")),
    gpu_count=4,
    num_nodes=2,
    cpus=Amount(8, at_least=True),
    min_cuda=(12, 1),
    docker_image="a/b:1",
    ports=(80,),
    volumes={"/data": Volume("v1", "data", "a", 10, 0.001)},
    needs=frozenset({Feature.MULTI_NODE, Feature.PORTS}),
)


@pytest.fixture(autouse=True)
def cloud(add_cloud):
    cloud = add_cloud("one")
    cloud.canonical_region = lambda region: {"Up there": "north"}.get(region, region)
    return cloud


@pytest.mark.parametrize("original", [REQUEST, OfferRequest()])
def test_a_request_survives_the_record(original):
    stored = json.dumps(codec.encode(original))

    assert codec.decode(OfferRequest, json.loads(stored)) == original


@pytest.mark.parametrize(
    "job",
    [
        task(Resources()),
        task(wants("h100", 4, cloud="one", region="NORTH", disk_gb=50), num_nodes=2),
        task(wants("L4"), wants("H100-SXM", 4, image_id="docker:a/b:1", ports=(443,))),
        task(wants(None, region="Up there"), volumes={"/data": "data"}),
    ],
)
def test_a_task_that_the_cluster_satisfies_fits(job):
    assert fit.differences(job, OFFER, REQUEST) == []


@pytest.mark.parametrize(
    ("job", "difference"),
    [
        (
            task(wants("A100", 4)),
            "accelerators: the task asks for A100:4, and the cluster has H100",
        ),
        (task(wants("H100", 8)), "accelerators"),
        (task(wants("H10", 4)), "not a known GPU"),
        (task(Resources(), num_nodes=3), "num_nodes"),
        (task(Resources(), volumes={"/other": "other"}), "volume"),
        (task(Resources(cloud="two")), "cloud"),
        (task(Resources(region="south")), "region"),
        (task(Resources(disk_gb=200)), "disk_size"),
        (task(Resources(memory_gb=Amount(128, True))), "memory"),
        (task(Resources(use_spot=True)), "use_spot"),
        (task(Resources(image_id="a/b:2")), "image_id"),
        (task(Resources(min_cuda=(12, 8))), "min_cuda"),
        (task(Resources(max_hourly_cost=5)), "$8.00/h"),
    ],
)
@pytest.mark.parametrize("for_exec", [False, True])
def test_a_task_that_needs_something_else_is_told_what(job, difference, for_exec):
    (found,) = fit.differences(job, OFFER, REQUEST, for_exec)

    assert difference in found


def test_exec_may_use_a_part_of_the_cluster_and_launch_may_not():
    job = task(wants("H100", 0.5, cpus=Amount(2)), num_nodes=1)

    assert fit.differences(job, OFFER, REQUEST, for_exec=True) == []
    assert len(fit.differences(job, OFFER, REQUEST)) == 3


def test_own_machines_fit_whatever_hardware_the_task_names(add_cloud):
    add_cloud("mine", machines="own")

    assert fit.differences(task(), offer(0, gpu=None, cloud="mine"), OfferRequest()) == []
