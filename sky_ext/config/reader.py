"""Loads the settings. Without a file, neither YAML nor the forms are imported."""

from __future__ import annotations

import json
import os
from dataclasses import replace

from sky_ext import codec, home, hosted
from sky_ext.config import Config
from sky_ext.errors import UsageError
from sky_ext.events import Notice, Report, ignore


def load(report: Report = ignore, lenient: bool = False) -> Config:
    """`lenient` is for ending a bill, which no state of the file may block."""
    if hosted.is_here():
        sent = json.loads(hosted.settings_path().read_bytes())
        return replace(codec.decode(Config, sent), lenient=lenient)
    path = home.path() / "config.yaml"
    if not os.path.exists(path):
        return Config(lenient=lenient)
    from sky_ext.config import file

    try:
        if path.is_fifo():  # opening it would wait for ever
            raise UsageError(f"{path} is a pipe.", "Put a plain file in its place.")
        config = file.read(path, lenient)
    except UsageError as error:
        if not lenient:
            raise
        config = Config(notices=(f"Going on with the default settings. {error.message}",))
    for notice in config.notices:
        report(Notice(notice, warning=True))
    return replace(config, lenient=lenient)
