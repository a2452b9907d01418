"""The verbs and flags of `sky` that we lack, each with what to do in its place."""

from __future__ import annotations

_NO_WORKSPACES = "There are no workspaces. SKY_EXT_HOME gives a separate set of clusters."
_NO_SERVER = "There is no server. `sky-ext status` shows your clusters."

VERBS = {
    "storage": "Name buckets under file_mounts, and manage them with their provider's tools.",
    "api": _NO_SERVER,
    "dashboard": _NO_SERVER,
    "workspace": _NO_WORKSPACES,
    "debug-dump": "Each command's debug log is in ~/.sky-ext/logs/debug.",
}

# The verbs that take them in `sky`, the spellings, and the advice.
_FLAGS = (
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


def advice(verb: str | None, flag: str) -> str | None:
    matches = (
        text for verbs, flags, text in _FLAGS if verb in verbs.split() and flag in flags.split()
    )
    return next(matches, None)
