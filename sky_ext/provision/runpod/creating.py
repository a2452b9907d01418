"""Creating a thing once, although RunPod has no idempotency key and its names are not unique."""

from __future__ import annotations

from collections.abc import Callable

from sky_ext import waiting
from sky_ext.provision.retry import Throttled, Transient

ATTEMPTS = 3
SETTLE = 2.0  # seconds for which a create that got no answer may still show up


def once(
    create: Callable[[], str], find: Callable[[], list[str]], drop: Callable[[str], None]
) -> str:
    """Return the id of what `create` made. `find` lists the ids under its name: none, so far."""
    attempt = 1
    while True:
        try:
            made = create()
            break
        except Throttled:
            raise
        except Transient:
            if landed := _look(find):
                made = landed[0]
                break
            if attempt == ATTEMPTS:
                raise
            attempt += 1
    if attempt > 1:
        # An attempt that we gave up on may have landed since.
        for twin in set(find()) - {made}:
            drop(twin)
    return made


def _look(find: Callable[[], list[str]]) -> list[str]:
    for _ in waiting.poll(SETTLE, first=SETTLE / 4):
        if found := find():
            return found
    return []
