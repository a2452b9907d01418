"""How named hosts have served lately, read from the rentals that were made on them."""

from __future__ import annotations

import time
from dataclasses import dataclass

from sky_ext.state import database


@dataclass(frozen=True)
class Visit:
    cloud: str
    host: str
    image: str | None
    at: float
    fault: str  # empty if the machine worked


def recent(seconds: float) -> list[Visit]:
    """Oldest first. A rental that neither worked nor failed, such as a race's loser, is none."""
    query = """
        SELECT json_object(
            'cloud', json_extract(data, '$.offer.cloud'),
            'host', json_extract(data, '$.offer.host'),
            'image', json_extract(data, '$.request.docker_image'),
            'at', json_extract(data, '$.created'),
            'fault', coalesce(json_extract(data, '$.host_fault'), '')
        ) FROM rentals
        WHERE (ended IS NULL OR ended > ?) AND json_extract(data, '$.created') > ?
            AND json_extract(data, '$.offer.host') NOT NULL
            AND (claimed OR json_extract(data, '$.host_fault') != '')
    """
    since = time.time() - seconds
    return sorted(database.read(Visit, query, since, since), key=lambda visit: visit.at)
