"""The one process that a running node always has, and from which all its others descend.

It does a boot script's work, runs the commands that relays hand it, and ends the node. A scheduler
that follows either ancestry or a control group thus counts every job as part of the allocation.
"""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import time
from contextlib import closing, suppress
from functools import partial

from sky_ext.agent import main as agent
from sky_ext.provision.unprivileged.host import (
    commands,
    folders,
    leases,
    nodes,
    notices,
    processes,
    relay,
    scripts,
    workers,
)
from sky_ext.provision.unprivileged.host.folders import Refusal, ours

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

_TICK = 1.0
_MOST_MISSES = 10  # NFS may hide a file for a moment while another host replaces it.
_WORKERS_SECONDS = 120  # A head waits this long for its workers, before it starts waiting jobs.


def start(
    home: str,
    devices: list[str] | None = None,
    ips: list[str] | None = None,
    head: dict[str, Any] | None = None,
    hold: Sequence[int] = (),
) -> nodes.State:
    """Start a node's daemon apart from this login, unless it runs. Return once it is ready.

    A worker is given its head's `contact`. The daemon keeps the descriptors in `hold` open.
    """
    if nodes.existing(home)["phase"] != "running":
        _detach(_Daemon(home, devices, ips, None), hold)
    if head:
        _join(home, head)
    return nodes.existing(home)


def run(
    home: str,
    devices: list[str] | None = None,
    ips: list[str] | None = None,
    ends_at: float | None = None,
    notice_seconds: float = 120,
    ask_end: Callable[[], float | None] | None = None,
    kill_seconds: float = 30,
) -> None:
    """Be a node's daemon until the node ends.

    `kill_seconds` is how long the scheduler waits between its last SIGTERM and SIGKILL.
    """
    notice = notices.Notice(ends_at, notice_seconds, kill_seconds, ask_end)
    _Daemon(home, devices, ips, notice).live(lambda: None)


def halt(home: str, action: str, reason: str = "") -> None:
    """Be the node's halt script: have the daemon end the node, or do that if the daemon is gone."""
    with suppress(OSError):
        connection = relay.connect(f"{folders.memory_of(home)}/node.socket")
        relay.send(connection, relay.HALT + json.dumps([action, reason]).encode())
        connection.recv(1)
    nodes.stop(home, "halt", reason)
    if action == "down":
        nodes.delete(home)


class _End(Exception):
    """The node is to end now."""

    def __init__(self, cause: str, detail: str = "", action: str = "stop") -> None:
        self.cause, self.detail, self.action = cause, detail, action


class _Daemon:
    def __init__(
        self,
        home: str,
        devices: list[str] | None,
        ips: list[str] | None,
        notice: notices.Notice | None,
    ) -> None:
        self.home, self.settings, self.rank = home, nodes.settings(home), nodes.rank_of(home)
        ends_at = notice.ends_at if notice else None
        self.granted: dict[str, Any] = {"devices": devices, "ips": ips, "ends_at": ends_at}
        self.notice = notice
        self.memory = ""
        self.entrances: dict[int, socket.socket] = {}  # These are by rank, and 0 is this node's.
        self.server: socket.socket | None = None  # Workers dial this.
        self.callers: dict[int, socket.socket] = {}  # These are by the process that each awaits.
        self.links = 0  # This process serves the connections between head and workers.
        self.drainer: int | None = None  # This process waits for the jobs after a notice.
        self.is_signalled = self.must_wake = False
        self.began, self.looked, self.misses = time.monotonic(), 0.0, 0

    def live(self, on_ready: Callable[[], object]) -> None:
        agent.take_own_name()
        os.chdir(self.home)  # This keeps an automounted folder mounted.
        self.listen_for_signals()
        self.lease = self.take_lease()
        try:
            self.boot()
            on_ready()
            while True:
                self.step()
        except _End as end:
            self.finish(end)
        except BaseException as error:
            self.finish(_End("failed", str(error)))
            raise

    def listen_for_signals(self) -> None:
        def note(*_: object) -> None:
            self.is_signalled = True

        self.woken, waker = os.pipe()
        self.orders, self.ordering = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, note)
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def take_lease(self) -> leases.Lease:
        """Take the node's lease. Of two daemons that start together, one gives way."""
        for tries_left in range(20, -1, -1):
            lease = leases.Lease(self.home, leases.DAEMON)
            if len(leases.holders(self.home, leases.DAEMON)) == 1:
                break
            lease.release()
            if not tries_left or nodes.existing(self.home)["phase"] == "running":
                raise Refusal("The node is running already.")
            time.sleep(os.urandom(1)[0] / 1000)
        return lease

    def boot(self) -> None:
        while leases.holders(self.home, leases.OFFLINE) and not self.is_signalled:
            self.lease.renew()
            time.sleep(0.1)
        if self.is_signalled:
            raise _End("signal")
        if nodes.existing(self.home)["phase"] != "waiting":
            raise Refusal("The node was stopped before it could start.")
        leases.revoke(self.home, leases.OFFLINE)
        folders.wipe(folders.memory_of(self.home))
        processes.adopt_orphans()
        self.furnish()
        self.record_start()
        self.began = time.monotonic()
        self.log("ready")

    def furnish(self) -> None:
        """Make the memory folder, with the sockets at which relays arrive."""
        self.memory = memory = commands.make_memory(self.home, self.settings["boot"])
        folders.lock(memory)
        scripts.install_relay(memory)
        halting = map(folders.quote, scripts.command(self.home, __name__, "halt", self.home))
        folders.write(f"{memory}/halt", f'exec {" ".join(halting)} "$@"\n')
        folders.write(f"{memory}/granted.json", json.dumps(self.granted))
        if self.notice:
            self.notice.install(memory)
            folders.wipe_abandoned(memory, notices.SCRIPT_NAME)  # Their daemons were killed.
        ranks = range(1 if self.rank else self.settings["size"])
        self.entrances = {rank: workers.entrance(memory, rank) for rank in ranks}
        self.must_wake = os.path.exists(f"{self.home}/.sky_ext/claimed")
        if not self.must_wake:
            folders.write(f"{memory}/ready", "")

    def record_start(self) -> None:
        address = None
        if len(self.entrances) > 1:
            earlier = (folders.load(ours(self.home, "started.json")) or {}).get("address") or {}
            self.server = workers.listen(earlier.get("port", 0))
            given = (self.granted["ips"] or [])[:1]
            addresses = list(dict.fromkeys([*given, *workers.own_addresses()]))
            address = {"port": self.server.getsockname()[1], "addresses": addresses}
        facts = {"boot": self.settings["boot"], "hostname": os.uname().nodename, "address": address}
        started = {**self.granted, **facts, "started": time.time()}
        folders.save(ours(self.home, "started.json"), started)

    def step(self) -> None:
        self.keep_links()
        self.wake_agent()
        pause = 0.1 if self.must_wake or (self.notice and self.notice.cause) else _TICK
        entrance = self.entrances[0].fileno()
        ready = select.select([entrance, self.woken, self.orders], [], [], pause)[0]
        if self.woken in ready:
            os.read(self.woken, 4096)
        if self.orders in ready:
            action, reason = json.loads(os.read(self.orders, 1 << 16).splitlines()[0])
            raise _End("halt", reason, action)
        if self.is_signalled or time.monotonic() - self.looked >= _TICK:
            self.looked = time.monotonic()
            self.look_around()
        self.reap()
        if entrance in ready:
            with suppress(OSError):  # The user may be out of processes for a moment.
                self.admit(self.entrances[0].accept()[0])
        if self.notice and self.notice.cause:
            self.leave_when_drained(self.notice)

    def leave_when_drained(self, notice: notices.Notice) -> None:
        """End the node once its jobs have ended and saved, and nobody is fetching their work."""
        if self.drainer is None:
            is_claimed = os.path.exists(f"{self.home}/.sky_ext/claimed")
            self.drainer = commands.start_agent(self.home, "drain") if is_claimed else 0
        if notice.is_over() or not (self.drainer or self.callers or self.is_awaited()):
            raise _End(notice.cause)

    def admit(self, caller: socket.socket) -> None:
        def serve() -> None:
            caller.setblocking(True)
            request, streams = relay.receive(caller)
            if request == relay.RUN:
                commands.become(self.home, streams=streams)
            elif request.startswith(relay.HALT):
                os.write(self.ordering, request[1:] + b"\n")
                caller.recv(1)

        self.callers[processes.fork(serve, [caller.fileno(), self.ordering])] = caller

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.drainer:
                    self.drainer = 0
                if ended[0] == self.links:
                    self.links = 0
                    time.sleep(0.1)
                if caller := self.callers.pop(ended[0], None):
                    with suppress(OSError), caller:
                        caller.sendall(bytes([processes.exit_code(ended[1])]))

    def keep_links(self) -> None:
        """Start the process that links head and workers, unless it runs or there are none."""
        if self.links or self.settings["size"] == 1 or (self.rank and self.must_wake):
            return
        theirs = {rank: each for rank, each in self.entrances.items() if rank}
        kept = [each.fileno() for each in (self.server, *theirs.values()) if each]

        def serve() -> None:
            processes.end_with_parent()
            if self.server:
                workers.serve_head(self.memory, self.settings["secret"], self.server, theirs)
            else:
                note = partial(workers.note_ends, self.home, self.settings["boot"])
                workers.serve_worker(self.home, self.memory, self.rank, note)

        with suppress(OSError):
            self.links = processes.fork(serve, kept)

    def wake_agent(self) -> None:
        """Give a claimed node its limits and waiting jobs back. A head waits for its workers."""
        if not self.must_wake:
            return
        heard = (f"{self.memory}/{rank}.heard" for rank in self.entrances if rank)
        if all(map(os.path.exists, heard)) or time.monotonic() - self.began > _WORKERS_SECONDS:
            with suppress(OSError):
                folders.write(f"{self.memory}/ready", "")
                commands.start_agent(self.home, "wake")
                self.must_wake = False

    def is_awaited(self) -> bool:
        """Tell whether this is a worker whose head may still want its part of the last save."""
        with suppress(OSError):
            head = nodes.state(f"{os.path.dirname(self.home)}/head") if self.rank else None
            return bool(head and head["phase"] == "running")
        return False

    def look_around(self) -> None:
        is_signalled, self.is_signalled = self.is_signalled, False
        if is_signalled and not self.notice:
            raise _End("signal")
        if self.notice and is_signalled:
            self.notice.hear_signal()
        elif self.notice:
            self.notice.watch_clock()
        self.lease.renew()
        with suppress(OSError):  # A shared folder may be out of reach for a while.
            self.obey_records()
            self.guard()
            if not os.path.exists(f"{self.memory}/node.socket"):
                self.restore_memory()

    def obey_records(self) -> None:
        """End the node if it was stopped or deleted from another host."""
        record = folders.load(ours(self.home, "node.json")) or {}
        self.misses = 0 if record.get("boot") == self.settings["boot"] else self.misses + 1
        ended = folders.load(ours(self.home, "ended.json")) or {}
        if ended.get("boot") == self.settings["boot"] or self.misses > _MOST_MISSES:
            raise _End("lost")  # A cause that is recorded stays.

    def guard(self) -> None:
        """End a node that nobody has claimed, or whose agent has not come back for its limits."""
        seconds, lasting = self.settings["guard_seconds"], f"{self.home}/.sky_ext"
        if seconds is None or time.monotonic() - self.began < seconds:
            return
        has_limits = os.path.exists(f"{lasting}/limits.json")
        is_free = os.path.exists(f"{lasting}/claimed") and not has_limits
        if not (is_free or os.path.exists(f"{self.memory}/awake")):
            self.log("halting: unclaimed")
            raise _End("guard")
        self.settings["guard_seconds"] = None

    def restore_memory(self) -> None:
        """Make the memory folder again after a job or the system has emptied it."""
        folders.wipe(self.memory)
        self.furnish()
        if self.links and self.server:  # It waits at the old sockets.
            os.kill(self.links, signal.SIGKILL)

    def finish(self, end: _End) -> None:
        """End every process, and delete the node if its halt asks for that."""
        if not self.misses:  # The folder may belong to a later boot by now.
            nodes.record_end(self.home, end.cause, end.detail)
        if self.memory:
            with suppress(Refusal):
                folders.halt(self.home, os.getpid())
            folders.wipe(self.memory)
        self.lease.release()
        if end.action == "down":
            self.delete()

    def delete(self) -> None:
        os.chdir("/")
        is_for_all = self.settings["together"] and not self.rank
        for home in nodes.homes_in(os.path.dirname(self.home))[::-1] if is_for_all else [self.home]:
            nodes.delete(home)

    def log(self, text: str) -> None:
        with suppress(OSError), open(f"{self.home}/.sky_ext/console", "a") as console:
            console.write(f"sky-ext: {text}\n")


def _detach(daemon: _Daemon, hold: Sequence[int]) -> None:
    """Run a daemon in a session of its own, and wait until it is ready or has said why not."""
    reader, writer = os.pipe()

    def report(problem: str = "") -> None:
        with suppress(OSError):
            os.write(writer, f"{json.dumps(problem)}\n".encode())

    def live() -> None:
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nothing, descriptor)
        try:
            daemon.live(report)
        except Exception as error:
            report(str(error))

    def leave_session() -> None:
        os.setsid()
        processes.fork(live, [writer, *hold])

    os.waitpid(processes.fork(leave_session, [writer, *hold]), 0)
    os.close(writer)
    with open(reader, encoding="utf-8") as file:
        problem = json.loads(file.readline() or '"its daemon ended at once."')
    if problem and nodes.existing(daemon.home)["phase"] != "running":
        raise Refusal(f"The node could not start: {problem}")


def _join(home: str, head: dict[str, Any]) -> None:
    """Tell a worker where its head is, and check that it can get there."""
    memory = folders.memory_of(home)
    folders.save(f"{memory}/head.json", head)
    with closing(workers.dial(home, memory, head)) as channel:
        workers.note_ends(home, nodes.settings(home)["boot"], channel)
