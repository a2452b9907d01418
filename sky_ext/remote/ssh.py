"""One SSH connection that carries one command. Slow to import, because of paramiko."""

from __future__ import annotations

import logging
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import paramiko

from sky_ext.errors import NodeUnreachable, StateError
from sky_ext.remote.pipe import WAKE_SECONDS, Pipe
from sky_ext.state.records import Address, Login

# With no handler, Python would print a traceback for each node that is not listening yet.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

_CONNECT_SECONDS = 5
_BANNER_SECONDS = 8  # a dead forwarded port may accept and then stay silent
_LOGIN_SECONDS = 20
_WINDOW = 1 << 23


def open_ssh(login: Login, address: Address, key_path: Path, command: str) -> Pipe:
    """Pins the host key in `login`, once our own key has been accepted there."""
    key = _load_key(key_path)
    with ExitStack() as undo:
        try:
            connection = undo.enter_context(socket.create_connection(address, _CONNECT_SECONDS))
            # Without this, every small message waits for a delayed acknowledgement.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport = paramiko.Transport(connection, default_window_size=_WINDOW)
            undo.callback(_hang_up, transport, connection)
            transport.banner_timeout = _BANNER_SECONDS
            transport.start_client(timeout=_LOGIN_SECONDS)
            host_key = _checked_host_key(transport, login)
            transport.auth_timeout = _LOGIN_SECONDS
            transport.auth_publickey(login.user, key)
            channel = transport.open_session(timeout=_LOGIN_SECONDS)
            channel.exec_command(command)
        except (OSError, EOFError, paramiko.SSHException) as error:
            why = getattr(error, "strerror", None) or str(error) or "the connection closed"
            raise NodeUnreachable(f"{address[0]}:{address[1]}: {why.rstrip('.')}") from error
        login.host_key, login.key_may_change = host_key, False
        channel.settimeout(WAKE_SECONDS)
        return Pipe(channel, undo.pop_all().close, lambda: _complaint(channel))


def _load_key(path: Path) -> paramiko.PKey:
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
