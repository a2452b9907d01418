"""Creating a thing once, on a cloud that has no idempotency key."""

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
    """Return the id of what `create` made. `find` lists the ids under its name: none, so far.

    `create` raises `Transient` when it may have had effect. It is sent again only after a look.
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
    """What a create whose outcome is unknown has made, given time to show."""
    for _ in waiting.poll(LAG, first=LAG / 4):
        if found := retry_through_outage(find):
            break
    return found
