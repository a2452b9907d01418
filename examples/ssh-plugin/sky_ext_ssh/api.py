"""Runs machine.py on a host, through the user's own `ssh`: their keys, agent and known hosts."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sky_ext import parallel, waiting
from sky_ext.errors import (
    BadHost,
    CloudError,
    CloudUnreachable,
    CredentialsRejected,
    OfferUnavailable,
    Unsupported,
)
from sky_ext.provision import kit
from sky_ext.provision.instances import InstanceState

TIMEOUT = 300.0  # deleting a large workdir takes a while
ADDRESS = re.compile(
    r"(?:(?P<user>\w[-\w.@]*)@)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>\w[-\w.]*))"
    r"(?::(?P<port>[1-9][0-9]{0,4}))?",
    re.ASCII | re.IGNORECASE,
)
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=8",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "ClearAllForwardings=yes",
    "ControlPath=none",
    "ForwardAgent=no",
    "RemoteCommand=none",
)
_LOADER = 'import json,sys;r=json.load(sys.stdin);m={};exec(r["source"],m);m["answer"](r)'
_ANSWER = re.compile(r"^sky-ext-ssh (\{.*\})$", re.MULTILINE)  # a login script may print too


@dataclass(frozen=True, kw_only=True)
class Report(kit.Node):
    """What a machine says about itself. Its `cluster` is empty while it is free."""

    hourly_cost: float = 0.0
    started: str | None = None  # changes at each start; None while the node is stopped
    console: str = ""
    address: str = ""  # where its sshd listens, as the machine sees it
    port: int = 0
    cpus: int = 0
    memory_gb: int = 0
    disk_gb: int = 0

    @property
    def use(self) -> str:
        return f"{self.id} is in use by {self.cluster}." if self.cluster else f"{self.id} is free."


@dataclass(frozen=True)
class Ssh:
    """The user's `ssh` command, with a config file of their choice."""

    config_file: str | None

    def call(self, host: str, action: str, **arguments: Any) -> Report:
        """Have machine.py do one thing on a host. Each action is safe to repeat."""
        source = Path(__file__).with_name("machine.py").read_text(encoding="utf-8")
        request = json.dumps({"source": source, "action": action, **arguments})
        done = self._run(host, "-T", f"python3 -IBc {shlex.quote(_LOADER)}", request)
        if not (match := _ANSWER.search(done.stdout)):
            raise _failure(host, done)
        answer = json.loads(match[1])
        if "taken" in answer:
            raise OfferUnavailable(f"{host} {answer['taken']}.")
        if "error" in answer:
            raise BadHost(f"On {host}: {answer['error']}.", "Check its free space and permissions.")
        state = InstanceState.RUNNING if answer["started"] else InstanceState.STOPPED
        return Report(id=host, state=state, reason=state.value, **answer)

    def look(self, hosts: Sequence[str]) -> list[Report]:
        """Ask every host, or raise, since a machine that does not answer may hold a node."""
        return parallel.map_all(lambda host: self.call(host, "look"), hosts)

    def resolve(self, host: str) -> tuple[str, str, int]:
        """Return the user, host name and port that `ssh` would use, without connecting."""
        done = self._run(host, "-GT", "true", "")
        if done.returncode:
            raise _failure(host, done)
        found = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
        if "proxyjump" in found or "proxycommand" in found:
            raise Unsupported(
                f"{host} is behind a jump host, and sky-ext connects to nodes directly.",
                "List an address that this computer can reach, such as one on a VPN.",
            )
        return found["user"], found["hostname"], int(found["port"])

    def _run(
        self, host: str, flags: str, command: str, stdin: str
    ) -> subprocess.CompletedProcess[str]:
        parts = ADDRESS.fullmatch(host)
        assert parts, "Settings checks every address."
        words = ["ssh", flags, *(f"-o{option}" for option in _OPTIONS)]
        words += ["-F", os.path.expanduser(self.config_file)] if self.config_file else []
        words += ["-l", parts["user"]] if parts["user"] else []
        words += ["-p", parts["port"]] if parts["port"] else []
        words += ["--", parts["ipv6"] or parts["name"], command]
        waiting.checkpoint()
        try:
            return subprocess.run(
                words,
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=TIMEOUT,
                start_new_session=True,  # Ctrl-C must let a start land before the clean-up looks.
            )
        except FileNotFoundError as error:
            raise CloudError("The ssh command is missing.", "Install OpenSSH.") from error
        except subprocess.TimeoutExpired as error:
            raise CloudUnreachable(f"{host} did not answer in {TIMEOUT:.0f} s.") from error


def _failure(host: str, done: subprocess.CompletedProcess[str]) -> CloudError:
    """Type a failed run of `ssh` by the launcher's next move."""
    said = done.stderr.strip().rpartition("\n")[2].strip().rstrip(".") or "it gave no reason"
    if done.returncode != 255:  # The login worked.
        return BadHost(f"{host} cannot be a node: {said}.", "It needs Linux and Python 3.8+.")
    if re.search("Permission denied|Host key verification|authentication failures", said):
        return CredentialsRejected(
            f"Cannot log in to {host}: {said}.",
            "Make ssh log in there without a question: accept its host key, and use ssh-copy-id.",
        )
    return CloudUnreachable(f"Cannot reach {host}: {said}.", "Check that it is on and reachable.")
