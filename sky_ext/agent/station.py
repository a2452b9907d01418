"""A station carries one service: its Caddy, and a tunnel to each replica.

It is a daemon on the gateway, be that a rented machine or the launcher's own computer. It obeys
the last orders that it got and writes a report, so traffic needs no controller.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from typing import IO, Any

from . import caddy, joblog, node, station_caddy, station_config
from .station_tunnel import KEY, Tunnel
from .wire import Refusal

ROOT = f"{node.LASTING}/stations"  # on a rented gateway
_ORDERS, _REPORT, _LOG, _LOCK = "orders.json", "report.json", "station.log", "station.lock"
_FORMAT = 1
_TICK = 0.2
_ANSWER_SECONDS = 5
_SETTLED_SECONDS = 1  # by then, a request that had read a slot's old address is counted


def sync(name: str, orders: dict[str, Any], root: str = ROOT) -> dict[str, Any] | None:
    """Returns the report on these orders, or None if there is none yet."""
    folder, orders = f"{root}/{name}", {**orders, "format": _FORMAT}
    os.makedirs(f"{folder}/slots", mode=0o700, exist_ok=True)
    os.chmod(folder, 0o700)
    if node.load(f"{folder}/{_ORDERS}") != orders:
        node.save(f"{folder}/{_ORDERS}", orders)
    _start(folder)
    deadline, wanted = time.monotonic() + _ANSWER_SECONDS, _digest(orders)
    while time.monotonic() < deadline:
        if (report := node.load(f"{folder}/{_REPORT}")) and report["orders"] == wanted:
            return dict(report)
        time.sleep(0.05)
    return None


def remove(name: str, root: str = ROOT) -> None:
    folder = f"{root}/{name}"
    node.remove(f"{folder}/{_ORDERS}")
    with suppress(FileNotFoundError), open(f"{folder}/{_LOCK}") as lock:
        deadline = time.monotonic() + 20
        while not _take(lock) and time.monotonic() < deadline:
            time.sleep(0.05)
    station_caddy.end(folder)
    if root == ROOT:
        node.remove(f"{caddy.SOCKETS}/{name}")
    shutil.rmtree(folder, ignore_errors=True)


def read_log(name: str, offset: int, tail: int, root: str = ROOT) -> tuple[str, int]:
    """The log from an offset, or its last lines; and the offset to go on from."""
    return read_file(f"{root}/{name}/{_LOG}", offset, tail)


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
        if os.path.exists(f"{ROOT}/{name}/{_ORDERS}"):
            _start(f"{ROOT}/{name}")


def _start(folder: str) -> None:
    """Unless it runs. It inherits the lock, as its standard input."""
    with open(f"{folder}/{_LOCK}", "a") as lock, open(f"{folder}/{_LOG}", "ab") as log:
        if _take(lock):
            node.remove(f"{folder}/{_REPORT}")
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


def _digest(orders: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(orders, sort_keys=True).encode()).hexdigest()


def serve() -> None:
    """The daemon, in the station's folder. It ends when its orders are gone."""
    with suppress(OSError, ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        wanted = 10240 if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
    station = _Station(sys.stderr.buffer)
    try:
        while orders := node.load(_ORDERS):
            station.tick(orders)
            time.sleep(_TICK)
    finally:
        station.close()


def _show_signs(wanted: set[str]) -> None:
    os.makedirs(station_config.SIGNS, exist_ok=True)
    shown = set(os.listdir(station_config.SIGNS))
    for name in shown - wanted:
        os.unlink(f"{station_config.SIGNS}/{name}")
    for name in wanted - shown:
        os.close(os.open(f"{station_config.SIGNS}/{name}", os.O_CREAT, 0o600))


class _Station:
    def __init__(self, log: IO[bytes]) -> None:
        self._log = log
        self._caddy = station_caddy.Caddy(log)
        self._tunnels: dict[str, Tunnel] = {}
        self._files: dict[str, str] = {}
        self._served: dict[str, float] = {}  # when each replica's slot last led to it
        self._load = {"rate": 0.0, "in_flight": 0.0}
        self._measured = 0.0
        self._problem = ""

    def tick(self, orders: dict[str, Any]) -> None:
        problem, replicas = "", {}
        try:
            self._put(KEY, orders["key"])
            _show_signs({orders["token"], *[station_config.CLOSED] * orders["closed"]})
            self._tend(orders)
            self._caddy.follow(orders["settings"], orders["caddy"])
            replicas = self._look(orders)
        except Refusal as refusal:
            problem = " ".join(refusal.args)
        except OSError as error:
            problem = self._caddy.refusal or f"Its Caddy is not running: {error}."
        with suppress(OSError):  # a full disk must not end the traffic
            if problem and problem != self._problem and self._measured:
                self._say(problem)
            self._problem = problem
            report = {"orders": _digest(orders), "problem": problem, "replicas": replicas}
            self._put(_REPORT, json.dumps({**report, **self._load}))

    def close(self) -> None:
        self._caddy.close()
        for tunnel in self._tunnels.values():
            tunnel.close()

    def _tend(self, orders: dict[str, Any]) -> None:
        wanted, slots = orders["replicas"], range(orders["settings"]["slots"])
        for name, order in wanted.items():
            free = set(slots) - {tunnel.slot for tunnel in self._tunnels.values()}
            if name not in self._tunnels and free:
                self._tunnels[name] = Tunnel(min(free), order["way"], self._log)
        addresses = {}
        for name, tunnel in list(self._tunnels.items()):
            if name not in wanted:
                self._tunnels.pop(name).close()
                self._served.pop(name, None)
                continue
            tunnel.way = wanted[name]["way"]
            tunnel.tend()
            if serves := wanted[name]["serving"] and tunnel.health["health"] == "ready":
                addresses[tunnel.slot], self._served[name] = tunnel.address, time.monotonic()
            before = self._files.get(station_config.slot_path(tunnel.slot), station_config.EMPTY)
            if serves != (before != station_config.EMPTY):
                self._say(f"Replica {name} {'gets' if serves else 'gets no more'} requests.")
        for slot in slots:
            self._put(station_config.slot_path(slot), addresses.get(slot, station_config.EMPTY))

    def _look(self, orders: dict[str, Any]) -> dict[str, Any]:
        now, busy = time.monotonic(), self._caddy.in_flight()
        if now - self._measured > 0.5:
            self._load, self._measured = self._caddy.load(orders["window"]), now
            caddy.trim_log(_LOG)
        return {
            name: {
                **tunnel.health,
                "drained": not busy.get(station_config.dial(tunnel.slot))
                and now - self._served.get(name, -_SETTLED_SECONDS) >= _SETTLED_SECONDS,
            }
            for name, tunnel in self._tunnels.items()
        }

    def _put(self, path: str, text: str) -> None:
        if self._files.get(path) != text:
            node.write(path, text)
            self._files[path] = text

    def _say(self, text: str) -> None:
        with suppress(OSError):
            os.write(self._log.fileno(), f"{time.strftime('%Y/%m/%d %H:%M:%S')} {text}\n".encode())
