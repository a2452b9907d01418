"""Prices, sizes and places."""

import datetime

import pytest

from sky_ext import gpus
from sky_ext.config import Config
from sky_ext.errors import Unsupported, UsageError
from sky_ext.provision import kit, registry
from sky_ext.provision import runpod as provisioner
from sky_ext.provision.offers import Feature, OfferRequest, Volume
from sky_ext.provision.runpod import catalog
from sky_ext.provision.runpod.catalog import country
from sky_ext.task.spec import Amount
from tests.clouds.runpod.conftest import offers, prepare, wish

SETTINGS = provisioner.Settings()


def volume(zone):
    return Volume(f"in-{zone}", "data", zone, 200, 0.02)


@pytest.mark.parametrize("count", [1, 2, 8])
def test_the_quote_is_for_the_whole_machine_and_is_what_runpod_bills(idle_cloud, count):
    launch = prepare("H100-SXM", count)
    launch.run()

    offer = launch.offer
    assert offer.price == pytest.approx(4.39 * count) == idle_cloud.pods[0].cost
    assert (offer.cpus, offer.memory_gb, offer.gpu_memory_gb) == (20 * count, 125 * count, 80)
    assert offer.disk_price == pytest.approx((50 + 100) * 0.10 / 730)
    assert offer.price_date is None


def test_snapshot_prices_are_for_the_whole_machine_and_need_no_call(cloud):
    [offer] = provisioner.catalog_offers(wish("A100-80GB-SXM", 4, prices_only=True), SETTINGS)

    assert (offer.price, offer.price_date, offer.stock) == (8.76, "2026-11-20", None)
    assert cloud.calls == []


def test_a_snapshot_price_of_unknown_tier_is_not_passed_off_as_secure(cloud):
    [offer] = provisioner.catalog_offers(wish("L40S", prices_only=True), SETTINGS)

    assert offer.instance_type == "1x_L40S"
    assert "Secure Cloud may cost more" in offer.notes[0]


def test_every_bundled_row_has_a_known_gpu_a_source_and_a_date(cloud):
    for row in kit.read_snapshot("runpod"):
        assert row["source"]
        assert row["date"] == "undated" or datetime.date.fromisoformat(row["date"])
        assert row["tier"] == "CPU" or gpus.identify(row["id"], float(row["gpu_memory_gb"]))


def test_a_refreshed_catalog_has_todays_prices_and_keeps_the_clusters_date(cloud):
    cloud.gpus["NVIDIA L4"].secure = 0.71

    kit.write_snapshot("runpod", provisioner.fetch_catalog(SETTINGS))

    [pod] = provisioner.catalog_offers(wish("L4", 2, prices_only=True), SETTINGS)
    [cluster] = provisioner.catalog_offers(wish("B200", 8, num_nodes=2), SETTINGS)
    assert (pod.price, pod.price_date) == (1.42, datetime.date.today().isoformat())
    assert cluster.price_date == "2026-11-09"
    assert provisioner.catalog_offers(wish(None, instance_type="cpu5c-8-16"), SETTINGS)


def test_a_listing_of_all_gpus_takes_one_call(cloud):
    listed = provisioner.list_offers(OfferRequest(gpus.known(), gpu_count=None), SETTINGS)

    assert len({offer.gpu for offer in listed}) == len(cloud.gpus)
    assert len(cloud.calls) == 1


def test_stock_is_asked_for_the_count_wanted(cloud):
    assert [offer.infra for offer in offers("A40", 2)] == [
        "runpod/CA/CA-MTL-1",
        "runpod/RO/EU-RO-1",
    ]
    assert [offer.infra for offer in offers("A40", 4)] == ["runpod/RO/EU-RO-1"]


def test_no_stock_is_a_hint_so_the_offer_can_still_be_tried(idle_cloud):
    launch = prepare("B200")
    assert (launch.offer.region, launch.offer.stock, launch.offer.cpus) == ("any", "none", 28)

    idle_cloud.gpus["NVIDIA B200"].free = {"EUR-IS-1": 1}
    launch.run()

    assert idle_cloud.pods[0].data_center == "EUR-IS-1"


@pytest.mark.parametrize("place", [{"region": "us"}, {"region": "us-ks-2"}, {"zone": "US-KS-2"}])
def test_a_country_or_a_data_centre_binds_the_pod(idle_cloud, place):
    prepare(**place).run()

    assert idle_cloud.pods[0].body["dataCenterIds"] == ["US-KS-2"]


def test_a_country_without_stock_is_one_offer_over_all_its_data_centres(cloud):
    [offer] = offers(region="SE")

    assert (offer.stock, offer.details["data_centers"]) == ("none", ["EU-SE-1", "EU-SE-2"])


def test_region_any_leaves_the_choice_to_runpod(cloud):
    [offer] = offers(region="any")

    assert (offer.infra, offer.stock, offer.details["data_centers"]) == ("runpod/any", "high", [])


def test_a_data_centre_newer_than_our_list_is_offered(cloud):
    cloud.gpus["NVIDIA L4"].free = {"EU-PL-1": 1}

    assert [offer.infra for offer in offers(region="PL")] == ["runpod/PL/EU-PL-1"]


def test_a_data_centres_id_gives_its_country():
    ids = ["US-CA-2", "CA-MTL-1", "US-DE-1", "EUR-NO-1", "AP-JP-1", "OC-AU-1", "SEA-SG-1"]

    assert list(map(country, ids)) == ["US", "CA", "US", "NO", "JP", "AU", "SG"]


def test_only_drivers_with_stock_count(cloud):
    assert {offer.cuda for offer in offers("H200-SXM")} == {(13, 0)}
    assert [offer.stock for offer in offers(min_cuda=(13, 0))] == ["none"]


def test_a_price_for_a_tier_that_is_not_sold_is_ignored(cloud):
    listed = offers("L4", settings={"community_cloud": True})

    assert {offer.instance_type for offer in listed} == {"1x_L4_SECURE"}


def test_skypilots_instance_types_are_understood(cloud):
    request = OfferRequest(gpu_count=None, instance_type="2x_A100-80GB_SECURE")

    listed = provisioner.list_offers(request, SETTINGS)

    assert {(offer.instance_type, offer.gpu_count) for offer in listed} == {
        ("2x_A100-80GB_SECURE", 2)
    }


def test_cpu_pods_are_large_enough_for_the_disk_and_cannot_stop(cloud):
    listed = offers(None)

    assert min((offer.price, offer.instance_type) for offer in listed) == (0.28, "cpu5c-8-16")
    assert all("wipe the workdir" in offer.lacks[Feature.STOP] for offer in listed)
    assert all(set(offer.lacks) == {Feature.STOP} for offer in listed)


def test_a_volume_pins_the_data_centre_and_lets_a_cpu_pod_stop(cloud):
    [offer] = offers(None, instance_type="cpu3c-2-4", volumes={"/data": volume("EU-RO-1")})

    assert (offer.zone, offer.disk_gb, offer.lacks) == ("EU-RO-1", 200, {})
    assert offer.details["container_gb"] == 20


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"spot": True}, "withdrew spot pods"),
        ({"count": 0.5}, "whole GPUs"),
        ({"count": 16}, "at most 10"),
        ({"region": "us-east1"}, "no region 'us-east1'"),
        ({"region": "XX"}, "no region 'XX'"),
        ({"region": "eu-ro-11"}, "no region 'EU-RO-11'"),
        ({"region": "US", "zone": "EU-RO-1"}, "EU-RO-1 and US"),
        ({"instance_type": "p4d.24xlarge"}, "look like 1x_L4_SECURE"),
        ({"gpu": None, "cpus": Amount(2)}, "Set disk_size to 30 or less"),
        ({"region": "US", "volumes": {"/a": volume("EU-RO-1")}}, "volumes' data centre"),
        ({"volumes": {"/a": volume("EU-RO-1"), "/b": volume("US-KS-2")}}, "volumes' data centre"),
        ({"volumes": {f"/{n}": volume("EU-RO-1") for n in range(5)}}, "at most 4"),
        ({"gpu": "H100", "count": 4, "num_nodes": 2}, "2 to 8 nodes, each with 8 GPUs"),
        ({"gpu": "H100", "count": 8, "num_nodes": 9}, "2 to 8 nodes, each with 8 GPUs"),
        ({"gpu": "L4", "count": 8, "num_nodes": 2}, "of type B200"),
        ({"gpu": None, "num_nodes": 2}, "Instant Cluster"),
    ],
)
def test_what_runpod_cannot_do_is_refused_with_the_reason(cloud, asked, words):
    with pytest.raises(Unsupported, match=words):
        offers(**asked)


def test_the_refusal_names_every_gpu_that_clusters_have(cloud):
    with pytest.raises(Unsupported) as raised:
        offers(num_nodes=2)

    sold = [
        gpus.identify(each.id).name for each in catalog.from_snapshot() if each.tier == "CLUSTER"
    ]
    assert len(sold) == 4
    assert all(name in raised.value.message for name in sold)


@pytest.mark.parametrize("setting", ["container_disk_gb", "cluster_gpu_price"])
def test_a_setting_of_zero_is_refused_by_name(setting):
    with pytest.raises(UsageError, match=setting):
        registry.load("runpod", Config(), {setting: 0})
