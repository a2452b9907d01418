"""How a head reaches its workers, where hosts cannot log in to each other.

Each worker dials the head, and keeps one spare connection on which the head may run a line. So the
one port that listens lets nobody in. Each side shows the cluster's certificate, and takes no other.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import time
from contextlib import closing, suppress

from sky_ext.provision.unprivileged.host import commands, folders, nodes, processes, relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from collections.abc import Callable, Sequence
    from typing import Any

# A frame starts with one of these. The first three are the numbers of the standard streams.
_INPUT, _OUTPUT, _ERRORS, _EXIT, _PING, _HELLO, _TAKEN = range(7)
_PING_SECONDS = 2
_SILENCE_SECONDS = 30
_DIAL_SECONDS = 3
_GREETING_SECONDS = 10
_MOST_CONNECTIONS = 512  # Strangers must not fill the host with our processes.
_CHUNK = 1 << 16
_BUFFER = 1 << 20


def listen(port: int = 0) -> socket.socket:
    """Listen for workers, if possible on the port that they know from an earlier boot."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with suppress(OSError):
        return socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=128)
    return socket.create_server(("", 0), family=family, dualstack_ipv6=both, backlog=128)


def entrance(memory: str, rank: int) -> socket.socket:
    """Listen for the relays that are bound for a worker or, with rank 0, for this node."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{memory}/{rank or 'node'}.socket")
    listener.listen(128)
    listener.setblocking(False)
    return listener


def own_addresses() -> list[str]:
    """Return the addresses and names by which another host may know this one."""
    rows = folders.read("/proc/net/fib_trie").splitlines()
    local = [rows[at - 1].split()[-1] for at, row in enumerate(rows) if "/32 host LOCAL" in row]
    logged_in_at = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    found = dict.fromkeys([*logged_in_at, *local, os.uname().nodename])
    return sorted(found, key=lambda each: each.startswith("127.") or each == "::1")


def serve_head(
    memory: str, secret: str, server: socket.socket, entrances: dict[int, socket.socket]
) -> None:
    """Let each connection of a worker's wait for a command at that worker's entrance."""
    context = _context(memory, secret, is_head=True)
    kept = [each.fileno() for each in entrances.values()]
    children: set[int] = set()
    while True:
        if select.select([server], [], [], _PING_SECONDS)[0]:
            with suppress(OSError), server.accept()[0] as raw:
                if len(children) < _MOST_CONNECTIONS:
                    children.add(_fork_offer(memory, context, raw, entrances, kept))
        children -= {pid for pid in children if os.waitpid(pid, os.WNOHANG)[0]}


def serve_worker(home: str, memory: str, rank: int, note: Callable[[Channel], object]) -> None:
    """Keep a spare connection to the head, and run the head's command on each that it takes.

    `note` is called with the first connection, and with any whose addresses are new.
    """
    contact, told, pause = None, None, 0.05
    while True:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        with suppress(OSError, EOFError, folders.Refusal):
            if contact := _contact(home, memory) or contact:
                with closing(dial(home, memory, contact)) as channel:
                    if told != channel.ends():
                        note(channel)
                        told = channel.ends()
                    channel.send(_HELLO, str(rank).encode())
                    channel.expect(_TAKEN)
                    _fork_command(home, channel)
                    pause = 0.05
                    continue
        time.sleep(pause := min(1.5 * pause, _PING_SECONDS))


def note_ends(home: str, boot: str, channel: Channel) -> None:
    """Record the addresses by which a worker and its head reach each other."""
    with suppress(OSError):
        folders.save(folders.ours(home, "dialled.json"), {"boot": boot, **channel.ends()})


def dial(home: str, memory: str, contact: dict[str, Any]) -> Channel:
    """Connect to the head at the first of its addresses where it proves itself."""
    context, failures = _context(memory, contact["secret"], is_head=False), []
    last = (folders.load(folders.ours(home, "dialled.json")) or {}).get("head_ip")
    for address in sorted(contact["addresses"], key=lambda each: each != last):
        try:
            with socket.create_connection((address, contact["port"]), _DIAL_SECONDS) as raw:
                raw.settimeout(_GREETING_SECONDS)
                return Channel(context.wrap_socket(raw))
        except OSError as error:
            failures.append(f"{address}: {error.strerror or error}")
    raise folders.Refusal(
        f"It cannot reach the head's port {contact['port']} ({'; '.join(failures)}). "
        "The hosts of one cluster must be able to connect to each other."
    )


class Channel:
    """Frames over TLS. Nothing blocks, and a side that falls silent is taken to be gone."""

    def __init__(self, secured: ssl.SSLSocket) -> None:
        secured.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        secured.setblocking(False)
        self.socket = secured
        self.frames: list[tuple[int, bytes]] = []
        self.unsent = bytearray()
        self._unread = bytearray()
        self._heard = self._pinged = self._stepped = time.monotonic()
        self._is_closed = False

    def close(self) -> None:
        self.socket.close()

    def ends(self) -> dict[str, str]:
        return {"ip": self.socket.getsockname()[0], "head_ip": self.socket.getpeername()[0]}

    def send(self, kind: int, data: bytes = b"") -> None:
        self.unsent += bytes([kind]) + len(data).to_bytes(4, "big") + data

    def expect(self, kind: int) -> bytes:
        while not self.frames:
            self.step()
        found, data = self.frames.pop(0)
        if found != kind:
            raise EOFError("the other side is out of step")
        return data

    def step(self, readers: Sequence[int] = (), writers: Sequence[int] = ()) -> list[int]:
        """Move some data, and return those of the other descriptors that are ready."""
        now, own = time.monotonic(), self.socket.fileno()
        if now - self._stepped > _SILENCE_SECONDS / 2:
            self._heard = now  # A scheduler had suspended this process, and the other side too.
        self._stepped = now
        if sum(len(data) for _, data in self.frames) > _BUFFER or self._is_closed:
            self._heard, listening = now, []  # Our own reader is slow, which is no silence.
        else:
            listening = [own]
        if (self._is_closed and not self.frames) or now - self._heard > _SILENCE_SECONDS:
            raise EOFError("the connection was lost")
        if now - self._pinged > _PING_SECONDS and not self.unsent:
            self._pinged = now
            self.send(_PING)
        sending = [own] if self.unsent and not self._is_closed else []
        readers = readers if len(self.unsent) < _BUFFER else ()
        readable, writable, _ = select.select([*listening, *readers], [*sending, *writers], [], 1)
        self._transfer(own in readable, own in writable)
        return [each for each in (*readable, *writable) if each != own]

    def _transfer(self, may_read: bool, may_write: bool) -> None:
        import ssl

        blocked = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
        try:
            with suppress(*blocked):
                if may_read:  # This takes a whole record, so none is left where select is blind.
                    self._take(self.socket.recv(_CHUNK))
            with suppress(*blocked):
                if may_write and not self._is_closed:
                    del self.unsent[: self.socket.send(self.unsent[:_CHUNK])]
        except OSError:
            self._is_closed = True

    def _take(self, data: bytes) -> None:
        self._heard, self._is_closed = time.monotonic(), not data
        self._unread += data
        while len(self._unread) >= (end := 5 + int.from_bytes(self._unread[1:5], "big")):
            if self._unread[0] != _PING:
                self.frames.append((self._unread[0], bytes(self._unread[5:end])))
            del self._unread[:end]


def _contact(home: str, memory: str) -> dict[str, Any] | None:
    if given := folders.load(f"{memory}/head.json"):
        return given
    head = nodes.state(f"{os.path.dirname(home)}/head")
    return head["contact"] if head and head["phase"] == "running" else None


def _context(memory: str, secret: str, is_head: bool) -> ssl.SSLContext:
    import ssl

    folders.write(path := f"{memory}/cluster.pem", secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_head else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(path)
    context.load_verify_locations(path)
    return context


def _fork_offer(
    memory: str,
    context: ssl.SSLContext,
    raw: socket.socket,
    entrances: dict[int, socket.socket],
    kept: list[int],
) -> int:
    def offer() -> None:
        with suppress(OSError, EOFError):
            signal.alarm(_GREETING_SECONDS)
            raw.setblocking(True)
            channel = Channel(context.wrap_socket(raw, server_side=True))
            rank = int(channel.expect(_HELLO))
            signal.alarm(0)
            folders.write(f"{memory}/{rank}.heard", "")
            _serve_caller(channel, _await_caller(channel, entrances[rank]))

    return processes.fork(offer, [raw.fileno(), *kept])


def _await_caller(channel: Channel, entrance: socket.socket) -> socket.socket:
    parent = os.getppid()
    while os.getppid() == parent:
        if channel.step([entrance.fileno()]):
            with suppress(BlockingIOError):  # Another connection of that worker's was quicker.
                caller = entrance.accept()[0]
                caller.setblocking(True)
                return caller
    raise EOFError("the head listens elsewhere now")


def _serve_caller(channel: Channel, caller: socket.socket) -> None:
    """Carry a caller's streams to the worker. If that is gone, the caller tries the next."""
    channel.send(_TAKEN)
    channel.expect(_TAKEN)
    _, (source, output, errors) = relay.receive(caller)
    sinks = {_OUTPUT: output, _ERRORS: errors}
    sources = {source: _INPUT}
    try:
        while not (channel.frames and channel.frames[0][0] == _EXIT):
            if caller.fileno() in _pump(channel, sources, sinks, [caller.fileno()]):
                return
    except EOFError:
        os.write(errors, b"The connection to the worker was lost.\n")
        return
    caller.sendall(channel.frames[0][1])


def _fork_command(home: str, channel: Channel) -> None:
    def run() -> None:
        channel.send(_TAKEN)
        (theirs, feed), (output, printed), (errors, said) = os.pipe(), os.pipe(), os.pipe()
        streams = [theirs, printed, said]
        child = processes.fork(lambda: commands.become(home, streams=streams), streams)
        for descriptor in streams:
            os.close(descriptor)
        os.set_blocking(feed, False)
        sources, sinks = {output: _OUTPUT, errors: _ERRORS}, {_INPUT: feed}
        with suppress(EOFError):
            while sources:
                _pump(channel, sources, sinks)
            channel.send(_EXIT, bytes([_await_exit(channel, child, sinks)]))
            while True:  # The head hangs up once it has everything.
                channel.frames.clear()
                channel.step()

    processes.fork(run, [channel.socket.fileno()])


def _await_exit(channel: Channel, child: int, sinks: dict[int, int]) -> int:
    """Return the code of a command whose output has ended. It may yet go on, and read."""
    pause = 0.001
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if (pause := 2 * pause) < 0.1:
            time.sleep(pause)
        else:
            pause = 0.1
            _pump(channel, {}, sinks)
    return processes.exit_code(ended[1])


def _pump(
    channel: Channel, sources: dict[int, int], sinks: dict[int, int], also: Sequence[int] = ()
) -> list[int]:
    """Move data between streams and the channel, and return the descriptors that were ready."""
    while channel.frames and channel.frames[0][0] not in (*sinks, _EXIT):
        channel.frames.pop(0)  # Its reader has gone.
    kind, data = channel.frames[0] if channel.frames else (_PING, b"")
    if kind == _EXIT:
        return []
    ready = channel.step([*sources, *also], [sinks[kind]] if kind in sinks else [])
    if sinks.get(kind) in ready:
        _deliver(channel, sinks, kind, data)
    for source in sources.keys() & ready:
        with suppress(BlockingIOError):
            channel.send(sources[source], data := os.read(source, _CHUNK))
            if not data:
                del sources[source]
    return ready


def _deliver(channel: Channel, sinks: dict[int, int], kind: int, data: bytes) -> None:
    """Write some of the first frame. An empty one closes its stream, if that is the input."""
    try:
        # A caller's streams may block, but not for this much when they are ready.
        rest = data[os.write(sinks[kind], data[: _CHUNK if kind == _INPUT else select.PIPE_BUF]) :]
    except BlockingIOError:
        return
    except OSError:
        data = rest = b""
    channel.frames[:1] = [(kind, rest)] if rest else []
    if not data and kind == _INPUT:
        os.close(sinks.pop(kind))
