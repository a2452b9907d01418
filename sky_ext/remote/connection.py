"""A live connection to one node's agent, and moving bulk data over several of them.

All requests share one channel, so each costs one round trip. A channel carries one window of data
per round trip, which is 2 MB to OpenSSH, so large transfers open more.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sky_ext import parallel, waiting
from sky_ext.agent.sync import blocks
from sky_ext.agent.sync.blocks import Block
from sky_ext.agent.wire import Link, Refusal
from sky_ext.errors import NodeError, NodeUnreachable
from sky_ext.events import Report, Transfer
from sky_ext.remote import bundle
from sky_ext.remote.transport import Pipe, open_route, open_ssh
from sky_ext.state.records import Login

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_CHANNELS = 8  # By default, sshd starts to refuse logins when ten are under way.
_BATCH_BYTES = 16 << 20  # Each batch costs a round trip.
_BATCH_BLOCKS = 10_000


class BootFailed(NodeError):
    """The boot script gave up. The message is its reason."""


class UnsavingMount(NamedTuple):
    """A bucket's mount whose changes the node cannot save."""

    path: str
    url: str
    problem: str  # It is empty if the mount only lacks the credentials that a restart has wiped.


class Agent:
    """A node's agent.

    Calls raise `NodeUnreachable` if it is lost, and `NodeError` if it refuses.
    """

    def __init__(self, label: str, channel: Pipe) -> None:
        self.label = label
        self.connect_again: Callable[[], Agent] | None = None  # It is set where more channels help.
        self.channels = MAX_CHANNELS  # With that, a large transfer may use this many.
        self.has_faster_channels = False  # The further ones move bulk data faster than this one.
        self._has_greeted = False
        self._pipe = channel
        self._link = Link(channel.read, channel.write)
        with self._errors():
            word, detail = self._link.greeting()
            self._has_greeted = True
            if word == "install":
                channel.write(bundle.payload())
                word, detail = self._link.greeting()
            if word == "failed":
                raise BootFailed(detail)
            if word != "ready":
                raise NodeUnreachable("the boot script is still running")
            identity = self._link.reply()
        self.boot: str = identity["boot"]
        self.is_offline: bool = identity.get("offline", False)  # It runs beside the node's files.
        self.full_disks: list[str] = identity["full"]
        self.lost_webhook: bool = identity["silent"]
        self.unsaving = [UnsavingMount(**mount) for mount in identity["unsaving"]]

    def call(self, op: str, upload: Iterable[bytes] | None = None, **arguments: Any) -> Any:
        """Send a request, and any data that goes with it, and return the reply."""
        self._request(op, arguments)
        if upload is not None:
            for piece in upload:
                with self._errors():
                    self._link.send(piece)
            with self._errors():
                self._link.send(b"")
        return self.reply()

    def stream(self, op: str, **arguments: Any) -> Iterator[bytes]:
        """Send a request and yield the data that it brings. `reply` then reads its result."""
        self._request(op, arguments)
        with self._errors():
            yield from self._link.stream()

    def reply(self) -> Any:
        with self._errors():
            return self._link.reply()

    def run(self, what: str, script: str, env: Mapping[str, str], timeout: float) -> str:
        """Run a POSIX sh script that must succeed, and return its output. Values go in `env`."""
        done = self.call("run", script=script, env=dict(env), timeout=timeout)
        if done["code"] == 0:
            return str(done["output"])
        tail = " ".join(done["output"].strip().splitlines()[-3:])
        how = f"took over {timeout:g} s" if done["code"] is None else "failed"
        raise NodeError(f"{what} on {self.label} {how}: {tail}")

    def close(self) -> None:
        self._pipe.close()

    def _request(self, op: str, arguments: dict[str, Any]) -> None:
        log.debug("request %s to %s", op, self.label)
        with self._errors():
            self._link.send({"op": op, **arguments})

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise NodeError(f"On {self.label}: {refusal.args[0]}", *refusal.args[1:2]) from None
        except (EOFError, OSError, ValueError) as error:
            raise self._pipe.lost(self.label, error, self._has_greeted) from error


def connect(
    label: str, login: Login, key_path: Path, proxy: str | None = None, *, offline: bool = False
) -> Agent:
    """Start the agent on a node. `proxy` is a command as for OpenSSH's ProxyCommand.

    With `offline`, the agent runs beside the files of a node that is queued or stopped.
    """
    if offline:
        if not (login.route and login.route.to_storage):
            raise NodeUnreachable(f"the files of {label} can be reached only while it runs")
        login = replace(login, route=replace(login.route, command=login.route.to_storage))
    agent = start(login, key_path, bundle.command(), proxy, partial(_greet, label))
    if (channels := login.route.channels if login.route else MAX_CHANNELS) > 1:
        agent.channels = channels
        agent.has_faster_channels = bool(login.route and login.route.for_bulk)
        proven = replace(login, addresses=login.addresses[:1])
        agent.connect_again = partial(_connect_for_bulk, label, proven, key_path, proxy)
    return agent


def _connect_for_bulk(label: str, login: Login, key_path: Path, proxy: str | None) -> Agent:
    if login.route and login.route.for_bulk:
        faster = replace(login, route=replace(login.route, command=login.route.for_bulk))
        with suppress(NodeUnreachable):
            return connect(label, faster, key_path, proxy)
    return connect(label, login, key_path, proxy)


def start(
    login: Login, key_path: Path, command: str, proxy: str | None, use: Callable[[Pipe], T]
) -> T:
    """Run a command, trying each address once. The one that works moves to the front of `login`."""
    if login.route:
        return use(open_route(login.route, command))
    problems = []
    for address in list(login.addresses):
        try:
            log.debug("connecting to %s", address)
            started = use(open_ssh(login, address, key_path, command, proxy))
        except NodeUnreachable as error:
            problems.append(error.message)
        else:
            login.addresses.sort(key=lambda other: other != address)
            return started
    raise NodeUnreachable("; ".join(problems) or "the cloud gives no SSH address")


def _greet(label: str, channel: Pipe) -> Agent:
    try:
        return Agent(label, channel)
    except BaseException:
        channel.close()
        raise


def blocks_of(name: str, size: int, offsets: Iterable[int]) -> list[Block]:
    return [Block(name, offset, min(blocks.SIZE, size - offset)) for offset in offsets]


def spread_over_channels(
    agent: Agent,
    todo: Sequence[Block],
    move: Callable[[Agent, list[Block]], None],
    most: int = MAX_CHANNELS,
) -> None:
    """Call `move` for batches of the blocks. `agent` starts while the other channels log in."""
    batches = deque(_batches(todo))

    def work(channel: Agent) -> None:
        while True:
            try:
                batch = batches.popleft()
            except IndexError:
                return
            move(channel, batch)

    def run(number: int) -> None:
        if not agent.connect_again or not (number or (count > 1 and agent.has_faster_channels)):
            return work(agent)
        try:
            channel = agent.connect_again()
        except NodeError:
            return None  # The other channels do its share.
        with closing(channel):
            return work(channel)

    wanted = sum(block.length for block in todo) // _BATCH_BYTES if agent.connect_again else 1
    count = max(1, min(wanted, most, agent.channels))
    parallel.map_all(run, range(count))
    work(agent)  # None of the others may have connected.


def _batches(todo: Sequence[Block]) -> Iterator[list[Block]]:
    batch, size = [], 0
    for block in todo:
        batch.append(block)
        size += block.length
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_BLOCKS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class TransferProgress:
    """Counts the bytes that all channels of a transfer move, and reports them."""

    def __init__(self, label: str, report: Report) -> None:
        self._label, self._report = label, report
        self._done = self.total = 0
        self._lock = threading.Lock()

    def expect(self, todo: Iterable[Block]) -> None:
        with self._lock:
            self.total += sum(block.length for block in todo)

    def counted(self, frames: Iterable[bytes]) -> Iterator[bytes]:
        for frame in frames:
            waiting.checkpoint()
            yield frame
            with self._lock:
                self._done += len(frame)
                # The blocks' lengths are not in the total, and only `finish` may reach it.
                self._report(Transfer(self._label, min(self._done, self.total - 1), self.total))

    def finish(self) -> None:
        self._report(Transfer(self._label, self.total, self.total))
