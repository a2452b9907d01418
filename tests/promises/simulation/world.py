"""What is really so in a history: the time, the machines, the work on them and their bills.

Nothing here reads the controller's records. A promise that an event breaks is raised at once.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from sky_ext.task.spec import Limits

TICK = 5.0
SETUP_SECONDS = 10
UPLOAD_SECONDS = 15
CRASH_SECONDS = 20
PROGRESS_SECONDS = 90  # A job that is preempted after so long has had a spell of progress.
MOST_IN_VAIN = 12  # A submission may rent this many machines in a row without progress.


class Broken(BaseException):
    """A promise is broken. The controller cannot catch this, as it would an `Exception`."""


class Killed(BaseException):
    """The controller dies here."""


def promise(is_kept, finding):
    if not is_kept:
        raise Broken(finding)


@dataclass(frozen=True)
class Script:
    """What a job does whenever it is run."""

    seconds: float
    code: int = 0
    results: str = ""  # They go "home" or to a "bucket".
    crash: str = ""  # If set, it leaves its machine "on" after a reboot, "halted" or "stopped".
    runs_once: bool = False
    has_checkpoints: bool = False


@dataclass
class Run:
    """One attempt, as its head has it."""

    what: tuple  # These are the job's id and stage. A pool's setup has none.
    script: Script
    share: float
    status: str = "PENDING"
    started: float | None = None
    exited: float | None = None  # Its script came to its own end at this time.
    ended: float | None = None
    code: int | None = None
    cause: str | None = None
    is_told: bool = False  # The head has told someone of its end.
    is_saved: bool = False  # Its results are where they belong.
    was_cut_off: bool = False
    was_in_vain: bool = False  # It lost its machine, other than by a preemption after progress.
    is_written_off: bool = False  # Its end was lost through no fault, or given up by the user.


@dataclass
class Box:
    """A rented machine. Its state is on, halted (which still bills), stopped, preempted or gone."""

    name: str
    cloud: str
    rate: float
    limits: Limits
    active: float  # Its guard last saw activity at this time.
    worked: float  # It last booted, or had a job, at this time.
    state: str = "on"
    boot: int = 1
    silent_until: float = 0
    unheard: float = 0  # Its head has not answered for this many seconds of being online.
    can_start: bool = True
    starts: int = 0
    billed: float = 0
    unguarded: float = 0  # It billed this much while no limit on its cost could hold.
    halt: tuple | None = None  # These are the cause and the time of its own stop, in this boot.
    was_taken: bool = False
    came_back_unseen: bool = False  # Its cloud resumed it, and nobody has read its ledger since.
    holders: set = field(default_factory=set)  # These connections keep it from idling.
    runs: dict = field(default_factory=dict)
    barred: set = field(default_factory=set)
    server: object = None
    deadline: float = math.inf
    is_dropped: bool = False  # It is a replica that is to be deleted, and gets no more heartbeats.

    @property
    def bills(self):
        return self.state in ("on", "halted")

    def running(self):
        return [run for run in self.runs.values() if run.status == "RUNNING"]


class World:
    def __init__(self, draw, troubles):
        self.draw, self.troubles = draw, troubles
        self.seen = Counter()  # This counts each kind of trouble that came about.
        self.log = []
        self.is_calm = False
        self.now = self.began = 1_700_000_000.0
        self.awake = self.online = 0.0  # These are the laptop's seconds so far.
        self.date_error = 0.0
        self.stalls = 0
        self.woke = self.now
        self.offline_until = self.outage_until = self.full_until = self.full_since = 0.0
        self.boxes = {}
        self.in_flight = []  # These submits have timed out, and may still arrive.
        self.in_vain = 0  # This counts the machines that were rented since the last progress.
        self.submissions = 1
        self.most_lost = self.lost = 0  # These count those that were lost since then.
        self.on_gone = lambda box, by_us: None

    @property
    def date(self):
        """Return the time on the laptop's clock."""
        return self.now + self.date_error

    @property
    def is_offline(self):
        return self.now < self.offline_until

    @property
    def is_full(self):
        return self.now < self.full_until

    def note(self, text):
        self.log.append(f"{self.now - self.began:7.0f} {text}")

    def count(self, kind, where=""):
        self.seen[kind] += 1
        self.note(f"{kind} {where}")

    def chance(self, odds, kind, where=""):
        """Return whether this trouble strikes now. Each history has only some kinds."""
        strikes = not self.is_calm and kind in self.troubles and self.draw.random() < odds
        if strikes:
            self.count(kind, where)
        return strikes

    def runs(self, what=None):
        every = ((box, run) for box in self.boxes.values() for run in box.runs.values())
        return [(box, run) for box, run in every if run.what and what in (None, run.what)]

    def progress(self):
        self.in_vain = self.lost = 0

    def advance(self, seconds, is_asleep=False):
        """Let time pass, in which the machines go on by themselves."""
        end = self.now + seconds
        while self.now < end:
            billing = [box for box in self.boxes.values() if box.bills]
            step = min(end - self.now, TICK if billing else seconds)
            self.now += step
            is_online = not (is_asleep or self.is_offline or self.now < self.outage_until)
            self.awake += step * (not is_asleep)
            self.online += step * is_online
            for box in self.boxes.values():
                box.unheard += step * is_online
            for box in billing:
                box.billed += box.rate * step / 3600
                is_untold = box.is_dropped or (box.limits.down and box.deadline == math.inf)
                if box.starts or box.state == "halted" or is_untold:
                    box.unguarded += box.rate * step / 3600
                if box.state == "on":
                    self.work(box)
                if box.state == "on":
                    self._guard(box)
        while self.in_flight and self.draw.random() < 0.5:
            self.in_flight.pop()()

    def sleep(self):
        for box in self.boxes.values():
            box.holders.clear()  # The laptop's connections die.
        self.advance(self.draw.choice([100, 400, 1000, 3000]), is_asleep=True)
        self.stalls, self.woke = self.stalls + 1, self.now

    def rent(self, name_on_cloud, box):
        self.note(f"rent {box.name} on {box.cloud}")
        self.boxes[name_on_cloud] = box
        self.in_vain += 1
        promise(self.in_vain <= MOST_IN_VAIN * self.submissions, "Machines are rented without end.")

    def work(self, box):
        """Take a head's jobs as far as they have got by now."""
        for run in box.running():
            box.active = box.worked = self.now
            script, ran = run.script, self.now - run.started
            if script.crash and ran >= min(CRASH_SECONDS, script.seconds):
                self.count("crashing job" if run.what else "crashing setup", box.name)
                self.lose(box, script.crash)
                return
            if not run.exited and ran + self._checkpoint(run) >= script.seconds:
                run.exited = self.now
                self.note(f"exit of {run.what or 'setup'} on {box.name}")
                if run.what:
                    self.progress()
            uploads = UPLOAD_SECONDS * (script.results == "bucket")
            if run.exited and self.now >= run.exited + uploads:
                run.is_saved = script.results != "home"
                self.end(run, "FAILED" if script.code else "SUCCEEDED", script.code, "exit")
        for run in box.runs.values():
            if run.status == "PENDING" and sum(each.share for each in (run, *box.running())) <= 1:
                self._start(box, run)

    def _checkpoint(self, run):
        earlier = self.runs(run.what) if run.script.has_checkpoints else ()
        return sum(each.ended - each.started for _, each in earlier if each.ended and each.started)

    def _start(self, box, run):
        for _, other in self.runs(run.what) if run.what else ():
            promise(other.status != "RUNNING", f"Two live copies of {run.what}.")
            promise(not other.exited or other.is_written_off, f"{run.what} had finished.")
            promise(not (run.script.runs_once and other.started), f"{run.what} started twice.")
        self.note(f"start of {run.what or 'setup'} on {box.name}")
        run.status, run.started = "RUNNING", self.now
        box.active = box.worked = self.now

    def end(self, run, status, code, cause):
        run.status, run.code, run.cause, run.ended = status, code, cause, self.now

    def _guard(self, box):
        """Enforce the limits that are armed on a machine."""
        limits, cause = box.limits, None
        if box.holders:
            box.active = self.now
        if limits.max_cost is not None and box.billed >= limits.max_cost:
            cause = "budget"
            for run in box.runs.values():
                if not (run.ended or run.exited):
                    self.end(run, "CANCELLED", 130, "limit")
        elif self.now >= box.deadline:
            cause = "budget"
        elif limits.idle_seconds and self.now - box.active >= limits.idle_seconds:
            cause = "idle"
        if cause:
            self.count(f"self-stop ({cause})", box.name)
            self.turn_off(box, "gone" if limits.down else "stopped")
            box.halt = (cause, self.now)
        elif self.is_full and not box.server:
            idle = self.now - max(box.worked, self.full_since)
            promise(idle < limits.idle_seconds + 60, f"{box.name} is kept awake by retries.")

    def turn_off(self, box, state, by_us=False):
        box.state = state
        box.holders.clear()
        for run in box.runs.values():
            if run.exited and not run.ended:
                self.count("loss during an upload", box.name)
                run.was_cut_off, code = True, run.script.code
                self.end(run, "FAILED" if code else "SUCCEEDED", code, "exit")
            elif not run.ended:
                self.end(run, "FAILED", 75, "lost")
        if state == "gone":
            self.on_gone(box, by_us)

    def boot(self, box):
        box.state, box.boot, box.halt = "on", box.boot + 1, None
        box.active = box.worked = self.now

    def lose(self, box, state, is_preemption=False):
        """Take a machine away, or with the state "on" reboot it."""
        spells = [self.now - max(run.started, self.woke) for run in box.running() if run.what]
        is_watched = self.now - self.woke > TICK and box.unheard <= 2 * TICK
        for run in box.runs.values():
            # A real head tells of an end within moments, and here that takes up to a tick.
            if run.exited and self.now - run.exited < 2 * TICK and is_watched and not run.is_told:
                run.status, run.exited, run.ended, run.is_saved = "RUNNING", None, None, False
        if is_preemption and is_watched and max(spells, default=0) >= PROGRESS_SECONDS:
            self.seen["preemption after progress"] += 1
            self.progress()
        else:
            for run in box.running():
                run.was_in_vain = True
            self.lost += 1
            self.most_lost = max(self.most_lost, self.lost)
            if is_preemption and spells:
                self.in_vain = 0
        box.was_taken = is_preemption
        self.turn_off(box, state)
        if state == "on":
            self.boot(box)

    def preempt(self, box):
        box.can_start = not self.chance(0.3, "no restart", box.name)
        self.lose(box, self.draw.choice(["preempted", "preempted", "gone"]), is_preemption=True)

    def mishap(self):
        """Let the network, the laptop and the clouds do their worst."""
        draw = self.draw
        if self.chance(0.01, "outage"):
            self.outage_until = self.now + draw.uniform(5, 200)
        if not self.is_offline and self.chance(0.015, "offline"):
            self.offline_until = self.now + draw.choice([30, 200, 1500])
        if not self.is_full and self.chance(0.015, "full home"):
            self.full_since, self.full_until = self.now, self.now + draw.choice([30, 200, 600])
        if self.chance(0.015, "clock set back"):
            self.date_error -= draw.choice([60, 3600, 86400])
            self.stalls += 1
        for box in list(self.boxes.values()):
            if box.state == "on" and self.chance(0.015, "preemption", box.name):
                self.preempt(box)
            elif box.state == "on" and self.chance(0.01, "silence", box.name):
                box.silent_until = self.now + draw.choice([20, 200, 1500])
            elif box.state == "on" and self.chance(0.005, "reboot", box.name):
                self.lose(box, "on")
            elif box.state == "stopped" and box.can_start:
                box.can_start = not self.chance(0.1, "no restart", box.name)
            elif box.state == "preempted" and self.chance(0.05, "comeback", box.name):
                self.boot(box)
                box.came_back_unseen = True
