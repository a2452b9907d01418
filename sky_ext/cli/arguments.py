"""The arguments and flags that verbs share: cluster names, jobs, and those that describe a task.

The task flags are spelled as `sky` spells them, and commands collect them as `**options`. They stay
text here, and the task reader judges them as it judges a file's keys.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

import sky_ext
from sky_ext import names
from sky_ext.errors import StateError, UsageError
from sky_ext.task import policies, secrets, variables
from sky_ext.task.changes import Changes
from sky_ext.task.parsing import ProblemReport, from_python
from sky_ext.task.policies import SHORTEST_IDLE
from sky_ext.task.spec import Limits
from sky_ext.task.task import Task, read_file, read_mapping, read_pipeline

_Command = TypeVar("_Command", bound=Callable[..., Any])
Options = Mapping[str, Any]
_FILE_NAME = re.compile(r"\.(ya?ml|json)(\.txt)?$|^/dev/(stdin|fd/[0-9]+)$", re.IGNORECASE)
_IGNORED_FLAGS = ("--network-tier", "--local-disk", "--priority")
# These flags stand for the key of the same name. Each has a metavar and a help text, without which
# it is hidden.
_KEY_FLAGS = {
    "--infra": ("CLOUD[/REGION[/ZONE]]", "Where to run, in place of the file's cloud."),
    "--gpus": ("NAME[:COUNT]", "GPUs per node, such as H100:8 or 24GB+."),
    "--num-nodes": ("N", "The number of nodes."),
    "--cpus": ("N[+]", "vCPUs per node."),
    "--memory": ("GB[+]", "Memory per node."),
    "--disk-size": ("GB", "Disk per node."),
    "--disk-tier": ("TIER", "low, medium, high, ultra or best."),
    "--image-id": ("IMAGE", "docker:IMAGE or a cloud's image id; none drops the file's."),
    "--min-cuda": ("VERSION", "The oldest CUDA version that the driver may have."),
    "--max-hourly-cost": ("DOLLARS", "The most that the whole cluster may cost an hour."),
    "--workdir": ("FOLDER", "The folder to send to ~/sky_workdir."),
    "--git-url": ("URL", "Clone the workdir from this repository."),
    "--git-ref": ("REF", "The branch, tag or commit to clone."),
    **dict.fromkeys(("--cloud", "--region", "--zone", *_IGNORED_FLAGS), ("", "")),
}
_OVERRIDES = (
    *(flag[2:].replace("-", "_") for flag in _KEY_FLAGS),
    *("instance_type", "use_spot", "ports", "race", "race_after", "job_recovery"),
)


def _complete(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    return [name for name in known_clusters() if name.startswith(incomplete)]


cluster = click.argument("name", metavar="CLUSTER", shell_complete=_complete)
clusters = click.argument("patterns", metavar="[CLUSTER]...", nargs=-1, shell_complete=_complete)
cluster_option = click.option(
    "-c",
    "--cluster",
    "name",
    metavar="NAME",
    shell_complete=_complete,
    help="The cluster's name. Default: the task's name, else a new one.",
)
all_option = click.option("-a", "--all", "everything", is_flag=True, help="All recorded clusters.")


def select(patterns: Sequence[str], everything: bool) -> list[str]:
    """Return the given names, with wildcards and --all expanded over the recorded clusters."""
    if bool(patterns) == everything:
        recorded = ", ".join(_recorded()) or "none"
        raise UsageError("Give either cluster names or --all.", f"Recorded clusters: {recorded}.")
    chosen: list[str] = []
    for pattern in patterns or ["*"]:
        matches = [pattern]
        if names.is_wildcard(pattern):
            matches = [name for name in _recorded() if names.selects([pattern], name)]
        if not matches and not everything:
            raise UsageError(f"No cluster matches {pattern!r}.", "`sky-ext status` lists them.")
        chosen += matches
    return list(dict.fromkeys(chosen))


def known_clusters() -> list[str]:
    """Return the recorded names, or none if they cannot be read."""
    with suppress(StateError):
        return _recorded()
    return []


def _recorded() -> list[str]:
    return list(dict.fromkeys(cluster.name for cluster in sky_ext.last_status()))


def ids_or_names(_: click.Context, __: click.Parameter, words: tuple[str, ...]) -> list[int | str]:
    """Turn the words that select jobs into ids where they are numbers. This is a click callback."""
    found: list[int | str] = []
    for word in words:  # A command's output may come as one word, with a line for each id.
        found += map(int, word.replace(",", " ").split()) if names.are_ids(word) else [word]
    if 0 in found:
        raise click.BadParameter("Jobs are numbered from 1.")
    return found


def combined(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _repeated(*names: str, metavar: str, help: str) -> Callable[[Any], Any]:
    return click.option(*names, multiple=True, metavar=metavar, help=help)


secret_options = combined(
    _repeated("--env", metavar="NAME[=VALUE]", help="A variable; with no value, your shell's."),
    _repeated("--env-file", metavar="FILE", help="Variables from a .env file."),
    _repeated("--secret", metavar="NAME[=VALUE]", help="As --env, but never stored or logged."),
    _repeated("--secret-file", metavar="FILE", help="Secrets from a .env file."),
)


def _key_options(flags: Iterable[str]) -> Callable[[Any], Any]:
    described = ((flag, *_KEY_FLAGS[flag]) for flag in flags)
    return combined(
        *(click.option(f, metavar=meta, help=text, hidden=not text) for f, meta, text in described),
        click.option(
            "-t", "--instance-type", metavar="TYPE", help="The cloud's name for the machine."
        ),
        click.option("--use-spot/--no-use-spot", default=None, help="Rent preemptible machines."),
        _repeated("--ports", metavar="PORT[-PORT]", help="TCP ports to publish."),
    )


_config_option = _repeated(
    "--config", "task_config", metavar="CLOUD.KEY=VALUE", help="A cloud's setting."
)
task_options = combined(
    click.option("-n", "--name", "task_name", metavar="NAME", help="The task's name."),
    _key_options(_KEY_FLAGS),
    _repeated("--results", metavar="PATH[=TO]", help="Bring this back, to a folder or a bucket."),
    secret_options,
    _config_option,
)
# These are the task's flags that can change it after its submission.
change_options = combined(
    _key_options([flag for flag in _KEY_FLAGS if flag not in _IGNORED_FLAGS]),
    secret_options,
    _config_option,
)

race_options = combined(
    click.option("--race", metavar="N", help="Rent up to N offers at once; keep the first ready."),
    click.option(
        "--race-after", metavar="TIME", help="Rent one more only when the last is this late: 3m."
    ),
)

limit_options = combined(
    click.option(
        "-i",
        "--idle-minutes-to-autostop",
        "--idle-minutes",
        "idle_minutes",
        metavar="MINUTES",
        help="Stop after this long idle: minutes, or a time such as 90s. -1 switches it off.",
    ),
    click.option("--wait-for", metavar="WHAT", help="Activity is jobs_and_ssh, jobs or none."),
    click.option("--down", is_flag=True, help="At a limit, delete in place of stopping."),
    click.option("--max-cost", metavar="DOLLARS", help="Stop once the cluster has cost this much."),
    click.option("--max-duration", metavar="TIME", help="Stop after this long, such as 12h."),
    click.option("--gpu-idle", metavar="TIME", help="End a job whose GPUs stay at 0% this long."),
)

managed_limit_options = combined(
    click.option(
        "-i",
        "--idle-minutes-to-autostop",
        "--idle-minutes",
        "idle_minutes",
        metavar="MINUTES",
        help="With the controller away, a machine stops after this long idle. Default: 5.",
    ),
    click.option("--down", is_flag=True, hidden=True),  # The controller deletes them anyway.
    click.option("--max-cost", metavar="DOLLARS", help="The most for all machines together."),
    click.option("--max-duration", metavar="TIME", help="The most for a job, over all attempts."),
    click.option("--gpu-idle", metavar="TIME", help="End a job whose GPUs do nothing this long."),
    click.option(
        "--accept-unenforced-limits",
        is_flag=True,
        help="Allow machines that cannot enforce the limits.",
    ),
)


def read_task(entrypoint: Sequence[str], options: Options, is_file: bool = False) -> Task:
    """Return the task of a file or a command, with the flags applied."""
    return read_tasks(entrypoint, options, pipeline=False, is_file=is_file)[1][0]


def read_tasks(
    entrypoint: Sequence[str], options: Options, pipeline: bool = True, is_file: bool = False
) -> tuple[str | None, list[Task]]:
    """Return a pipeline's name, if it has one, and its tasks, with the flags applied."""
    given, notices = _overrides(options)
    name = None
    if not (path := Path(entrypoint[0]).expanduser() if is_file else _task_file(entrypoint)):
        tasks = [read_mapping({"run": _command(entrypoint)}, given, label=_flag_name)]
    elif pipeline:
        name, tasks = read_pipeline(path, given, label=_flag_name)
    else:
        tasks = [read_file(path, given, label=_flag_name)]
    files = [*options.get("secret_file", ()), *options.get("env_file", ())]
    sources = tuple(Path(file).expanduser().absolute() for file in files)
    tasks = [replace(task, limits=_with_limit_flags(task, options)) for task in tasks]
    tasks = [
        replace(task, sources=(*sources, *task.sources), notices=(*task.notices, *notices))
        for task in tasks
    ]
    for task in tasks:
        secrets.remember_files_of(task)
    return name, tasks


def read_changes(options: Options) -> tuple[dict[str, Any], list[str]]:
    """Return the overrides that the flags give for a task that is submitted, and notices."""
    if options.get("down"):
        raise UsageError("A job's machines are always deleted at its end.", "Leave out --down.")
    read_limits(options)  # Its errors name the flags as they are spelled.
    given, notices = _overrides(options)
    given.update({key: options.get(key) for key in ("max_cost", "max_duration", "gpu_idle")})
    given["autostop"] = options.get("idle_minutes")
    given = {key: value for key, value in given.items() if value not in (None, {})}
    Changes.read(given, _flag_name)
    return given, notices


def _overrides(options: Options) -> tuple[dict[str, Any], list[str]]:
    """Return the task's keys that the flags give, apart from its limits, and notices."""
    given = {name: options[name] for name in _OVERRIDES if options.get(name) not in (None, ())}
    given.update(
        name=options.get("task_name"), config=_cloud_settings(options.get("task_config", ()))
    )
    given["results"] = dict(map(_result_pair, options.get("results", ())))
    notices = []
    secrets.remember_files(options.get("secret_file", ()))
    for kind in ("env", "secret"):
        pairs, files = options.get(kind, ()), options.get(f"{kind}_file", ())
        given[f"{kind}s"], more = variables.from_flags(f"--{kind}", pairs, files)
        notices += more
    return given, notices


def read_limits(options: Options) -> Limits:
    """Return exactly the limits that the flags give. The others are None."""
    report = ProblemReport("The command", UsageError)
    forms = {name: key.form for name, key in policies.LIMIT_KEYS.items() if name != "autostop"}
    forms.update(idle_minutes=policies.IDLE, wait_for=policies.WAIT_FOR)
    found = {
        name: form.read(from_python(options.get(name), report), _flag_name(name), report)
        for name, form in forms.items()
    }
    report.raise_problems()
    return Limits(found.pop("idle_minutes"), **found, down=options.get("down") or None)


def read_secrets(options: Options) -> dict[str, str]:
    """Return the values of all four variable flags, since for `start` each can supply a secret."""
    secrets.remember_files((*options.get("secret_file", ()), *options.get("env_file", ())))
    found: dict[str, str] = {}
    for kind in ("env", "secret"):
        pairs, files = options.get(kind, ()), options.get(f"{kind}_file", ())
        found.update(variables.from_flags(f"--{kind}", pairs, files)[0])
    report = ProblemReport("The command", UsageError)
    checked = variables.Variables(report, offline=False)
    checked.add(variables.ENVS.read(from_python(found, report), "--secret", report), 0, secret=True)
    report.raise_problems()
    return checked.known(secret=True)


def _with_limit_flags(task: Task, options: Options) -> Limits:
    """Return the task's limits, with those of the flags over them."""
    flags = read_limits(options)
    limits = flags.over(task.limits)
    if flags.down and flags.idle_seconds is None and not limits.any:
        # As with `sky`, --down alone deletes the cluster once its jobs have finished.
        return replace(limits, idle_seconds=SHORTEST_IDLE)
    return limits


def _flag_name(name: str) -> str:
    return "--" + {"envs": "env", "secrets": "secret"}.get(name, name).replace("_", "-")


def _result_pair(text: str) -> tuple[str, str]:
    """Split PATH=TO, or PATH:TO as in a task file. The default place is the current folder."""
    path, *place = re.split("=" if "=" in text else r": ?(?!//)", text, maxsplit=1)
    return path, "".join(place) or "."


def _cloud_settings(pairs: Sequence[str]) -> dict[str, dict[str, str]]:
    settings: dict[str, dict[str, str]] = {}
    for pair in pairs:
        if not (found := re.fullmatch(r"([-\w]+)\.([-\w]+)=(.*)", pair, re.DOTALL)):
            raise UsageError(
                "--config takes one setting of a cloud, and no file.",
                "Write it as --config vast.datacenter_only=true, or put it in config.yaml.",
            )
        settings.setdefault(found[1], {})[found[2]] = found[3]
    return settings


def _task_file(entrypoint: Sequence[str]) -> Path | None:
    """Return the task file that the words name, or None if they are a command.

    A file need not exist: a mistyped name must not be run as a command, on a machine rented for it.
    """
    _check_for_stray_values(entrypoint)
    first = entrypoint[0] if entrypoint else ""
    named = _FILE_NAME.search(first)
    path = os.path.expanduser(first)
    if not named or (" " in first and not os.path.exists(path)):
        return None
    if len(entrypoint) > 1:
        raise UsageError(
            f"{first} is a task file, so nothing can follow it but flags.",
            "Give one file or one command. Pass values to a file with --env NAME=VALUE.",
        )
    return Path(path)


def _check_for_stray_values(entrypoint: Sequence[str]) -> None:
    """Refuse `--env A=1 B=2 task.yaml`, where B=2 would start a command that ends in the file."""
    at = next((at for at, word in enumerate(entrypoint) if _FILE_NAME.search(word)), 0)
    if not (before := entrypoint[:at]) or " " in (file := entrypoint[at]):
        return
    words = [word for word in before if not re.fullmatch(r"(?s)\w+=.*|[A-Z_0-9]+|[-0-9]+", word)]
    if words and (any(map(shutil.which, words)) or words[1:] or not _is_task(file)):
        return
    raise UsageError(
        f"{before[0].partition('=')[0]!r} is before the task file {file}, and belongs to no flag.",
        "Repeat a flag for each value, as in --env A=1 --env B=2. Name a cluster with -c. If this "
        "is a command, put it in quotes.",
    )


def _is_task(file: str) -> bool:
    with suppress(OSError), open(file, "rb") as text:
        return bool(re.search(rb"(?m)^(run|setup|resources):", text.read(1 << 20)))
    return False


def _command(words: Sequence[str]) -> str:
    """Join the words for the node's shell, as `sky` does. A word that needed quotes stays one."""
    if len(words) == 1:
        return words[0]
    return " ".join(shlex.quote(w) if re.search(r"""^$|[\s'"()\\]""", w) else w for w in words)
