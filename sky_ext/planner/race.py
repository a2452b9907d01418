"""Whether a launch races, and within what bounds."""

from __future__ import annotations

from sky_ext.config import Config
from sky_ext.planner.model import Race
from sky_ext.task.task import Task

# A race replaces this many failed machines and no more, so that its cost has a bound.
REPLACEMENTS = 7


def rules(task: Task, config: Config, own_machines: bool) -> tuple[Race | None, list[str]]:
    """The race, if there is to be one, and what the plan must say about it."""
    asked = task.race is not None or task.race_after is not None
    size, after = (task.race, task.race_after) if asked else (config.race, config.race_after)
    if size is None:
        size = 2 if after else 1
    if size < 2:
        return None, []
    if own_machines:
        return None, ["There is no race, since the machines are your own."] * asked
    if task.volumes:
        return None, ["There is no race, since every entrant would be given the task's volume."]
    longest = config.provision_timeout
    race = Race(size, after or 0.0, size + REPLACEMENTS, longest, max(longest, config.pull_timeout))
    login = ["Every entrant of the race is given the registry login, to pull the image."]
    return race, login if task.registry_login else []
