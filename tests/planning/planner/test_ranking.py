"""Which offers a plan holds, and in which order."""

import threading
from pathlib import Path

import pytest

from sky_ext import errors
from sky_ext.config import Config
from sky_ext.planner.planning import plan
from sky_ext.provision import retry, sdks
from sky_ext.provision.offers import Feature, Volume
from sky_ext.task.spec import Accelerator, Amount, RegistryLogin, Resources
from tests.planning.planner.stub_cloud import offer, task, wants

CONFIG = Config()


def costs(made):
    return [round(choice.hourly_cost, 4) for choice in made.choices]


def reasons(made):
    return {item.cloud: item.reason for item in made.ruled_out}


def test_the_whole_cluster_with_its_disks_decides_the_order(add_cloud):
    add_cloud("dear-disk", offer(2.0, disk_price=0.5))
    add_cloud("cheap-disk", offer(2.2, disk_price=0.1))

    made = plan(task(num_nodes=3), CONFIG)

    assert [choice.offer.cloud for choice in made.choices] == ["cheap-disk", "dear-disk"]
    assert costs(made) == [6.9, 7.5]


def test_a_set_goes_by_price_and_a_list_by_its_order(add_cloud):
    cloud = add_cloud("one", offer(3.0), offer(0.5, "L4"), offer(0.1, "T4"))
    either = (wants("H100"), wants("L4"))

    assert costs(plan(task(*either), CONFIG)) == [0.5, 3.0]
    assert len(cloud.requests) == 1, "a set costs one search"
    assert costs(plan(task(*either, ordered=True), CONFIG)) == [3.0, 0.5]


def test_an_offer_that_fits_two_candidates_is_tried_once(add_cloud):
    add_cloud("one", offer(3.0), offer(2.0, "A100-80GB-SXM"))
    large = Resources(accelerator=Accelerator(memory_gb=Amount(80, at_least=True)))

    assert costs(plan(task(wants("H100"), large, ordered=True), CONFIG)) == [3.0, 2.0]


def test_what_is_reported_sold_out_is_tried_last_and_sets_no_price(add_cloud):
    add_cloud("one", offer(1.0, stock="none"), offer(4.0, stock="low", region="south"))

    made = plan(task(), CONFIG)

    assert costs(made) == [4.0, 1.0]
    assert made.ceiling == 4.0


@pytest.mark.parametrize(
    ("candidates", "ordered", "ceiling"),
    [
        ([wants()], False, 3.9),
        ([wants(max_hourly_cost=10)], False, 9.0),
        ([wants("L4")], False, 0.6),
        ([wants("L4"), wants()], False, 0.6),
        ([wants("L4"), wants()], True, 3.9),
    ],
)
def test_failover_reaches_twice_the_first_price_or_the_cap(add_cloud, candidates, ordered, ceiling):
    add_cloud("one", *map(offer, (2.0, 3.9, 9.0, 16.0)), offer(0.2, "L4"), offer(0.6, "L4"))

    assert plan(task(*candidates, ordered=ordered), CONFIG).ceiling == ceiling


@pytest.mark.parametrize(
    ("wanted", "on_offer", "reason"),
    [
        (wants("A100-80GB"), offer(gpu="A100-40GB-SXM"), "No offer has that GPU; it has A100-40"),
        (wants(), offer(gpu_memory_gb=40), "No offer has that GPU"),
        (wants(), offer(count=8), "exactly 1 of that GPU in a node; it has 8."),
        (wants(None), offer(), "No offer comes without a GPU."),
        (wants(region="south"), offer(), "No offer is in south; it has north."),
        (wants(zone="b"), offer(zone="a"), "No offer is in b; it has a."),
        (wants(cpus=Amount(8)), offer(), "exactly 8 vCPUs; it has 16."),
        (wants(memory_gb=Amount(128, True)), offer(), "at least 128 GB of memory; it has 64."),
        (wants(disk_gb=500), offer(), "500 GB of disk; it has 100."),
        (wants(use_spot=True), offer(), "No offer is spot."),
        (wants(), offer(spot=True), "No offer is on demand."),
        (wants(None, instance_type="big"), offer(), "No offer is of type big"),
        (wants(image_id="a/b:cuda12.8"), offer(cuda=(12, 4)), "CUDA 12.8; it has CUDA 12.4."),
        (wants(max_hourly_cost=1), offer(0.95, disk_price=0.1), "costs $1.05/h, above max_hourly"),
        (wants(), offer(float("nan")), "usable price"),
        (wants(ports=(80,)), offer(lacks={Feature.PORTS: "No public address."}), "No public addr"),
    ],
)
def test_a_near_miss_is_ruled_out_with_what_it_missed(add_cloud, wanted, on_offer, reason):
    add_cloud("one", on_offer)

    made = plan(task(wanted), CONFIG)

    assert made.choices == ()
    assert reason in reasons(made)["one"]


@pytest.mark.parametrize(
    ("wanted", "on_offer"),
    [
        (wants(region="NORTH"), offer()),
        (wants(region="n-1"), offer(zone="N-1")),
        (wants("A10", 0.166), offer(gpu="A10", count=0.167, gpu_memory_gb=4)),
        (wants(None, instance_type="8X-h100-sxm"), offer(count=8)),
        (wants(image_id="a/b:cuda12.8", min_cuda=(12, 0)), offer(cuda=(12, 4))),
        (wants(image_id="a/b:cuda12.8"), offer(cuda=(12, 10))),
        (wants(None, image_id="a/b:cuda12.8"), offer(gpu=None, cuda=(11, 0))),
        (wants(max_hourly_cost=0.3), offer(0.1, disk_price=0.2)),
    ],
)
def test_what_fits_in_another_spelling_is_kept(add_cloud, wanted, on_offer):
    add_cloud("one", on_offer)

    assert len(plan(task(wanted), CONFIG).choices) == 1


def test_a_cuda_image_keeps_amd_out_of_a_choice_by_memory(add_cloud):
    add_cloud("one", offer(2.0, "MI300X"), offer(3.0))
    large = Accelerator(memory_gb=Amount(80, at_least=True))

    assert costs(plan(task(Resources(accelerator=large)), CONFIG)) == [2.0, 3.0]
    assert costs(plan(task(Resources(accelerator=large, image_id="a:cu124")), CONFIG)) == [3.0]


@pytest.mark.parametrize(
    ("machines", "cloud", "image", "docker", "vm"),
    [
        ("container", "one", "a/b:1", "a/b:1", None),
        ("vm", "one", "docker:a/b:1", "a/b:1", None),
        ("vm", "one", "maker:os:1:latest", None, "maker:os:1:latest"),
        ("vm", None, "a/b:1", "a/b:1", None),
        ("vm", "one", {"south": "other", "north": "ours"}, None, "ours"),
    ],
)
def test_a_bare_image_is_a_vm_image_only_on_a_named_vm_cloud(
    add_cloud, machines, cloud, image, docker, vm
):
    add_cloud("one", offer(), machines=machines)

    (choice,) = plan(task(wants(cloud=cloud, image_id=image)), CONFIG).choices

    assert (choice.request.docker_image, choice.request.vm_image) == (docker, vm)


LOGIN = RegistryLogin("registry.example.com", "user", "password")


@pytest.mark.parametrize(
    ("feature", "needing"),
    [
        (Feature.MULTI_NODE, task(num_nodes=2)),
        (Feature.SPOT, task(wants(use_spot=True))),
        (Feature.PORTS, task(wants(ports=(8080,)))),
        (Feature.DOCKER_IMAGE, task(wants(image_id="docker:a"))),
        (Feature.PRIVATE_IMAGE, task(wants(image_id="docker:a"), registry_login=LOGIN)),
        (Feature.MOUNT_ANYWHERE, task(file_mounts={"/data": Path()})),
        (Feature.MOUNT_ANYWHERE, task(file_mounts={"~/../data": Path()})),
    ],
)
def test_a_lacking_feature_is_refused_in_the_clouds_words_unasked(add_cloud, feature, needing):
    cloud = add_cloud("one", offer(), lacks={feature: "The true reason."})

    made = plan(needing, CONFIG)

    assert reasons(made) == {"one": "The true reason."}
    assert cloud.requests == []
    assert not made.worth_retrying
    assert plan(task(file_mounts={"~/data": Path()}), CONFIG).choices


def test_a_volume_pins_the_cloud_and_the_zone(add_cloud):
    add_cloud("one", offer(1.0, zone="a"), offer(2.0, zone="b", disk_gb=10))
    other = add_cloud("other", offer(0.5))
    volumes = {"/data": ("one", Volume("v1", "data", "b", 10, 0.001))}

    made = plan(task(), CONFIG, volumes)

    assert costs(made) == [2.0]
    assert not other.loaded
    assert reasons(made) == {"other": "The task's volume is in one/b."}
    assert "is in one/b" in reasons(plan(task(wants(zone="a")), CONFIG, volumes))["one"]
    with pytest.raises(errors.TaskError, match="different places: one/a, one/b"):
        plan(task(), CONFIG, {**volumes, "/more": ("one", Volume("v2", "more", "a", 10, 0.001))})


def test_own_machines_are_chosen_only_when_named_and_taken_as_they_are(add_cloud):
    add_cloud("mine", offer(0, gpu=None, disk_gb=0), machines="own")

    assert reasons(plan(task(wants(None)), CONFIG)) == {"mine": "It is used only when named."}
    (choice,) = plan(task(wants(cloud="mine")), CONFIG).choices
    assert "not checked" in choice.offer.notes[0]


def test_only_the_clouds_that_the_task_can_use_are_loaded(add_cloud):
    clouds = [add_cloud(name, offer()) for name in ("named", "other", "forbidden")]
    candidates = (wants(cloud="named"), wants(cloud="forbidden"))

    made = plan(task(*candidates), Config(allowed_clouds=("named", "other")))

    assert [cloud.loaded for cloud in clouds] == [True, False, False]
    assert "allowed_clouds" in reasons(made)["forbidden"]


def test_clouds_that_we_lack_are_skipped_with_a_notice_until_none_remains(add_cloud):
    add_cloud("one", offer())

    made = plan(task(wants(cloud="aws"), wants("Trainium", cloud="gcp"), wants()), CONFIG)

    assert costs(made) == [1.0]
    assert "aws, gcp" in made.notices[0]
    assert "--infra" in made.notices[0]
    with pytest.raises(errors.TaskError, match=r"(?s)names only aws.*--infra"):
        plan(task(wants(cloud="aws")), CONFIG)


def test_settings_for_a_cloud_that_we_lack_draw_a_notice(add_cloud):
    add_cloud("one", offer())

    made = plan(task(cloud_settings={"kubernetes": {"namespace": "a"}}), CONFIG)

    assert "config.kubernetes is ignored" in made.notices[0]


def test_an_unknown_gpu_is_an_error_alone_and_a_notice_among_others(add_cloud):
    add_cloud("one", offer())

    assert "'H10' is not a known GPU" in plan(task(wants("H10"), wants()), CONFIG).notices[0]
    with pytest.raises(errors.TaskError, match="not a known GPU"):
        plan(task(wants("H10")), CONFIG)


@pytest.mark.parametrize(
    ("error", "reason", "may_change"),
    [
        (errors.CloudUnreachable("HTTP 503."), "HTTP 503.", True),
        (errors.CredentialsRejected("Bad key."), "Bad key.", False),
        (KeyError("price"), "The bad plugin failed in list_offers: KeyError('price').", False),
        (SystemExit(3), "The bad plugin failed in list_offers: SystemExit(3).", False),
    ],
)
def test_a_failing_cloud_is_named_and_breaks_no_other(add_cloud, error, reason, may_change):
    add_cloud("bad", error=error)
    add_cloud("good", offer())

    made = plan(task(), CONFIG)

    assert costs(made) == [1.0]
    assert reasons(made) == {"bad": reason}
    assert plan(task(wants(cloud="bad")), CONFIG).worth_retrying == may_change


def test_a_plugin_that_returns_nonsense_breaks_no_other(add_cloud):
    add_cloud("bad").offers = [{"price": 1}]
    add_cloud("good", offer())

    made = plan(task(), CONFIG)

    assert costs(made) == [1.0]
    assert "The bad plugin failed" in reasons(made)["bad"]


OLD, NEW = {"cuda": (12, 8)}, {"cuda": (13, 0)}


def test_a_default_image_prefers_a_cuda_13_driver_but_not_at_any_price(add_cloud):
    add_cloud("one", *(offer(2 + n / 1000, **OLD) for n in range(150)), offer(3.0, **NEW))
    add_cloud("two", offer(3.5), offer(12.0, **NEW))

    made = plan(task(), CONFIG)

    assert costs(made)[:3] == [3.0, 3.5, 2.0]
    assert costs(made)[-1] == 12.0
    assert "An offer at $2.00/h comes later" in made.notices[-1]
    warned = ["pip install torch" in " ".join(each.offer.notes) for each in made.choices[:3]]
    assert warned == [False, False, True]


@pytest.mark.parametrize("asked", [{"min_cuda": (12, 0)}, {"image_id": "docker:team/train"}])
def test_a_task_that_names_its_image_or_driver_is_ranked_by_price(add_cloud, asked):
    add_cloud("one", offer(2.0, **OLD), offer(3.0, **NEW))

    made = plan(task(wants(**asked)), CONFIG)

    assert costs(made) == [2.0, 3.0]
    assert "torch" not in str(made)


@pytest.mark.parametrize(
    ("asked", "mended"),
    [
        ({"memory_gb": Amount(32)}, "Write `memory: 32+` to"),
        ({"cpus": Amount(6), "memory_gb": Amount(64)}, "Write `cpus: 6+` to"),
        ({"cpus": Amount(6), "memory_gb": Amount(32)}, "Write `cpus: 6+` and `memory: 32+` to"),
        ({"memory_gb": Amount(128)}, None),
        ({"memory_gb": Amount(32), "gpu": "L4"}, None),
    ],
)
def test_an_exact_size_suggests_the_plus_only_where_that_would_help(add_cloud, asked, mended):
    add_cloud("one", offer())

    (ruled_out,) = plan(task(wants(**asked)), CONFIG).ruled_out

    assert mended in ruled_out.hint if mended else ruled_out.hint == ""


def answer_after(cloud, release, timeout):
    def list_offers(request, settings):
        release.wait(timeout)
        return cloud.offers

    cloud.list_offers = list_offers


def test_a_slow_cloud_is_left_behind_and_named_once_another_has_offers(add_cloud):
    release = threading.Event()
    answer_after(add_cloud("slow", offer(0.5)), release, timeout=100)
    add_cloud("quick", offer())

    made = plan(task(), Config(plan_timeout=0.05))
    release.set()

    assert costs(made) == [1.0]
    assert "did not answer within" in reasons(made)["slow"]


def test_a_slow_cloud_is_awaited_while_no_other_has_offers(add_cloud):
    answer_after(add_cloud("slow", offer(0.5)), threading.Event(), timeout=0.3)
    add_cloud("keyless", error=errors.CredentialsMissing("No key."))
    add_cloud("empty")

    assert costs(plan(task(), Config(plan_timeout=0.01))) == [0.5]


def replying(cloud):
    """It has answered a first call by the time that it lists its offers."""
    listing = cloud.list_offers
    cloud.list_offers = lambda *question: retry.retrying(lambda: True) and listing(*question)
    return cloud


def test_a_silent_cloud_is_left_behind_even_when_the_others_have_nothing(add_cloud):
    release = threading.Event()
    answer_after(add_cloud("silent", offer(0.5)), release, timeout=10)
    replying(add_cloud("empty"))

    made = plan(task(), Config(plan_timeout=0.05))
    release.set()

    assert costs(made) == []
    assert "did not answer within" in reasons(made)["silent"]


def test_a_slow_cloud_that_replies_is_awaited_when_the_others_have_nothing(add_cloud):
    answer_after(slow := add_cloud("slow", offer(0.5)), threading.Event(), timeout=1)
    replying(slow)
    replying(add_cloud("empty"))

    assert costs(plan(task(), Config(plan_timeout=0.3))) == [0.5]


def test_a_slow_import_is_not_held_against_a_cloud(add_cloud, monkeypatch, tmp_path):
    (tmp_path / "heavy_sdk.py").write_text("import time; time.sleep(1.5)")
    monkeypatch.syspath_prepend(tmp_path)
    heavy = add_cloud("heavy", offer(0.5))
    heavy.list_offers = lambda *_: sdks.load("heavy_sdk", "heavy") and heavy.offers
    add_cloud("light", offer())

    assert costs(plan(task(), Config(plan_timeout=0.5))) == [0.5, 1.0]
