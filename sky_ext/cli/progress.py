"""Shows what a command is doing, and how the job that it follows has ended.

Events become a live area on a terminal, and plain lines anywhere else.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING

from sky_ext import events
from sky_ext.cli import terminal

if TYPE_CHECKING:
    from sky_ext import Job

log = logging.getLogger(__name__)

INTERRUPTED = 130

_SPINNER = "|/-\\"
_FRAME_SECONDS = 0.15
_REMINDER_SECONDS = 60  # Without a terminal, a long wait says this often what it is for.
_MAX_NODE_LINES = 8
_BAR_WIDTH = 20
_SMALLEST_COST = 0.00005  # Fewer dollars would show as nothing.


class Progress:
    """A `Report` callback that draws events. Leaving its `with` block clears the live area."""

    def __init__(self, quiet_steps: bool = False) -> None:
        self.job: events.JobSubmitted | None = None
        self.managed: events.ManagedSubmitted | None = None
        self._quiet_steps = quiet_steps  # This suits commands that are usually over at once.
        self._live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._step = ""
        self._nodes: dict[str, str] = {}
        self._transfer: events.Transfer | None = None
        self._began = self._reminded = time.monotonic()
        self._drawn = 0
        self._mid_line = False  # A job's output has not ended its line.

    def __enter__(self) -> Progress:
        threading.Thread(target=self._tick, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.pause()
        self._end_line()

    def pause(self) -> None:
        """Give the terminal back, until the next step."""
        with self._lock:
            self._erase()
            self._step, self._transfer = "", None

    def __call__(self, event: events.Event) -> None:
        with self._lock:
            if isinstance(event, events.Output):
                self._erase()
                self._step = ""
                self._mid_line = not event.data.endswith(b"\n")
                sys.stdout.buffer.write(event.data)
                sys.stdout.buffer.flush()
            elif isinstance(event, events.Transfer):
                self._on_transfer(event)
            elif isinstance(event, events.NodeProgress):
                self._on_node(event)
            elif isinstance(event, events.ManagedSubmitted):
                self.managed, (first, *more) = event, event.ids
                ids = f"s {first} to {more[-1]}" if more else f" {first}"
                self._on_message(events.Notice(f"Submitted {event.name} as managed job{ids}."))
            else:
                self._on_message(event)

    def _on_message(self, event: events.Step | events.Notice | events.JobSubmitted) -> None:
        self._erase()
        self._end_line()
        if isinstance(event, events.Notice):
            log.debug("notice: %s", event.text)
            (terminal.warn if event.warning else terminal.say)(event.text)
        elif isinstance(event, events.JobSubmitted):
            self.job, self._step = event, ""
            terminal.say(f"Job {event.job_id} submitted to {event.cluster}.", dim=True)
        else:
            log.debug("step: %s", event.text)
            self._step, self._nodes = event.text, {}
            self._began = self._reminded = time.monotonic()
            if not self._quiet_steps:
                terminal.say(event.text, dim=True)

    def _on_node(self, event: events.NodeProgress) -> None:
        if self._nodes.get(event.node) != event.status:
            log.debug("%s: %s", event.node, event.status)
            self._nodes[event.node] = event.status
            if not self._live:
                terminal.say(f"  {event.node}: {event.status} ({self._elapsed()})")

    def _on_transfer(self, event: events.Transfer) -> None:
        self._step, self._transfer = "", event
        if event.done == event.total:
            self._transfer = None
            self._erase()
            terminal.say(f"{event.label}: {terminal.size(event.done)}", dim=True)

    def _tick(self) -> None:
        """Redraw the live area, or repeat its lines now and then if there is no terminal."""
        while not self._closed.wait(_FRAME_SECONDS):
            with self._lock:
                if self._closed.is_set() or not (lines := self._lines()):
                    continue
                if self._live:
                    self._draw(lines)
                elif time.monotonic() - self._reminded > _REMINDER_SECONDS:
                    self._reminded = time.monotonic()
                    terminal.say("\n".join(lines))

    def _lines(self) -> list[str]:
        if transfer := self._transfer:
            moved = terminal.size(max(0, transfer.done))
            if not transfer.total:
                return [f"{transfer.label}: {moved}"]
            bar = "#" * (_BAR_WIDTH * transfer.done // transfer.total)
            total = terminal.size(transfer.total)
            return [f"[{bar:-<{_BAR_WIDTH}}] {moved} of {total}: {transfer.label}"]
        if not self._step:
            return []
        frame = _SPINNER[int(time.monotonic() / _FRAME_SECONDS) % len(_SPINNER)]
        nodes = [f"  {node}: {status}" for node, status in self._nodes.items()]
        if len(nodes) > _MAX_NODE_LINES:
            common = Counter(self._nodes.values()).most_common(_MAX_NODE_LINES)
            nodes = [f"  {count} x {status}" for status, count in common]
        what = f" {self._step}" if self._quiet_steps or not self._live else ""
        return [*nodes, f"{frame} {self._elapsed()}{what}"]

    def _draw(self, lines: list[str]) -> None:
        width = (terminal.width(err=True) or 80) - 1
        self._erase()
        fitted = [terminal.crop(terminal.clean(line).replace("\n", " "), width) for line in lines]
        terminal.draw("".join(f"{line}\n" for line in fitted))
        self._drawn = len(lines)

    def _erase(self) -> None:
        if self._drawn:
            terminal.draw(f"\x1b[{self._drawn}F\x1b[J")
            self._drawn = 0

    def _end_line(self) -> None:
        if self._mid_line and self._live:
            terminal.say()
        self._mid_line = False

    def _elapsed(self) -> str:
        return terminal.duration(time.monotonic() - self._began)


def say_ended(job: Job) -> int:
    """Say how the job went, and return the exit code that it gives the command."""
    if job.setup_skipped:
        terminal.say("Setup was skipped: it is unchanged. --repeat-setup runs it again.", dim=True)
    ran = job.ended - job.started if job.ended and job.started else None
    facts = "" if ran is None else f" {run_summary(ran, job.cost, job.gpu_use)}"
    if job.status == "SUCCEEDED":
        terminal.say(f"Job {job.id} succeeded.{facts}", fg="green")
        if job.reason:
            terminal.warn(job.reason)
    elif job.exit_code is not None:
        word = "was cancelled" if job.status == "CANCELLED" else "failed"
        terminal.say(f"Job {job.id} {word}: {job.reason}.{facts}", fg="red")
    return job.exit_code or int(job.unsaved_mounts)


def run_summary(seconds: float, cost: float | None, gpu_use: float | None) -> str:
    """Return a sentence on how long a job ran, what it cost and how busy its GPUs were."""
    price = f" for {terminal.money(cost)}" if cost and cost >= _SMALLEST_COST else ""
    use = "" if gpu_use is None else f", at {gpu_use:.0f}% average GPU use"
    return f"It ran {terminal.duration(seconds) if seconds >= 1 else 'under 1s'}{price}{use}."


def say_detached(cluster: str, job_id: int | str | None) -> None:
    """Say how to follow or cancel a job that goes on without this command."""
    job = f" {job_id}" if job_id else ""
    terminal.hints(
        [
            ("Follow it:", f"sky-ext logs {cluster}{job}"),
            ("Cancel it:", f"sky-ext cancel {cluster}{job or ' JOB'}"),
        ]
    )


def say_interrupted(cluster: str, job_id: int | str | None) -> int:
    """Say that the job goes on after Ctrl-C, and return the command's exit code."""
    terminal.say(f"\nDetached. The job goes on, and {cluster} keeps running.")
    say_detached(cluster, job_id)
    return INTERRUPTED
