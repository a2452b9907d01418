"""What comes back from a job: `results` and `notify`."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from sky_ext.errors import UsageError
from sky_ext.task import buckets
from sky_ext.task.forms import Fields, MapOf, Text
from sky_ext.task.parts import NOTIFY_SECRET, Bucket
from sky_ext.task.problems import Report
from sky_ext.task.tree import Node
from sky_ext.task.variables import Variables

RESULTS = MapOf(buckets.SOURCE, "Write `PATH_ON_NODE: FOLDER_OR_BUCKET` lines, with no '-'.")


class _Webhook(Text):
    """The URL is a secret, so no message repeats it."""

    def convert(self, value: str, node: Node, place: str, report: Report) -> str | None:
        if re.fullmatch(r"https?://[!-.0-~]+(/[!-~]*)?", url := value.strip()):
            return url
        fix = "Paste the whole webhook address, which starts with https://."
        report.problem(node.line, f"{place} is not a URL.", fix)
        return None


NOTIFY = _Webhook()


def webhook_in(secrets: Mapping[str, str]) -> str | None:
    """For `start`, which has no task file."""
    if NOTIFY_SECRET not in secrets:
        return None
    report = Report("The command", UsageError)
    url = NOTIFY.convert(secrets[NOTIFY_SECRET], Node(None), NOTIFY_SECRET, report)
    report.raise_problems()
    return url


def build(
    given: Fields, variables: Variables, report: Report, offline: bool
) -> dict[str, Path | Bucket]:
    found: dict[str, Path | Bucket] = {}
    for key, place in given.items():
        node = given.nodes[key]
        path = variables.fill(Node(key, node.line))
        if not str(path.value).strip():
            report.problem(node.line, "A result has no path.", "Name a file, folder or pattern.")
        elif node.value is None:
            cause = f"The result {path.shown} has no destination."
            report.problem(node.line, cause, "Give a local folder or a bucket's URL, such as `.`.")
        elif place is not None:
            if isinstance(place, str):
                place = Path(os.path.abspath(os.path.expanduser(place)))
                if not offline and not _can_be_a_folder(place):
                    cause = f"The result {path.shown} cannot be written to {node.shown}."
                    report.problem(node.line, cause, "Name a folder that you may write in.")
            found[posixpath.normpath(str(path.value).strip())] = place
    return found


def drives(results: Mapping[str, Path | Bucket]) -> tuple[Path, ...]:
    """Return the mount points that the local destinations are on now."""
    folders = (place for place in results.values() if isinstance(place, Path))
    return tuple(dict.fromkeys(drive_of(Path(os.path.realpath(each))) for each in folders))


def drive_of(real: Path) -> Path:
    """Return the nearest mount point at or above a path."""
    from sky_ext.agent.filesystem import mount_points

    listed = mount_points()
    return next(p for p in (real, *real.parents) if str(p) in listed or os.path.ismount(p))


def _can_be_a_folder(path: Path) -> bool:
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
