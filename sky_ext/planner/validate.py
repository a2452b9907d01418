"""Checks a task file offline, with what the planner would say of the names in it."""

from __future__ import annotations

import os
from pathlib import Path

from sky_ext import gpus
from sky_ext.config import Config
from sky_ext.errors import SkyExtError, TaskError
from sky_ext.provision import registry
from sky_ext.task.forms import Fields, suggest
from sky_ext.task.parsing import ProblemReport, inside, quoted
from sky_ext.task.top_level import check_file


def validate(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """Returns warnings. Raises `TaskError` with all of the file's problems."""
    return tuple(check_file(Path(path), _review))


def _review(task: Fields, report: ProblemReport) -> None:
    outer = task.get("resources", Fields())
    for resources in (outer, *outer.get("any_of", ()), *outer.get("ordered", ())):
        key = "infra" if "infra" in resources else "cloud"
        cloud = resources.get("infra", resources).get("cloud", "*")
        if cloud == "*" or cloud in registry.installed():
            _review_gpus(resources, report)
        else:
            fix = suggest(cloud, registry.installed(), "--infra puts another in its place.")
            text = f"A launch will skip the cloud {quoted(cloud)}, which is not installed. {fix}"
            report.notice(resources.line_of(key), text)
    _review_settings(task.get("config", Fields()), report)


def _review_gpus(resources: Fields, report: ProblemReport) -> None:
    for key in resources.keys() & {"accelerators", "gpus"}:
        for accelerator in resources[key].accelerators:
            try:
                gpus.select(accelerator)
            except TaskError as error:
                report.notice(resources.line_of(key), f"{error.message} {error.hint}")


def _review_settings(config: Fields, report: ProblemReport) -> None:
    for cloud, settings in config.items():
        line, entries = config.line_of(cloud), config.nodes[cloud].value
        if cloud.lower() not in registry.installed():
            report.notice(line, f"{inside('config', cloud)} is ignored. It is no installed cloud.")
            continue
        for key, value in settings.items():
            try:
                registry.load(cloud.lower(), Config(), {key: value})
            except SkyExtError as error:
                at = entries[key].line if isinstance(entries, dict) else line
                report.problem(at, error.message, error.hint)
