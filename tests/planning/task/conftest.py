import textwrap
from pathlib import Path

import click
import pytest

from sky_ext.cli import arguments
from sky_ext.errors import UsageError


@click.command()
@click.argument("entrypoint", nargs=-1)
@arguments.task_options
@arguments.limit_options
def launch(entrypoint, **options):
    return arguments.read_task(entrypoint, options)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read():
    """The task that `launch task.yaml FLAGS` reads from this text; with None, from the flags."""

    def read(text, *flags):
        if text is not None:
            data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
            Path("task.yaml").write_bytes(data)
            flags = ("task.yaml", *flags)
        return launch.main(list(flags), standalone_mode=False)

    return read


@pytest.fixture
def refusal(read):
    def refusal(text, *flags):
        with pytest.raises(UsageError) as caught:
            read(text, *flags)
        return str(caught.value)

    return refusal
