"""One service's Caddy, from the station's folder: keeping it running, and asking for its load."""

from __future__ import annotations

import fcntl
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import time
from collections import deque
from contextlib import suppress
from typing import IO, Any

from . import caddy, node, station_config
from .station_tunnel import free_port
from .wire import Refusal

_LOCK = "caddy.lock"  # Caddy holds it, and its process id is in it
_HOMES = ("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME")
_GARBAGE_PERCENT = "400"  # at Go's 100, reading a slot sets off a collection every few requests
_PAUSE_SECONDS = 2
_AVERAGED_SECONDS = 10


class Caddy:
    def __init__(self, log: IO[bytes]) -> None:
        self.refusal = ""  # why it could not be started
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None
        self._settings: dict[str, Any] = {}
        self._check_port = 0
        self._not_before = 0.0
        self._counted = 0.0
        self._samples: deque[tuple[float, float, float]] = deque()  # time, arrivals, in flight

    def follow(self, settings: dict[str, Any], source: list[str | None]) -> None:
        if self._process and self._process.poll() is None:
            if settings != self._settings:
                _ask("POST", "/load", station_config.build(settings, self._check_port))
                self._settings, self._counted = settings, 0
        elif time.monotonic() >= self._not_before:
            self._not_before = time.monotonic() + _PAUSE_SECONDS
            try:
                self._start(settings, caddy.program(os.path.abspath(".."), source))
                self.refusal = ""
            except Refusal as refusal:
                self.refusal = " ".join(refusal.args)

    def _start(self, settings: dict[str, Any], program: str) -> None:
        end(".")
        if not settings["socket"] and not is_free(settings["port"]):  # Caddy would share it
            raise Refusal(f"Another program is listening on port {settings['port']}.")
        self._check_port, self._settings, self._counted = free_port(), settings, 0
        node.save("caddy.json", station_config.build(settings, self._check_port))
        with open(_LOCK, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._process = subprocess.Popen(
                [program, "run", "--config", "caddy.json"],
                env={**dict.fromkeys(_HOMES, os.getcwd()), "GOGC": _GARBAGE_PERCENT},
                stdin=lock,
                stdout=self._log,
                stderr=self._log,
            )
            lock.write(str(self._process.pid))

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def in_flight(self) -> dict[str, int]:
        """By the slot's `dial`."""
        listed = json.loads(_ask("GET", "/reverse_proxy/upstreams"))
        return {each["address"]: each["num_requests"] for each in listed}

    def load(self, window: float) -> dict[str, float]:
        """Of the requests that were let in, those that wait for a replica included."""
        text, now = _ask("GET", "/metrics").decode(), time.monotonic()
        waiting = _metric(text, "in_flight")
        counted = _metric(text, "total") + waiting
        self._samples.append((now, max(0.0, counted - self._counted), waiting))
        self._counted = max(counted, self._counted)
        while self._samples[0][0] < now - window:
            self._samples.popleft()
        recent = [each[2] for each in self._samples if each[0] >= now - _AVERAGED_SECONDS]
        return {
            "rate": round(sum(each[1] for each in self._samples) / window, 3),
            "in_flight": round(sum(recent) / len(recent), 2),
        }


def is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def end(folder: str) -> None:
    """The Caddy that a killed station has left behind."""
    with suppress(FileNotFoundError), open(f"{folder}/{_LOCK}") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with suppress(ValueError, ProcessLookupError):
                os.kill(int(lock.read()), signal.SIGKILL)
                fcntl.flock(lock, fcntl.LOCK_EX)


def _metric(text: str, name: str) -> float:
    series = rf'(?m)^caddy_http_requests_{name}{{[^}}]*handler="reverse_proxy"[^}}]*}} (\S+)$'
    return sum(map(float, re.findall(series, text)))


def _ask(method: str, path: str, data: object = None) -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1")
    with socket.socket(socket.AF_UNIX) as admin:
        admin.settimeout(10)
        admin.connect(station_config.ADMIN)
        connection.sock = admin
        body = None if data is None else json.dumps(data)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            answer = reply.read()
        except http.client.HTTPException as error:
            raise ConnectionError(repr(error)) from None
    if reply.status != 200:
        raise Refusal(f"Caddy refused: {answer.decode(errors='replace').strip()}")
    return answer
