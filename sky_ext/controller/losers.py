"""Deletes an entrant of a race, once its launch has exited or died without doing so."""

from __future__ import annotations

import logging
import time

from sky_ext import errors
from sky_ext.cluster import release
from sky_ext.config import reader
from sky_ext.state import locks, rentals
from sky_ext.state.records import Rental

log = logging.getLogger(__name__)

_GAP = 0.5
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0


def watch(rental: Rental) -> None:
    pause = _FIRST_PAUSE
    while True:
        looked_after = locks.is_racing(rental.name)  # asked first, since it may yet win
        if (rental := rentals.current(rental)).ended or rental.claimed:
            return
        if looked_after:
            time.sleep(_GAP)
            continue
        try:
            release.delete_unclaimed(rental, reader.load(lenient=True))
        except (errors.CloudError, errors.PluginError) as error:
            log.info("%s: %s", rental.name_on_cloud, error.message)
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
