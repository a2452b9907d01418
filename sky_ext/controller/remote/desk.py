"""What is asked of the rented controller about itself and its machines. It runs there."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from sky_ext import codec, errors, home, on_controller
from sky_ext.config import Config
from sky_ext.events import Report
from sky_ext.state import machines, rentals, volumes
from sky_ext.state.volumes import VolumeRecord


@dataclass(frozen=True)
class Access:
    cloud: str
    problem: str = ""
    lacks_extra: bool = False


def brief(config: Config, known: tuple[VolumeRecord, ...]) -> None:
    home.write(on_controller.settings_path(), json.dumps(codec.encode(config)))
    volumes.replace_all(known)


def folder() -> Path:
    return home.path()


def access() -> list[Access]:
    """To each cloud that it has a key for."""
    from sky_ext.planner.clouds import check

    return [
        Access(each.cloud, problem.message, isinstance(problem, errors.ExtraMissing))
        if (problem := each.problem)
        else Access(each.cloud)
        for each in check()
        if not (each.own or isinstance(each.problem, errors.CredentialsMissing))
    ]


def end(name: str, deletes: bool, purge: bool, force: bool, report: Report) -> bool:
    """`down` or `stop`, which ends the job that it belongs to. False if it is not ours."""
    from sky_ext.cluster.teardown import down, stop

    name = next((each.name for each in rentals.present() if each.name_on_cloud == name), name)
    if not (rentals.all_named(name) or machines.owner_of(name)):
        return False
    if deletes:
        down(name, purge=purge, force=force, report=report)
    else:
        stop(name, force=force, report=report)
    return True
