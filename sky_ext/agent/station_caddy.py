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
from contextlib import suppress
from typing import IO, Any

from . import caddy, node, station_config
from .station_tunnel import free_port
from .wire import Refusal

_LOCK = "caddy.lock"  # Caddy holds it, and its process id is in it
_HOMES = ("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME")
_GARBAGE_PERCENT = "400"  # at Go's 100, its small heap is collected every few requests
_PAUSE_SECONDS = 2


class Caddy:
    def __init__(self, log: IO[bytes], requests: int) -> None:
        """`requests` is the pipe that takes its line for each request."""
        self.refusal = ""  # why it could not be started
        self.may_share_port = False
        self.settles_at = 0.0  # a reload can fail a slot's check, and holds requests until the next
        self._log, self._requests = log, requests
        self._process: subprocess.Popen[bytes] | None = None
        self._settings: dict[str, Any] = {}
        self._check_port = 0
        self._not_before = 0.0

    def follow(self, settings: dict[str, Any], source: list[str | None]) -> None:
        if self._process and self._process.poll() is None:
            if settings["port"] != self._settings["port"]:
                _check_port(settings)
            if settings != self._settings:
                _ask("POST", "/load", station_config.build(settings, self._check_port))
                self._settings = settings
                self.settles_at = time.monotonic() + station_config.check_seconds(settings["slots"])
        elif time.monotonic() >= self._not_before or settings != self._settings:
            self._not_before, self._settings = time.monotonic() + _PAUSE_SECONDS, settings
            try:
                self._start(settings, caddy.program(os.path.abspath(".."), source))
                self.refusal = ""
            except Refusal as refusal:
                self.refusal = " ".join(refusal.args)

    def _start(self, settings: dict[str, Any], program: str) -> None:
        end(".")
        if not self.may_share_port:
            _check_port(settings)
        self._check_port = free_port()
        node.save("caddy.json", station_config.build(settings, self._check_port))
        with open(_LOCK, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._process = subprocess.Popen(
                [program, "run", "--config", "caddy.json"],
                env={**dict.fromkeys(_HOMES, os.getcwd()), "GOGC": _GARBAGE_PERCENT},
                stdin=lock,
                stdout=self._requests,
                stderr=self._log,
            )
            lock.write(str(self._process.pid))

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


def in_flight(folder: str = ".") -> dict[str, int]:
    """Return the number of requests and WebSockets that each slot has, by its `dial`."""
    listed = json.loads(_ask("GET", "/reverse_proxy/upstreams", folder=folder))
    return {each["address"]: each["num_requests"] for each in listed}


def waiting() -> float:
    """Return the number of open requests that count as load, those that are held included."""
    handler = f'handler="{station_config.COUNTER}"'
    series = rf"(?m)^caddy_http_requests_in_flight{{[^}}]*{handler}[^}}]*}} (\S+)$"
    return sum(map(float, re.findall(series, _ask("GET", "/metrics").decode())))


def _check_port(settings: dict[str, Any]) -> None:
    """Caddy would share the port with another program that allows it."""
    if not settings["socket"] and not is_free(settings["port"]):
        name = os.path.basename(os.getcwd())
        raise Refusal(
            f"Another program is listening on port {settings['port']}.",
            f"`sky-ext serve update {name} --port PORT` moves the service.",
        )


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


def _ask(method: str, path: str, data: object = None, folder: str = ".") -> bytes:
    connection = http.client.HTTPConnection("127.0.0.1")
    with socket.socket(socket.AF_UNIX) as admin:
        admin.settimeout(10)
        admin.connect(f"{folder}/{station_config.ADMIN}")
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
