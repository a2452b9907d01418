"""Random markets and tasks, against an oracle that shares no code with the planner."""

import pytest

from sky_ext.config import Config
from sky_ext.planner.planning import plan
from sky_ext.provision.offers import Feature
from sky_ext.task.spec import Accelerator, Amount, Limits, Resources
from tests.planning.planner.stub_cloud import offer, task
from tests.support import tiers

MEMORY = {"H100-SXM": 80, "H100-NVL": 94, "A100-80GB-SXM": 80, "A100-40GB-SXM": 40, "L4": 24}
NAMES = {
    "h100": {"H100-SXM", "H100-NVL"},
    "H100-SXM": {"H100-SXM"},
    "A100": {"A100-80GB-SXM", "A100-40GB-SXM"},
    "a100-80gb": {"A100-80GB-SXM"},
    "L4": {"L4"},
}
IMAGES = {"a/b:cuda12.4": (12, 4), "a/b:cu128": (12, 8), "a/b:1": None, None: None}
CLOUDS = ("one", "two", "three")
FEATURES = (Feature.MULTI_NODE, Feature.SPOT, Feature.PORTS, Feature.SELF_DELETE)
ROUNDS = 30


def sometimes(rng, *values):
    return rng.choice(values) if rng.random() < 0.25 else None


def random_lacks(rng):
    return {feature: "It cannot." for feature in FEATURES if rng.random() < 0.15}


def random_offer(rng, number):
    return offer(
        rng.uniform(0.1, 10),
        rng.choice([*MEMORY, None]),
        rng.choice([1, 1, 2, 8]),
        instance_type=rng.choice(["small", "large"]),
        host=str(number),
        disk_price=rng.uniform(0, 2),
        region=rng.choice(["north", "south"]),
        zone=rng.choice(["a", "b"]),
        cpus=rng.choice([4, 8, 32]),
        memory_gb=rng.choice([16, 64]),
        disk_gb=rng.choice([50, 100, 100, 500]),
        spot=rng.random() < 0.3,
        cuda=rng.choice([(12, 2), (12, 4), (12, 10), (13, 0), None]),
        stock=rng.choice(["none", "low", "high", None]),
        lacks=random_lacks(rng),
    )


def random_candidate(rng):
    count = rng.choice([1, 2, 8])
    by_name = Accelerator(rng.choice(list(NAMES)), count)
    by_memory = Accelerator(None, count, Amount(rng.choice([24, 40, 80]), rng.random() < 0.5))
    return Resources(
        cloud=sometimes(rng, *CLOUDS),
        region=sometimes(rng, "north", "SOUTH"),
        zone=sometimes(rng, "a", "B"),
        instance_type=sometimes(rng, "small", "Large"),
        accelerator=rng.choice([by_name, by_name, by_memory, None]),
        cpus=sometimes(rng, Amount(8), Amount(8, True)),
        memory_gb=sometimes(rng, Amount(16), Amount(32, True)),
        use_spot=sometimes(rng, True, False),
        disk_gb=sometimes(rng, 50, 200),
        image_id=sometimes(rng, *IMAGES),
        min_cuda=sometimes(rng, (12, 3), (13, 0)),
        max_hourly_cost=sometimes(rng, 4, 12),
        ports=sometimes(rng, (80,)) or (),
    )


def enough(have, wanted):
    return wanted is None or have == wanted.value or (wanted.at_least and have > wanted.value)


def right_gpus(item, wanted):
    asked = wanted.accelerator
    if asked is None:
        return item.gpu is None or wanted.instance_type is not None
    if item.gpu is None or item.gpu_count != asked.count:
        return False
    if asked.name:
        return item.gpu in NAMES[asked.name]
    return enough(MEMORY[item.gpu], asked.memory_gb)


def satisfies(item, cloud, wanted, job):
    uses_gpu = wanted.accelerator or wanted.instance_type
    cuda = uses_gpu and (wanted.min_cuda or IMAGES[wanted.image_id])
    needed = (job.num_nodes > 1, wanted.use_spot, wanted.ports, job.limits.any)
    lacking = {*item.lacks, *cloud.CAPABILITIES.lacks}
    same = [
        (wanted.cloud, item.cloud),
        (wanted.region, item.region),
        (wanted.zone, item.zone),
        (wanted.instance_type, item.instance_type),
    ]
    return (
        all(asked is None or asked.lower() == has for asked, has in same)
        and right_gpus(item, wanted)
        and enough(item.cpus, wanted.cpus)
        and enough(item.memory_gb, wanted.memory_gb)
        and item.disk_gb >= (wanted.disk_gb or 100)
        and item.spot == bool(wanted.use_spot)
        and (not cuda or item.cuda is None or item.cuda >= cuda)
        and (item.price + item.disk_price) * job.num_nodes <= (wanted.max_hourly_cost or 1e9)
        and not any(need and each in lacking for each, need in zip(FEATURES, needed, strict=True))
    )


def weighed(cost, item, wanted):
    old_driver = item.gpu and item.cuda and item.cuda[0] < 13
    unspecific = wanted.image_id is None and wanted.min_cuda is None
    return max(2 * cost, cost + 0.5) if old_driver and unspecific else cost


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_is_exactly_the_offers_that_fit_in_order_of_cost(add_cloud, seed):
    rng = tiers.dice(seed)
    planned = 0
    for _ in range(ROUNDS):
        clouds = [
            add_cloud(name, *(random_offer(rng, n) for n in range(100)), lacks=random_lacks(rng))
            for name in CLOUDS
        ]
        job = task(
            *(random_candidate(rng) for _ in range(rng.randint(1, 3))),
            num_nodes=rng.choice([1, 1, 3]),
            ordered=rng.random() < 0.3,
            limits=sometimes(rng, Limits(max_cost=5, down=True)) or Limits(),
        )
        expected = []
        for cloud, item in [(each, item) for each in clouds for item in each.offers]:
            fits = [satisfies(item, cloud, wanted, job) for wanted in job.candidates]
            if any(fits):
                rank = fits.index(True) if job.ordered else 0
                cost = (item.price + item.disk_price) * job.num_nodes
                weight = min(
                    weighed(cost, item, wanted)
                    for position, wanted in enumerate(job.candidates)
                    if fits[position] and (position == rank or not job.ordered)
                )
                expected.append((item.stock == "none", rank, weight, cost, item.cloud, item.host))

        made = plan(job, Config(plan_timeout=60))

        got = [(each.hourly_cost, each.offer.cloud, each.offer.host) for each in made.choices]
        assert got == [entry[3:] for entry in sorted(expected)], job
        assert all(each.hourly_cost <= made.ceiling for each in made.choices[:1])
        accounted_for = {each[1] for each in got} | {each.cloud for each in made.ruled_out}
        assert accounted_for == set(CLOUDS)
        planned += len(got)
    assert planned > ROUNDS * 3, "the markets must not be so sparse that nothing is checked"
