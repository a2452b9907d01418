"""Offers and capabilities, for provisioners. They are defined beneath, since records hold them."""

from sky_ext.gpus import Gpu
from sky_ext.offers import (
    TORCH_CUDA,
    Capabilities,
    Feature,
    Hosting,
    Offer,
    OfferRequest,
    Volume,
)
from sky_ext.task.spec import Amount

__all__ = [
    "TORCH_CUDA",
    "Amount",
    "Capabilities",
    "Feature",
    "Gpu",
    "Hosting",
    "Offer",
    "OfferRequest",
    "Volume",
]
