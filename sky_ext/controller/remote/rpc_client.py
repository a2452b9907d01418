"""Calls handlers on the rented controller, which is first started or upgraded if it needs that.

A call whose reply is lost is sent again, so a handler must be safe to repeat.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar, cast

from sky_ext import errors, waiting
from sky_ext.agent.wire import Link
from sky_ext.cluster import fleet, lookup, refresh, rent
from sky_ext.cluster.cloud_state import Verdict, judge
from sky_ext.cluster.fleet import Fleet
from sky_ext.cluster.reach import reach as reach_nodes
from sky_ext.cluster.reach import try_recorded
from sky_ext.config import reader
from sky_ext.controller.remote import handlers, installing
from sky_ext.controller.remote.rpc import Call, Message
from sky_ext.events import Report, Step, ignore
from sky_ext.remote import connection, ssh_files
from sky_ext.remote.transport import Pipe
from sky_ext.state import rentals, rented, volumes
from sky_ext.state.records import Phase, Rental

P = ParamSpec("P")
T = TypeVar("T")
# These mean: start it if need be; ask it only if it runs; make do with what it last said.
Reach = Literal["start", "running", "never"]

_COMMAND = "exec sh ~/.sky_ext/controller/sky-ext rpc"
_PATIENCE = 180  # A machine that runs may be booting or stopping.
_BRIEF_PATIENCE = 5

_lock = threading.RLock()
_sessions: dict[str, _Session] = {}  # The keys are machines' names on their clouds.


class Asleep(errors.NodeUnreachable):
    """The rented controller is stopped, and was not to be started."""


@dataclass(frozen=True)
class RpcClient:
    """Calls the rented controller. `report` hears of a start or an upgrade that this takes."""

    report: Report = ignore
    reach: Reach = "start"

    def call(self, handler: Callable[P, T], *given: P.args, **named: P.kwargs) -> T:
        return cast(T, self.send(Call.of(handler, *given, **named)))

    def send(self, call: Call) -> Any:
        """Make a call, and try again until the machine answers or its cloud says why it cannot."""
        if self.reach == "never":
            raise Asleep("The rented controller was not to be asked.")
        problem = ""
        for _ in waiting.poll(_PATIENCE if self.reach == "start" else _BRIEF_PATIENCE, 0.5, 10):
            for asks_cloud in (False, True):
                try:
                    if asks_cloud:
                        self._wake()
                    with self._session() as session:
                        reply = session.ask(call)
                except Asleep:
                    raise
                except errors.NodeUnreachable as error:
                    if asks_cloud:
                        if not problem:
                            self.report(Step("Waiting for the rented controller to answer"))
                        problem = error.message
                else:
                    return call.result(reply)
        raise errors.NodeUnreachable(
            f"The rented controller does not answer: {problem.rstrip('.')}.",
            "Try again, or run `sky-ext controller up` to mend it.",
        )

    def agent(self) -> Fleet:
        """Connect to its agent, for moving files. The machine may count as busy meanwhile."""
        self.call(handlers.home_folder)
        return reach_nodes(_rental(), [0], self.report)

    @contextmanager
    def _session(self) -> Iterator[_Session]:
        """Yield a session, which is kept for the next call only if this one ends well."""
        with _lock:
            rental = _rental()
            session = _sessions.pop(rental.name_on_cloud, None) or self._connect(rental)
            yield session
            _sessions[rental.name_on_cloud] = session

    def _connect(self, rental: Rental) -> _Session:
        """Open a session with this computer's code, and send it the user's settings."""
        if rental.phase is not Phase.UP:
            raise errors.NodeUnreachable(rental.note or f"it is {rental.status}")
        if (record := rented.record()) and record.code != installing.fingerprint():
            self._upgrade(rental, record)
        key, login = ssh_files.key_path(rental.name_on_cloud), rental.nodes[0].login
        session = connection.start(login, key, _COMMAND, fleet.proxy(rental), _Session)
        config = installing.settings(reader.load(lenient=True))
        call = Call.of(handlers.configure, config, tuple(volumes.list_volumes()))
        call.result(session.ask(call))
        return session

    def _upgrade(self, rental: Rental, record: rented.Record) -> None:
        with lookup.locked(rented.NAME, reader.load(lenient=True), self.report):
            if not (nodes := try_recorded(rental, [0])):
                raise errors.NodeUnreachable("its agent cannot be reached")
            with nodes:
                installing.install(nodes.head, record.extras, {}, {}, self.report)

    def _wake(self) -> None:
        """Ask its cloud how it is, and start it if it has stopped."""
        config = reader.load(lenient=True)
        with lookup.locked(rented.NAME, config, self.report):
            seen = refresh.one(_rental(), config, ignore)
            rental = _rental()
            if rental.claimed and judge(rental, seen.instances) is Verdict.GONE:
                rented.change(is_deleted=True)  # Its disk or address may keep the rental open.
                raise _deleted()
            if rental.meter.running:
                return
            if self.reach != "start":
                raise Asleep("The rented controller is stopped.")
            with suppress(errors.NodeUnreachable):  # The caller tries again.
                rent.resume(seen, rental.limits, None, config, self.report).close()


def close_sessions() -> None:
    """Make the next call connect anew, so that it meets the code and keys that are there now."""
    with _lock:
        while _sessions:
            _sessions.popitem()[1].close()


class _Session:
    """One SSH channel, with the RPC server at its other end."""

    def __init__(self, pipe: Pipe) -> None:
        self.close, self._complaint = pipe.close, pipe.complaint
        self._link = Link(pipe.read, pipe.write)
        with self._closed_on_failure():
            self._link.greeting()

    def ask(self, call: Call) -> Message:
        """Send a call, pass its events on, and return its reply."""
        with self._closed_on_failure():
            self._link.send(call.request())
            while True:
                message = self._link.receive()
                assert isinstance(message, dict)
                if "stopping" in message:
                    raise ConnectionError("it is stopping itself")
                if "event" in message:
                    call.pass_on(message)
                elif message:  # An empty one is a heartbeat.
                    return message

    @contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            said = self._complaint()
            self.close()
            raise errors.NodeUnreachable(f"{error}{f' ({said})' if said else ''}") from error
        except BaseException:
            self.close()
            raise


def _rental() -> Rental:
    if (rental := rentals.cluster(rented.NAME)) and rental.phase is not Phase.DELETING:
        return rental
    raise _deleted()


def _deleted() -> errors.ClusterNotFound:
    hint = "`sky-ext status --refresh` lists any machines that it has left."
    return errors.ClusterNotFound("The rented controller has been deleted.", hint)
