"""One history: the laptop with its controller and its user, and how sky-ext is wired to them.

The controller's pieces of work are the real generators. They take turns here, and one may take a
step while another's call is on the wire, so a seed always gives the same history.
"""

import contextlib
import contextvars
import functools
import json
import os
import pickle
import random
import sqlite3
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace

from sky_ext import codec, errors, parallel
from sky_ext.cluster import (
    cloud_state,
    collect,
    fleet,
    launch,
    logcopy,
    messages,
    prepare,
    release,
    rent,
    teardown,
)
from sky_ext.cluster import submit as submitting
from sky_ext.config import Config, reader
from sky_ext.controller import accounts, host, inbox, snapshot
from sky_ext.managed import head, scaling, stage_results
from sky_ext.provision import registry
from sky_ext.serve import files, proxy, reconcile
from sky_ext.state import (
    controller,
    controller_process,
    database,
    locks,
    machines,
    managed,
    meter,
    rentals,
    services,
)
from sky_ext.state.machines import Cancel
from sky_ext.task import secrets
from sky_ext.task.task import HeldTask, StoredTask
from tests.promises.simulation import stand_ins
from tests.promises.simulation.world import TICK, Broken, Killed, World, promise

STORM_TURNS = 70
MOST_TURNS = 900
SECRET = {"TOKEN": "submitted"}
OWN_SHELL = {f"{cloud.upper()}_KEY": stand_ins.OWN_ACCOUNT for cloud in stand_ins.CLOUDS} | SECRET
ODD_SHELLS = {
    "another account": dict.fromkeys(OWN_SHELL, "other") | SECRET,
    "missing key": SECRET,
    "missing secret": {**OWN_SHELL, "TOKEN": "another"},
}
TROUBLES = (
    *("preemption", "comeback", "no restart", "reboot", "silence", "no stock", "outage"),
    *("lost reply", "kill", "sleep", "offline", "full home", "clock set back", "down", "stop"),
    *ODD_SHELLS,
)


class Process:
    """The controller as a process, in place of `controller_process`."""

    def __init__(self, history):
        self._history = history
        self.environment = None  # With None, it does not run.
        self.pieces, self.failures, self.stepping = {}, Counter(), set()
        self._notes = set()

    def pid(self):
        return None if self.environment is None else -1

    def start(self):
        if self.environment is None:
            self.environment = dict(os.environ)
            for memory in (inbox.secrets, inbox.keys, inbox.values, inbox.newest):
                memory.clear()
            for memory in (accounts._known, accounts._refused, accounts._revoked):
                memory.clear()
            cloud_state._listings.clear()
            self.send({"environment": self.environment, "secrets": {}})

    def send(self, message):
        with _environment(self.environment):
            inbox.take(message)

    def end(self):
        pieces, self.pieces, self.environment = self.pieces, {}, None
        self.failures.clear()
        for context, steps in pieces.values():
            context.run(steps.close)

    def starting_or_ending(self):
        return contextlib.nullcontext()

    def is_unfit(self):
        return False

    def replace_it(self):
        pass

    def health(self):
        is_failing = max(self.failures.values(), default=0) > 1
        return SimpleNamespace(failure="It fails." * is_failing, is_broken=False)

    def leave_note(self, text):
        self._history.world.count("note", text)
        self._notes.add(text)

    def notes(self):
        return sorted(self._notes)

    def remove_note(self, text):
        self._notes.discard(text)

    def run(self):
        """Take a round of the controller's loop, and a turn of each piece of work."""
        if self.environment is None:
            return
        try:
            with _environment(self.environment):
                contextvars.Context().run(self.find_work)
                for name in list(self.pieces):
                    self.step(name)
            if not (self.pieces or controller.has_work()):
                self.end()
        except Killed:
            self.end()

    def find_work(self):
        with self._trying("round"):
            controller.record_noted_cancels()
            for name, piece in (scaling.work() | reconcile.work()).items():
                if name not in self.pieces:
                    self.pieces[name] = (contextvars.Context(), piece())
        for name in self.failures.keys() - {"round", *self.pieces}:
            del self.failures[name]

    def step(self, name):
        """Take a piece's steps until it asks for a pause."""
        if name not in self.pieces:
            return
        (context, steps), pause = self.pieces[name], None
        self.stepping.add(name)
        try:
            with self._trying(name):
                for _ in range(8):
                    pause = None
                    if (pause := context.run(next, steps, None)) != 0:
                        break
        finally:
            self.stepping.remove(name)
            if pause is None:
                del self.pieces[name]

    @contextlib.contextmanager
    def _trying(self, name):
        """Count an error that the loop would retry. Any other is a fault, and ends the history."""
        try:
            yield
        except errors.SkyExtError as error:
            self._history.world.note(f"    {name} fails: {error!r}")
            self.failures[name] += 1
        else:
            del self.failures[name]


class History:
    """What histories of jobs and of services share. A subclass has the work, and checks its end."""

    troubles = TROUBLES

    def __init__(self, seed, state, troubles=None):
        self.draw = draw = random.Random(seed)
        share = draw.choice([0.15, 0.4, 0.9])
        drawn = {each for each in self.troubles if draw.random() < share}
        self.world = World(draw, drawn if troubles is None else set(troubles))
        self.state, self.process = state, Process(self)
        names = draw.choice([stand_ins.CLOUDS, stand_ins.CLOUDS[:1], stand_ins.CLOUDS[1:]])
        self.clouds = {name: stand_ins.Cloud(self, name) for name in names}
        self.accounts = dict.fromkeys(names, stand_ins.OWN_ACCOUNT)
        self.launcher, self.proxy = stand_ins.Launcher(self), stand_ins.Proxy(self)
        self.Fleet = stand_ins.SimulatedFleet
        self.commands = {}  # By machine, these are the user's last `down` or `stop` and its time.
        self.released = set()
        self._waited = 0.0

    def play(self):
        world = self.world
        self.command(self.begin)
        for turn in range(MOST_TURNS):
            world.is_calm = turn >= STORM_TURNS
            if turn >= STORM_TURNS and turn % 10 == 0:
                self.command(self.look_after)
            if self.is_at_rest():
                return self.finish()
            self.act()
            self.turn(TICK if turn < 2 * STORM_TURNS else 5 * TICK)
        for record in (*machines.held(), *managed.live_submissions(), *services.every()):
            world.note(repr(record))
        raise Broken("It never comes to rest.")

    def turn(self, seconds=TICK):
        world = self.world
        world.mishap()
        self.process.run()
        self.check_turn()
        if world.chance(0.02, "sleep"):
            world.sleep()
        world.advance(seconds)
        self.proxy.beat()

    def act(self):
        """Let the user run commands, between the controller's steps."""
        world = self.world
        is_off = self.process.environment is None
        for kind, shell in ODD_SHELLS.items():
            if world.chance(0.2 if is_off else 0.02, kind):
                self.command(controller.revive_controller, shell=shell)
        if self.draw.random() < (0.1 if is_off else 0.02):
            self.command(controller.revive_controller)
        if held := [each.name for each in machines.held() if each.placement]:
            name = self.draw.choice(held)
            if world.chance(0.01, "down", name):
                self.end_machine(name, self.draw.choice([Cancel.DOWN, *Cancel][:3]))
            elif world.chance(0.006, "stop", name):
                self.end_machine(name, Cancel.STOP)

    def end_machine(self, name, how):
        if self.commands.get(name, (None,))[0] is not Cancel.FORCED_DOWN:
            self.commands[name] = (how, self.world.now)
        self.world.note(f"{how.value} {name}")
        if how is Cancel.STOP:
            self.command(teardown.stop, name)
        else:
            self.command(teardown.down, name, force=how is Cancel.FORCED_DOWN)

    def command(self, function, *arguments, shell=OWN_SHELL, **keys):
        """Run a command in a shell, and return what it returns, or None if it fails."""
        controller._informed.clear()
        with _environment({**shell, "SKY_EXT_HOME": os.environ["SKY_EXT_HOME"]}):
            try:
                return contextvars.Context().run(function, *arguments, **keys)
            except errors.SkyExtError as error:
                self.world.note(f"    the command fails: {error!r}")
                return None

    def hold(self, task):
        """Return a task that needs a secret, as `snapshot.hold` does for one that has no files."""
        held = HeldTask(StoredTask(task, tuple(SECRET)), str(self.draw.random()), {"TOKEN": None})
        return snapshot.with_fingerprints(held, SECRET)

    def call(self, effect, lost, lets_others_step=True):
        """Make a call over the wire. Anything may happen before it arrives or is answered."""
        promise(not getattr(database._thread, "connection", None), "A call inside a transaction.")
        self._meanwhile(lets_others_step)
        result = effect()
        if self.world.chance(0.02, "lost reply"):
            raise lost("The reply was lost.")
        self._meanwhile(lets_others_step)
        return result

    def _meanwhile(self, lets_others_step):
        world, process = self.world, self.process
        if world.is_calm or not process.stepping:
            return
        if world.chance(0.005, "kill"):
            raise Killed
        if world.chance(0.003, "sleep"):
            world.sleep()
        if lets_others_step and self.draw.random() < 0.05:
            world.mishap()
            self.interfere()
            contextvars.Context().run(process.find_work)
            if others := sorted(process.pieces.keys() - process.stepping):
                process.step(self.draw.choice(others))

    def interfere(self):
        """Let the user change records while a call is on the wire."""

    def check_turn(self):
        pass

    def wait(self, seconds):
        """Stand in for `time.sleep`. While a command waits, the controller and the world go on."""
        if self.process.stepping:
            self._waited += seconds
        else:
            self.turn()

    def monotonic(self):
        self._waited += 1e-6
        return self.world.awake + self._waited

    def clear_up(self):
        """Check that nothing bills, and that `down` then ends each disk that was kept."""
        world = self.world
        world.is_calm = True
        world.offline_until = world.outage_until = world.full_until = 0
        if any(box.bills and box.was_taken for box in world.boxes.values()):
            world.advance(400)  # A kept machine that its cloud has resumed is left to its guard.
        for box in world.boxes.values():
            promise(not box.bills, f"{box.name} is left billing.")
            box.can_start, box.silent_until = True, 0
        for how in (Cancel.DOWN, Cancel.FORCED_DOWN):
            for rental in rentals.present():
                self.end_machine(rental.name, how)
        for box in world.boxes.values():
            promise(box.state == "gone", f"The disk of {box.name} has leaked.")


class Simulation:
    """Puts the stand-ins in their places in sky-ext, and plays histories."""

    def __init__(self, monkeypatch, home):
        self.history, self._patch = None, monkeypatch
        self._blank = sqlite3.connect(":memory:")
        database._migrate(self._blank, is_copy=True)
        monkeypatch.setenv("SKY_EXT_HOME", str(home))
        (home / "state.db").touch()
        self._wire_laptop()
        self._wire_clouds()

    def play(self, kind, seeds, troubles=None):
        """Play a history for each seed, and return how often each kind of trouble came about.

        Each history draws its kinds of trouble, unless they are given.
        """
        seen = Counter()
        for seed in seeds:
            with contextlib.closing(sqlite3.connect(":memory:")) as state:
                self._blank.backup(state)
                self.history = history = kind(seed, state, troubles)
                stand_ins.SimulatedFleet.history = stand_ins.SimulatedHead.history = history
                try:
                    history.play()
                except (Exception, Broken) as error:
                    story = "\n".join(history.world.log[-150:])
                    raise AssertionError(
                        f"{error!r} in {kind.__name__} {seed!r}:\n{story}"
                    ) from error
                finally:
                    history.process.end()
                seen += history.world.seen
        return seen

    def close(self):
        self._blank.close()

    def _wire_laptop(self):
        clock = SimpleNamespace(
            time=lambda: self.history.world.date,
            monotonic=lambda: self.history.monotonic(),
            sleep=lambda seconds: self.history.wait(seconds),
        )
        awake = SimpleNamespace(
            read=lambda: host.Reading(self.history.world.awake, self.history.world.stalls)
        )
        no_threads = SimpleNamespace(
            Event=threading.Event, Thread=lambda **_: SimpleNamespace(start=_nothing)
        )
        self._patch.setattr(host, "threading", no_threads)
        configs = {lenient: Config(lenient=lenient) for lenient in (False, True)}
        self._replace(
            (time, clock),
            (host._clock, lambda: awake),
            (meter.uptime, lambda: meter.Uptime("boot", self.history.world.now)),
            (controller_process, _Forward(lambda: self.history.process)),
            (database._open, self._open_state),
            (database._migrate, _nothing),
            *_cached_codec(),
            (secrets.fingerprint, lambda *parts: repr(parts)),  # The real one is slow on purpose.
            (reader.load, lambda report=None, lenient=False: configs[lenient]),
            (parallel._run, _in_turn),
            (
                parallel.within,
                lambda _, function: parallel.attempt_all(lambda f: f(), [function])[0],
            ),
            (snapshot.remove, lambda handle: self.history.released.add(handle)),
            (files.say, lambda _, text: self.history.world.note(f"    {text}")),
            *(
                (each, _unlocked)
                for each in (locks.exclusive, locks.going_down, locks.yields_to_down)
            ),
            *((each, _nothing) for each in (files.make, files.remove, files.public_key)),
            *(
                (each, _nothing)
                for each in (locks.capacity_wait, release.remove_files, logcopy.prune)
            ),
        )

    def _wire_clouds(self):
        def serve(nodes, task, *_, **__):
            nodes.head.call("serve", kind=task.run)

        self._replace(
            (registry.installed, lambda: self.history.clouds),
            (registry.load, lambda name, *_: self.history.clouds[name]),
            (launch.obtain, lambda *arguments: self.history.launcher.obtain(*arguments)),
            (rent.resume, lambda *given, **_: self.history.launcher.resume(*given)),
            (fleet.Fleet, stand_ins.SimulatedFleet),
            (fleet.update_addresses, lambda rental, _: rental),
            (messages.node_troubles, lambda _: []),
            (head.Head, stand_ins.SimulatedHead),
            (prepare.prepare, lambda *_: ""),
            (submitting.submit, serve),
            (collect.awaited, stand_ins.collect_awaited),
            (collect.before_teardown, _nothing),
            # Its machines have no files to hand on to a pipeline's later tasks.
            *((each, _nothing) for each in (stage_results.send, stage_results.check)),
            (proxy.Proxy, lambda _: self.history.proxy),
            (proxy.check_programs, _nothing),
        )

    def _replace(self, *pairs):
        """Replace each thing in every module of sky-ext's that has a name for it."""
        stand_in = {id(real): new for real, new in pairs}
        for module in [each for name, each in sys.modules.items() if name.startswith("sky_ext.")]:
            for name, value in list(vars(module).items()):
                if id(value) in stand_in:
                    self._patch.setattr(module, name, stand_in[id(value)])

    @contextlib.contextmanager
    def _open_state(self):
        """Yield the state, which is in memory, and takes no change while the home is full."""
        state = self.history.state
        before = state.total_changes
        with state:
            yield state
            if self.history.world.is_full and state.total_changes != before:
                raise errors.StateError("The disk is full.")


class _Forward:
    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return getattr(self._target(), name)


@contextlib.contextmanager
def _environment(variables):
    """Give the block another process's variables."""
    before, os.environ = os.environ, variables
    try:
        yield
    finally:
        os.environ = before  # noqa: B003


def _cached_codec():
    """Return quicker ways to read and write records, most of which do not change in a step."""
    dump = database.dump

    @functools.lru_cache(256)
    def decoded(kind, text):
        return pickle.dumps(codec.decode(kind, json.loads(text)))

    @functools.lru_cache(256)
    def encoded(pickled):
        return dump(pickle.loads(pickled))

    def read(kind, *query):
        return [pickle.loads(decoded(kind, text)) for (text,) in database.rows(*query)]

    return (database.read, read), (dump, lambda record: encoded(pickle.dumps(record)))


def _in_turn(function, items, stop_on_error):
    results, failures = {}, {}
    for index, item in enumerate(items):
        try:
            results[index] = function(item)
        except errors.SkyExtError as error:
            failures[index] = error
    return results, failures


def _unlocked(*_, **__):
    return contextlib.nullcontext()


def _nothing(*_, **__):
    return None
