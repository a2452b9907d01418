"""Offers and capabilities, for provisioners. They are defined beneath, since records hold them."""

from sky_ext.offers import Capabilities, Feature, Offer, OfferRequest, Volume

__all__ = ["Capabilities", "Feature", "Offer", "OfferRequest", "Volume"]
