"""Creates a resource once, on a cloud that has no idempotency key."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sky_ext import waiting
from sky_ext.errors import CloudError
from sky_ext.provision.retry import Throttled, Transient, retry_through_outage

ATTEMPTS = 3
LAG = 3.0  # seconds for which a listing may not yet show a create or a start


def create_once(
    create: Callable[[], str], find: Callable[[], Sequence[str]], drop: Callable[[str], object]
) -> str:
    """Create a resource, and return its id.

    `find` lists the ids under its name, of which there are none so far. `create` raises `Transient`
    when it may have had effect, and is sent again only after a look. `drop` deletes a duplicate.
    """
    for attempt in range(1, ATTEMPTS + 1):
        try:
            made = create()
            break
        except CloudError as error:
            in_doubt = isinstance(error, Transient) and not isinstance(error, Throttled)
            # A repeat can be refused because an earlier attempt has landed after all.
            if (in_doubt or attempt > 1) and (landed := look_for(find)):
                made = landed[0]
                break
            if not in_doubt or attempt == ATTEMPTS:
                raise
    if attempt > 1:
        for twin in set(retry_through_outage(find)) - {made}:
            drop(twin)
    return made


def look_for(find: Callable[[], Sequence[str]]) -> Sequence[str]:
    """Return what a create of unknown outcome has made, once a listing has had time to show it."""
    for _ in waiting.poll(LAG, first=LAG / 4):
        if found := retry_through_outage(find):
            break
    return found
