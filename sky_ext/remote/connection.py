"""A live connection to one node's agent. Every request shares one channel: one round trip each."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sky_ext.agent.wire import Link, Refusal
from sky_ext.errors import NodeError, NodeUnreachable
from sky_ext.remote import bundle, pipe
from sky_ext.state.records import Login

log = logging.getLogger(__name__)
T = TypeVar("T")


class BootFailed(NodeError):
    """The boot script gave up. The message is its reason."""


class UnsavingMount(NamedTuple):
    path: str
    url: str
    problem: str  # empty when it only lacks the credentials that a restart has wiped


class Agent:
    """Raises `NodeUnreachable` when the connection is lost, and `NodeError` when refused."""

    def __init__(self, label: str, channel: pipe.Pipe) -> None:
        self.label = label
        self.connect_again: Callable[[], Agent] | None = None  # where a second way is faster
        self._pipe = channel
        self._link = Link(channel.read, channel.write)
        with self._errors():
            word, detail = self._link.greeting()
            if word == "install":
                channel.write(bundle.payload())
                word, detail = self._link.greeting()
            if word == "failed":
                raise BootFailed(detail)
            if word != "ready":
                raise NodeUnreachable("the boot script is still running")
            identity = self._link.reply()
        self.boot: str = identity["boot"]
        self.full_disks: list[str] = identity["full"]
        self.lost_webhook: bool = identity["silent"]
        self.unsaving = [UnsavingMount(**mount) for mount in identity["unsaving"]]

    def call(self, op: str, upload: Iterable[bytes] | None = None, **arguments: Any) -> Any:
        self._request(op, arguments)
        if upload is not None:
            for piece in upload:
                with self._errors():
                    self._link.send(piece)
            with self._errors():
                self._link.send(b"")
        return self.reply()

    def stream(self, op: str, **arguments: Any) -> Iterator[bytes]:
        """The data that a request brings. Its result is then read with `reply`."""
        self._request(op, arguments)
        with self._errors():
            yield from self._link.stream()

    def reply(self) -> Any:
        with self._errors():
            return self._link.reply()

    def run(self, what: str, script: str, env: Mapping[str, str], timeout: float) -> str:
        """The output of a POSIX sh script that must succeed. Values belong in `env`."""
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
            said = self._pipe.complaint()
            raise NodeUnreachable(
                f"The connection to {self.label} was lost: {error}{f' ({said})' if said else ''}.",
                "`sky-ext status --refresh` shows its state. The command is safe to run again.",
            ) from error


def connect(label: str, login: Login, key_path: Path, proxy: str | None = None) -> Agent:
    """`proxy` is a command as for OpenSSH's ProxyCommand."""
    agent = start(login, key_path, bundle.command(), proxy, partial(_greet, label))
    if not login.folder:
        proven = replace(login, addresses=login.addresses[:1])
        agent.connect_again = partial(connect, label, proven, key_path, proxy)
    return agent


def start(
    login: Login, key_path: Path, command: str, proxy: str | None, use: Callable[[pipe.Pipe], T]
) -> T:
    """Run a command, trying each address once. The one that works moves to the front of `login`."""
    if login.folder:
        return use(pipe.open_local(login.folder, command))
    from sky_ext.remote.ssh import open_ssh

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


def _greet(label: str, channel: pipe.Pipe) -> Agent:
    try:
        return Agent(label, channel)
    except BaseException:
        channel.close()
        raise
