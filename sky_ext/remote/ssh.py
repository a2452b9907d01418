"""One SSH connection that carries one command. Slow to import, because of paramiko."""

from __future__ import annotations

import logging
import math
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import Context, copy_context
from pathlib import Path
from typing import TypeVar

import paramiko

from sky_ext.errors import NodeUnreachable, StateError
from sky_ext.remote import keys
from sky_ext.remote.pipe import WAKE_SECONDS, Pipe, Silence
from sky_ext.remote.proxy import Tunnel
from sky_ext.state.records import Address, Login

# With no handler, Python would print a traceback for each node that is not listening yet.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

_CONNECT_SECONDS = 5
_BANNER_SECONDS = 8  # a dead forwarded port may accept and then stay silent
_LOGIN_SECONDS = 20
_STUCK_SECONDS = 0.5
# Past sshd's own limit, so that sshd starts each rekey. During one that paramiko has started, it
# deadlocks on a message that needs an answer, such as a keepalive or the channel's end.
_REKEY_BYTES = 1 << 40
_WINDOW = 3 << 20  # the most that one connection holds in memory

T = TypeVar("T")


def open_ssh(
    login: Login, address: Address, key_path: Path, command: str, proxy: str | None = None
) -> Pipe:
    """Pins the host key in `login`, once our own key has been accepted there."""
    key = _load_key(key_path)
    with ExitStack() as undo:
        tunnel = undo.enter_context(Tunnel(proxy, address, login.user)) if proxy else None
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
            why = (tunnel and tunnel.failure()) or why
            raise NodeUnreachable(f"{address[0]}:{address[1]}: {why.rstrip('.')}") from error
        login.host_key, login.key_may_change = host_key, False
        channel.settimeout(WAKE_SECONDS)
        watched = _Watched(channel, lambda: _hang_up(transport, connection))
        undo.callback(watched.close)
        return Pipe(watched, undo.pop_all().close, lambda: _complaint(channel), watched.unread)


class _Watched:
    """A channel's timeout does not cover a call that is stuck in the socket or behind a rekey.

    A watchdog ends such a call by hanging up.
    """

    def __init__(self, channel: paramiko.Channel, hang_up: Callable[[], None]) -> None:
        self._channel, self._hang_up = channel, hang_up
        self._call: tuple[Context, Silence] | None = None
        self._verdict: BaseException | None = None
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
        self._call = copy_context(), Silence(self.unread)
        try:
            return call()
        except paramiko.SSHException as error:
            raise ConnectionError(str(error)) from error
        except EOFError:
            raise EOFError("the connection closed") from None
        finally:
            self._call = None
            if self._verdict:
                raise self._verdict

    def _watch(self) -> None:
        earlier = None
        while not self._closed.wait(_STUCK_SECONDS):
            if (call := self._call) and call is earlier:
                context, silence = call
                try:
                    context.run(silence.check)
                except BaseException as error:
                    self._verdict = error
                    self._hang_up()
                    return
            earlier = call


def _dial(address: Address) -> socket.socket:
    connection = socket.create_connection(address, _CONNECT_SECONDS)
    # Without this, every small message waits for a delayed acknowledgement.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _load_key(path: Path) -> paramiko.PKey:
    keys.make_private(path)
    try:
        return paramiko.Ed25519Key.from_private_key_file(str(path))
    except (OSError, paramiko.SSHException) as error:
        raise StateError(
            f"The cluster's SSH key {path} cannot be read: {error}.",
            "Restore it from a backup. `sky-ext stop` and `sky-ext down` work without it.",
        ) from error


def _checked_host_key(transport: paramiko.Transport, login: Login) -> str:
    key = transport.get_remote_server_key()
    offered = f"{key.get_name()} {key.get_base64()}"
    if login.host_key not in (None, offered) and not login.key_may_change:
        raise paramiko.SSHException(
            "the host key has changed, and the cloud reports no restart, so this may be "
            "somebody else's machine"
        )
    return offered


def _hang_up(transport: paramiko.Transport, connection: socket.socket) -> None:
    with suppress(OSError):  # wakes paramiko's reader, which `close` would otherwise wait for
        connection.shutdown(socket.SHUT_RDWR)
    transport.close()


def _complaint(channel: paramiko.Channel) -> str:
    text = channel.recv_stderr(1 << 16) if channel.recv_stderr_ready() else b""
    return text.decode(errors="replace").strip().rpartition("\n")[2]
