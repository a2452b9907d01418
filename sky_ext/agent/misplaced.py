"""Finds the work of a job that succeeded without writing its results, as after a typo."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from . import filesystem, node, outputs

_KEPT = f"{node.LASTING}/kept_results"  # Files that are put back after a stop has wiped them.
_MOST_NAMED = 8


def complaint(
    job: dict[str, Any], staged: dict[str, str | None], before: Any, began_ns: int
) -> str:
    """Say what a job wrote in place of its results, if it did, and keep that through a stop.

    `staged` has each result's tree, and `before` is what was noted when the job began.
    """
    if trees := {path: tree for path, tree in staged.items() if tree}:
        # What setup put there is no sign that `run` wrote to the right place.
        of_setup = before["from_setup"] if before and before["phase"] == "run" else {}
        for path, tree in trees.items():
            untouched = _untouched(job, path, before) if of_setup.get(path) else set()
            if not untouched.issuperset(filesystem.files_in(tree)):
                return ""
    files = outputs.written(job["workdir"], began_ns, anywhere=not trees)
    for path in trees:  # Staging has just linked to these, which counts as a change.
        for entry in outputs.readable_listing(job["workdir"], path).values():
            files.pop(entry.source, None)
    if trees and not files:
        return ""
    shown = list(files.values())
    more = f" and {len(shown) - _MOST_NAMED} more" if shown[_MOST_NAMED:] else ""
    wrote = f"It wrote {', '.join(shown[:_MOST_NAMED])}{more}" if files else "It wrote no file"
    where = f" (its workdir is {job['workdir']})" if job["workdir"] and files else ""
    wiped = [files[path] for path in files if not _keep_through_stop(path)]
    but = f", but a stop wipes {', '.join(wiped[:_MOST_NAMED])}" if wiped else ""
    return (
        f"it exited with 0, but {'`run` wrote to' if trees else 'made'} none of its results "
        f"({', '.join(staged)}). {wrote}{where}. The disk is kept{but}. While it is up, "
        f"`sky-ext download {node.settings()['cluster']} PATH` copies from it"
    )


def restore_kept() -> None:
    """After a boot, put back what was kept. The copies stay, since the next stop wipes it again."""
    for parent, _, names in os.walk(_KEPT):
        for kept in (f"{parent}/{name}" for name in names):
            if not os.path.lexists(file := kept[len(_KEPT) :]):
                with suppress(OSError):
                    os.makedirs(os.path.dirname(file), exist_ok=True)
                    filesystem.copy_over(kept, file)


def _untouched(job: dict[str, Any], path: str, before: dict[str, Any]) -> set[str]:
    now, states = outputs.readable_listing(job["workdir"], path), before["states"][path]
    return {name for name in now if states.get(name, "").startswith(f"{now[name].version}:")}


def _keep_through_stop(path: str) -> bool:
    """Returns False if a stop would wipe this file, and there is no room for a copy."""
    real = os.path.realpath(path)
    lasts = os.path.exists(real) and os.stat(real).st_dev == os.stat(node.LASTING).st_dev
    if (lasts and not real.startswith("/tmp/")) or outputs.is_mounted(real):
        return True
    os.makedirs(os.path.dirname(_KEPT + real), exist_ok=True)
    return filesystem.copy_over(real, _KEPT + real)
