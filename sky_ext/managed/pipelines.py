"""Works out, when a pipeline is submitted, how its results meet the later tasks' local files.

Those files are copied at submission, so they may hold old copies of the results. Such copies are
left out, and stage_results.py later puts the new ones in their places.
"""

from __future__ import annotations

import itertools
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sky_ext.agent import filesystem
from sky_ext.cluster import buckets, handover
from sky_ext.errors import UsageError
from sky_ext.managed import bucket_inputs
from sky_ext.names import first_few
from sky_ext.remote.download_index import DownloadIndex
from sky_ext.remote.download_target import covers
from sky_ext.task import node_paths
from sky_ext.task.node_paths import WORKDIR
from sky_ext.task.spec import Arrival, Bucket, GitSource
from sky_ext.task.task import Task

_MOST_NAMED = 3


def link(tasks: Sequence[Task]) -> tuple[tuple[Task, ...], list[str]]:
    """Return the tasks with their `arrivals`, and warnings. Raise if one cannot get a result."""
    linked, warnings = list(tasks[:1]), []
    for stage, given in enumerate(tasks[1:], 1):
        task = _continuing(linked, given)
        for earlier, result in _results(tasks[:stage]):
            _check_mounts(tasks, earlier, result, stage)
        task = replace(task, arrivals=tuple(_arrivals([*linked, task])))
        linked.append(replace(task, notices=(*task.notices, *_notices([*linked, task]))))
        if old := dict.fromkeys(itertools.islice(_old_copies(linked, task), 4 * _MOST_NAMED)):
            names = first_few([_shown(each) for each in old][:_MOST_NAMED])
            more = " or the like" if len(old) > _MOST_NAMED else ""
            warnings.append(
                f"{_name(tasks, stage)} is not sent {names}{more}, "
                "since earlier tasks' results go there."
            )
    return tuple(linked), warnings


def leave_out_old_results(tasks: Sequence[Task], snapshots: Sequence[Task | None]) -> None:
    """Remove old copies of earlier tasks' results from the snapshots that are given."""
    for stage, snapshot in enumerate(snapshots):
        for path in list(_old_copies(tasks[: stage + 1], snapshot)) if stage and snapshot else ():
            path.unlink(missing_ok=True)  # Folders stay, for a task that writes in them.


def stale_on_node(tasks: Sequence[Task]) -> list[str]:
    """Return the paths and patterns of the old copies that the last task's snapshot cannot omit.

    They come with a workdir from git, or as a mount of a single file.
    """
    task = tasks[-1]
    stale = [e.place for e in task.arrivals if (s := _mounts(task).get(e.place)) and s.is_file()]
    others = [*task.file_mounts, *task.volumes, *(each.path for each in task.buckets)]
    for own in _in_workdir(tasks) if isinstance(task.workdir, GitSource) else ():
        is_shared = own.is_project and not _is_named(own.result)
        if not (is_shared or any(node_paths.overlap(own.result, each) for each in others)):
            stale.append(own.result)
    return stale


def _results(tasks: Sequence[Task]) -> Iterator[tuple[int, str]]:
    return ((stage, result) for stage, task in enumerate(tasks) for result in task.results)


def _continuing(earlier: Sequence[Task], task: Task) -> Task:
    """Return the task with the earlier results that its own would displace, as its own too.

    What arrives is then whole by itself, whatever other jobs and reruns do to the destination.
    """
    made = [(result, _place(to), to) for each in earlier for result, to in each.results.items()]
    own = {result: _place(to) for result, to in task.results.items()}
    met = {
        (result, place)
        for other, place, _ in made
        for result in own
        if filesystem.is_inside(place, own[result])
        and filesystem.overlap(
            f"{place}/{node_paths.top_of_result(other)}",
            f"{own[result]}/{node_paths.top_of_result(result)}",
        )
    }
    shared = {place for result, place in met if place == own[result]}
    carried = {result: to for result, place, to in made if place in shared and result not in own}
    results = {**task.results, **carried}  # Of two with the same names, the first keeps them.
    continued = {result for result, _ in met}
    continued.update(result for result, to in results.items() if _place(to) in shared)
    return replace(task, results=results, continued=tuple(sorted(continued))) if met else task


def _place(to: Path | Bucket) -> str:
    """Return a path that tells a destination from others, and lies in those that hold it."""
    if isinstance(to, Path):
        return str(to.resolve())
    return f"{to.store}:{to.account or ''}/{buckets.location(to)}"


def _name(tasks: Sequence[Task], stage: int) -> str:
    return tasks[stage].name or f"task {stage + 1}"


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _notices(tasks: Sequence[Task]) -> Iterator[str]:
    """Say, for the plan, which results the last task is sent."""
    for stage, maker in enumerate(tasks[:-1]):
        if sent := [each for each in maker.results if handover.receives(tasks[-1], maker, each)]:
            yield (
                f"{_name(tasks, len(tasks) - 1)} gets {first_few(sent)} from "
                f"{_name(tasks, stage)}, by way of the controller's disk."
            )
    task = tasks[-1]
    for mount in (each for each in task.buckets if each.mode != "COPY"):
        sent_there = (pair for maker in tasks[:-1] for pair in maker.results.items())
        if any(
            isinstance(to, Bucket) and bucket_inputs.is_read(mount, task, to, result)
            for result, to in sent_there
        ):
            yield (
                f"{_name(tasks, len(tasks) - 1)} reads earlier results at {mount.path}, so that "
                "mount is a copy, and must fit on the disk."
            )


def _check_mounts(tasks: Sequence[Task], earlier: int, result: str, stage: int) -> None:
    """Raise if a bucket or volume of this task would show something else in place of a result."""
    maker, task, to = tasks[earlier], tasks[stage], tasks[earlier].results[result]
    first, second = _name(tasks, earlier), _name(tasks, stage)
    for source in (path for each in task.buckets for path in each.uploads):
        if isinstance(to, Path) and _meet(to.resolve(), source.resolve(), result):
            raise UsageError(
                f"{second} would run on the old copy of {source}, which the results of {first} "
                "fill: a bucket's `source` is copied when the pipeline is submitted.",
                f"Remove that mount, since {second} finds {result} where {first} wrote it. Or "
                "mount the folder without a bucket.",
            )
    for place in node_paths.shared_mounts(task):
        ours, theirs = _storage(task, place), _storage(maker, place)
        is_its_bucket = isinstance(to, Bucket) and ours[:3] == (to.store, to.account, to.name)
        if node_paths.is_inside(result, place) and not (ours == theirs or is_its_bucket):
            raise UsageError(
                f"{second} has a bucket or volume at {place}, where the result {result} of "
                f"{first} belongs.",
                f"Give {first} the same mount, or mount it elsewhere.",
            )


def _storage(task: Task, place: str) -> tuple[object, ...]:
    """Return what tells the bucket or volume that the task writes to at this place from others."""
    for each in task.buckets:
        if each.mode != "COPY" and node_paths.full(each.path) == node_paths.full(place):
            return each.store, each.account, each.name, each.prefix.strip("/")
    return tuple(
        v for at, v in task.volumes.items() if node_paths.full(at) == node_paths.full(place)
    )


def _meet(folder: Path, source: Path, result: str) -> bool:
    """Tell whether a result that arrives in this folder may add to a local source."""
    if folder.is_relative_to(source):
        return True
    pattern = "/".join(node_paths.split_result(result)[1]) or "**"
    return source.is_relative_to(folder) and filesystem.overlap(
        source.relative_to(folder).as_posix(), pattern
    )


def _mounts(task: Task) -> dict[str, Path]:
    """Return the task's local sources by their own paths on the node."""
    return {
        place + source.name if place.endswith("/") and source.is_file() else place: source
        for place, source in node_paths.local_sources(task).items()
    }


def _arrivals(tasks: Sequence[Task]) -> Iterator[Arrival]:
    """Yield the places where the last task mounts a local folder that earlier results fill."""
    projects = [Path.cwd(), *(t.workdir.resolve() for t in tasks if isinstance(t.workdir, Path))]
    for stage, result in _results(tasks[:-1]):
        if not (to := tasks[stage].local_results.get(result)):
            continue
        is_project = any(each.is_relative_to(to.resolve()) for each in projects)
        for place, given in _mounts(tasks[-1]).items():
            # The mount may name a link among the results, which is to lead to the new files.
            folder, source = to, Path(os.path.abspath(given))
            if not source.is_relative_to(folder):
                folder, source = to.resolve(), given.resolve()
            if folder.is_relative_to(source):
                there = posixpath.normpath(f"{place}/{folder.relative_to(source)}")
                yield Arrival(stage, result, ".", there, is_project)
            elif _meet(folder, source, result):
                yield Arrival(stage, result, str(source.relative_to(folder)), place, is_project)


def _in_workdir(tasks: Sequence[Task]) -> Iterator[Arrival]:
    """Yield the places in the last task's workdir where earlier tasks write their results."""
    for stage, result in _results(tasks[:-1]):
        if node_paths.full(result) == WORKDIR:
            yield Arrival(stage, ".", ".", WORKDIR, True)
        elif node_paths.is_inside(result, WORKDIR):
            place = node_paths.full(node_paths.split_result(result)[0])
            yield Arrival(stage, result, ".", place, place == WORKDIR)


def _is_named(result: str) -> bool:
    """Tell whether a result is one file or folder with a name, or a pattern inside of one."""
    return any(not filesystem.is_pattern(each) for each in node_paths.split_result(result)[1][:1])


def _old_copies(tasks: Sequence[Task], copy: Task) -> Iterator[Path]:
    """Yield the files of `copy`, the last task or its snapshot, that are where results go.

    Among a project's own files, a pattern spares those that a command names, such as `config.json`,
    and `.` spares all. Neither spares what has arrived here as such a result.
    """
    originals = _mounts(tasks[-1])
    for arrival in (*_in_workdir(tasks), *tasks[-1].arrivals):
        pattern, there = node_paths.split_result(arrival.result)[1], node_paths.full(arrival.place)
        is_shared = arrival.is_project and not _is_named(arrival.result)
        fetched = _fetched(tasks[arrival.stage], arrival.result) if is_shared else set()
        named = _named(tasks) if is_shared and pattern else set()
        for place, source in _mounts(copy).items():
            is_own = arrival in tasks[-1].arrivals or place == WORKDIR
            if not (is_own and node_paths.is_inside(there, place)):
                continue
            below = posixpath.relpath(there, node_paths.full(place))
            was = originals.get(place, source).resolve() / below
            for name in _matches(source.resolve(), below, arrival):
                is_spared = is_shared and (not pattern or f"{there}/{name}" in named)
                if not is_spared or str(was / name) in fetched:
                    yield source / below / name


def _matches(source: Path, below: str, arrival: Arrival) -> Iterator[str]:
    """Yield the files and links in this folder of a source that the result's path covers."""
    root, pattern = source / below, node_paths.split_result(arrival.result)[1]
    if root.resolve() != root:  # A link is sent as it is, and what it leads to is not ours.
        return
    for parent, folders, files in os.walk(root):
        links = [each for each in folders if os.path.islink(f"{parent}/{each}")]
        prefix = posixpath.normpath(f"{arrival.inside}/{os.path.relpath(parent, root)}")
        inside = {n: posixpath.normpath(f"{prefix}/{n}") for n in (*files, *folders)}
        wanted = "/".join(pattern) or "**"
        folders[:] = [n for n in folders if n != ".git" and filesystem.overlap(inside[n], wanted)]
        for name in (*files, *links):
            if covers(pattern, inside[name]):
                yield os.path.relpath(f"{parent}/{name}", root)


def _fetched(maker: Task, result: str) -> set[str]:
    """Return the files that an earlier job has brought here as this result."""
    if not (folder := maker.local_results.get(result)):
        return set()
    with closing(DownloadIndex(create=False)) as index:
        return set(filter(index.is_ours, index.claimed_as(os.path.realpath(folder), [result])))


def _named(tasks: Sequence[Task]) -> set[str]:
    """Return the paths in the tasks' scripts and variables, and in the files that those name."""
    texts = []
    for task in tasks:
        own = "\n".join([task.setup or "", task.run or "", *task.envs.values()])
        texts += [own, *node_paths.named_scripts(own, task).values()]
    return {node_paths.full(word[0]) for text in texts for word in node_paths.words(text)}
