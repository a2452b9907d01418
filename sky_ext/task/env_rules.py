"""The variables that would not reach a job as their author expects."""

from __future__ import annotations

import re
from collections.abc import Mapping

from sky_ext.task.forms import Fields
from sky_ext.task.problems import Report

GPUS = "CUDA_VISIBLE_DEVICES"
OF_EVERY_JOB = (
    "SKYPILOT_CLUSTER_INFO",
    "SKYPILOT_INTERNAL_JOB_ID",
    "SKYPILOT_NODE_IPS",
    "SKYPILOT_NODE_RANK",
    "SKYPILOT_NUM_GPUS_PER_NODE",
    "SKYPILOT_NUM_NODES",
    "SKYPILOT_SETUP_NODE_IPS",
    "SKYPILOT_SETUP_NODE_RANK",
    "SKYPILOT_SETUP_NUM_GPUS_PER_NODE",
    "SKYPILOT_TASK_ID",
    "SKYPILOT_USER",
)
OF_MANAGED_JOBS = (
    "SKYPILOT_JOB_RANK",
    "SKYPILOT_MANAGED_JOB_ID",
    "SKYPILOT_NUM_JOBS",
    "SKYPILOT_TASK_IDS",
)
OF_REPLICAS = ("SKYPILOT_SERVE_REPLICA_ID", "SKY_EXT_SERVE_PORT")

_SHELL_SYNTAX = re.compile(r"\$\{[A-Za-z_]|\$\(|\$([A-Za-z_]\w*)|(?:^|:)~(?=/|:|$)", re.ASCII)


def review(envs: Mapping[str, str], fields: Fields, flags: Fields, report: Report) -> None:
    """Report the envs that every job would lose, and those that are not expanded."""
    in_file, in_flags = fields.get("envs", Fields()), flags.get("envs", {})
    for name, value in envs.items():
        line = 0 if name in in_flags else in_file.line_of(name)
        is_swept = name in in_flags and value == f"${{{name}}}"  # as `--sweep` declares it
        if is_swept:
            continue
        if name in OF_EVERY_JOB:
            report.notice(line, " ".join(overwritten(name)))
        elif notice := _text_notice(name, envs):
            report.notice(line, notice)


def overwritten(name: str) -> tuple[str, str]:
    """Return the cause and the fix for a variable that sky-ext sets itself."""
    return (
        f"sky-ext sets {name} itself, so the value that you give it has no effect.",
        f"Use another name, or write `export {name}=...` in `run`.",
    )


def _text_notice(name: str, envs: Mapping[str, str]) -> str | None:
    """Say so if a value looks as if a shell were to expand it. The value may be a password."""
    value, scripts = envs[name], "at the top of `setup` and `run`"
    if any(_is_meant(found[1], envs) for found in _SHELL_SYNTAX.finditer(value)):
        shown = re.sub(r"(^|:)~(?=/|:|$)", r"\1$HOME", value)
        is_path = re.fullmatch(r"(?=.*/)[-\w./:${}]{1,200}", shown)
        return (
            f"The value of {name} stays text: $NAME, $(...) and ~ are not expanded in envs. To "
            f'expand them, write `export {name}="{shown if is_path else "..."}"` {scripts}.'
        )
    if name == "PATH" and not {"/bin", "/usr/bin"} & set(value.split(":")):
        return "PATH lacks /bin and /usr/bin, so the node's own PATH is put after it."
    return None


def _is_meant(reference: str | None, envs: Mapping[str, str]) -> bool:
    """In `pa$sword`, the dollar sign is more likely a letter than a reference."""
    return reference is None or reference.isupper() or reference in envs
