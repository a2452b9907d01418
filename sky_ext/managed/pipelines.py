"""Checks that no task of a pipeline runs on an old copy of an earlier task's results."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sky_ext.agent import filesystem
from sky_ext.agent.sync.downloads import split_pattern
from sky_ext.errors import UsageError
from sky_ext.task import node_paths
from sky_ext.task.task import Task

_BEFORE_OUTPUT = re.compile(r"(>|\b(mkdir|tee|touch|echo)( +-\w+)*|--(out|save)[\w-]*=?)[ \"']*$")


class _Overlap(NamedTuple):
    """A folder that a task is sent, and in which an earlier task's result arrives."""

    stage: int
    place: str  # This is the folder's path on the node.
    result: str  # This is the result's path or pattern in the folder.
    is_left_out: bool
    warning: str


def check_pipeline(tasks: Sequence[Task]) -> list[str]:
    """Refuse a task that counts on an earlier one's local results, and return warnings."""
    return [each.warning for each in _overlaps(tasks)]


def leave_out_old_results(tasks: Sequence[Task], snapshots: Sequence[Task]) -> None:
    """Remove old copies of earlier tasks' results from the snapshots.

    A task that reads them unseen by `check_pipeline` then fails, and does not succeed on old files.
    """
    for each in _overlaps(tasks):
        root = node_paths.local_sources(snapshots[each.stage])[each.place].resolve()
        old = root / each.result
        if not (each.is_left_out and old.parent.resolve().is_relative_to(root)):
            continue
        is_folder = old.is_dir() and not old.is_symlink()
        for path in list(old.rglob("*")) if is_folder else [old]:
            if path.is_symlink() or path.is_file():  # Folders stay, for a task that writes in them.
                path.unlink()


def _overlaps(tasks: Sequence[Task]) -> Iterator[_Overlap]:
    """Yield each place where a task is sent a folder in which an earlier result arrives."""
    for stage, task in enumerate(tasks):
        uploads = [(each.path, path) for each in task.buckets for path in each.uploads]
        for place, source in [*node_paths.local_sources(task).items(), *uploads]:
            for earlier in range(stage):
                for result in tasks[earlier].local_results:
                    if found := _judge(tasks, earlier, result, stage, place, source.resolve()):
                        yield found


def _judge(
    tasks: Sequence[Task], earlier: int, result: str, stage: int, place: str, source: Path
) -> _Overlap | None:
    """Return the overlap of one result and one folder, if any. Raise if the task may read it."""
    maker, task = tasks[earlier], tasks[stage]
    folder, name = maker.local_results[result].resolve(), _arrives_as(result)
    if not node_paths.overlap(str(arrival := folder / name), str(source)):
        return None
    first, second = (tasks[n].name or f"task {n}" for n in (earlier, stage))
    refusal = UsageError(
        f"{second} would run on the old copy of {arrival}, which the results of {first} fill: "
        "local files are copied when the pipeline is submitted.",
        f"Pass them through a bucket: give {first} `results: {{{result}: s3://BUCKET/run}}`, and "
        f"{second} `file_mounts: {{/input: s3://BUCKET/run}}`. If it does not read them, send "
        "them to a folder that it is not given.",
    )
    # The project's folder is sent for its code, and results often arrive in it too.
    is_project = Path.cwd().is_relative_to(source) or (
        isinstance(maker.workdir, Path) and maker.workdir.resolve() == source
    )
    is_sent = place in node_paths.local_sources(task)
    if not (is_project and is_sent and folder.is_relative_to(source)):
        raise refusal
    inside = arrival.relative_to(source).as_posix()
    there = node_paths.full(f"{place}/{inside}")
    has_bucket = any(node_paths.is_inside(there, each.path) for each in task.buckets)
    if not has_bucket and _reads(task, there, maker, result):
        raise refusal
    is_exact = name != "." and not filesystem.is_pattern(name)
    warning = (
        f"{second} {'is not sent' if is_exact else 'gets only the present copy of'} {arrival}, "
        f"where the results of {first} arrive. Tasks pass files through a bucket or volume."
    )
    return _Overlap(stage, place, inside, is_exact, warning)


def _reads(task: Task, there: str, maker: Task, result: str) -> bool:
    """Return whether `task` names, as an input, a file of the `result` that arrives `there`."""
    read = {path for path in _named(task, inputs_only=True) if _covers(there, path)}
    made = {path for path in _named(maker, inputs_only=False) if _covers(result, path)}
    is_own = any(node_paths.overlap(path, there) for path in task.results)
    if filesystem.is_pattern(there) or there == node_paths.WORKDIR:  # The project's files match.
        inputs = set(_named(maker, inputs_only=True))
        read, made = read - inputs, made - inputs
    if is_own or there == node_paths.WORKDIR:  # What only this task names may be its own.
        names = {posixpath.basename(path) for path in made}
        read = {path for path in read - {there} if posixpath.basename(path) in names}
    return bool(read)


def _arrives_as(result: str) -> str:
    """Return the path or pattern of a result's files in their destination."""
    return "/".join(split_pattern(result)[1]) or posixpath.basename(result)


def _covers(pattern: str, path: str) -> bool:
    """Return whether the path is a match of the pattern, or lies inside one."""
    depth = node_paths.full(pattern).replace("/**", "").count("/")
    is_match = node_paths.overlap(pattern, path) and path.count("/") >= depth
    return is_match and ("**" not in pattern or Path(path).match(posixpath.basename(pattern)))


def _named(task: Task, inputs_only: bool) -> Iterator[str]:
    """Yield the paths in a task's scripts and variables, and in the files that those name."""
    own = "\n".join([task.setup or "", task.run or "", *task.envs.values()])
    for text in (own, *node_paths.named_scripts(own, task).values()):
        for word in node_paths.words(text):
            before = word.string[max(0, word.start() - 40) : word.start()]
            # In a program, a bare word is a variable rather than a path.
            is_path = text is own or "/" in word[0] or before.endswith(("'", '"'))
            is_output = inputs_only and _BEFORE_OUTPUT.search(before)
            if is_path and word[0].strip("*?./") and not is_output:
                yield node_paths.full(word[0])
