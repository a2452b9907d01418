"""The words for people, derived from a rental's facts."""

from __future__ import annotations

import time

from sky_ext.errors import SkyExtError
from sky_ext.state import controller
from sky_ext.state.records import BY_USER, Cause, Phase, Rental
from sky_ext.state.waits import Wait

_PHASES = {Phase.STARTING: "starting", Phase.STOPPING: "its stop is not confirmed"}
_CAUSES = {
    Cause.BUDGET: "budget spent",
    Cause.DURATION: "duration limit reached",
    Cause.UNCLAIMED: "no launcher claimed it in time",
}


def reason(rental: Rental) -> str:
    if rental.is_spare and rental.phase is Phase.DELETING:
        out = f"the race's entrant on {rental.offer.infra} is out"
        return f"{out}, and is being deleted{f'. So far: {rental.note}' if rental.note else ''}"
    if rental.is_spare:
        return f"racing on {rental.offer.infra}"
    stop = rental.stop
    if rental.note or rental.phase is not Phase.STOPPED or not stop or stop == BY_USER:
        return rental.note or _PHASES.get(rental.phase, "")
    if not stop.causes:
        return "stopped outside sky-ext" if rental.claimed else "stopped before setup"
    if not stop.certain:
        return f"probably stopped itself: {' or '.join(cause.value for cause in stop.causes)}"
    unsaved = ", and a bucket may not be saved" if rental.writes_back and not rental.saved else ""
    return f"stopped itself: {_CAUSES.get(stop.causes[0], stop.causes[0].value)}{unsaved}"


def with_keeping(rental: Rental) -> str:
    """Add why a stopped cluster was not deleted, which takes a look at its jobs."""
    kept = controller.reason_to_keep(rental) if rental.phase is Phase.STOPPED else ""
    return "; ".join(filter(None, (reason(rental), kept and f"kept since {kept}")))


def of_wait(wait: Wait) -> str:
    left = wait.next_try - time.time()
    when = f"next try in {left:.0f} s" if left >= 1 else "trying now"
    return f"waiting for capacity, {when}. {wait.why}".rstrip(". ")


def of_error(error: BaseException) -> str:
    if isinstance(error, SkyExtError):
        return error.message.rstrip(".")
    return repr(error) if isinstance(error, Exception) else "interrupted"
