"""Checks a verb's flags before it runs, so that none is accepted and then dropped.

A flag that would be dropped is refused where the verb changes something. It draws a notice where
the verb only looks, or does what the flag asks for anyway. SkyPilot's verbs and flags that we lack
are answered with what to do instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import click

from sky_ext.cli import terminal
from sky_ext.errors import UsageError

_LIMITS = "--idle-minutes-to-autostop --wait-for --down --max-cost --max-duration --gpu-idle"
# In each pair, no flag of the first group may be given with one of the second.
CONFLICTS = {
    "launch": [("--no-setup", "--repeat-setup")],
    "autostop": [(_LIMITS, "--cancel")],
    "jobs launch": [("--name", "--cluster")],
    "serve up": [("--port", "--gateway")],
    "serve down": [("--purge --force", "--replica-id")],
    "serve token": [("--rotate", "--revoke"), ("--name --rotate --revoke", "--list")],
}
# In each pair, the flags of the first group have no effect beside one of the second.
OVERRIDDEN = {
    "status": [
        ("--endpoints --endpoint", "--ip"),
        ("--endpoints", "--endpoint"),
        ("--output", "--ip --endpoint"),
        ("--verbose", "--ip --endpoints --endpoint --watch"),
        ("--all-owners", "--watch"),
    ],
    "logs": [("--tail --follow --timestamps", "--status")],
    "gpus": [("--infra --cloud --region --use-spot --all --all-regions --verbose", "--names")],
    "cost-report": [("--days", "--all")],
    "jobs launch": [("--accept-unenforced-limits", "--pool")],
    "jobs queue": [("--all", "--limit")],
    "serve status": [("--output --verbose", "--endpoint")],
}
# These flags of SkyPilot's ask for what happens here in any case.
NEEDLESS = {
    "launch": {"--fast": "A setup that has not changed is always skipped."},
    "start": {"--force": "`start` always brings the whole cluster up."},
    "jobs launch": {"--retry-until-up": "A job always waits for capacity, up to --max-wait."},
    "jobs queue": {"--refresh": "The list is always current."},
    "jobs logs": {"--refresh": "The log is always current."},
    "jobs pool apply": {"--detach-run": "Workers always come up in the background."},
    "jobs pool status": {"--verbose": "Every worker is always shown."},
}
# These are the flags of `jobs launch` that a rerun cannot take, with the reasons.
_FIXED_AT_LAUNCH = {
    "--results": "Its results replace those of the earlier run, in the same place.",
    "--sweep --sweep-file --num-jobs": "It keeps the trials, and --env changes their values.",
    "--pool -p": "A job stays in its pool, or out of all pools.",
    "--depends-on": "A job keeps its dependencies.",
}
# The first two are words for a shell. `status` is empty when `-s` has no value.
_MAY_BE_EMPTY = ("entrypoint", "ssh_arguments", "status")

_NO_WORKSPACES = "There are no workspaces. SKY_EXT_HOME gives a separate set of clusters."
_NO_SERVER = "There is no server. `sky-ext status` shows your clusters."
# We lack these verbs of `sky`, and say what to do instead.
SKYPILOT_VERBS = {
    "storage": "Name buckets under file_mounts, and manage them with their provider's tools.",
    "api": _NO_SERVER,
    "dashboard": _NO_SERVER,
    "workspace": _NO_WORKSPACES,
    "debug-dump": "Each command's debug log is in ~/.sky-ext/logs/debug.",
}
# Each row has the verbs that take a flag in `sky`, the flag's spellings, and our advice.
_SKYPILOT_FLAGS = (
    ("launch exec jobs", "--async", "Use -d to return once the job is queued."),
    ("launch", "--resize", "Launch a cluster of the new size under another name."),
    ("launch", "--clone-disk-from", "Move files with `sky-ext download`, a bucket or a volume."),
    ("launch check jobs", "-w --workspace", _NO_WORKSPACES),
    ("logs", "-s --sync-down", "Save a log with `sky-ext logs CLUSTER --no-follow > FILE`."),
    ("serve", "-s --sync-down", "Save a log with `sky-ext serve logs NAME ID --no-follow > FILE`."),
    ("logs", "--provision", "A launch's steps are in its debug log, in ~/.sky-ext/logs/debug."),
    ("logs", "-w --worker", "A job's log holds every node's lines, prefixed by rank."),
    ("jobs", "--job-group --no-job-group --task", "There are no job groups."),
    ("jobs", "--controller", "A job's log tells of its machines. See also logs/controller.log."),
    ("jobs", "--sync-down", "Save a log with `sky-ext jobs logs ID --no-follow > FILE`."),
    ("jobs", "--since --after --before --infra", "Filter `sky-ext jobs queue -o json`."),
    ("jobs", "--purge", "`sky-ext down --purge WORKER` forgets a worker that cannot be deleted."),
    ("logs", "--hook", "There are no hooks."),
    (
        "queue cancel stop down autostop jobs",
        "-u --all-users",
        "Leave it out: all records are yours.",
    ),
    (
        "stop down jobs",
        "--graceful --graceful-timeout",
        "Leave it out: buckets are always flushed.",
    ),
)


def review(verb: str, command: click.Command, words: Sequence[str]) -> None:
    """Raise or warn for what the verb would drop. Other mistakes are left for click to report."""
    while isinstance(command, click.Group):
        if not words or words[0] not in command.commands:
            return
        verb, command, words = f"{verb} {words[0]}", command.commands[words[0]], words[1:]
    if verb == "jobs rerun":
        _refuse_fixed(words)
    context = click.Context(command, resilient_parsing=True, **command.context_settings)
    values, _, order = command.make_parser(context).parse_args(list(words))
    if "help" in values:
        return
    _refuse_empty(order, values)
    _review_verbose(values, words)
    counts = Counter(each for each in order if isinstance(each, click.Option))
    given = {flag for option in counts for flag in option.opts}
    for flag, other in _given_pairs(CONFLICTS.get(verb, ()), given):
        raise UsageError(f"{flag} and {other} exclude each other.", "Remove one.")
    for flag, other in dict(_given_pairs(OVERRIDDEN.get(verb, ()), given)).items():
        if values.get("follow") is not False or flag != "--follow":
            terminal.say(f"{flag} has no effect with {other}.")
    for flag, why in NEEDLESS.get(verb, {}).items():
        if flag in given:
            terminal.say(f"{flag} is not needed. {why}")
    for option, count in counts.items():
        if count > 1 and not option.multiple and (option.secondary_opts or not option.is_flag):
            terminal.say(
                f"{_display_name(option)} is given {count} times, and the last one counts."
            )


def skypilot_advice(verb: str | None, flag: str) -> str | None:
    """Return what to do instead of a flag that only SkyPilot has, or None for any other flag."""
    matches = (
        text
        for verbs, flags, text in _SKYPILOT_FLAGS
        if verb in verbs.split() and flag in flags.split()
    )
    return next(matches, None)


def _refuse_fixed(words: Sequence[str]) -> None:
    for flag in (word.partition("=")[0] for word in words):
        for flags, why in _FIXED_AT_LAUNCH.items():
            if flag in flags.split():
                hint = "Leave it out, or use `sky-ext jobs launch`."
                raise UsageError(f"A rerun takes no {flag}. {why}", hint)


def _refuse_empty(given: Sequence[click.Parameter], values: Mapping[str, Any]) -> None:
    """Refuse empty values, so that an unset shell variable never means all, or the default."""
    for each in given:
        value = values.get(each.name or "")
        texts = value if isinstance(value, list | tuple) else [value]
        if each.name not in _MAY_BE_EMPTY and any(_is_empty(text) for text in texts):
            raise UsageError(
                f"{_display_name(each)} is given an empty value.",
                "If a shell variable supplies it, check that the variable is set.",
            )


def _review_verbose(values: Mapping[str, Any], words: Sequence[str]) -> None:
    """Refuse a -v after an unquoted command's first word, since many commands have their own."""
    given = values.get("entrypoint")
    if not (values.get("verbose") is True and isinstance(given, tuple) and given):
        return
    first = next((word for word in given if not word.isdigit()), given[0])  # Those are jobs' ids.
    if values.get("dryrun") or first.lower().endswith((".yaml", ".yml")) or first.split()[1:]:
        return
    ours = words[: words.index("--")] if "--" in words else words
    after = ours[ours.index(first) :] if first in ours else ()
    if flag := next((each for each in after if each in ("-v", "--verbose")), None):
        raise UsageError(
            f"{flag} comes after `{first}`, and may be meant for it.",
            f"If so, put the command in quotes. For the whole plan, put {flag} before it.",
        )


def _is_empty(value: object) -> bool:
    return isinstance(value, str) and not value.strip()


def _given_pairs(rules: Sequence[tuple[str, str]], given: set[str]) -> list[tuple[str, str]]:
    """Return the pairs of given flags that a rule names."""
    return [
        (flag, other)
        for flags, others in rules
        for flag in flags.split()
        for other in others.split()
        if {flag, other} <= given
    ]


def _display_name(parameter: click.Parameter) -> str:
    if isinstance(parameter, click.Option):
        return next(flag for flag in parameter.opts if flag.startswith("--"))
    return parameter.human_readable_name.strip("[].")
