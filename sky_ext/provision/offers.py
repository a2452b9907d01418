"""Offers and capabilities, for provisioners. They are defined beneath, since records hold them."""

from sky_ext.gpus import Gpu
from sky_ext.offers import Capabilities, Feature, Offer, OfferRequest, Volume
from sky_ext.task.spec import Amount

__all__ = ["Amount", "Capabilities", "Feature", "Gpu", "Offer", "OfferRequest", "Volume"]
