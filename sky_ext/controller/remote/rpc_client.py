"""Calls a desk's function on the rented controller, which is started first if it has stopped.

A call whose reply is lost is sent again, so the function must be safe to repeat.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar, cast

from sky_ext import errors, events, waiting
from sky_ext.agent.wire import Link
from sky_ext.cluster import fleet, lookup, reach
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import reader
from sky_ext.controller.remote import desk, installing, manner, rpc
from sky_ext.remote import connection, ssh_files
from sky_ext.remote.transport import Pipe
from sky_ext.state import rentals, rented, volumes
from sky_ext.state.records import Phase, Rental

P = ParamSpec("P")
T = TypeVar("T")

_COMMAND = "exec sh ~/.sky_ext/controller/sky-ext desk"
_PATIENCE = 180  # for a machine that runs, and so may be booting or stopping
_BRIEF_PATIENCE = 5

_turn = threading.RLock()
_open: dict[str, _Session] = {}  # by the machine's name on its cloud


class Asleep(errors.NodeUnreachable):
    """It is stopped, and was not to be started."""


class _Session:
    def __init__(self, pipe: Pipe) -> None:
        self.close, self._complaint = pipe.close, pipe.complaint
        self._link = Link(pipe.read, pipe.write)
        with self._closed_on_failure():
            self._link.greeting()

    def ask(self, request: rpc.Message, report: events.Report | None) -> rpc.Message:
        with self._closed_on_failure():
            self._link.send(request)
            while not (message := self._link.receive()) or "event" in cast(rpc.Message, message):
                if isinstance(message, dict) and message and report:
                    report(rpc.event(message))
            assert isinstance(message, dict)
            if "stopping" in message:
                raise ConnectionError("it is stopping itself")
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


def call(function: Callable[P, T], *given: P.args, **named: P.kwargs) -> T:
    request, report = rpc.request(function, *given, **named)
    return cast(T, rpc.result(function, _ask(request, report)))


def machine() -> Fleet:
    """Its agent, for moving files. While that is open the machine may count as busy."""
    call(desk.folder)
    return reach.reach(_rental(), [0], manner.report)


def hang_up() -> None:
    with _turn:
        while _open:
            _open.popitem()[1].close()


def _ask(request: rpc.Message, report: events.Report | None) -> rpc.Message:
    if manner.reach() == "never":
        raise Asleep("The rented controller was not to be asked.")
    problem = ""
    for _ in waiting.poll(_PATIENCE if manner.reach() == "start" else _BRIEF_PATIENCE, 0.5, 10):
        for look_first in (False, True):
            try:
                if look_first:
                    _rouse()
                with _session() as session:
                    return session.ask(request, report)
            except Asleep:
                raise
            except errors.NodeUnreachable as error:
                if look_first and not problem:
                    manner.report(events.Step("Waiting for the rented controller to answer"))
                problem = error.message if look_first else problem
    raise errors.NodeUnreachable(
        f"The rented controller does not answer: {problem.rstrip('.')}.",
        "Try again, or run `sky-ext controller up` to mend it.",
    )


@contextmanager
def _session() -> Iterator[_Session]:
    """It is kept for the next call only if this one ends well."""
    with _turn:
        rental = _rental()
        session = _open.pop(rental.name_on_cloud, None) or _connect(rental)
        yield session
        _open[rental.name_on_cloud] = session


def _connect(rental: Rental) -> _Session:
    if rental.phase is not Phase.UP:
        raise errors.NodeUnreachable(rental.note or f"it is {rental.status}")
    if (record := rented.record()) and record.code != installing.fingerprint():
        _upgrade(rental, record)
    key, login = ssh_files.key_path(rental.name_on_cloud), rental.nodes[0].login
    session = connection.start(login, key, _COMMAND, fleet.proxy(rental), _Session)
    config = installing.settings(reader.load(lenient=True))
    request: Any = rpc.request(desk.brief, config, tuple(volumes.list_volumes()))
    rpc.result(desk.brief, session.ask(*request))
    return session


def _upgrade(rental: Rental, record: rented.Record) -> None:
    with lookup.locked(rented.NAME, reader.load(lenient=True), manner.report):
        if not (nodes := reach.try_recorded(rental, [0])):
            raise errors.NodeUnreachable("its agent cannot be reached")
        with nodes:
            installing.install(nodes.head, record.extras, {}, {}, manner.report)


def _rouse() -> None:
    """Ask its cloud how it is, and start it if it has stopped."""
    from sky_ext.cluster import refresh, rent

    config = reader.load(lenient=True)
    with lookup.locked(rented.NAME, config, manner.report):
        seen = refresh.one(_rental(), config, events.ignore)
        if (rental := _rental()).meter.running:
            return
        if manner.reach() != "start":
            raise Asleep("The rented controller is stopped.")
        with suppress(errors.NodeUnreachable):  # the caller tries again
            rent.resume(seen, rental.limits, None, config, manner.report).close()


def _rental() -> Rental:
    if (rental := rentals.cluster(rented.NAME)) and rental.phase is not Phase.DELETING:
        return rental
    hint = "`sky-ext status --refresh` lists any machines that it has left."
    raise errors.ClusterNotFound("The rented controller has been deleted.", hint)
