"""`sky-ext validate`: check task files offline."""

from __future__ import annotations

import click

import sky_ext
from sky_ext.cli import terminal
from sky_ext.errors import TaskError, UsageError
from sky_ext.task import top_level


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
        terminal.print_json(top_level.json_schema())
    errors = []
    for file in files:
        try:
            notices = sky_ext.validate(file)
        except TaskError as error:
            errors.append(str(error))
            continue
        for notice in notices:
            terminal.warn(notice)
        terminal.result(f"{file} is valid.")
    if errors:
        raise TaskError("\n\n".join(errors))
