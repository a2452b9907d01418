"""The entrants that a race leaves: its losers, and all of them if its launch was killed.

None holds data, and none is ever resumed. Whoever comes first deletes them: the launch, the
controller, `down`, or the next launch under that name.
"""

from __future__ import annotations

from sky_ext import errors, parallel, waiting
from sky_ext.cluster import lookup
from sky_ext.cluster.rent import release
from sky_ext.config import Config
from sky_ext.events import Notice, Report, Step
from sky_ext.provision.kit.create import LAG
from sky_ext.state import locks, rentals
from sky_ext.state.records import Phase, Rental

_GOODBYE_SECONDS = 3.0
_LANDING_SECONDS = 60.0


def clear(name: str, config: Config, report: Report) -> None:
    """Before a new cluster is rented under this name. One that resists does not prevent that."""
    let_land(name)
    if found := rentals.spares(name):
        report(Step(f"Deleting what the last race for {name} left"))
        for outcome in parallel.attempt_all(lambda rental: delete(rental, config), found):
            if isinstance(outcome, errors.CloudError | errors.PluginError):
                report(Notice(f"One may still be billing. {outcome.message}", warning=True))
            elif outcome:
                raise outcome


def let_land(name: str) -> None:
    """A loser's create may be on the wire, and a deletion before it lands would find nothing."""
    for _ in waiting.poll(_LANDING_SECONDS, 0.05, 0.2):
        if all(each.phase is Phase.DELETING for each in rentals.spares(name)):
            return
        if not locks.is_racing(name):
            return


def see_off(name: str, report: Report) -> None:
    """As a launch ends: give its losers a moment, and say which are left to the controller."""
    let_land(name)
    for _ in waiting.poll(_GOODBYE_SECONDS, 0.05, 0.2):
        if not (left := rentals.spares(name)):
            return
        if not locks.is_racing(name):
            break
    places = ", ".join(dict.fromkeys(rental.offer.infra for rental in left))
    text = f"The race's losers on {places} are not yet confirmed gone."
    report(Notice(f"{text} Deleting goes on in the background, and `sky-ext status` shows them."))


def delete(rental: Rental, config: Config, note: str = "left by a race") -> None:
    try:
        cloud = lookup.cloud_of(rental, config)
        rental = lookup.confirm_account(rental, cloud)
    except (errors.CloudError, errors.PluginError) as error:
        rentals.deleting(rental, error.message)
        raise
    if not rental.up_since and rental.phase is Phase.RENTING:
        waiting.sleep(LAG)  # its create was never answered, and may not be listed yet
    release.delete(rental, cloud, note)
