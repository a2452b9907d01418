"""The real reconcile step and records, through seeded histories of everything going wrong."""

import contextlib
import random
import sqlite3
from collections import Counter

import pytest
from sky_ext.managed.order import Order

from sky_ext.managed import intake, machine, outcomes, scaling
from sky_ext.managed.model import JobsPlan
from sky_ext.managed.planning import Proposal, Terms
from sky_ext.state import book as books
from sky_ext.state import database, keepers
from sky_ext.task.spec import Limits, PoolSize
from sky_ext.task.task import HeldTask, StoredTask, Task
from tests.managed.world import Killed, SimulatedHost, World

TASK = Task(run="work")
TROUBLES = {
    *("preemption", "outage", "lost reply", "late submit", "cancel", "kill", "sleep", "silence"),
    *("restart", "comeback", "no stock", "start to ask", "down"),
}


class History:
    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.world = World(self.draw, self.meddle)
        self.hosts, self.cancelled, self.stepping = {}, set(), set()

    def submit(self, order, machines=1, share=1.0):
        held = [HeldTask(StoredTask(task), str(self.draw.random())) for task in order.tasks]
        terms = (Terms(Limits(), 2.0, None, share),) * len(held)
        with books.writing() as book:
            plan = JobsPlan(order.name, (), order.num_jobs, machines)
            intake.store(book, order, Proposal(plan, terms), held, self.world.time)

    def begin(self):
        kind, count = (
            self.draw.choice(["job", "pipeline", "sweep", "pool"]),
            self.draw.randint(2, 7),
        )
        if kind == "sweep":
            gpus = self.draw.choice([1, 2])
            self.submit(
                Order("s", (TASK,), count, trial_gpus=gpus), self.draw.randint(1, 3), gpus / 2
            )
        elif kind == "pool":
            self.submit(Order("p", (Task(pool=PoolSize(0, 0, 2, 1, 5, 5)),)), 2)
            self.submit(Order("j", (TASK,), count, pool="p"))
        else:
            self.submit(Order("j", (TASK,) * (1 if kind == "job" else 3)))

    def meddle(self):
        """What other threads, the user and the clouds may do while a call is on the wire."""
        if self.world.chance(0.005, "sleep"):  # the reply is then old when it is read
            self.world.advance(self.draw.uniform(100, 5000))
        if self.draw.random() < 0.15:
            self.happen()
            self.staff()
            if others := sorted(self.hosts.keys() - self.stepping):
                self.step(self.draw.choice(others))

    def happen(self):
        world = self.world
        world.mishap()
        if world.chance(0.006, "cancel"):
            with books.writing() as book:
                chosen = [job for job in book.jobs("live") if self.draw.random() < 0.6]
                outcomes.call_off(book, chosen, outcomes.CANCELLED, world.time)
            self.cancelled |= {job.id for job in chosen}
        if world.chance(0.002, "down"):
            for name in list(keepers.every())[:1]:
                keepers.dismiss(name, disk_wanted=False)
                with books.reading() as book:
                    self.cancelled |= set(book.statuses("live"))
                if name in world.boxes:
                    world.take_away(name, "gone")

    def staff(self):
        with books.writing() as book:
            scaling.staff(book, self.world.time)
            names = [each.name for each in book.machines()]
        self.hosts = {
            name: self.hosts.get(name) or SimulatedHost(self.world, name) for name in names
        }

    def step(self, name):
        if host := self.hosts.get(name):
            self.stepping.add(name)
            try:
                machine.step(name, host)
            finally:
                self.stepping.remove(name)

    def run(self):
        world = self.world
        self.begin()
        for turn in range(600):
            world.calm = turn > 60
            if not books.has_work():
                return
            self.happen()
            try:
                self.staff()
                for name in list(self.hosts):
                    self.step(name)
            except Killed:
                self.hosts = {}
            if world.chance(0.02, "sleep"):
                self.hosts = {}
                world.advance(self.draw.uniform(100, 5000))
            world.advance(30 if world.calm else 5)
        raise AssertionError("It never came to an end.")

    def check(self):
        world = self.world
        assert {box.state for box in world.boxes.values()} <= {"gone"}, "A machine has leaked."
        assert not keepers.every()
        with books.reading() as book:
            for job in book.jobs("1"):
                last = (job.id, len(book.batch(job.batch).stages) - 1)
                if job.id in self.cancelled and job.status == "CANCELLED":
                    continue
                assert job.outcome.exit_code == world.codes.get((job.id, job.stage)), job
                assert job.outcome.exit_code or last in world.codes, job


def simulate(seeds, monkeypatch):
    blank, troubles = sqlite3.connect(":memory:"), Counter()
    database._migrate(blank)

    @contextlib.contextmanager
    def in_memory():
        with state:
            yield state

    monkeypatch.setattr(database, "_open", in_memory)
    for seed in seeds:
        with contextlib.closing(sqlite3.connect(":memory:")) as state:
            blank.backup(state)
            history = History(seed)
            try:
                history.run()
                history.check()
            except Exception as error:
                raise AssertionError(f"In the history of seed {seed}: {error!r}") from error
            troubles.update(history.world.seen)
    return troubles


@pytest.mark.parametrize(
    "seeds",
    [range(150), pytest.param(range(2000), marks=[pytest.mark.slow, pytest.mark.timeout(1200)])],
    ids=len,
)
def test_no_two_copies_no_rerun_no_lost_outcome_and_no_leak(seeds, monkeypatch):
    assert set(+simulate(seeds, monkeypatch)) == TROUBLES


@pytest.mark.parametrize(
    ("target", "fault", "finding"),
    [
        ("tests.managed.world.SimulatedHost.delete", lambda _: None, "leaked|copies"),
        ("sky_ext.managed.silence._is_lost", lambda *_: True, "had finished"),
    ],
)
def test_the_simulation_finds_faults_that_are_put_in(monkeypatch, target, fault, finding):
    monkeypatch.setattr(target, fault)

    with pytest.raises(AssertionError, match=finding):
        simulate(range(300), monkeypatch)
