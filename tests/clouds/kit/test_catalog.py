"""The kit's way from catalog rows to offers."""

import csv

import pytest

from sky_ext import gpus
from sky_ext.provision import kit
from sky_ext.provision.offers import Amount, Offer, OfferRequest

TABLE = """\
instance_type,gpu,gpu_count,cpus,memory_gb,region,price,spot_price,date
small,,0,2,8,north,0.1,,2026-01-02
large,,0,16,64,north,0.8,0.2,2026-01-02
sixth,L4,0.167,,,north,0.2,,2026-01-02
pair,L4,2,24,96,south,2,0.5,2026-01-02
unpriced,L4,2,24,96,south,,,2026-01-02
unknown,Voodoo3,2,24,96,south,1,,2026-01-02
"""
L4 = (gpus.identify("L4"),)


def offers(request, **fields):
    return kit.offers_from_rows("acme", csv.DictReader(TABLE.splitlines()), request, **fields)


@pytest.mark.parametrize(
    ("request_", "names"),
    [
        (OfferRequest(), ["small", "large"]),
        (OfferRequest(cpus=Amount(2)), ["small"]),
        (OfferRequest(memory_gb=Amount(16, True)), ["large"]),
        (OfferRequest(spot=True), ["large"]),
        (OfferRequest(L4, None), ["sixth", "pair"]),
        (OfferRequest(L4, 0.166, cpus=Amount(64)), ["sixth"]),
        (OfferRequest((gpus.identify("T4"),), 2), []),
        (OfferRequest(instance_type="PAIR", cpus=Amount(1)), ["pair"]),
        (OfferRequest(instance_type="unknown"), []),
    ],
)
def test_only_rows_that_fit_and_have_a_price_become_offers(request_, names):
    assert [offer.instance_type for offer in offers(request_)] == names


def test_an_offer_has_its_rows_hardware_price_and_date():
    hardware = {"gpu": "L4", "gpu_count": 2, "gpu_memory_gb": 24, "cpus": 24, "memory_gb": 96}
    terms = {"spot": True, "disk_gb": 50, "price_date": "2026-01-02", "notes": ("A note.",)}

    found = offers(OfferRequest(L4, 2, disk_gb=50, spot=True), notes=("A note.",))

    assert found == [Offer("acme", "pair", "south", 0.5, **hardware, **terms)]
