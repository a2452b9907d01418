"""Simulated clouds and heads behind the reconcile step's port, which watch for broken promises."""

from dataclasses import dataclass, field

from sky_ext.cluster.unattended.sight import Sight
from sky_ext.managed.port import SETUP_KEY, Answer, Seen, Usage

from sky_ext import errors
from sky_ext.offers import Offer, OfferRequest
from sky_ext.planner.plans import Choice, Plan
from sky_ext.state import book as books
from sky_ext.state.jobs import Job
from sky_ext.state.managed import Placement
from sky_ext.task.spec import Limits

CHOICES = tuple(
    Choice(
        Offer(cloud, "m", "r", price, gpu="L4", gpu_count=2, spot=spot), OfferRequest(gpu_count=2)
    )
    for cloud, price, spot in (("a", 1.0, True), ("b", 1.5, False), ("c", 9.0, False))
)


class Killed(BaseException):
    """The controller dies here."""


@dataclass
class Run:
    what: tuple  # the job's id and stage; empty for a pool's setup
    share: float
    status: str = "PENDING"
    started: float | None = None
    ended: float | None = None
    code: int | None = None
    cause: str | None = None


@dataclass
class Box:
    choice: Choice
    active: float
    state: str = "on"  # or off, preempted or gone
    boot: int = 1
    silent_until: float = 0
    runs: dict = field(default_factory=dict)
    barred: set = field(default_factory=set)

    def running(self):
        return [run for run in self.runs.values() if run.status == "RUNNING"]


class World:
    def __init__(self, draw, meddle):
        self.draw, self.meddle, self.calm = draw, meddle, False
        self.time = 1000.0
        self.boxes, self.outage_until, self.in_flight = {}, 0, []
        self.codes = {}
        self.finished = {}  # the machine that knows each outcome
        self.seen = {}  # how often each kind of trouble came about

    def chance(self, odds, kind):
        hit = not self.calm and self.draw.random() < odds
        self.seen[kind] = self.seen.get(kind, 0) + hit
        return hit

    def advance(self, seconds):
        """Heads go on by themselves, and stop when idle."""
        end = self.time + seconds
        while self.time < end:
            self.time = min(end, self.time + max(5, seconds / 20))
            for name, box in self.boxes.items():
                if box.state == "on":
                    self._work(name, box)
        while self.in_flight and self.draw.random() < 0.5:
            self.in_flight.pop()()

    def _work(self, name, box):
        for run in box.running():
            box.active = self.time
            if self.time - run.started > 8 + sum(run.what) * 7 % 30:
                code = 3 * (sum(run.what) % 5 == 4)
                self.end(run, "FAILED" if code else "SUCCEEDED", code, "exit")
                self.finished[run.what], self.codes[run.what] = name, code
        for run in box.runs.values():
            if run.status == "PENDING" and sum(each.share for each in (run, *box.running())) <= 1:
                if run.what:
                    live = [each.what for other in self.boxes.values() for each in other.running()]
                    assert run.what not in live, f"Two live copies of {run.what}."
                    assert run.what not in self.finished, f"{run.what} had finished."
                run.status, run.started, box.active = "RUNNING", self.time, self.time
        if self.time - box.active > 300:
            self.power_off(box, "off")

    def end(self, run, status, code, cause):
        run.status, run.code, run.cause, run.ended = status, code, cause, self.time

    def power_off(self, box, state):
        box.state = state
        for run in box.runs.values():
            if not run.ended:
                self.end(run, "FAILED", 75, "lost")

    def take_away(self, name, state):
        """An outcome that only this machine knew goes with it, through nobody's fault."""
        self.power_off(self.boxes[name], state)
        with books.reading() as book:
            for job in book.jobs_on(name):
                what = (job.id, job.stage)
                if not job.attempt.outcome and self.finished.get(what) == name:
                    del self.finished[what]

    def mishap(self):
        if self.chance(0.01, "outage"):
            self.outage_until = self.time + self.draw.uniform(5, 200)
        for name, box in list(self.boxes.items()):
            if box.state == "on" and self.chance(0.012, "preemption"):
                self.take_away(name, self.draw.choice(["off", "preempted", "gone"]))
            elif box.state == "on" and self.chance(0.01, "silence"):
                box.silent_until = self.time + self.draw.uniform(5, 600)
            elif box.state == "on" and self.chance(0.003, "restart"):
                self.power_off(box, "on")
                box.boot += 1
            elif box.state == "preempted" and self.chance(0.05, "comeback"):
                box.state, box.active, box.boot = "on", self.time, box.boot + 1


class SimulatedHost:
    def __init__(self, world, name):
        self.world, self.name, self.lapped = world, name, world.time

    @property
    def box(self):
        return self.world.boxes.get(self.name)

    def _call(self, effect, lost):
        """The controller may die, or the reply be lost, before or after the effect."""
        world = self.world
        world.meddle()
        if world.chance(0.01, "kill"):
            raise Killed
        result = effect()
        if world.chance(0.01, "kill"):
            raise Killed
        if world.chance(0.03, "lost reply"):
            raise lost("The reply was lost.")
        world.meddle()
        return result

    def _head(self, effect):
        def reach():
            if not self.box or self.box.state != "on" or self.box.silent_until > self.world.time:
                raise errors.NodeUnreachable("No answer.")
            self.box.active = self.world.time
            return effect(self.box)

        return self._call(reach, errors.NodeUnreachable)

    def _cloud(self, effect):
        def reach():
            if self.world.outage_until > self.world.time:
                raise errors.CloudUnreachable("Outage.")
            return effect()

        return self._call(reach, errors.CloudUnreachable)

    def now(self):
        return self.world.time

    def lap(self):
        before, self.lapped = self.lapped, self.world.time
        return self.lapped - before

    def usage(self):
        return Usage(0.0, 0.0, 0)

    def rent(self, stage, limits, arrange, log):
        def create():
            choices = arrange(Plan(CHOICES, 9.0, Limits())).choices
            assert limits.idle_seconds and not limits.down
            assert all(choice.hourly_cost <= 2 for choice in choices), "Above the ceiling."
            if self.world.chance(0.15, "no stock"):
                raise errors.LaunchFailed("Sold out.")
            if not (self.box and self.box.state == "on"):
                assert not (self.box and self.box.runs)
                self.world.boxes[self.name] = Box(choices[0], self.world.time)
            choice = self.box.choice
            return Placement(choice.offer, choice.request, choice.hourly_cost), str(self.box.boot)

        return self._cloud(create)

    def arm(self, limits):
        self._head(lambda box: None)

    def submit(self, owner, jobs):
        def arrive(box):
            for _, job in jobs:
                if job.attempt.key not in box.barred and box.state == "on":
                    run = Run((job.id, job.stage), job.attempt.share)
                    box.runs.setdefault(job.attempt.key, run)

        if self.world.chance(0.05, "late submit"):
            self.world.in_flight.append(lambda box=self.box: arrive(box))
            raise errors.NodeUnreachable("It timed out.")
        self._head(arrive)

    def set_up(self, stage):
        self._head(lambda box: box.runs.setdefault(SETUP_KEY, Run((), 1)))

    def watch(self, keys, seconds):
        def seen(run):
            times = (0, run.started, run.ended)
            return Seen(
                Job(1, None, run.status, "", 1, 0, *times, run.code, "", None, run.cause), 0
            )

        def answer(box):
            return Answer(
                {key: seen(box.runs[key]) for key in keys if key in box.runs},
                str(box.boot),
                self.now(),
            )

        return self._head(answer)

    def withdraw(self, keys, started_too):
        def take_back(box):
            back = [key for key in keys if key not in box.runs or box.runs[key].status == "PENDING"]
            box.barred.update(keys)
            for run in (box.runs[key] for key in keys if key in box.runs):
                if run.status == "PENDING" or (started_too and run.status == "RUNNING"):
                    self.world.end(run, "CANCELLED", 130, "cancelled")
            return back

        return self._head(take_back)

    def copy_log(self, job_id, key, seen):
        if seen.job.ended:
            self._head(lambda box: None)

    def remark(self, job_id, text):
        pass

    def fetch(self, batch, job, seen):
        return self._head(lambda box: [])

    def leave_results(self, batch, job, trouble):
        pass

    def settle(self, collected, discarded):
        self._head(lambda box: None)

    def look(self):
        if self.world.outage_until > self.world.time:
            return Sight.UNKNOWN
        state = self.box.state if self.box else "gone"
        return {"on": Sight.RUNNING, "gone": Sight.GONE}.get(state, Sight.OFF)

    def is_preempted(self):
        return self.box.state == "preempted"

    def restart(self, stage, limits):
        def start():
            if self.box.state == "gone" or self.world.chance(0.3, "no stock"):
                raise errors.OfferUnavailable("It cannot start.")
            if self.box.state != "on":
                self.box.state, self.box.active = "on", self.world.time
                self.box.boot += 1
                self.world.seen["start to ask"] = self.world.seen.get("start to ask", 0) + 1

        self._cloud(start)

    def save(self):
        pass

    def stop(self):
        self._cloud(lambda: self.box and self.world.power_off(self.box, "off"))
        return True

    def delete(self):
        self._cloud(lambda: self.box and self.world.power_off(self.box, "gone"))
