"""Reads a task for a caller whose messages have their own names for overrides, such as flags."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sky_ext.task import contents
from sky_ext.task.contents import Label
from sky_ext.task.contents import check_file as check_file
from sky_ext.task.model import Task


def read_file(path: Path, overrides: Mapping[str, Any], *, label: Label = str) -> Task:
    return Task(**contents.of_file(path, overrides, label))


def read_mapping(
    mapping: Mapping[str, Any], overrides: Mapping[str, Any], *, label: Label = str
) -> Task:
    return Task(**contents.of_mapping(mapping, overrides, label))


def read_pipeline(
    path: Path, overrides: Mapping[str, Any], *, label: Label = str
) -> tuple[str | None, list[Task]]:
    name, tasks = contents.of_pipeline(path, overrides, label)
    return name, [Task(**each) for each in tasks]
