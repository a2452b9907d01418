"""Keeps a job from running on an old copy of the results of a job that it depends on.

Its local files are copied when it is submitted, and those results arrive here later. So a job that
counts on them is refused, and any other is not sent the old copies.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sky_ext.agent import filesystem
from sky_ext.errors import UsageError
from sky_ext.task import node_paths
from sky_ext.task.task import HeldTask, Task


@dataclass(frozen=True)
class Maker:
    """A task of a job that has yet to succeed."""

    title: str
    held: HeldTask
    trials: tuple[int, ...] = ()  # Each of these has a folder of its own in the destination.


@dataclass(frozen=True)
class Overlap:
    """A place in a project's folder, where results are yet to arrive."""

    place: str  # This is the folder's path on the node.
    pattern: str  # The results have these names in it.
    warning: str


def find(task: Task, makers: Sequence[Maker]) -> list[Overlap]:
    """Return where the task is sent such places. Raise if it may count on what arrives there."""
    uploads = [(each.path, path) for each in task.buckets for path in each.uploads]
    found = (
        _judge(task, maker, result, arrival, place, source.resolve())
        for maker in makers
        for result, arrival in _arrivals(maker)
        for place, source in [*node_paths.local_sources(task).items(), *uploads]
    )
    return list(dict.fromkeys(filter(None, found)))


def leave_out(overlaps: Sequence[Overlap], snapshot: Task) -> None:
    """Remove the old copies from a snapshot, so that a job that reads them unseen fails."""
    for each in overlaps:
        root = node_paths.local_sources(snapshot)[each.place]
        for parent, folders, files in os.walk(root):
            names = {n: os.path.relpath(f"{parent}/{n}", root) for n in (*folders, *files)}
            met = [n for n in names if n != ".git" and filesystem.overlap(names[n], each.pattern)]
            folders[:] = [n for n in folders if n in met and not os.path.islink(f"{parent}/{n}")]
            for name in (n for n in met if n not in folders):  # A job may write in the folders.
                if names[name].count("/") >= each.pattern.replace("**/", "").count("/"):
                    os.unlink(f"{parent}/{name}")


def _arrivals(maker: Maker) -> Iterator[tuple[str, Path]]:
    """Yield each of a task's local results, with the path or pattern that it arrives as."""
    for result, folder in maker.held.task.local_results.items():
        if maker.trials:
            own = f"job-{maker.trials[0]}" if len(maker.trials) == 1 else "job-*"
            yield result, folder.resolve() / own
        else:
            yield result, folder.resolve().joinpath(*node_paths.split_result(result)[1])


def _judge(
    task: Task, maker: Maker, result: str, arrival: Path, place: str, source: Path
) -> Overlap | None:
    if not filesystem.overlap(str(arrival), str(source)):
        return None
    # A project's folder is sent for its code, and results often arrive in it too.
    is_project = place == node_paths.WORKDIR or Path.cwd().is_relative_to(source)
    if is_project and source in arrival.parents and place in node_paths.local_sources(task):
        pattern = arrival.relative_to(source).as_posix()
        if not _reads(task, node_paths.full(posixpath.join(place, pattern)), place):
            warning = f"The job is not sent {arrival}, where the results of {maker.title} arrive."
            return Overlap(place, pattern, warning)
    raise UsageError(
        f"The job would run on the old copy of {arrival}, which the results of {maker.title} "
        "fill: its local files are copied now, before those arrive.",
        "Make both tasks of one pipeline, or pass the files through a bucket: `results: "
        f"{{{result}: s3://BUCKET/run}}` there, and `file_mounts: {{/input: s3://BUCKET/run}}` "
        "here. Or launch it after `sky-ext jobs wait`.",
    )


def _reads(task: Task, there: str, top: str) -> bool:
    """Return whether a task names this place on its node, and has no result or bucket there."""
    own = [*node_paths.outputs(task), *(each.path for each in task.buckets), *task.volumes]
    if any(node_paths.is_inside(there, each) for each in own):
        return False
    return names(task, there, top)


def names(task: Task, there: str, top: str) -> bool:
    """Return whether a task's scripts or variables name this place, or its folders below `top`."""
    commands = "\n".join([task.setup or "", task.run or "", *task.envs.values()])
    for text in (commands, *node_paths.named_scripts(commands, task).values()):
        for word in node_paths.words(text):
            # In a program, a bare word is a variable rather than a path.
            is_quoted = word.string[word.start() - 1 : word.start()] in ("'", '"')
            if not (word[0].strip("*?./") and (text is commands or "/" in word[0] or is_quoted)):
                continue
            path = node_paths.full(word[0])
            if node_paths.overlap(path, there) and not node_paths.is_inside(top, path):
                return True
    return False
