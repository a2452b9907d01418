"""Progress, as data. The launcher prints nothing: it hands these to a callback, from any thread."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """A new phase has begun."""

    text: str


@dataclass(frozen=True)
class NodeProgress:
    """What one node is doing, in the cloud's own words where it has any."""

    node: str
    status: str


@dataclass(frozen=True)
class Transfer:
    """Bytes moved so far. `total` is None when it is not known in advance."""

    label: str
    done: int
    total: int | None


@dataclass(frozen=True)
class Notice:
    """Something that the user should know."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class JobSubmitted:
    """The head has queued this job."""

    cluster: str
    job_id: int


@dataclass(frozen=True)
class ManagedSubmitted:
    """The controller has these managed jobs."""

    name: str
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Output:
    """A piece of a job's log. It may end inside a line or a character."""

    data: bytes


Event = Step | NodeProgress | Transfer | Notice | JobSubmitted | ManagedSubmitted | Output
Report = Callable[[Event], None]


def harmless(report: Report) -> Report:
    """Return a callback that ignores errors, so that a closed terminal cuts no clean-up short."""

    def guarded(event: Event) -> None:
        with suppress(Exception):
            report(event)

    return guarded


def ignore(event: Event) -> None:
    """Drop the event. This is the default callback."""
