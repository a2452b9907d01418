"""Whose account the key opens."""

from __future__ import annotations

from sky_ext.provision.instances import Account
from sky_ext.provision.vast.api import VastApi
from sky_ext.provision.vast.settings import Settings

_NO_CREDIT = (
    "The account has no credit. Vast.ai then stops its instances and later deletes them; "
    "add some on the billing page."
)


def check_credentials(settings: Settings) -> Account:
    """A search would prove nothing: Vast answers it without a key."""
    api = VastApi()
    user = api.user()
    api.instances()
    broke = user["credit"] is not None and user["credit"] <= 0
    return Account(str(user["id"]), api.key.source, user["credit"], (_NO_CREDIT,) if broke else ())


def get_account(settings: Settings) -> str:
    return str(VastApi().user()["id"])
