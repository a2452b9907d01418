"""A file or a mapping, with overrides, becomes a Task's fields, or an error with every problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sky_ext.task import (
    candidates,
    env_rules,
    keys,
    managed,
    mounts,
    race,
    resources,
    results,
    service,
    tree,
)
from sky_ext.task.forms import Fields, Form, suggest
from sky_ext.task.problems import Report
from sky_ext.task.tree import Node
from sky_ext.task.variables import Variables

_OVERRIDES: dict[str, Form] = {
    **{name: key.form for name, key in resources.KEYS.items() if name != "volumes"},
    **{
        name: keys.KEYS[name].form
        for name in ("name", "num_nodes", "workdir", "setup", "run", "envs", "secrets", "config")
    },
    "results": results.RESULTS,
    "notify": results.NOTIFY,
    **{name: key.form for name, key in race.KEYS.items()},
    "git_url": mounts.GIT_URL,
    "git_ref": mounts.GIT_REF,
}
# As with `sky`, the word "none" takes the file's value away.
_CLEARABLE = (
    *("gpus", "accelerators", "cpus", "memory", "instance_type", "image_id", "disk_tier"),
    *("ports", "min_cuda", "max_hourly_cost", *resources.PLACE),
)

_MOST_TASKS = 50

Contents = dict[str, Any]  # for `Task(**contents)`. Task imports this module, not the reverse.
Label = Callable[[str], str]  # what messages call an override
Review = Callable[[Fields, Report], None]


def of_file(path: Path, overrides: Mapping[str, Any], label: Label = str) -> Contents:
    report = Report(str(path))
    _, (document, *others) = _documents(path, report)
    if others:
        report.fatal(
            others[0].line,
            "A second YAML document makes a pipeline.",
            "Run it with `sky-ext jobs launch`, or put each task in a file of its own.",
        )
    contents = _read(document, _flags(overrides, label, report), report)
    return {**contents, "sources": (path.absolute(),)}


def of_pipeline(
    path: Path, overrides: Mapping[str, Any], label: Label = str
) -> tuple[str | None, list[Contents]]:
    """Its name, and its tasks. The overrides reach every one."""
    report = Report(str(path))
    name, documents = _documents(path, report)
    flags = _flags(overrides, label, report)
    if documents[1:]:
        name = flags.pop("name", name)
    tasks = [_read(document, flags, report) for document in documents]
    return name, [{**contents, "sources": (path.absolute(),)} for contents in tasks]


def of_mapping(
    mapping: Mapping[str, Any], overrides: Mapping[str, Any], label: Label = str
) -> Contents:
    report = Report()
    return _read(tree.from_python(mapping, report), _flags(overrides, label, report), report)


def check_file(path: Path, review: Review) -> tuple[str, ...]:
    """Judge a file without its local paths or its variables' values; return the notices.

    `review` adds what only the layers above know, such as which clouds are installed.
    """
    report = Report(str(path))
    for document in _documents(path, report)[1]:
        _read(document, Fields(), report, review)
    return report.notices


def _documents(path: Path, report: Report) -> tuple[str | None, list[Node]]:
    """A pipeline's name, if it has one, and the tasks."""
    from sky_ext.task import yaml_file  # a plain command has no use for YAML

    documents = yaml_file.documents(path, report)
    if not documents:
        report.fatal(0, f"{path} holds no task.", "Add a key such as `run` or `resources`.")
    for each in documents:
        if isinstance(each.value, str) and ":\xa0" in each.value:
            report.fatal(
                each.line, "A non-breaking space follows the colon.", "Type a plain space."
            )
    first, *others = documents
    execution = first.value.get("execution") if isinstance(first.value, dict) else None
    if execution and execution.value == "parallel":
        report.fatal(
            execution.line,
            "A job group is not supported: its tasks would have to start, find each other and be "
            "recovered together, across clouds that share no network.",
            "Launch each task as a job of its own, or use one task with num_nodes.",
        )
    if len(others) > _MOST_TASKS:
        cause = f"The pipeline is past the limit of {_MOST_TASKS} tasks."
        report.fatal(others[-1].line, cause, "Split it, or use `jobs launch --sweep`.")
    if not (others and isinstance(first.value, dict) and _is_header(first)):
        return None, documents
    if not others[1:]:
        return None, [_named_by(first, others[0], report)]
    return keys.KEYS["name"].form.read(first.value["name"], "name", report), others


def _is_header(document: Node) -> bool:
    """SkyPilot's pipelines start with one, and may have a single task."""
    given = document.value if isinstance(document.value, dict) else {}
    serial = "execution" not in given or given["execution"].value == "serial"
    return serial and given.keys() - {"execution"} == {"name"}


def _named_by(header: Node, task: Node, report: Report) -> Node:
    if not (isinstance(header.value, dict) and isinstance(task.value, dict)):
        return task
    name, own = header.value["name"], task.value.get("name", Node(None))
    if own.value is None:
        return Node({**task.value, "name": name}, task.line)
    if own.value != name.value:
        report.notice(name.line, f"This name is ignored. The task has its own, on line {own.line}.")
    return task


def _flags(overrides: Mapping[str, Any], label: Label, report: Report) -> Fields:
    flags = Fields()
    for name, value in overrides.items():
        if name not in _OVERRIDES:
            fix = suggest(name, _OVERRIDES, "Put it in the task itself.")
            report.problem(0, f"{name!r} is not an override.", fix)
        elif name in _CLEARABLE and _says_none(value):
            flags[name] = None
        elif value is not None:
            flags.nodes[name] = node = tree.from_python(value, report)
            if (item := _OVERRIDES[name].read(node, label(name), report)) is not None:
                flags[name] = item
    return flags


def _says_none(value: object) -> bool:
    word = value[0] if isinstance(value, tuple) and len(value) == 1 else value  # as --ports gives
    return isinstance(word, str) and word.lower() == "none"


def _read(root: Node, flags: Fields, report: Report, review: Review | None = None) -> Contents:
    offline = review is not None
    fields, variables = _fields(root, flags, report, offline)
    placed = mounts.Mounts(variables, report, offline)
    workdir = placed.workdir(fields, flags)
    placed.add_file_mounts(fields.get("file_mounts", Fields()))
    placed.add_volumes(fields.get("volumes", Fields()))
    found, ordered, limits = candidates.build(fields.get("resources", Fields()), flags, report)
    if login := variables.registry_login():
        found = tuple(candidates.from_registry(candidate, login) for candidate in found)
    served = service.build(fields.get("service"), found, report)
    wanted = results.build(fields.get("results", Fields()), variables, report, offline)
    wanted.update(results.build(flags.get("results", Fields()), variables, report, offline))
    recovery = managed.recovery(fields.get("resources", Fields()), flags, report)
    pool = managed.pool(fields.get("pool"), report)
    if review:
        review(fields, report)
    else:
        variables.require_values()
    variables.mention_exposed()
    env_rules.review(variables.known(secret=False), fields, flags, report)
    report.raise_problems()
    given = {**fields, **flags}
    return {
        "name": given.get("name"),
        "run": _script(given.get("run")),
        "setup": _script(given.get("setup")),
        "num_nodes": given.get("num_nodes"),
        "workdir": workdir,
        "envs": variables.known(secret=False),
        "secrets": variables.known(secret=True),
        "file_mounts": placed.files,
        "buckets": tuple(placed.buckets),
        "volumes": placed.volumes,
        "candidates": found,
        "ordered": ordered,
        "limits": limits,
        "race": given.get("race"),
        "race_after": given.get("race_after"),
        "service": served,
        "registry_login": login,
        "cloud_settings": _cloud_settings(fields, flags),
        "results": wanted,
        "drives": results.drives(wanted),
        "notify": given.get("notify"),
        "recovery": recovery,
        "pool": pool,
        "notices": report.notices,
    }


def _fields(root: Node, flags: Fields, report: Report, offline: bool) -> tuple[Fields, Variables]:
    """Read the variables first, so that they are filled in before the mounts are judged."""
    if not isinstance(root.value, dict):
        fix = "A task is lines of `key: value`, such as `run: python train.py`."
        report.fatal(root.line, "This is not a task: its top level is not a mapping.", fix)
    first = {key: node for key, node in root.value.items() if key not in keys.FILLED}
    fields: Fields = keys.FORM.read(Node(first, root.line), "", report)
    variables = Variables(report, offline)
    for source in (fields, flags):
        for key in ("envs", "secrets", "managed_secrets"):
            variables.add(source.get(key), source.line_of(key), secret=key != "envs")
    rest = {key: variables.fill(root.value[key]) for key in keys.FILLED if key in root.value}
    filled = keys.FORM.read(Node(rest, root.line), "", report)
    fields.update(filled)
    fields.nodes.update(filled.nodes)
    return fields, variables


def _script(text: str | None) -> str | None:
    return text.replace("\r\n", "\n") if text and text.strip() else None


def _cloud_settings(*sources: Fields) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {}
    for source in sources:
        for cloud, section in source.get("config", {}).items():
            settings.setdefault(cloud.lower(), {}).update(section)
    return settings
