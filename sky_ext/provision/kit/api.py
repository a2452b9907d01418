"""The connections of the clouds that are called over plain HTTPS."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from sky_ext import __version__

if TYPE_CHECKING:
    import requests


@functools.cache
def session() -> requests.Session:
    """One for the process, so that a command pays for one TLS handshake with each cloud."""
    import requests

    shared = requests.Session()
    # Cloudflare turns some libraries' default agents away.
    shared.headers["User-Agent"] = f"sky-ext/{__version__}"
    return shared
