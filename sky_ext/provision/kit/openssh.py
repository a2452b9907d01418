"""The user's own `ssh`, with their aliases, jump hosts, agent, known hosts and shared connections.

Nothing here ever prompts. A connection that the user has opened is used and never replaced.
Otherwise the first call opens one of ours, which serves the next calls and closes once it is idle.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from sky_ext import home, parallel, waiting
from sky_ext.errors import CloudError, CloudUnreachable, CredentialsRejected, SkyExtError
from sky_ext.provision.kit import programs

CHANNELS = 2
CONNECT_SECONDS = 10
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[-\w.@\\]*)@)?"
    r"(?:(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>\w[-+\w.]*))(?::(?P<port>[1-9][0-9]{0,4}))?"
    r"|(?P<bare_ipv6>[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]+))",
    re.ASCII | re.IGNORECASE,
)
_OPTIONS = (
    "BatchMode=yes",
    f"ConnectTimeout={CONNECT_SECONDS}",
    "ServerAliveInterval=7",
    "ServerAliveCountMax=3",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "LogLevel=ERROR",  # This leaves out banners, and still says why a login failed.
)
# A route is stored, so the choice between the user's connection and ours is made at each call.
# On the user's, three commands have a session each, and are counted by files that name their
# processes. The rest share a fourth, which leaves room for the user's own shells.
# Our socket's path is relative, since a whole one may have only about a hundred bytes.
_CHOOSE_CONNECTION = """\
folder=$1 name=$2 python=$3 carrier=$4; shift 4
export SSH_ASKPASS="$folder/refuse" SSH_ASKPASS_REQUIRE=force
if ssh -O check "$@" </dev/null >/dev/null 2>&1; then
  set -- ssh -oControlMaster=no "$@"
  [ -n "$name" ] && [ -x "$python" ] && [ -r "$carrier" ] || exec "$@"
  true 2>/dev/null >"$folder/$name.$$" || exec "$@"
  count=0
  for file in "$folder/$name".*; do
    if kill -0 "${file##*.}" 2>/dev/null; then count=$((count + 1)); else rm -f "$file"; fi
  done
  [ $count -gt 3 ] || exec "$@"
  rm -f "$folder/$name.$$"
  exec "$python" -IS "$carrier" "$folder" "$name-carrier" "$@"
fi
[ -n "$name" ] && [ -w "$folder" ] && cd "$folder" &&
exec ssh -oControlMaster=auto -oControlPath="$name-%C" -oControlPersist=30 "$@"
exec ssh -oControlPath=none "$@"
"""
_CARRIER = os.path.join(os.path.dirname(__file__), "carrier.py")
# Batch mode does not reach the `ssh` that dials a jump host. Left without an answer, that one would
# try empty passwords, which can lock the account.
_ASKED = "a login on the way asked a question"
_REFUSE = f"""#!/bin/sh
[ "$SSH_ASKPASS_PROMPT" = none ] && exit
echo "{_ASKED}: $1" >&2
kill $PPID
"""
_PROXY_FAILED = re.compile(r"closed by (UNKNOWN|remote host)")
_NOISE = re.compile(r"UNKNOWN port|kex_exchange|stdio forwarding failed|^Warning: Permanently")
# The host has too many sessions or logins just now, and has run nothing.
_CROWDED = re.compile(r"(?s)Session open refused.*Permission denied|Exceeded MaxStartups")
_CROWDED_SECONDS = 10.0
_REFUSAL_SECONDS = 30.0

_refusals: dict[tuple[Host, str | None], tuple[float, CloudError]] = {}
_logins: dict[Host, parallel.Started[object]] = {}


class ConnectionClosed(CloudUnreachable):
    """The login needs a person, and the connection that they share with us is not open."""


class LoginRefused(CredentialsRejected):
    """The host accepts none of the keys that `ssh` has."""


@dataclass(frozen=True)
class Host:
    """A machine that the user can log in to."""

    address: str  # This is [USER@]HOST[:PORT], where HOST may be an alias.
    ssh_config: str | None = None  # `ssh` reads this file in place of ~/.ssh/config.
    user: str | None = None  # A user in the address wins over this one.
    identity_file: str | None = None

    def __post_init__(self) -> None:
        check_address(self.address)

    def command(self) -> tuple[str, ...]:
        """Return a command that takes one more argument: text for the host's login shell."""
        return self._command(self._socket)

    def run(
        self,
        text: str,
        stdin: bytes = b"",
        timeout: float = 60.0,
        interruptible: bool = True,
        heard: Callable[[], object] = lambda: None,
    ) -> subprocess.CompletedProcess[bytes]:
        """Have the login shell run `text`, and return whatever came of it. Raise if `ssh` failed.

        A call that changes the host should not be `interruptible`, so that it has landed before
        the clean-up looks. `heard` is called at the first output.
        """
        waiting.checkpoint()
        self._await_login()
        return self._call(text, stdin, timeout, interruptible, heard)

    def begin_login(self) -> None:
        """Open our connection in the background, for a call that is about to come."""
        _logins[self] = parallel.Started(partial(self._call, "true", b"", 60.0, True, lambda: None))

    def _await_login(self) -> None:
        """Wait for a login that is under way, so that there is only one. Raise if it failed."""
        if login := _logins.get(self):
            while not login.done():
                waiting.sleep(0.003)
            _logins.pop(self, None)
            login.result()

    def _call(
        self,
        text: str,
        stdin: bytes,
        timeout: float,
        interruptible: bool,
        heard: Callable[[], object],
    ) -> subprocess.CompletedProcess[bytes]:
        self._spare_logins()
        for _ in waiting.poll(_CROWDED_SECONDS, 0.5):
            with nullcontext() if interruptible else waiting.uninterruptible():
                done = _run(self, (*self.command(), text), stdin, timeout, heard)
            if done.returncode != 255 or done.stdout or not _CROWDED.search(_text(done.stderr)):
                break
        if done.returncode == 255 and _PROXY_FAILED.search(_text(done.stderr)):
            # `ssh` discards a jump host's words while it makes a connection that is to be shared.
            probe = _run(self, (*self._command(""), "true"))
            done = probe if probe.returncode == 255 else done
        if done.returncode != 255:
            return done
        failure = self._failure(_text(done.stderr))
        if isinstance(failure, ConnectionClosed | LoginRefused):
            _refusals[self, os.environ.get("SSH_AUTH_SOCK")] = time.monotonic(), failure
        raise failure

    @property
    def hint(self) -> str:
        """Say what to do when the host gives no answer, for `Route.hint`."""
        return (
            f"Check that `{self.typed()}` works. If it asks for a password or a second factor, "
            f"open the shared connection again with `{self.typed('-MNf')}`."
        )

    def typed(self, *flags: str) -> str:
        """Return the command with which the user would log in."""
        return shlex.join(["ssh", *flags, *self._options, self._name])

    def resolved(self) -> dict[str, str]:
        """Return the options that `ssh` would use, in lower case, without connecting."""
        done = _run(self, ("ssh", "-G", *self._options, "--", self._name))
        return dict(line.partition(" ")[::2] for line in _text(done.stdout).splitlines())

    @property
    def _parts(self) -> re.Match[str]:
        parts = _ADDRESS.fullmatch(self.address)
        assert parts
        return parts

    @property
    def _name(self) -> str:
        return self._parts["name"] or self._parts["ipv6"] or self._parts["bare_ipv6"]

    @property
    def _options(self) -> list[str]:
        given = {
            "-F": self.ssh_config and absolute(self.ssh_config),
            "-i": self.identity_file and absolute(self.identity_file),
            "-l": self._parts["user"] or self.user,
            "-p": self._parts["port"],
        }
        return [word for flag, value in given.items() if value for word in (flag, value)]

    @property
    def _socket(self) -> str:
        # By itself, %C is the same for equal addresses behind different jump hosts.
        return hashlib.sha256(os.fsencode(self.typed())).hexdigest()[:12]

    def _command(self, socket: str) -> tuple[str, ...]:
        options = ["-T", *(f"-o{option}" for option in _OPTIONS)]
        script = ("sh", "-c", _CHOOSE_CONNECTION, "sky-ext-ssh", _folder(), socket)
        return (*script, sys.executable, _CARRIER, *options, *self._options, "--", self._name)

    def _spare_logins(self) -> None:
        """Raise a recent refusal again, since sites ban a computer that keeps failing to log in."""
        when, refusal = _refusals.get((self, os.environ.get("SSH_AUTH_SOCK")), (0.0, None))
        if refusal and time.monotonic() - when < _REFUSAL_SECONDS:
            check = ("ssh", "-O", "check", *self._options, "--", self._name)
            if _run(self, check).returncode:
                raise type(refusal)(refusal.message, refusal.hint)

    def _failure(self, stderr: str) -> CloudError:
        """Type a failure of `ssh` itself by the caller's next move."""
        lines = [line.strip() for line in stderr.splitlines() if line.strip()]
        telling = [line for line in lines if not _NOISE.search(line)] or lines
        said = telling[-1].rstrip(".") if telling else "the connection ended"
        if "Session open refused" in stderr and "Permission denied" in stderr:
            return CloudUnreachable(
                f"Could not ask {self.address}: its shared connection carries all that it can.",
                "Close some of the shells or log streams that use it.",
            )
        if "Host key verification failed" in stderr or "continue connecting" in stderr:
            return CredentialsRejected(
                f"Cannot log in to {self.address}: a host key is unknown or has changed.",
                f"Run `{self.typed()}`, and check the key that it shows.",
            )
        denied = re.search(r"Permission denied \((.*)\)|authentication failures", stderr)
        if _ASKED in stderr or (denied and self._person_could_log_in(denied[1] or "")):
            return self._closed()
        if denied:
            return LoginRefused(
                f"Cannot log in to {self.address}: {said}.",
                f"Make `{self.typed()}` log in without a question, such as with ssh-add or "
                "ssh-copy-id.",
            )
        hint = f"Check that it is on, and that `{self.typed()}` works."
        return CloudUnreachable(f"Could not ask {self.address}: {said}.", hint)

    def _person_could_log_in(self, methods: str) -> bool:
        """Tell a second factor from a wrong key, by the methods that the server still wants."""
        asks = "password" in methods or "keyboard-interactive" in methods
        return asks and ("publickey" not in methods or self._is_shared())

    def _is_shared(self) -> bool:
        return self.resolved().get("controlpath", "none") != "none"

    def _closed(self) -> ConnectionClosed:
        """Return the error. Its message has the cure, since statuses and logs leave out hints."""
        cure = f"Open one with `{self.typed('-MNf')}`"
        if not self._is_shared():
            cure += ", after giving the host a `ControlPath ~/.ssh/%C` line in your ssh config"
        return ConnectionClosed(
            f"Could not ask {self.address}: its login needs a password or a second factor, and no "
            f"shared connection is open. {cure}."
        )


def check_address(address: str) -> None:
    """Raise a `ValueError`, as a `Settings` class does, for what cannot name a host."""
    if not _ADDRESS.fullmatch(address):
        raise ValueError(f"a host is an alias or an address like USER@HOST:PORT, not {address!r}")


def absolute(path: str) -> str:
    """Return a path of this computer that means the same from any folder."""
    return os.path.abspath(os.path.expanduser(path))


def _folder() -> str:
    """Return the folder of our connections. Calls also work if it cannot be made."""
    folder = home.path() / "ssh" / "connections-1"
    if not os.access(folder / "refuse", os.X_OK):
        with suppress(OSError, SkyExtError):
            home.write(home.folder("ssh", folder.name) / "refuse", _REFUSE)
            (folder / "refuse").chmod(0o700)
    return str(folder)


def _run(
    host: Host,
    words: Sequence[str],
    stdin: bytes = b"",
    timeout: float = 20.0,
    heard: Callable[[], object] = lambda: None,
) -> subprocess.CompletedProcess[bytes]:
    if not shutil.which("ssh"):
        raise CloudError("The ssh command is missing.", "Install OpenSSH's client.")
    if not (done := programs.run(words, stdin, timeout, heard)):
        late = f"Could not ask {host.address}: it gave no answer in {timeout:.0f} s."
        raise CloudUnreachable(late, host.hint)
    return done


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
