"""A station carries one service: its Caddy, and a tunnel to each replica.

It is a daemon on the gateway, be that a rented machine or the launcher's own computer. It obeys
the last orders that it got and writes a report, so traffic needs no controller. These are the calls
on it. station_daemon.py is the process itself.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO, Any

from . import caddy, joblog, node, station_caddy

ROOT = f"{node.LASTING}/stations"  # on a rented gateway
ORDERS, REPORT, LOG = "orders.json", "report.json", "station.log"
CONTACT = "contact.json"  # when the controller last called, and when a limit ends the service
FORMAT = 2
FORMER = ".former-"  # before the name of a station of an older format, while it finishes its work
_LOCK = "station.lock"
_ANSWER_SECONDS = 5
_CONTACT_SECONDS = 3


def sync(
    name: str, orders: dict[str, Any], limit: tuple[str, float] | None, root: str = ROOT
) -> dict[str, Any] | None:
    """Return the report on these orders, or None if there is none yet.

    `limit` is the service's nearest one, and the seconds that it leaves. The report's times are on
    this machine's clock, whose reading is its `now`.
    """
    folder, orders = f"{root}/{name}", {**orders, "format": FORMAT}
    if (stored := node.load(f"{folder}/{ORDERS}")) and stored["format"] < FORMAT:
        os.rename(folder, f"{root}/{FORMER}{name}")
    for part in ("slots", "tunnels"):
        os.makedirs(f"{folder}/{part}", mode=0o700, exist_ok=True)
    os.chmod(folder, 0o700)
    _note_contact(f"{folder}/{CONTACT}", limit)
    if stored != orders:
        node.save(f"{folder}/{ORDERS}", orders)
    _start(folder)
    deadline, wanted = time.monotonic() + _ANSWER_SECONDS, digest(orders)
    while time.monotonic() < deadline:
        if (report := node.load(f"{folder}/{REPORT}")) and report["orders"] == wanted:
            return {**report, "now": time.time()}
        time.sleep(0.05)
    return None


def _note_contact(path: str, limit: tuple[str, float] | None) -> None:
    now, old = time.time(), node.load(path) or {"at": 0, "limit": None, "ends": 0}
    reason, ends = (limit[0], now + limit[1]) if limit else (None, 0.0)
    is_recent = abs(now - old["at"]) < _CONTACT_SECONDS
    if not (is_recent and reason == old["limit"] and abs(ends - old["ends"]) < 1):
        node.save(path, {"at": now, "limit": reason, "ends": ends})


def remove(name: str, root: str = ROOT) -> None:
    for folder in (f"{root}/{name}", f"{root}/{FORMER}{name}"):
        end(folder)
    if root == ROOT:
        node.remove(f"{caddy.SOCKETS}/{name}")


def end(folder: str) -> None:
    """End the station in this folder, and delete the folder."""
    node.remove(f"{folder}/{ORDERS}")
    with suppress(FileNotFoundError), open(f"{folder}/{_LOCK}") as lock:
        deadline = time.monotonic() + 20
        while not _take(lock) and time.monotonic() < deadline:
            time.sleep(0.05)
    station_caddy.end(folder)
    shutil.rmtree(folder, ignore_errors=True)


def read_log(name: str, offset: int, tail: int, root: str = ROOT) -> tuple[str, int]:
    """The log from an offset, or its last lines; and the offset to go on from."""
    return read_file(f"{root}/{name}/{LOG}", offset, tail)


def read_file(path: str, offset: int, tail: int) -> tuple[str, int]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if tail:
            data, offset = joblog.tail(path, tail)
            return data.decode(errors="replace"), offset
        file.seek(min(offset, file.seek(0, os.SEEK_END)))
        return file.read().decode(errors="replace"), file.tell()
    return "", 0


def wake() -> None:
    """On a rented gateway: start those that a boot or a kill has ended."""
    for name in os.listdir(ROOT):
        if os.path.exists(f"{ROOT}/{name}/{ORDERS}") and not name.startswith(FORMER):
            _start(f"{ROOT}/{name}")


def _start(folder: str) -> None:
    """Unless it runs. It inherits the lock, as its standard input."""
    with open(f"{folder}/{_LOCK}", "a") as lock, open(f"{folder}/{LOG}", "ab") as log:
        if _take(lock):
            node.remove(f"{folder}/{REPORT}")
            main = f"{os.path.dirname(os.path.realpath(__file__))}/main.py"
            script = 'exec 3<&0; "$0" -IS -X utf8 "$1" station <&3 3<&- &'
            subprocess.run(
                ["/bin/sh", "-c", script, sys.executable, main],
                cwd=folder,
                stdin=lock,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def _take(lock: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def digest(orders: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(orders, sort_keys=True).encode()).hexdigest()
