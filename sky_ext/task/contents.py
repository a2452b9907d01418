"""A file or a mapping, with overrides, becomes a Task's fields, or an error with every problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sky_ext.task import candidates, keys, mounts, race, resources, results, service, tree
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

Contents = dict[str, Any]  # for `Task(**contents)`. Task imports this module, not the reverse.
Label = Callable[[str], str]  # what messages call an override
Review = Callable[[Fields, Report], None]


def of_file(path: Path, overrides: Mapping[str, Any], label: Label = str) -> Contents:
    report = Report(str(path))
    contents = _read(_document(path, report), _flags(overrides, label, report), report)
    return {**contents, "sources": (path.absolute(),)}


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
    _read(_document(path, report), Fields(), report, review)
    return report.notices


def _document(path: Path, report: Report) -> Node:
    from sky_ext.task import yaml_file  # a plain command has no use for YAML

    documents = yaml_file.documents(path, report)
    if not documents:
        report.fatal(0, f"{path} holds no task.", "Add a key such as `run` or `resources`.")
    for each in documents:
        if isinstance(each.value, str) and ":\xa0" in each.value:
            report.fatal(
                each.line, "A non-breaking space follows the colon.", "Type a plain space."
            )
    if len(documents) > 1 and _is_header(documents[0]):
        header, task, *others = documents
        documents = [_named_by(header, task, report), *others]
    if len(documents) > 1:
        report.fatal(
            documents[1].line,
            "A second YAML document makes a pipeline, which is not supported.",
            "Put each task in a file of its own, and launch or exec them in turn.",
        )
    return documents[0]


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
    if review:
        review(fields, report)
    else:
        variables.require_values()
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
        "notify": given.get("notify"),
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
