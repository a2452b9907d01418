"""Histories of jobs, pipelines, sweeps and pools, and the checks on how they end."""

from dataclasses import replace
from pathlib import Path

from sky_ext.events import ignore
from sky_ext.jobs import queue
from sky_ext.managed import handlers
from sky_ext.managed.jobs_request import JobsRequest
from sky_ext.managed.planning import JobsPlan, Proposal, Terms
from sky_ext.state import controller, machines, managed, rentals
from sky_ext.state.machines import Cancel
from sky_ext.task.spec import Bucket, Limits, PoolSize, Recovery
from sky_ext.task.task import Task
from tests.promises.simulation.history import SECRET, TROUBLES, History
from tests.promises.simulation.stand_ins import CEILING
from tests.promises.simulation.world import PROGRESS_SECONDS, TICK, Script, promise

MAX_WAIT = 1000
RESULTS = {"": {}, "home": {"out": Path("/results")}, "bucket": {"out": Bucket("", "s3", "b")}}
CRASHES = ("on", "halted", "stopped")
# A loss that the controller watches is metered until it is noticed, which may take a minute.
SLACK = CEILING * 60 / 3600


class Jobs(History):
    troubles = (
        *TROUBLES,
        *("late submit", "loss during a download", "cancel", "resume"),
        *("pool update", "pool resize", "pool down"),
    )

    def __init__(self, *arguments):
        super().__init__(*arguments)
        draw = self.draw
        self.kind = draw.choice(["job", "job", "pipeline", "sweep", "pool", "pool"])
        self.max_cost = draw.choice([None, None, None, 0.15, 0.6, 3.0])
        self.results, self.runs_once = draw.choice(list(RESULTS)), draw.random() < 0.1
        self.crash_odds = draw.choice([0] * 8 + [0.3, 1])
        self.scripts = {}
        self.cancelled = {}  # By job, this is when the user called it off.
        self.is_waived = self.has_bad_setup = self.is_closed = False
        self.versions = 0
        self.world.on_gone = self.check_deletion

    def begin(self):
        draw, count = self.draw, self.draw.randint(2, 7)
        if self.kind == "sweep":
            gpus = draw.choice([1, 2])
            request = JobsRequest("s", (self.task(),), count, trial_gpus=gpus)
            self.submit(request, draw.randint(1, 3), gpus / 2)
        elif self.kind == "pool":
            self.apply_pool()
            self.submit(JobsRequest("j", (self.task(),), count, pool="p"))
        else:
            self.submit(JobsRequest("j", (self.task(),) * (1 if self.kind == "job" else 3)))

    def task(self):
        recovery = Recovery("NONE" if self.runs_once else "FAILOVER", max_wait=MAX_WAIT)
        return Task(run="work", results=RESULTS[self.results], recovery=recovery)

    def script(self):
        draw = self.draw
        crash = draw.choice(CRASHES) if draw.random() < self.crash_odds else ""
        seconds, code = draw.choice([10, 30, 60, 200]), draw.choice([0, 0, 0, 0, 3])
        return Script(seconds, code, self.results, crash, self.runs_once)

    def submit(self, request, most=1, share=1.0):
        held = tuple(map(self.hold, request.tasks))
        limits = Limits(max_cost=None if request.pool else self.max_cost)
        terms = (Terms(limits, CEILING, None, share, accounts=self.accounts),) * len(held)
        proposal = Proposal(JobsPlan(request.name, (), request.num_jobs, most), terms)
        for job_id in handlers.accept(request, proposal, held, {e.handle: SECRET for e in held}):
            self.scripts |= {(job_id, stage): self.script() for stage in range(len(held))}
        self.world.note(f"submitted {self.kind}, max_cost {self.max_cost}: {self.scripts}")
        self.world.in_vain, self.world.submissions = 0, len(managed.live_submissions())
        is_ending = any(m.cancel_requested and not m.cancel_done for m in machines.held())
        if is_ending or self.process.notes():  # A `down` that is not obeyed yet ends these too.
            self.call_off(job.id for job in managed.unfinished())

    def apply_pool(self):
        draw = self.draw
        setup = draw.choice(["works"] * 16 + ["fails", *CRASHES])
        size = draw.choice(
            [PoolSize(0, 0, 2, 1, 5, 5), PoolSize(2, 2, 2), PoolSize(1, 1, 3, 1, 5, 60)]
        )
        task = Task(setup=setup, pool=size, recovery=Recovery(max_wait=MAX_WAIT))
        self.has_bad_setup |= setup != "works"
        self.versions += 1
        self.world.note(f"pool apply: {setup}, {size}")
        self.submit(JobsRequest("p", (task,), blue_green=draw.random() < 0.5), size.most)

    def act(self):
        super().act()
        world = self.world
        if world.chance(0.01, "cancel"):
            self.cancel()
        if world.chance(0.05, "resume"):
            self.command(self.resume)
        if self.kind != "pool" or self.is_closed or not managed.pool("p"):
            return
        if world.chance(0.02, "pool update"):
            self.command(self.apply_pool)
            self.command(self.submit, JobsRequest("k", (self.task(),), 2, pool="p"))
        if world.chance(0.02, "pool resize"):
            world.in_vain = 0
            self.command(handlers.resize_pool, "p", self.draw.randint(1, 3))
        if world.chance(0.008, "pool down"):
            self.command(self.close_pool)

    def interfere(self):
        if not (self.world.is_full or controller.failure()) and self.world.chance(0.05, "cancel"):
            self.cancel()

    def cancel(self):
        ids = tuple(job.id for job in managed.unfinished() if self.draw.random() < 0.7)
        self.world.note(f"jobs cancel {ids}")
        self.call_off(ids)
        if ids:
            self.command(handlers.cancel, ids)

    def call_off(self, ids):
        self.cancelled = dict.fromkeys(ids, self.world.now) | self.cancelled

    def end_machine(self, name, how):
        self.call_off(job.id for job in managed.unfinished())
        super().end_machine(name, how)

    def close_pool(self):
        if self.world.is_full:  # It then takes each worker down.
            for each in machines.held():
                self.call_off(job.id for job in managed.unfinished())
                if self.commands.get(each.name, (None,))[0] is not Cancel.FORCED_DOWN:
                    self.commands[each.name] = (Cancel.DOWN, self.world.now)
        handlers.close_pool("p", ignore)
        self.call_off(job.id for job in managed.unfinished())
        self.is_closed = True

    def resume(self, about=""):
        """Give the word that `jobs queue` asks for, which gives up a disk or a doubt."""
        for job in queue():
            is_asked = "jobs resume" in job.details and about in job.details
            if is_asked and handlers.resume((job.id,)):
                self.world.count("resumed", job.details)
                self.is_waived |= "max_cost" in job.details
                for box, run in self.world.runs() if "disk" in job.details else ():
                    run.is_written_off |= box.name == job.cluster

    def look_after(self):
        """Do what a user does in the end, from the right shell."""
        controller.revive_controller()
        self.resume("max_cost")
        if managed.pool("p") and not managed.unfinished():
            self.close_pool()

    def is_at_rest(self):
        return not (managed.live_submissions() or self.process.pieces or self.process.notes())

    def check_deletion(self, box, by_us):
        """Check that we delete no disk that alone knows of a job's end, or has its results."""
        how, when = self.commands.get(box.name, (None, 0))
        for run in box.runs.values():
            if not (run.what and run.exited):
                continue
            is_recorded, has_results = self.is_recorded(run), bool(run.script.results)
            if not by_us:
                is_shown = is_recorded and (run.code or run.script.results != "home")
                run.is_written_off |= not (is_shown and run.is_saved) or run.was_cut_off
                continue
            is_called_off = run.exited >= self.cancelled.get(run.what[0], float("inf"))
            was_kept = how is Cancel.DOWN and not machines.find(box.name).is_held
            is_disposable = how is Cancel.DOWN and not has_results and run.exited > when - 120
            is_disposable |= was_kept and not is_recorded and run.script.results != "home"
            if how is Cancel.FORCED_DOWN or is_called_off or is_disposable:
                run.is_written_off = True
            is_collected = (is_recorded or was_kept) and (run.is_saved or not has_results)
            promise(is_collected or run.is_written_off, f"The disk with {run.what} is deleted.")

    def is_recorded(self, run):
        job = managed.job(run.what[0])
        outcome = job.outcome or (job.attempt and job.attempt.outcome)
        has_more = (job.id, job.stage + 1) in self.scripts and job.called_off and not run.code
        is_home = has_more and not job.attempt and run.is_told
        return job.stage > run.what[1] or bool(outcome and outcome.cause == "exit") or is_home

    def finish(self):
        shown = self.command(queue)
        for job in shown:
            self.world.note(f"job {job.id}: {job.status} {job.details}")
            self.world.seen[str(job.status)] += 1
            self.check_outcome(job)
        self.check_money(shown)
        for rental in rentals.present():
            self.world.count("kept disk", rental.name)
            box = self.world.boxes[rental.name_on_cloud]
            is_unasked = box.silent_until or not box.can_start or box.starts >= 3
            promise(
                box.runs or is_unasked or box.name in self.commands,
                f"{box.name} is kept for nothing.",
            )
        self.clear_up()

    def check_outcome(self, job):
        world, what = self.world, (job.id, job.task)
        finished = [(box, run) for box, run in world.runs(what) if run.exited]
        wrong = f"Job {job.id} has the wrong outcome {job.status} ({job.details})."
        if job.cause == "exit":
            promise(finished and job.exit_code == self.scripts[what].code, wrong)
            promise(job.exit_code or (job.id, job.task + 1) not in self.scripts, wrong)
            box, run = max(finished, key=lambda each: each[1].exited)
            is_waiting = box.state != "gone" and job.unfetched
            is_given_up = self.commands.get(box.name, (None,))[0] is Cancel.FORCED_DOWN
            is_safe = run.is_saved or not self.results or is_waiting or is_given_up
            promise(is_safe or job.exit_code, f"Job {job.id} has succeeded without its results.")
        elif job.cause == "limit":
            promise(self.max_cost and self.billed() > 0.9 * self.max_cost - self.slack(), wrong)
        elif job.status == "CANCELLED":
            promise(job.id in self.cancelled, wrong)
        else:
            promise(self.may_fail(job), f"The healthy job {job.id} has failed ({job.details}).")

    def may_fail(self, job):
        """Return whether the world gave a reason to fail a job that did not end by itself."""
        world, seen = self.world, self.world.seen
        if job.status == "FAILED_NO_RESOURCE":
            return world.online >= MAX_WAIT and seen["no stock"] > 10
        if job.status == "FAILED_PRECHECKS":
            return world.awake >= MAX_WAIT and seen["missing secret"]
        own_losses = sum(run.was_in_vain for _, run in world.runs((job.id, job.task)))
        if self.has_bad_setup or max(own_losses, world.most_lost) >= 3:
            return True
        boxes = [box for box in world.boxes.values() if box.name == job.cluster]
        if self.runs_once and any(box.was_taken or box.boot > 1 or box.halt for box in boxes):
            return True
        if self.runs_once and (world.most_lost or seen["preemption after progress"]):
            return True
        return any(box.unheard >= MAX_WAIT or box.starts >= 3 for box in boxes if job.kept_on)

    def billed(self):
        return sum(box.billed for box in self.world.boxes.values())

    def slack(self):
        return SLACK * len(self.world.boxes)

    def check_money(self, shown):
        billed, slack = self.billed(), self.slack()
        is_knowable = not any(box.came_back_unseen for box in self.world.boxes.values())
        if self.kind in ("job", "pipeline") and is_knowable:
            least, most = shown[0].cost, shown[0].cost_at_most
            self.world.seen["range of cost"] += most > least + slack
            finding = f"It has cost ${billed:.2f}, and shows ${least:.2f} to ${most:.2f}."
            promise(least - slack <= billed <= most + slack, finding)
        if self.max_cost and not self.is_waived:
            # A crashed machine has no guard, and a disk is asked even when the budget is used up.
            billed -= sum(box.unguarded for box in self.world.boxes.values())
            budget = self.max_cost * max(self.versions, 1)
            promise(billed <= budget + slack, f"${billed:.2f} is over the budget of ${budget}.")


class Marathon(Jobs):
    """A long job with checkpoints, which is preempted again and again and must still succeed."""

    troubles = ("no stock", "lost reply")

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kind, self.max_cost, self.runs_once = "job", None, False
        self._spell = PROGRESS_SECONDS

    def script(self):
        return replace(super().script(), seconds=1200, code=0, crash="", has_checkpoints=True)

    def act(self):
        world = self.world
        for box, run in world.runs():
            if run.status == "RUNNING" and not run.exited and world.now - run.started > self._spell:
                self._spell = self.draw.uniform(PROGRESS_SECONDS, 2 * PROGRESS_SECONDS)
                world.lose(box, self.draw.choice(["preempted", "gone"]), is_preemption=True)

    def turn(self, seconds=TICK):
        super().turn()
