"""Entry N takes the state file from version N to N + 1. Released entries never change."""

from __future__ import annotations

import json
import sqlite3
from typing import Any

_MANAGED = (
    "TABLE batches (id INTEGER PRIMARY KEY, name, kind, live, awake, data)",
    "TABLE machines (name TEXT PRIMARY KEY, batch, crew, live, data)",
    "TABLE managed (id INTEGER PRIMARY KEY, batch, crew, machine, share, status, live, data)",
    "INDEX live_batches ON batches (id) WHERE live",
    "INDEX awake_batches ON batches (id) WHERE awake",
    "INDEX live_machines ON machines (name, crew) WHERE live",
    "INDEX machines_by_batch ON machines (batch)",
    "INDEX jobs_by_crew ON managed (crew, machine, status, share) WHERE live",
    "INDEX jobs_by_machine ON managed (machine) WHERE machine NOT NULL",
    "INDEX jobs_by_batch ON managed (batch, live, status)",
)


def _create(database: sqlite3.Connection) -> None:
    for table in (
        "clusters (name TEXT PRIMARY KEY, data TEXT NOT NULL)",
        "history (name TEXT NOT NULL, ended REAL NOT NULL, data TEXT NOT NULL)",
        "volumes (name TEXT PRIMARY KEY, data TEXT NOT NULL)",
    ):
        database.execute(f"CREATE TABLE {table}")


def _key_by_rental(database: sqlite3.Connection) -> None:
    database.execute(
        "CREATE TABLE rentals (name_on_cloud TEXT PRIMARY KEY, name TEXT NOT NULL, "
        "claimed INTEGER NOT NULL, ended REAL, data TEXT NOT NULL)"
    )
    database.execute("CREATE INDEX by_end ON rentals (ended, name)")
    database.execute("CREATE UNIQUE INDEX claims ON rentals (name) WHERE claimed AND ended IS NULL")
    for table in ("history", "clusters"):
        for (text,) in database.execute(f"SELECT data FROM {table}").fetchall():
            new = _rental(json.loads(text))
            row = [new[key] for key in ("name_on_cloud", "name", "claimed", "ended")]
            database.execute("REPLACE INTO rentals VALUES (?, ?, ?, ?, ?)", (*row, json.dumps(new)))
        database.execute(f"DROP TABLE {table}")
    for table, key in (("jobs", "id"), ("awaited", "key")):
        columns = f"name_on_cloud, {key}, data, PRIMARY KEY (name_on_cloud, {key})"
        database.execute(f"CREATE TABLE {table} ({columns})")
    for table in ("services", "gateways"):
        database.execute(f"CREATE TABLE {table} (name TEXT PRIMARY KEY, data TEXT NOT NULL)")
    database.execute("CREATE TABLE keepers (cluster TEXT PRIMARY KEY, data TEXT NOT NULL)")
    database.execute("CREATE TABLE mirror (kind, key, data, PRIMARY KEY (kind, key))")
    database.execute("CREATE INDEX by_name ON rentals (name)")
    for definition in _MANAGED:
        database.execute(f"CREATE {definition}")
    present = "SELECT name_on_cloud FROM rentals WHERE claimed AND ended IS NULL"
    for (name,) in database.execute(present).fetchall():
        unknown_jobs = json.dumps({"key": "", "name_on_cloud": name})
        database.execute("INSERT INTO awaited VALUES (?, '', ?)", (name, unknown_jobs))


def _rental(old: dict[str, Any]) -> dict[str, Any]:
    for derived in ("cloud", "infra", "machine", "num_nodes", "stopped_cost"):
        del old[derived]
    status, claimed, cause = old.pop("status"), old.pop("setup_begun"), old.pop("stop_cause")
    note, saved_for = old.pop("reason"), old.pop("saved_for")
    hard = "BUDGET" if "budget" in note else "DURATION"
    known = cause in ("user", "idle", "budget", "duration", "unclaimed")
    causes = [hard, "IDLE"] if cause == "unsure" else [cause.upper()] if known else []
    phase = status if status != "INIT" else "STARTING" if claimed else "RENTING"
    armed, kept = old["armed"], old["preparation"]
    limits = ("idle_seconds", "wait_for", "max_cost", "max_duration", "down")
    task = kept and {key: kept[key] for key in ("setup", "envs", "file_mounts", "buckets")}
    return {
        **old,
        "note": note,
        # A node that stopped itself left no positive word that it had saved.
        "saved": saved_for == old["up_since"] and cause == "user",
        "claimed": claimed,
        "phase": "STOPPING" if (status, cause) == ("DEGRADED", "user") else phase,
        "stop": {"causes": causes, "certain": "probably" not in note} if causes else None,
        "armed": armed and {key: armed[key] for key in limits},
        "grace": armed["grace"] if armed else 0.0,
        "preparation": {"task": task, "secret_names": kept["secrets"]} if kept else None,
        "setup_key": kept.get("key"),
    }


def _shut_out_older_releases(database: sqlite3.Connection) -> None:
    """Release 0.1 would handle results by its own rules. The head now knows where they are."""
    database.execute("UPDATE awaited SET data = json_remove(data, '$.workdir')")
    _put_updates_on_trial(database)
    kept = database.execute(
        "SELECT name_on_cloud, machines.data, managed.data, batches.data FROM machines "
        "JOIN rentals ON rentals.name = machines.name AND claimed AND ended IS NULL "
        "JOIN managed ON managed.data LIKE '%Its results were not fetched.%' "
        "JOIN batches ON batches.id = managed.batch "
        "WHERE json_extract(machines.data, '$.spared') != ''"
    )
    for name_on_cloud, *texts in kept.fetchall():
        if left := _left_on_machine(*map(json.loads, texts)):
            data = json.dumps({**left, "name_on_cloud": name_on_cloud})
            database.execute(
                "REPLACE INTO awaited VALUES (?, ?, ?)", (name_on_cloud, left["key"], data)
            )


def _put_updates_on_trial(database: sqlite3.Connection) -> None:
    """In release 0.1, only a blue-green update waited, and one probe was a version's proof."""
    for name, text in database.execute("SELECT name, data FROM services").fetchall():
        service = json.loads(text)
        for version in service["versions"][1:]:
            version["blue_green"] = version["waits_for_switch"]
            version["proven"] = version["proven"] and not version["waits_for_switch"]
            version["waits_for_switch"] = not version["proven"]
        database.execute("UPDATE services SET data = ? WHERE name = ?", (json.dumps(service), name))


def _left_on_machine(
    machine: dict[str, Any], job: dict[str, Any], batch: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the record by which `start` and `down` fetch the results that the job left there.

    Release 0.1 forgot the key of the job's submit, so the head makes this one: see takeover.py.
    """
    if batch["kind"] == "job" and not batch["in_pool"]:  # A pipeline may have moved on.
        stage, is_there = machine["stage"], machine["batch"] == batch["id"]
    else:
        stage, is_there = job["stage"], job["last_machine"] == machine["name"]
    if not is_there:
        return None
    own = f"/job-{job['id']}" if batch["kind"] == "sweep" else ""
    declared = batch["stages"][stage]["held"]["stored"]["task"]["results"]
    results = {path: to + own for path, to in declared.items() if isinstance(to, str)}
    return {"key": f"managed-{job['id']}", "results": results, "managed": job["id"], "since": 0.0}


MIGRATIONS = (_create, _key_by_rental, _shut_out_older_releases)
