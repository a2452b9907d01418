"""Compares what a release has stored or printed with what today's code makes of it."""

import contextlib
import json
import sqlite3
from pathlib import Path

from sky_ext import codec
from sky_ext.cluster.status import Cluster, Spend
from sky_ext.managed.model import PoolStatus, Sweep
from sky_ext.managed.rented.model import Sent
from sky_ext.serve.views import Gateway, Service
from sky_ext.state import gateways, jobs, keepers, managed, records, rented, services
from sky_ext.state.migrations import MIGRATIONS
from sky_ext.task.task import Task

# By table, and for the mirror by kind.
RECORDS = {
    "rentals": records.Rental,
    "volumes": records.VolumeRecord,
    "jobs": jobs.Job,
    "awaited": jobs.Awaited,
    "batches": managed.Batch,
    "machines": managed.Machine,
    "managed": managed.JobRecord,
    "keepers": keepers.Keeper,
    "services": services.ServiceRecord,
    "gateways": gateways.GatewayRecord,
    "mirror controller": rented.Record,
    "mirror reserved": bool,
    "mirror results": list[Path],
    "mirror declared": Task,
    "mirror job": Sent,
    "mirror sweep": Sweep,
    "mirror pool": PoolStatus,
    "mirror cluster": Cluster,
    "mirror spend": list[Spend],
    "mirror service": Service,
    "mirror gateway": Gateway,
}
# The fields that a migration removes on purpose. The head's record of the job has this one too.
RETIRED = {"awaited": ("workdir",)}


def schema(cli):
    with contextlib.closing(sqlite3.connect(cli.state / "state.db")) as state:
        return state.execute("PRAGMA user_version").fetchone()[0]


def opened_whole(cli):
    """Check that a migrated copy of the state has every stored field. Returns the tables in use."""
    with (
        contextlib.closing(sqlite3.connect(cli.state / "state.db")) as state,
        contextlib.closing(sqlite3.connect(":memory:")) as copy,
    ):
        state.backup(copy)
        before = _rows(copy)
        for migration in MIGRATIONS[schema(cli) :]:
            migration(copy)
        after = _rows(copy)
    for (table, row), old in before.items():
        record = codec.decode(RECORDS[table], after[table, row])
        for field in RETIRED.get(table, ()):
            old.pop(field, None)
        assert_holds(json.loads(json.dumps(codec.encode(record))), old, table)
    return {table for table, _ in before}


def _rows(state):
    found = {}
    for (table,) in state.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        name = "'mirror ' || kind" if table == "mirror" else f"'{table}'"
        for kind, row, text in state.execute(f"SELECT {name}, rowid, data FROM {table}"):
            found[kind, row] = json.loads(text)
    return found


def assert_holds(new, old, where):
    """`new` may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_holds(new_item, old_item, f"{where}[]")
    else:
        assert new == old, where


def shape(value, path=""):
    """Every key in a JSON value, and the type of each that is not null."""
    found = {path}
    if value is not None:
        found.add(f"{path}: {'float' if type(value) is int else type(value).__name__}")
    if isinstance(value, dict):
        return found.union(*(shape(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return found.union(*(shape(item, f"{path}[]") for item in value))
    return found


def shapes(cli, listings):
    """The keys and types that these commands print with `-o json`."""
    printed = {words: cli.run(*words.split(), "-o", "json", check=False) for words in listings}
    assert [result for result in printed.values() if not (result.stdout and result.json)] == []
    return set().union(*(shape(result.json, f"{words} ") for words, result in printed.items()))


def contents(folder):
    """The text of each file below a folder, by its path there. Hidden files are left out."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if "/." not in f"/{name}"}
