"""Runs one command on a node, and gives its stdin and stdout as a `Pipe`.

The command runs over SSH, perhaps through a proxy command, or through a route. paramiko is slow to
import, so the functions that need it import it.
"""

from __future__ import annotations

import fcntl
import logging
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from sky_ext import routes, waiting
from sky_ext.agent import node
from sky_ext.agent.wire import CHUNK, GREETING, Link
from sky_ext.errors import NodeUnreachable, StateError
from sky_ext.remote import ssh_files
from sky_ext.remote.ssh_files import PLAIN_WORD
from sky_ext.routes import Route
from sky_ext.state.records import Address, Login

if TYPE_CHECKING:
    import paramiko

T = TypeVar("T")

WAKE_SECONDS = 0.2  # A blocked read or write looks this often whether it has been called off.
SILENCE_SECONDS = 45  # Agents send a heartbeat every five seconds.

_CONNECT_SECONDS = 5
_BANNER_SECONDS = 8  # A dead forwarded port may accept and then stay silent.
_LOGIN_SECONDS = 20
_STUCK_SECONDS = 0.5
_EXIT_SECONDS = 0.2  # A child gets this long to end by itself.
_TAIL_BYTES = 2000
_QUERY = re.compile(r'(?<=\w)\?\w+=[^\s"]+')  # A URL may quote the whole command in this part.
# This is past sshd's own limit, so that sshd starts each rekey. During one of its own, paramiko
# deadlocks on a message that needs an answer, such as a keepalive or the channel's end.
_REKEY_BYTES = 1 << 40
_WINDOW = 3 << 20  # One connection holds at most this much in memory.

# A local node gets what finds programs and reaches package indexes, and no credentials.
LOCAL_VARIABLES = re.compile(
    r"PATH|USER|LOGNAME|LANG|LC_\w+|TZ|TERM|TMPDIR|LD_LIBRARY_PATH|CUDA_HOME"
    r"|(?i:\w+_proxy)|PIP_\w+|UV_\w+|SSL_CERT_\w+|\w+_CA_BUNDLE"
)


# With no handler, Python would print a traceback for each node that is not listening yet.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class Socket(Protocol):
    def recv(self, size: int, /) -> bytes: ...
    def send(self, data: bytes, /) -> int: ...


@dataclass
class Pipe:
    """The two byte streams of a command. A read or a write raises after too long a silence."""

    socket: Socket  # Its timeout is WAKE_SECONDS.
    close: Callable[[], None]
    complaint: Callable[[], str] = lambda: ""  # It gives the command's last line on stderr.
    unread: Callable[[], int] = lambda: 0  # It grows with heartbeats while we only write.
    hint: str = ""  # This says what to do when the command gets no answer.

    def read(self, size: int) -> bytes:
        return self._retry_timeouts(lambda: self.socket.recv(size))

    def write(self, data: bytes) -> None:
        done = 0

        def some() -> int:
            return self.socket.send(data[done : done + CHUNK])

        while done < len(data):
            if not (sent := self._retry_timeouts(some)):
                raise EOFError("the connection closed")
            done += sent

    def lost(self, label: str, error: Exception, has_greeted: bool) -> NodeUnreachable:
        """Return the error for a read or a write that has failed, with the command's own words."""
        said = self.complaint().rstrip(".")
        hint = "`sky-ext status --refresh` shows its state. The command is safe to run again."
        if said and not has_greeted:
            message = f"The way to {label} failed: {said}."
        else:
            message = f"The connection to {label} was lost: {error}{said and f' ({said})'}."
        return NodeUnreachable(message, self.hint or hint)

    def _retry_timeouts(self, call: Callable[[], T]) -> T:
        silence = Silence(self.unread)
        while True:
            try:
                return call()
            except TimeoutError:
                silence.check()


class Silence:
    """Times one read or write. A slow link is not a dead one while heartbeats arrive."""

    def __init__(self, unread: Callable[[], int]) -> None:
        self._unread = unread
        self._last = unread()
        self._since = time.monotonic()

    def check(self) -> None:
        """Raise if the command has been called off, or the other side is gone."""
        waiting.checkpoint()
        if (unread := self._unread()) != self._last:
            self._last, self._since = unread, time.monotonic()
        if time.monotonic() - self._since > SILENCE_SECONDS:
            raise ConnectionError(f"no answer for {SILENCE_SECONDS} s")


def local_environment(folder: str) -> dict[str, str]:
    """Return the environment of a local node's processes."""
    kept = {name: value for name, value in os.environ.items() if LOCAL_VARIABLES.fullmatch(name)}
    return {**kept, "HOME": folder}


def route_environment(route: Route) -> dict[str, str]:
    """Return the environment of a route's commands."""
    return local_environment(route.folder) if route.folder else dict(os.environ)


def open_route(route: Route, command: str) -> Pipe:
    """Start a command on the node to which this route leads."""
    env = route_environment(route)
    if route.folder:  # All that it starts ends with the node, even before an agent runs there.
        env[node.MARK] = route.folder
    else:  # With no terminal and no dialog, not even a jump host's ssh can ask for a password.
        env["SSH_ASKPASS_REQUIRE"] = "never"
    try:
        child = _Child(route.command, env=env, cwd="/", start_new_session=True)
    except OSError as error:
        problem = f"`{route.command[0]}` cannot be run on this computer: {error.strerror}"
        raise NodeUnreachable(problem, "Install it, or put it on the PATH.") from error
    child.socket.settimeout(WAKE_SECONDS)
    pipe = Pipe(child, child.close, child.last_words, child.unread, route.hint)
    try:
        # If the command has ended already, the first read reports that with its last words.
        with suppress(BrokenPipeError, ConnectionResetError):
            pipe.write(routes.line(command))
    except BaseException:
        pipe.close()
        raise
    return pipe


def has_shell(route: Route) -> bool:
    """Return whether the route runs a command, whatever has become of the node's agent."""
    script = f"echo; echo {GREETING} ready"
    with suppress(NodeUnreachable, EOFError, OSError), closing(open_route(route, script)) as pipe:
        return bool(Link(pipe.read, pipe.write).greeting())
    return False


def open_ssh(
    login: Login, address: Address, key_path: Path, command: str, proxy: str | None = None
) -> Pipe:
    """Start a command over SSH. Pin the host key in `login` once our own key is accepted."""
    import paramiko

    key = _load_key(key_path)
    with ExitStack() as undo:
        tunnel = _proxy_command(proxy, address, login.user) if proxy else None
        if tunnel:
            undo.callback(tunnel.close)
        try:
            connection = tunnel.socket if tunnel else undo.enter_context(_dial(address))
            transport = paramiko.Transport(connection, default_window_size=_WINDOW)
            undo.callback(_hang_up, transport, connection)
            # GCM needs no separate MAC, which is a good part of the time that bulk data takes.
            options = transport.get_security_options()
            options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)
            # A rekey waits behind all the data in flight. The watchdog knows slow from dead.
            transport.clear_to_send_timeout = math.inf
            transport.packetizer.REKEY_BYTES = _REKEY_BYTES
            transport.banner_timeout = _LOGIN_SECONDS if tunnel else _BANNER_SECONDS
            transport.start_client(timeout=_LOGIN_SECONDS)
            host_key = _checked_host_key(transport, login)
            transport.auth_timeout = _LOGIN_SECONDS
            transport.auth_publickey(login.user, key)
            channel = transport.open_session(timeout=_LOGIN_SECONDS)
            channel.exec_command(command)
        except (OSError, EOFError, paramiko.SSHException) as error:
            why = getattr(error, "strerror", None) or str(error) or "the connection closed"
            if tunnel and tunnel.has_failed():
                why = f"ssh_proxy_command failed: {tunnel.last_words()}"
            raise NodeUnreachable(f"{address[0]}:{address[1]}: {why.rstrip('.')}") from error
        login.host_key, login.key_may_change = host_key, False
        channel.settimeout(WAKE_SECONDS)
        watched = _Watched(channel, lambda: _hang_up(transport, connection))
        undo.callback(watched.close)
        return Pipe(watched, undo.pop_all().close, lambda: _complaint(channel), watched.unread)


class _Watched:
    """A channel with a watchdog, which hangs up on a call that is stuck.

    The channel's own timeout does not cover a call that is stuck in the socket or behind a rekey.
    """

    def __init__(self, channel: paramiko.Channel, hang_up: Callable[[], None]) -> None:
        self._channel, self._hang_up = channel, hang_up
        self._call: tuple[Context, Silence] | None = None
        self._error: BaseException | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def recv(self, size: int) -> bytes:
        return self._watched(lambda: self._channel.recv(size))

    def send(self, data: bytes) -> int:
        return self._watched(lambda: self._channel.send(data))

    def unread(self) -> int:
        return len(self._channel.in_buffer)

    def close(self) -> None:
        self._closed.set()

    def _watched(self, call: Callable[[], T]) -> T:
        import paramiko

        self._call = copy_context(), Silence(self.unread)
        try:
            return call()
        except paramiko.SSHException as error:
            raise ConnectionError(str(error)) from error
        except EOFError:
            raise EOFError("the connection closed") from None
        finally:
            self._call = None
            if self._error:
                raise self._error

    def _watch(self) -> None:
        earlier = None
        while not self._closed.wait(_STUCK_SECONDS):
            if (call := self._call) and call is earlier:
                context, silence = call
                try:
                    context.run(silence.check)
                except BaseException as error:
                    self._error = error
                    self._hang_up()
                    return
            earlier = call


def _dial(address: Address) -> socket.socket:
    connection = socket.create_connection(address, _CONNECT_SECONDS)
    # Without this, every small message waits for a delayed acknowledgement.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _load_key(path: Path) -> paramiko.PKey:
    import paramiko

    ssh_files.make_private(path)
    try:
        return paramiko.Ed25519Key.from_private_key_file(str(path))
    except (OSError, paramiko.SSHException) as error:
        raise StateError(
            f"The cluster's SSH key {path} cannot be read: {error}.",
            "Restore it from a backup. `sky-ext stop` and `sky-ext down` work without it.",
        ) from error


def _checked_host_key(transport: paramiko.Transport, login: Login) -> str:
    import paramiko

    key = transport.get_remote_server_key()
    offered = f"{key.get_name()} {key.get_base64()}"
    if login.host_key not in (None, offered) and not login.key_may_change:
        raise paramiko.SSHException(
            "the host key has changed, and the cloud reports no restart, so this may be "
            "somebody else's machine"
        )
    return offered


def _hang_up(transport: paramiko.Transport, connection: socket.socket) -> None:
    with suppress(OSError):  # This wakes paramiko's reader, which `close` would wait for.
        connection.shutdown(socket.SHUT_RDWR)
    transport.close()


def _complaint(channel: paramiko.Channel) -> str:
    text = channel.recv_stderr(1 << 16) if channel.recv_stderr_ready() else b""
    return text.decode(errors="replace").strip().rpartition("\n")[2]


def _proxy_command(command: str, address: Address, user: str) -> _Child:
    """Run an `ssh_proxy_command` as OpenSSH does. Its streams lead to a node's sshd."""
    host, port = address
    if not (PLAIN_WORD.fullmatch(host) and PLAIN_WORD.fullmatch(user)):
        raise NodeUnreachable(f"{user!r} at {host!r} cannot be given to ssh_proxy_command")
    values = {"%h": host, "%p": str(int(port)), "%r": user, "%%": "%"}
    line = re.sub(r"%.", lambda token: values.get(token[0], token[0]), command)
    return _Child(["sh", "-c", f"exec {line}"])


class _Child:
    """A process of this computer, whose standard input and output are one socket."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        with ExitStack() as undo:
            # A pipe would never end, since a shared connection that ssh starts inherits it.
            self._errors = undo.enter_context(tempfile.TemporaryFile())
            self.socket, theirs = socket.socketpair()
            undo.enter_context(self.socket)
            with theirs:
                end = theirs.fileno()
                self._process = subprocess.Popen(
                    command, stdin=end, stdout=end, stderr=self._errors, **options
                )
            undo.pop_all()

    def recv(self, size: int) -> bytes:
        return self.socket.recv(size)

    def send(self, data: bytes) -> int:
        return self.socket.send(data)

    def unread(self) -> int:
        with suppress(ValueError):  # Another thread has closed it, as the next call will find.
            count = fcntl.ioctl(self.socket, termios.FIONREAD, bytes(4))
            return int.from_bytes(count, sys.byteorder)
        return 0

    def has_failed(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_SECONDS) != 0
        return False

    def last_words(self) -> str:
        """Return the end of what it has written to stderr, or else how it has failed."""
        otherwise = f"exit status {self._process.returncode}" if self.has_failed() else ""
        if self._errors.closed:
            return otherwise
        errors = self._errors.fileno()
        tail = os.pread(errors, _TAIL_BYTES, max(os.fstat(errors).st_size - _TAIL_BYTES, 0))
        lines = [" ".join(each.split()) for each in tail.decode(errors="replace").splitlines()]
        said = " ".join([each for each in lines if each][-2:])
        said = _QUERY.sub("", said)
        return "".join(filter(str.isprintable, said)) or otherwise

    def close(self) -> None:
        """End the process and not its group, where a jump host may carry a shared connection."""
        self.socket.close()
        self._errors.close()
        for end in (self._process.terminate, self._process.kill):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            end()
        self._process.wait()
