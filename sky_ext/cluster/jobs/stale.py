"""Says when a job is about to run other code than the user may think."""

from __future__ import annotations

import shlex
from contextlib import suppress

from sky_ext.cluster.nodes.files import WORKDIR
from sky_ext.cluster.nodes.fleet import Fleet
from sky_ext.errors import TaskError
from sky_ext.events import Notice, Report
from sky_ext.remote import transfer

_MOST_NAMED = 5


def mention_unsent(nodes: Fleet, report: Report) -> None:
    """For a job without a workdir, which runs what the latest launch or exec has sent."""
    if folder := nodes.rental.workdir:
        with suppress(TaskError):  # it has been moved, or cannot be read
            if transfer.would_change(nodes.head, transfer.Upload.of(folder, WORKDIR, folder)):
                flag = f"--workdir {shlex.quote(str(folder))}"
                text = f"{folder} has changed since it was sent, and this job runs the old files."
                report(Notice(f"{text} Add {flag} to send them.", warning=True))


def mention_affected(nodes: Fleet, report: Report) -> None:
    """After a sync has changed the workdir."""
    sharing = [
        f"{job['id']} ({job['name']})" if job["name"] else str(job["id"])
        for job in nodes.head.call("unfinished")
        if not job.get("workdir")
    ]
    if sharing:
        more = f" and {len(sharing) - _MOST_NAMED} more" if sharing[_MOST_NAMED:] else ""
        text = (
            f"The workdir has changed under job {', '.join(sharing[:_MOST_NAMED])}{more}. A job "
            "that has not read its files yet will run the new ones. `exec --isolated` gives a "
            "job a copy of its own."
        )
        report(Notice(text, warning=True))
