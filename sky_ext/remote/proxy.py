"""`ssh_proxy_command`: a program whose stdin and stdout lead to a node's sshd."""

from __future__ import annotations

import os
import re
import socket
import subprocess
import tempfile
from contextlib import suppress

from sky_ext.errors import NodeUnreachable
from sky_ext.state.records import Address

# Addresses and users come from clouds, and a shell or ssh gives many other characters a meaning.
PLAIN = re.compile(r"[A-Za-z0-9_][-A-Za-z0-9_.:]*")


class Tunnel:
    """Runs the command as OpenSSH runs a ProxyCommand."""

    def __init__(self, command: str, address: Address, user: str) -> None:
        host, port = address
        if not (PLAIN.fullmatch(host) and PLAIN.fullmatch(user)):
            raise NodeUnreachable(f"{user!r} at {host!r} cannot be given to ssh_proxy_command")
        values = {"%h": host, "%p": str(int(port)), "%r": user, "%%": "%"}
        line = re.sub(r"%.", lambda token: values.get(token[0], token[0]), command)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                ["sh", "-c", f"exec {line}"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
            )

    def failure(self) -> str:
        """Why the command has ended, or nothing if it has not failed."""
        with suppress(subprocess.TimeoutExpired):
            if code := self._process.wait(0.2):
                self._errors.seek(0)
                said = os.fsdecode(self._errors.read()).strip().splitlines()[-2:]
                return f"ssh_proxy_command failed: {' '.join(said) or f'exit status {code}'}"
        return ""

    def __enter__(self) -> Tunnel:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()
        self._process.terminate()
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._errors.close()
