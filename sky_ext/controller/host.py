"""All that the reconcile step asks of the world: one machine's cloud, its head and the time.

Every action is safe to repeat. The simulation in the tests puts a class of its own in its place.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from sky_ext import errors, parallel, waiting
from sky_ext.cluster import (
    buckets,
    cloud_state,
    gate,
    launch,
    lookup,
    messages,
    queueing,
    reach,
    refresh,
    release,
    rent,
    teardown,
)
from sky_ext.cluster.cloud_state import Verdict
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config, reader
from sky_ext.controller import accounts, inbox, snapshot
from sky_ext.controller.accounts import Accounts
from sky_ext.events import Report, ignore
from sky_ext.planner.plans import Plan, Purpose
from sky_ext.state import machines, rentals
from sky_ext.state.machines import Machine, Placement
from sky_ext.state.records import Phase, Rental
from sky_ext.task.spec import Limits
from sky_ext.task.task import HeldTask, Task

_CHECK_SECONDS = 0.3
_SUSPICIOUS_SECONDS = 3.0  # A vanished machine sends no reset, and a timeout takes far longer.
_REFRESH_SECONDS = 15.0
_WATCHING_SECONDS = 60.0  # A cloud may take this long to list a stop.
_STALL_SECONDS = 1.0
_USABLE = (Phase.UP, Phase.QUEUED)


class Usage(NamedTuple):
    """What all rentals under a machine's name have used."""

    spent: float
    unproven: float  # They may have cost this much more.
    ran: float  # This is seconds, of the present rental alone.
    bad_hosts: int  # This counts those that were rented whole, and could not be used.
    traffic: float = 0.0  # The nodes have counted this part of `spent`.


class Reading(NamedTuple):
    seconds: float  # This process has been running for so long.
    stalls: int  # This counts how often it has slept, been frozen or seen the date jump.


class _AwakeClock:
    """A clock that stands still while this process does, whatever the date says."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = (time.monotonic(), time.time())
        self._reading = Reading(0.0, 0)
        threading.Thread(target=self._tick, daemon=True).start()

    def read(self) -> Reading:
        with self._lock:
            before, self._last = self._last, (time.monotonic(), time.time())
            steady, by_date = (new - old for new, old in zip(self._last, before, strict=True))
            seconds, stalls = self._reading
            if max(steady, abs(by_date)) > _STALL_SECONDS:
                self._reading = Reading(seconds, stalls + 1)
            else:
                self._reading = Reading(seconds + steady, stalls)
            return self._reading

    def _tick(self) -> None:
        while True:
            time.sleep(_STALL_SECONDS / 6)
            self.read()


_clock = functools.cache(_AwakeClock)


def usage_of(machine: Machine) -> Usage:
    """Add up the meters of a machine's rentals."""
    every = machines.rentals_of(machine)
    return Usage(
        sum(each.spent for each in every),
        sum(each.meter.unproven for each in every),
        sum(each.meter.totals()[1] for each in every if each.claimed and not each.ended),
        sum(bool(each.meter.ran and each.up_since) and not each.claimed for each in every),
        sum(sum(each.traffic.counted) for each in every),
    )


def machine_config() -> Config:
    """Return the settings for a held machine, whose limits come from its owner."""
    return reader.load(lenient=True).without_limits()


class Host:
    """One machine's cloud and head."""

    def __init__(self, machine: Machine) -> None:
        self._name, self._machine = machine.name, machine
        self._purpose = Purpose.JOBS if machine.owner.runs_jobs else Purpose.REPLICA
        self._connection = reach.HeadConnection(
            machine.name, _REFRESH_SECONDS, self._own_keys, offline=machine.owner.runs_jobs
        )
        self._lap, self._changes = _clock().read(), inbox.changes
        self._last_answer: Reading | None = None
        self._busy_since: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._cut_dead_connection, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._connection.close()

    def now(self) -> float:
        return time.time()

    def lap(self) -> float:
        """Return the seconds since the last call, without those in which this process slept."""
        before, self._lap = self._lap, _clock().read()
        return self._lap.seconds - before.seconds

    def usage(self) -> Usage:
        return usage_of(self._machine)

    def has_new_variables(self) -> bool:
        """Return whether a command has brought new keys or network settings since the last call."""
        before, self._changes = self._changes, inbox.changes
        if before != self._changes:
            with self._own_keys():  # A rotated key can prove itself only while the rental exists.
                pass
        return before != self._changes

    @contextmanager
    def nodes(self) -> Iterator[Fleet]:
        """Yield the nodes with the head connected, or raise `NodeUnreachable`."""
        with ExitStack() as stack:
            try:
                nodes = stack.enter_context(self._connection.nodes())
            except (errors.ClusterError, errors.CloudError, errors.PluginError) as error:
                raise errors.NodeUnreachable(error.message) from error
            self._busy_since = time.monotonic()
            stack.callback(setattr, self, "_busy_since", None)
            yield nodes

    def hang_up(self) -> None:
        """Close the connection, which may be what keeps the machine from counting as idle."""
        self._connection.close()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note that the block has learnt the state of the head's jobs."""
        asked = _clock().read()
        yield
        self._last_answer = asked

    def is_watched(self) -> bool:
        """Return whether the head answered just now, with this computer awake and online since."""
        last, present = self._last_answer, _clock().read()
        if not last or last.stalls != present.stalls:
            return False
        return present.seconds - last.seconds < _WATCHING_SECONDS

    def rent(
        self,
        task: Task,
        own: Accounts | None,
        accept_unenforced: bool,
        arrange: Callable[[Plan], Plan],
        report: Report,
    ) -> tuple[Placement, str]:
        """Take steps 1 and 2 of a launch. Return where the machine is, and its head's boot."""
        # Without a setting that is wrong, such as `use_first`, it could rent what nobody approved.
        config, name = reader.load().without_limits(), self._name
        config = config.for_job(task.recovery.max_wait) if task.recovery else config
        with self.while_wanted(), self._own_keys(own, task), lookup.locked(name, config, ignore):
            waiting.checkpoint()
            if (old := rentals.cluster(name)) and old.claimed and old.phase not in _USABLE:
                release.delete_unclaimed(old, config, "its launch did not finish")  # It is empty.
            nodes = launch.obtain(
                name, task, config, False, accept_unenforced, None, report, arrange, self._purpose
            )
        self._connection.adopt(nodes)
        rental = nodes.rental
        placement = Placement(
            rental.offer, rental.request, rental.running_cost, bool(rental.queued)
        )
        return placement, nodes.head.boot

    def place_in_queue(self, max_wait: float) -> str:
        """Say why the machine is queued, or return "" once it is not.

        Raises `QueueTimeout` at its deadline, and another error if its cloud cannot be asked.
        """
        config = machine_config().for_job(max_wait)
        if not (rental := rentals.cluster(self._name)) or not rental.queued:
            return ""
        with self._own_keys():
            if not (queued := queueing.still_queued(rental)):
                self._connection.close()  # It would hold up the start.
                with lookup.locked(self._name, config, ignore):
                    queued = refresh.one(rentals.current(rental), config, ignore).rental
        if queued.ended or not queued.queued:
            return ""
        if queueing.is_overdue(queued, config):
            raise queueing.overdue(queued, config)
        return messages.of_queue(queued)

    def suspension(self) -> str:
        """Say why the site has frozen the machine, or return "" unless it says so now."""
        with suppress(errors.CloudError, errors.PluginError, errors.UsageError), self._own_keys():
            rental = rentals.cluster(self._name)
            if rental and cloud_state.look(rental) is Verdict.PENDING:
                if not (statuses := cloud_state.listed(rental)):
                    api = cloud_state.cloud_of(rental, machine_config()).api
                    statuses = api.query_instances(rental.name_on_cloud, rental.provider_config)
                return next((each.reason for each in statuses.values() if each.is_suspended), "")
        return ""

    def ending(self) -> str:
        """Say why the machine has stopped, if its files can be read all the same, or return ""."""
        rental = rentals.cluster(self._name)
        is_over = rental and rental.is_offline and not rental.queued
        return (messages.reason(rental) or "it stopped") if rental and is_over else ""

    def why_lost(self) -> str:
        """Return its cloud's own reason for taking or restarting it, or "" if there is none."""
        rental = rentals.named(self._name) or rentals.last_closed(self._name)
        with self._own_keys():
            return cloud_state.why_lost(rental) if rental else ""

    def own_offers(
        self, plan: Plan, task: Task, own: Accounts | None, advice: str
    ) -> tuple[Plan, Accounts | None]:
        """Leave out the offers of other accounts, as `accounts.restrict` does."""
        return accounts.restrict(plan, task, own, advice)

    @contextmanager
    def preparing(self) -> Iterator[Fleet]:
        """Yield all nodes, connected, under the cluster's lock and while the machine is wanted."""
        locked = lookup.locked(self._name, machine_config(), ignore)
        with self.while_wanted(), locked, self.nodes() as nodes:
            nodes.connect_or_raise()
            nodes.head.call("hold")
            yield nodes
            nodes.close_workers()

    def while_wanted(self) -> AbstractContextManager[None]:
        """Have every wait inside the block raise `Cancelled` once the machine is to go."""

        def check() -> None:
            machine = machines.named(self._name)
            if not (machine and machine.stays) or machine.cancel_requested:
                raise errors.Cancelled("It is no longer wanted.")

        return waiting.interruptible(waiting.at_most_every(_CHECK_SECONDS, check))

    def look(self, fresh: bool = False) -> Verdict:
        """Return the cloud's verdict, and stop the meter if that is bad. Raise if it has none."""
        if not (rental := rentals.cluster(self._name)):
            return Verdict.GONE
        try:
            with self._own_keys():
                verdict = cloud_state.look(rental, fresh)
                if rental.meter.running and (verdict.is_at_rest or verdict is Verdict.GONE):
                    self._stop_meter(rental)
        except errors.SkyExtError:
            self._last_answer = None
            raise
        return verdict

    def restart(self, held: HeldTask, limits: Limits, is_worth: Callable[[float], bool]) -> None:
        """Make a stopped machine answer, with its buckets if their secrets are at hand.

        `is_worth` is given the seconds so far, and ends a wait in a queue by returning False.
        """
        began = time.monotonic()

        def check() -> None:
            rental = rentals.cluster(self._name)
            is_waiting = rental and rental.queued and not rental.has_storage_route
            if rental and is_waiting and not is_worth(time.monotonic() - began):
                raise errors.QueueTimeout(f"It is {messages.of_queue(rental)}.")

        with waiting.interruptible(waiting.at_most_every(_CHECK_SECONDS, check)):
            self._restart(held, limits)

    def _restart(self, held: HeldTask, limits: Limits) -> None:
        config, task = machine_config(), None
        with suppress(snapshot.SecretsMissing):  # An outcome can be read without them.
            task = snapshot.restore(held)
        with self._own_keys(), lookup.locked(self._name, config, ignore):
            seen = refresh.one(lookup.find(self._name), config, ignore)
            if seen.rental.is_offline and not (task and seen.rental.writes_back):
                return reach.connect_offline(seen.rental, [0]).close()  # Its files will do.
            if not seen.rental.limits.any:  # It cannot enforce any.
                limits = Limits()
            login = task.registry_login if task else None
            nodes = rent.resume(seen, limits, login, config, ignore, head_suffices=True)
            with nodes.closed_on_failure():
                if nodes.rental.queued:
                    nodes.replace_with(lambda: reach.await_start(nodes.rental, None, ignore))
                if task and nodes.rental.writes_back:
                    mounts = tuple(replace(each, uploads=()) for each in task.buckets)
                    buckets.attach(nodes, replace(task, buckets=mounts), config, ignore)
            nodes.close()  # This connection would keep the machine from idling.
        return self._connection.close()

    def stop(self) -> bool:
        """Stop the machine. Return False if it cannot be stopped, and so runs on."""
        self._connection.close()
        with self._own_keys():
            return teardown.stop_and_keep(self._name, machine_config())

    def delete(self, saves_buckets: bool, force: bool, purge: bool, report: Report) -> None:
        """Delete the machine through the one gate, and return once its cloud confirms that."""
        self._connection.close()
        config = machine_config()

        def delete(rental: Rental) -> None:
            if rental.claimed or purge:
                gate.delete_if_safe(rental, config, report, force, purge, saves_buckets)
            else:
                release.delete_unclaimed(rental, config, "")

        with self._own_keys(), lookup.locked(self._name, config, report):
            release.await_creates(self._name)
            parallel.finish_all(delete, rentals.all_named(self._name))

    def _own_keys(
        self, wanted: Accounts | None = None, task: Task | None = None
    ) -> AbstractContextManager[None]:
        return accounts.own_keys(wanted, rentals.named(self._name), task)

    def _stop_meter(self, rental: Rental) -> None:
        """End the bill now if we saw it end. Otherwise a refresh asks the cloud when that was."""
        if self.is_watched() and not rental.is_free:  # Otherwise the reason matters more.
            rentals.metered(rental, rental.meter.changed(rental.stopped_cost, running=False))
            return
        config = machine_config()
        with lookup.locked(self._name, config, ignore):
            if current := rentals.cluster(self._name):
                refresh.one(current, config, ignore)

    def _cut_dead_connection(self) -> None:
        """End a call that hangs, as soon as the cloud says that the head is off or frozen."""
        while not self._closed.wait(1):
            since = self._busy_since
            if since and time.monotonic() - since > _SUSPICIOUS_SECONDS:
                with suppress(errors.SkyExtError), self._own_keys():
                    rental = rentals.cluster(self._name)
                    if not (rental and cloud_state.look(rental).may_run) or self.suspension():
                        self._connection.cut()
