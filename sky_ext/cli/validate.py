"""`sky-ext validate`: check task files offline."""

from __future__ import annotations

from pathlib import Path

import click

from sky_ext import gpus
from sky_ext.cli import terminal
from sky_ext.config import Config
from sky_ext.errors import SkyExtError, TaskError, UsageError
from sky_ext.provision import registry
from sky_ext.task import keys, reader
from sky_ext.task.forms import Fields, suggest
from sky_ext.task.problems import Report, inside, quoted


@click.command()
@click.argument("files", nargs=-1, metavar="FILE...")
@click.option("--schema", is_flag=True, help="Print the JSON Schema of task files, for editors.")
def validate(files: tuple[str, ...], schema: bool) -> None:
    """Check task files, and list all their problems.

    It needs no account, no network, no local paths and no values for variables.

    \b
    Example:
      sky-ext validate train.yaml
      sky-ext validate --schema > task.schema.json
    """
    if schema == bool(files):
        raise UsageError("Give either task files or --schema.", "Try: sky-ext validate task.yaml")
    if schema:
        terminal.print_json(keys.json_schema())
    errors = []
    for file in files:
        try:
            notices = reader.check_file(Path(file), _review)
        except TaskError as error:
            errors.append(str(error))
            continue
        for notice in notices:
            terminal.warn(notice)
        terminal.result(f"{file} is valid.")
    if errors:
        raise TaskError("\n\n".join(errors))


def _review(task: Fields, report: Report) -> None:
    """What the planner would say of the names in a task."""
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


def _review_gpus(resources: Fields, report: Report) -> None:
    for key in resources.keys() & {"accelerators", "gpus"}:
        for accelerator in resources[key].accelerators:
            try:
                gpus.select(accelerator)
            except TaskError as error:
                report.notice(resources.line_of(key), f"{error.message} {error.hint}")


def _review_settings(config: Fields, report: Report) -> None:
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
