"""The one offer: this machine."""

from __future__ import annotations

import os
import shutil
from typing import Any

from sky_ext import home
from sky_ext.provision.offers import Offer, OfferRequest

_NOTE = (
    "Local nodes are folders and processes on this machine. They are no sandbox: the task runs "
    "as you, on whatever hardware is here."
)


def list_offers(request: OfferRequest, settings: Any) -> list[Offer]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    offer = Offer(
        cloud="local",
        instance_type="this-machine",
        region="",
        price=0.0,
        cpus=os.cpu_count(),
        memory_gb=round(memory / 2**30),
        disk_gb=shutil.disk_usage(home.folder()).free >> 30,
        stock="high",
        notes=(_NOTE,),
    )
    return [offer]
