"""Finds a cluster's rental by its name, and holds its lock."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sky_ext import names, on_controller
from sky_ext.cluster import messages
from sky_ext.config import Config
from sky_ext.errors import ClusterNotFound
from sky_ext.events import Report, Step
from sky_ext.state import locks, rentals, rented
from sky_ext.state.records import Rental
from sky_ext.task.task import Task


def cluster_name(task: Task, name: str | None = None) -> str:
    """Return the name given, else the task's, else a new one."""
    if name is None and task.name:
        # A task may be named "7b-finetune", and a cluster may not.
        name = f"sky-{task.name}" if task.name[0].isdigit() else task.name
    return f"sky-{os.urandom(3).hex()}" if name is None else names.check(name)


def find(name: str) -> Rental:
    """Return the rental of that name, or raise `ClusterNotFound`."""
    if rental := rentals.named(names.check(name)):
        return rental
    raise not_found(name)


def not_found(name: str) -> ClusterNotFound:
    """Return the error for a name that has no rental, with what became of it or a near name."""
    if wait := next((each for each in locks.capacity_waits() if each.name == name), None):
        return ClusterNotFound(
            f"Cluster {name!r} has no machine yet: its launch is {messages.of_wait(wait)}.",
            f"Try again once it is up, or end the wait with `sky-ext down {name}`.",
        )
    if name in [each.name for each in rented.clusters()]:
        return ClusterNotFound(
            f"The rented controller holds {name!r}, and has its key.",
            f"Run the command there, with `{on_controller.COMMAND}` in place of `sky-ext`. "
            f"`sky-ext download {rented.NAME} PATH` brings home what you have downloaded there.",
        )
    if name.isprintable() and (closed := rentals.last_closed(name)):
        why = f": {closed.note}" if closed.note else ""
        return ClusterNotFound(
            f"Cluster {name!r} is gone{why}.", "`sky-ext launch` makes a new one."
        )
    near = difflib.get_close_matches(name, [rental.name for rental in rentals.present()], 1)
    hint = f"Did you mean {near[0]!r}?" if near else "`sky-ext status --refresh` lists them all."
    return ClusterNotFound(f"There is no cluster named {name!r}.", hint)


@contextmanager
def locked(name: str, config: Config, report: Report) -> Iterator[None]:
    """Hold a cluster's lock. A `down` interrupts the block."""
    waiting = Step(f"Waiting for another command that is working on {name}")
    lock = locks.exclusive(
        names.check(name), config.provision_timeout + 600, lambda: report(waiting)
    )
    with lock, locks.yields_to_down(name):
        yield
