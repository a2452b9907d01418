"""The probe, run by a real shell, and the comparison of its findings with the offer."""

import json
import shutil
import subprocess

import pytest

from sky_ext.planner import verification
from sky_ext.planner.plans import Choice
from sky_ext.planner.verification import NodeFacts
from sky_ext.provision.offers import OfferRequest
from tests.planning.planner.stub_cloud import offer

H100 = ("NVIDIA H100 80GB HBM3", 79.6)


def shortfalls(promised, cards, cuda=(12, 8), disk=100, rate=None, **request):
    choice = Choice(promised, OfferRequest(**request))
    return verification.shortfalls(choice, NodeFacts(tuple(cards), cuda, disk), rate)


@pytest.fixture
def probe(tmp_path):
    def run(**programs):
        for name in ("df", "timeout"):
            (tmp_path / name).symlink_to(shutil.which(name))
        for name, body in programs.items():
            path = tmp_path / name.replace("_", "-")
            path.write_text(f"#!/bin/sh\n{body}\n")
            path.chmod(0o755)
        command = ["/bin/sh", "-euc", f"echo Welcome, 5; {verification.PROBE}"]
        output = subprocess.check_output(command, env={"PATH": str(tmp_path)}, cwd=tmp_path)
        return verification.read_facts(output.decode())

    return run


def test_the_probe_reads_nvidia_cards_the_driver_and_the_disk(probe, tmp_path):
    facts = probe(
        nvidia_smi="""if [ $# = 0 ]; then echo '| Driver Version: 570.86   CUDA Version: 12.8 |'
        else echo 'NVIDIA L4, 23552'; echo 'NVIDIA L4, 23552'; fi"""
    )

    assert facts.gpus == (("NVIDIA L4", 23.0),) * 2
    assert facts.cuda == (12, 8)
    assert facts.disk_gb == pytest.approx(shutil.disk_usage(tmp_path).total / 2**30, rel=0.01)


@pytest.mark.parametrize(
    "series", ["AMD Instinct MI300X", "Aqua Vanjaram [Instinct MI300X]", "N/A"]
)
def test_the_probe_reads_amd_cards(probe, series):
    card = {"Card Series": series, "VRAM Total Memory (B)": "206141652992"}
    report = json.dumps({"card0": card, "card1": card, "system": {}})

    facts = probe(rocm_smi=f"echo 'WARNING: low-power state'; echo '{report}'")

    assert shortfalls(offer(gpu="MI300X", count=2), facts.gpus, cuda=None, min_cuda=(12, 0)) == []
    assert shortfalls(offer(gpu="MI300X", count=4), facts.gpus)
    assert shortfalls(offer(), facts.gpus)


def test_a_broken_driver_is_reported_in_its_own_words(probe):
    facts = probe(nvidia_smi="echo 'Failed to initialize NVML: Unknown Error' >&2; exit 255")

    (problem,) = verification.shortfalls(Choice(offer(), OfferRequest(disk_gb=0)), facts, None)

    assert "no GPU in place of H100-SXM:1: Failed to initialize NVML: Unknown Error" in problem


@pytest.mark.parametrize("output", ["", "== disk\nnonsense", '== amd\n{"card0": 3}', "== amd\n}{"])
def test_garbled_output_never_passes(output):
    facts = verification.read_facts(output)

    assert len(verification.shortfalls(Choice(offer(), OfferRequest()), facts, None)) == 2


@pytest.mark.parametrize(
    ("promised", "cards"),
    [
        (offer(), [H100]),
        (offer(), [H100, H100]),
        (offer(gpu="L40S"), [("NVIDIA L40S", 45.0)]),
        (offer(gpu="T4"), [("Tesla T4", 15.0)]),
        (offer(gpu="RTX4090"), [("NVIDIA GeForce RTX 4090", 48.0)]),
        (offer(gpu="A10", count=0.167), [("NVIDIA A10-4Q", 4.0)]),
        (offer(gpu="RTXPRO6000"), [("NVIDIA RTX Pro 6000 Blackwell DC-4-96Q", 96.0)]),
        (offer(gpu=None), []),
    ],
)
def test_an_honest_machine_passes(promised, cards):
    assert shortfalls(promised, cards, disk=91, rate=1.02) == []


@pytest.mark.parametrize(
    ("promised", "cards", "problem"),
    [
        (offer(), [("NVIDIA H100 PCIe", 79.6)], "1 x NVIDIA H100 PCIe (80 GB), not H100-SXM:1"),
        (offer(count=8), [H100] * 7, "7 x NVIDIA H100 80GB HBM3 (80 GB), not H100-SXM:8"),
        (offer(count=2), [H100, ("Tesla T4", 15)], "1 x Tesla T4 (15 GB)"),
        (offer(gpu="A100-80GB-SXM"), [("NVIDIA A100-SXM4-40GB", 40)], "(40 GB)"),
        (offer(gpu="A100-40GB-SXM"), [("NVIDIA A10", 40)], "NVIDIA A10 "),
        (offer(gpu="L40S"), [("NVIDIA L40", 45.0)], "NVIDIA L40 "),
        (offer(gpu="RTX4090"), [("NVIDIA GeForce RTX 4090 Laptop GPU", 16)], "Laptop"),
        (offer(gpu="RTX4090"), [("NVIDIA GeForce RTX 4090 D", 24)], "4090 D"),
        (offer(gpu="A10"), [("NVIDIA A10-12Q", 12.0)], "(12 GB)"),
        (offer(), [("NVIDIA Graphics Device", 80)], "Graphics Device"),
    ],
)
def test_another_gpu_falls_short(promised, cards, problem):
    (found,) = shortfalls(promised, cards)

    assert problem in found


@pytest.mark.parametrize(
    ("facts", "problem"),
    [
        ({"disk": 10}, "its disk has 10 GB, not 100 GB"),
        ({"rate": 8.0}, "it bills $8.00/h, not the quoted $1.00/h"),
        ({"rate": 1.1}, "it bills $1.10/h"),
        ({"rate": 1.02, "num_nodes": 4, "max_hourly_cost": 4}, "past max_hourly_cost of $4"),
        ({"cuda": (12, 4), "min_cuda": (12, 10)}, "runs CUDA 12.4, and the task needs CUDA 12.10"),
        ({"cuda": None, "min_cuda": (12, 0)}, "no known CUDA version"),
    ],
)
def test_a_small_disk_an_old_driver_or_a_higher_rate_falls_short(facts, problem):
    (found,) = shortfalls(offer(), [H100], **facts)

    assert problem in found


@pytest.mark.parametrize(
    ("cuda", "asked", "warned"),
    [
        ((12, 8), {}, True),
        ((13, 0), {}, False),
        (None, {}, False),
        ((12, 8), {"min_cuda": (12, 0)}, False),
        ((12, 8), {"docker_image": "team/train"}, False),
        ((12, 8), {"vm_image": "ubuntu24.04-cuda12"}, False),
    ],
)
def test_an_old_driver_under_a_default_image_draws_a_warning(cuda, asked, warned):
    choice = Choice(offer(cuda=(13, 0)), OfferRequest(**asked))

    said = verification.warnings(choice, NodeFacts((H100,), cuda, 100))

    assert ["CUDA 12.8" in each and "min_cuda: 13" in each for each in said] == [True] * warned


@pytest.mark.parametrize(
    ("promised", "seen", "late"),
    [
        (offer(count=8, late_driver=True), 0, True),
        (offer(count=8, late_driver=True), 7, True),
        (offer(count=8, late_driver=True), 8, False),
        (offer(count=0.5, late_driver=True), 0, True),
        (offer(count=0.5, late_driver=True), 1, False),
        (offer(count=8), 0, False),
    ],
)
def test_missing_gpus_are_waited_for_only_where_the_driver_loads_late(promised, seen, late):
    facts = NodeFacts((H100,) * seen, None, 100)

    assert verification.driver_is_late(Choice(promised, OfferRequest()), facts) is late
