"""A station's one OpenSSH connection to a replica: the forwarded port, heartbeats and its health.

The replica's host is a stranger's, so what it says is bounded and checked.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from typing import IO, Any

from . import node, replica

KEY = "key"
_SILENT_SECONDS = 5  # a replica speaks every second; after this it gets no new requests
_GREETING_SECONDS = 60
_LONGEST_PAUSE = 10.0
_SSH_OPTIONS = (
    "BatchMode=yes",
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "StrictHostKeyChecking=yes",
    "HostKeyAlias=replica",
    "CheckHostIP=no",
    "UpdateHostKeys=no",
    "ExitOnForwardFailure=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "LogLevel=ERROR",
)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Tunnel:
    def __init__(self, slot: int, way: dict[str, Any] | None, log: IO[bytes]) -> None:
        self.slot, self.way, self._log = slot, way, log
        self.address = ""  # for Caddy
        self._process: subprocess.Popen[bytes] | None = None
        self._said = {"health": "", "detail": ""}
        self._unread = b""
        self._heard = self._not_before = 0.0
        self._pause = 0.5

    @property
    def health(self) -> dict[str, str]:
        """The health is empty while the replica is not heard."""
        fresh = self._process and time.monotonic() - self._heard < _SILENT_SECONDS
        return self._said if fresh else {"health": "", "detail": ""}

    def tend(self) -> None:
        if self.way and not self._process and time.monotonic() >= self._not_before:
            self._not_before = time.monotonic() + self._pause
            self._connect(self.way)
        if self._process and self._process.stdin and self._process.stdout:
            with suppress(OSError):
                os.write(self._process.stdin.fileno(), b"\n")
            alive = time.monotonic() - self._heard < _GREETING_SECONDS
            with suppress(BlockingIOError):
                data = os.read(self._process.stdout.fileno(), 1 << 16)
                self._take(data)
                alive = bool(data)
            if not alive:
                self.close()
                self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    def close(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                pipe.close()
        self._process, self._said, self._unread = None, {"health": "", "detail": ""}, b""

    def _take(self, data: bytes) -> None:
        *lines, rest = (self._unread + data).split(b"\n")
        self._unread = rest[:4096]
        for line in lines[-3:]:
            with suppress(ValueError, TypeError, KeyError, RecursionError):  # such as a banner
                said = json.loads(line)
                if said["health"] in replica.HEALTHS:
                    self._said = {"health": said["health"], "detail": str(said["detail"])[:300]}
                    self._heard, self._pause = time.monotonic(), 0.5

    def _connect(self, way: dict[str, Any]) -> None:
        environment = None
        if way["folder"]:
            self.address = f"localhost:{way['port']}"
            command = ["sh", "-c", replica.COMMAND]
            environment = {"HOME": way["folder"], "PATH": os.environ.get("PATH", os.defpath)}
        else:
            self.address = f"127.0.0.1:{free_port()}"
            command = self._ssh(way)
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=self._log, bufsize=0
        )
        for each in filter(None, (self._process.stdin, self._process.stdout)):
            os.set_blocking(each.fileno(), False)
        self._heard = time.monotonic()

    def _ssh(self, way: dict[str, Any]) -> list[str]:
        known = f"slots/{self.slot}.host"
        node.write(known, f"replica {way['host_key']}\n")
        options = [*_SSH_OPTIONS, f"UserKnownHostsFile={known}"]
        options += [f"ProxyCommand={way['proxy']}"] if way["proxy"] else []
        return [
            *("ssh", "-F", os.devnull, "-T", "-i", KEY, *(f"-o{each}" for each in options)),
            *("-L", f"{self.address}:localhost:{way['port']}", "-p", str(way["ssh_port"])),
            *("-l", way["user"], "--", way["host"], "true"),  # the key has a command of its own
        ]
