"""Reads what a supervisor of protocol 1 writes and sends, which it does until its job ends."""

from __future__ import annotations

from typing import Any

from .. import node
from ..wire import PROTOCOL

# This holds the places of each job's results. In the record, its supervisor would erase them.
PLACES = f"{node.PERSISTENT_DIR}/jobs/protocol-1-places"
# The fields that the first release did not have.
_LATER_FIELDS = {"command": None, "workdir": None, "hourly_cost": None, "share": 0}


def current_record(job: dict[str, Any]) -> dict[str, Any]:
    """Return a job's record in today's format."""
    if job.get("protocol", 1) >= PROTOCOL:
        return job
    places = (node.load(PLACES) or {}).get(str(job["id"]))
    job = {**_LATER_FIELDS, "envs": {}, **job, "protocol": PROTOCOL, "places": places}
    if job["ended"]:
        job.setdefault("cause", "cancelled" if job["status"] == "CANCELLED" else "exit")
        if places is not None:  # Nothing has staged its results, so any job could harm them.
            job["places"] = ["/"]
    return job


def current_order(order: dict[str, Any]) -> dict[str, Any]:
    """Return a supervisor's order to run a script in today's format."""
    if order.get("protocol", 1) >= PROTOCOL:
        return order
    later = {"job": None, "workdir": None, "has_results": False, "notes_start": False}
    return {**later, **order, "isolate": "left_out" in order}
