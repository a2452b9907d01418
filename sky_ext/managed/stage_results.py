"""Hands a pipeline's results on to its later tasks."""

from __future__ import annotations

from sky_ext.controller.host import Host
from sky_ext.events import Report
from sky_ext.managed.head import Head, Seen
from sky_ext.state.machines import Machine
from sky_ext.state.managed import JobRecord, Submission


def keep(submission: Submission, job: JobRecord, seen: Seen, head: Head) -> None:
    """Keep the results of a task that has ended, before they are fetched. Safe to repeat."""


def send(machine: Machine, host: Host, report: Report) -> None:
    """Send the earlier tasks' results to a machine that has just got its own files."""
