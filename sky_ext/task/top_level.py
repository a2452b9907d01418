"""Reads a whole task: its top-level keys, the overrides over them, and a pipeline's documents.

The result is the fields of a `Task`, or one error that lists every problem.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sky_ext import names
from sky_ext.task import documents, mounts, parsing, policies, resources, service, values, variables
from sky_ext.task.documents import Documents
from sky_ext.task.forms import (
    Fields,
    Form,
    Key,
    Schema,
    Section,
    Settings,
    ignored,
    plain,
    refused,
    suggest,
)
from sky_ext.task.parsing import Node, ProblemReport
from sky_ext.task.policies import NO_HOOKS
from sky_ext.task.variables import Variables, review_envs, used_in

# `$VAR` is replaced in the values of these keys.
_FILLED_KEYS = (
    *("workdir", "file_mounts", "volumes", "results", "checkpoints", "metrics"),
    *("notify", "service"),
)
_NO_ESTIMATES = "Data transfer is not part of the price."
_NO_KWARGS = "Use image_id, disk_size, ports, envs and setup in its place."
# A kubeconfig can name any program for kubectl to run on this computer.
_NO_KUBECONFIG = "Set KUBECONFIG, or kubernetes.kubeconfig in config.yaml."
_CONFIG = Section(
    {
        "hooks": refused(NO_HOOKS),
        "vast": Key(Settings({"create_instance_kwargs": refused(_NO_KWARGS)}), "Vast's settings."),
        "k8s": Key(
            Settings(dict.fromkeys(("kubeconfig", "pinned"), refused(_NO_KUBECONFIG))),
            "The settings for Kubernetes.",
        ),
        "docker": ignored("Containers start with all GPUs and with no further options."),
        "nvidia_gpus": ignored("The GPUs' settings, such as ECC, stay as the cloud set them."),
    },
    others=Settings(),
    canonical=names.cloud,
)

TASK_KEYS = {
    "name": Key(values.WORD, "The job's name, and the cluster's unless -c gives one."),
    "resources": Key(resources.RESOURCES, "What each node needs."),
    "num_nodes": Key(values.NODES, "The number of nodes, with the head."),
    **policies.RACE_KEYS,
    "workdir": Key(mounts.WORKDIR, "A local folder, or {url, ref}. It lands in ~/sky_workdir."),
    "setup": Key(values.TEXT, "A bash script that prepares each node."),
    "run": Key(values.TEXT, "A bash script that runs on each node."),
    "envs": Key(variables.ENVS, "Variables for setup and run. A null needs --env."),
    "secrets": Key(variables.SECRETS, "Variables that are never stored. A null needs --secret."),
    "managed_secrets": Key(variables.MANAGED_SECRETS, "Names of secrets; each needs --secret."),
    "file_mounts": Key(mounts.FILE_MOUNTS, "By path on the node: a local path or a bucket."),
    "volumes": Key(mounts.VOLUMES, "By path on the node: a volume's name."),
    "results": Key(mounts.RESULTS, "By path on the head: the folder or bucket to bring it to."),
    "checkpoints": Key(mounts.CHECKPOINTS, "A folder that each new attempt of a job gets back."),
    "metrics": Key(mounts.METRICS, "A JSON, JSON Lines or CSV file for `jobs queue` to show."),
    "notify": Key(mounts.NOTIFY, "A webhook that is told when the job ends or a limit fires."),
    "service": Key(service.SERVICE, "For `serve up`: the probe, the replicas and access."),
    "config": Key(_CONFIG, "A section per cloud, over the one in config.yaml."),
    "pool": Key(policies.POOL, "For `jobs pool apply`: how many workers."),
    "job": Key(policies.JOB, "For `jobs launch`: how long to wait for a machine."),
    "event_callback": refused("Use `notify`, which posts to a webhook when the job ends."),
    "api_server_access": ignored("There is no API server."),
    "inputs": ignored(_NO_ESTIMATES),
    "outputs": ignored(_NO_ESTIMATES),
    "file_mounts_mapping": refused("Use `file_mounts`."),
    "volume_mounts": refused("Use `volumes`."),
    "_metadata": ignored(resources.INTERNAL),
}

TASK = Section(
    TASK_KEYS,
    misplaced={
        **dict.fromkeys(resources.RESOURCES.keys, "It belongs under `resources`: indent it there."),
        **dict.fromkeys(("command", "commands", "script"), "Did you mean 'run'?"),
        "environment": "Did you mean 'envs'?",
        "hooks": NO_HOOKS,
        "execution": "Only a pipeline's header has it, as `execution: serial` with no `run`.",
        policies.SCHEDULING_TIMEOUT: "It belongs under `job`: indent it there.",
    },
)


def json_schema() -> Schema:
    """Return the JSON Schema of task files."""
    draft = "http://json-schema.org/draft-07/schema#"
    return {"$schema": draft, "title": "A sky-ext task", **TASK.schema()}


_OVERRIDES: dict[str, Form] = {
    **{name: key.form for name, key in resources.RESOURCE_KEYS.items() if name != "volumes"},
    **{
        name: TASK_KEYS[name].form
        for name in ("name", "num_nodes", "workdir", "setup", "run", "envs", "secrets", "config")
    },
    "results": mounts.RESULTS,
    "notify": mounts.NOTIFY,
    **{name: key.form for name, key in policies.RACE_KEYS.items()},
    "git_url": mounts.GIT_URL,
    "git_ref": mounts.GIT_REF,
}
# As with `sky`, the word "none" takes the file's value away.
_CLEARABLE = (
    *("gpus", "accelerators", "cpus", "memory", "instance_type", "image_id", "disk_tier"),
    *("ports", "min_cuda", "max_hourly_cost", *resources.PLACE),
)

TaskFields = dict[str, Any]  # These are the arguments of `Task`, which imports this module.
Label = Callable[[str], str]  # It gives what messages call an override.
Review = Callable[[Fields, ProblemReport], None]


def fields_of_file(path: Path, overrides: Mapping[str, Any], label: Label = str) -> TaskFields:
    """Read a file that holds one task."""
    report = ProblemReport(str(path))
    found = documents.read(path, report)
    if found.is_pipeline:
        report.fatal(
            found.tasks[1].line,
            "A second YAML document makes a pipeline.",
            "Run it with `sky-ext jobs launch`, or put each task in a file of its own.",
        )
    _, (contents,) = _read_documents(found, read_overrides(overrides, label, report), report)
    return {**contents, "sources": (path.absolute(),)}


def fields_of_pipeline(
    path: Path, overrides: Mapping[str, Any], label: Label = str
) -> tuple[str | None, list[TaskFields]]:
    """Return a pipeline's name and its tasks. The overrides apply to every task."""
    report = ProblemReport(str(path))
    found = documents.read(path, report)
    flags = read_overrides(overrides, label, report)
    renamed = flags.pop("name", None) if found.is_pipeline else None
    name, tasks = _read_documents(found, flags, report)
    return renamed or name, [{**contents, "sources": (path.absolute(),)} for contents in tasks]


def fields_of_mapping(
    mapping: Mapping[str, Any], overrides: Mapping[str, Any], label: Label = str
) -> TaskFields:
    report = ProblemReport()
    root, flags = parsing.from_python(mapping, report), read_overrides(overrides, label, report)
    contents = _read_task(root, Fields(), flags, report)
    report.raise_problems()
    return contents


def check_file(path: Path, review: Review) -> tuple[str, ...]:
    """Judge a file without its local paths or its variables' values; return the notices.

    `review` adds what only the layers above know, such as which clouds are installed.
    """
    report = ProblemReport(str(path))
    _read_documents(documents.read(path, report), Fields(), report, review)
    return report.notices


def outline_of_pipeline(path: Path) -> tuple[str | None, list[TaskFields]]:
    """Return what is known offline of a pipeline's name and tasks. Any other file has no tasks."""
    report = ProblemReport(str(path))
    if not (found := documents.read(path, report)).is_pipeline:
        return None, []
    name, tasks = _read_documents(found, Fields(), report, review=lambda *_: None)
    for root, contents in zip(found.tasks, tasks, strict=True):
        # A mount whose variables have no value yet may cover any part of the workdir.
        if "$" in str(plain(root).get("file_mounts")):
            contents["workdir"] = None
    return name, tasks


def _read_documents(
    found: Documents, flags: Fields, report: ProblemReport, review: Review | None = None
) -> tuple[str | None, list[TaskFields]]:
    """Return a file's pipeline name and its tasks, or raise the problems of all its documents."""
    name = TASK_KEYS["name"].form.read(found.name, "name", report)
    shared = _read_unfilled(found.shared, report)
    tasks = [_read_task(root, shared, flags, report, review) for root in found.tasks]
    for index, contents in enumerate(tasks if found.is_pipeline else ()):
        line, subject = found.tasks[index].line, found.describe(index)
        if contents["pool"]:
            fix = "Put it in a file of its own, for `sky-ext jobs pool apply`."
            report.problem(line, f"{subject} describes a pool, which no pipeline can hold.", fix)
        elif not (contents["run"] or contents["setup"]):
            fix = "Give it `run`. Keys that all tasks share belong in the first document."
            report.problem(line, f"{subject} has nothing to run.", fix)
    report.raise_problems()
    return name, tasks


def read_overrides(overrides: Mapping[str, Any], label: Label, report: ProblemReport) -> Fields:
    """Read the values that go over a task's own, and report those that are wrong."""
    flags = Fields()
    for name, value in overrides.items():
        if name not in _OVERRIDES:
            fix = suggest(name, _OVERRIDES, "Put it in the task itself.")
            report.problem(0, f"{name!r} is not an override.", fix)
        elif name in _CLEARABLE and _says_none(value):
            flags[name] = None
        elif value is not None:
            flags.nodes[name] = node = parsing.from_python(value, report)
            if (item := _OVERRIDES[name].read(node, label(name), report)) is not None:
                flags[name] = item
    return flags


def _says_none(value: object) -> bool:
    # --ports gives a tuple.
    word = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    return isinstance(word, str) and word.lower() == "none"


def _read_task(
    root: Node, shared: Fields, flags: Fields, report: ProblemReport, review: Review | None = None
) -> TaskFields:
    """Read one task. With a `review`, local paths and variables' values are not needed."""
    offline = review is not None
    fields, variables = _read_fields(root, shared, flags, report, offline)
    placed = mounts.Mounts(variables, report, offline)
    workdir = placed.workdir(fields, flags)
    placed.add_file_mounts(fields.get("file_mounts", Fields()))
    placed.add_volumes(fields.get("volumes", Fields()))
    found, ordered, limits = resources.build_candidates(
        fields.get("resources", Fields()), flags, report
    )
    if login := variables.registry_login():
        found = tuple(resources.from_registry(candidate, login) for candidate in found)
    served = service.build_service(fields.get("service"), found, report)
    wanted = mounts.build_results(fields.get("results", Fields()), variables, report, offline)
    wanted.update(mounts.build_results(flags.get("results", Fields()), variables, report, offline))
    recovery = policies.build_recovery(fields, flags, report)
    pool = policies.build_pool(fields.get("pool"), report)
    if review:
        review(fields, report)
    else:
        variables.require_values()
    variables.mention_exposed()
    review_envs(variables, flags, report)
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
        "cloud_settings": cloud_settings(fields, flags),
        "results": wanted,
        "checkpoints": placed.checkpoints(fields),
        "metrics": fields.get("metrics"),
        "drives": mounts.drives(wanted),
        "notify": given.get("notify"),
        "recovery": recovery,
        "pool": pool,
        "filled": _filled(root, flags),
        "notices": report.notices,
    }


def _filled(root: Node, flags: Fields) -> dict[str, tuple[str, ...]]:
    """Return the variables that have been filled in, by key."""
    assert isinstance(root.value, dict)
    texts = {key: str(plain(root.value[key])) for key in _FILLED_KEYS if key in root.value}
    texts["results"] = f"{texts.get('results')} {list(flags.get('results', ()))}"
    replaced = flags.keys() & {"workdir", "notify"}
    return {
        key: used_in(text) for key, text in texts.items() if key not in replaced and "$" in text
    }


def _read_fields(
    root: Node, shared: Fields, flags: Fields, report: ProblemReport, offline: bool
) -> tuple[Fields, Variables]:
    """Read the keys, variables first, so that they are filled in before mounts are judged."""
    if not isinstance(root.value, dict):
        fix = "A task is lines of `key: value`, such as `run: python train.py`."
        report.fatal(root.line, "This is not a task: its top level is not a mapping.", fix)
    fields = _read_unfilled(root, report)
    variables = Variables(report, offline)
    for source in (shared, fields, flags):
        for key in documents.VARIABLE_KEYS:
            variables.add(source.get(key), source.line_of(key), secret=key != "envs")
    rest = {key: variables.fill(root.value[key]) for key in _FILLED_KEYS if key in root.value}
    filled = TASK.read(Node(rest, root.line), "", report)
    fields.update(filled)
    fields.nodes.update(filled.nodes)
    return fields, variables


def _read_unfilled(root: Node, report: ProblemReport) -> Fields:
    """Read the keys of a mapping in which no variable is filled in."""
    assert isinstance(root.value, dict)
    entries = {key: node for key, node in root.value.items() if key not in _FILLED_KEYS}
    fields: Fields = TASK.read(Node(entries, root.line), "", report)
    return fields


def _script(text: str | None) -> str | None:
    return text.replace("\r\n", "\n") if text and text.strip() else None


def cloud_settings(*sources: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the sections under `config` of these, with the later ones over the earlier."""
    settings: dict[str, dict[str, Any]] = {}
    for source in sources:
        for cloud, section in source.get("config", {}).items():
            settings.setdefault(names.cloud(cloud), {}).update(section)
    return settings
