"""The clouds, heads and proxy of the simulated world, in the shapes in which sky-ext calls them.

They stand in only for what crosses a wire. `Host`, `Head`'s rounds, the refresh, the meters, the
choice of keys and the gate before a delete are the real ones.
"""

from dataclasses import asdict, dataclass
from types import SimpleNamespace

from sky_ext import errors, shell_keys
from sky_ext.cluster import limits as real_limits
from sky_ext.cluster import refresh
from sky_ext.cluster.collect import Fetched
from sky_ext.cluster.fleet import Fleet
from sky_ext.controller import snapshot
from sky_ext.managed.head import SETUP_KEY, Head
from sky_ext.offers import VM, Offer, OfferRequest
from sky_ext.planner.plans import Choice, Plan, RuledOut
from sky_ext.provision.instances import CloudCluster, InstanceState, InstanceStatus
from sky_ext.serve import budget, proxy
from sky_ext.state import jobs, rentals, services
from sky_ext.state.machines import MachinePhase
from sky_ext.state.meter import Meter
from sky_ext.state.records import Login, Node, Rental
from tests.promises.simulation.world import SETUP_SECONDS, Box, Run, Script, promise

# The market shows a machine that has stopped itself as preempted, and has no console.
CLOUDS = ("market", "centre")
CEILING = 6.0
OWN_ACCOUNT = "own"
CHOICES = tuple(
    Choice(
        Offer(cloud, "m", "r", price, gpu="L4", gpu_count=2, spot=True), OfferRequest(gpu_count=2)
    )
    for cloud, price in (("market", 3.6), ("centre", 5.4), ("centre", 30.0))
)
_STATES = {
    "on": InstanceState.RUNNING,
    "halted": InstanceState.HALTED,
    "stopped": InstanceState.STOPPED,
    "preempted": InstanceState.PREEMPTED,
}


class Cloud:
    """A provisioner. Its key, which a shell may lack, is the name of an account."""

    capabilities = SimpleNamespace(stop_loses="")
    traits = VM
    settings = None

    def __init__(self, history, name):
        self._history, self._world = history, history.world
        self.name = self.title = name
        self.api = self.optional = self

    def has(self, function):
        return self.name == "centre" if function == "read_console" else hasattr(self, function)

    def lacks(self, *_):
        return None

    def get_account(self, _=None):
        if self._world.is_offline or self._world.now < self._world.outage_until:
            raise errors.CloudUnreachable("The cloud does not answer.")
        if not (key := shell_keys.variable(f"{self.name.upper()}_KEY")):
            raise errors.CredentialsMissing("There is no key.")
        return key

    check_credentials = get_account

    def list_clusters(self, _):
        found = ((name, self._instances(name)) for name in self._world.boxes)
        return [CloudCluster(name, "r", {}, instances) for name, instances in found if instances]

    def query_instances(self, name, _):
        self.get_account()
        return self._history.call(lambda: self._instances(name), errors.CloudUnreachable, False)

    def read_console(self, name, _):
        halt = self._world.boxes[name].halt
        return f"{real_limits.HALTED_MARK}{halt[0]} at {halt[1]:.0f}" if halt else ""

    def stop_instances(self, name, _):
        self._turn_off(name, "stopped")

    def wait_instances(self, *_):
        pass

    def terminate_instances(self, name, _):
        self._turn_off(name, "gone")

    def _turn_off(self, name, state):
        def effect():
            if self._instances(name):
                self._world.note(f"asked to have {name} {state}")
                self._world.turn_off(self._world.boxes[name], state, by_us=True)

        self._history.call(effect, errors.CloudUnreachable)

    def _instances(self, name):
        box = self._world.boxes[name]
        if self.get_account() != OWN_ACCOUNT or box.cloud != self.name or box.state == "gone":
            return {}
        state = _STATES[box.state]
        if self.name == "market" and (box.state == "preempted" or box.halt):
            return {name: InstanceStatus(InstanceState.PREEMPTED, may_be_own_doing=True)}
        return {name: InstanceStatus(state)}


class Launcher:
    """Steps 1 and 2 of a launch, which the crash sweep tests. Here each is done whole or not."""

    def __init__(self, history):
        self._history, self._world = history, history.world

    def obtain(self, name, task, config, _retry, _accept, _confirm, report, arrange, _purpose):
        if old := rentals.cluster(name):
            seen = refresh.one(old, config, report)
            if not seen.rental.ended:
                return self.resume(seen, task.limits, None, config, report)
        ruled_out, problem = [], None
        for cloud in self._history.clouds.values():
            try:
                cloud.get_account()
            except errors.CloudError as error:
                ruled_out.append(RuledOut(cloud.name, error.message, obstacle=error.obstacle))
                problem = error
        asked = set(self._history.clouds) - {each.cloud for each in ruled_out}
        choices = tuple(each for each in CHOICES if each.offer.cloud in asked)
        plan = arrange(Plan(choices, CEILING, task.limits, tuple(ruled_out)))
        if not plan.choices:
            raise problem
        promise(all(each.hourly_cost <= CEILING for each in plan.choices), "Above the ceiling.")
        if self._world.chance(0.3, "no stock"):
            raise errors.OfferUnavailable("It is sold out.")
        return self._history.call(
            lambda: self._create(name, plan.choices[0], task.limits), errors.CloudUnreachable
        )

    def _create(self, name, choice, limits):
        world, offer, rate = self._world, choice.offer, choice.hourly_cost
        account, on_cloud = (
            self._history.clouds[offer.cloud].get_account(),
            f"{name}.{len(world.boxes)}",
        )
        promise(account == OWN_ACCOUNT, f"{name} is rented on another account.")
        node = Node(on_cloud, "", Login([], "user", boot="1"))
        fields = {"created": world.date, "meter": Meter(at=world.date), "nodes": (node,)}
        rental = Rental(
            name, on_cloud, account, offer, choice.request, rate, limits=limits, **fields
        )
        rental = rentals.begin(rental)
        world.rent(on_cloud, Box(name, offer.cloud, rate, limits, world.now, world.now))
        return self._connected(rentals.claim(self._armed(rental, limits)))

    def resume(self, seen, limits, *_):
        world, rental = self._world, seen.rental
        box = world.boxes[rental.name_on_cloud]

        def start():
            self._history.clouds[box.cloud].get_account()
            if box.state == "gone":
                raise errors.ClusterError("It cannot be made whole.")
            started = rentals.starting(rentals.current(rental), limits)
            if not box.bills and (not box.can_start or world.chance(0.3, "no stock")):
                rentals.stopped(started, started.stop)
                raise errors.OfferUnavailable("There is no room to start it.")
            if box.state != "on":
                world.count("start to ask", box.name)
                world.boot(box)
                box.starts += 1
            box.limits = limits
            nodes = self._connected(self._armed(started, limits))
            nodes.join()
            real_limits.read_back_limits(nodes)
            nodes.rental = rentals.up(nodes.rental)
            return nodes

        return self._history.call(start, errors.CloudUnreachable)

    def _armed(self, rental, limits):
        return rentals.armed(rentals.billing(rental, self._world.date), limits)

    def _connected(self, rental):
        nodes = self._history.Fleet(rental)
        for failure in nodes.connect().values():
            raise failure
        return nodes


class SimulatedFleet(Fleet):
    history = None

    def connect(self, ranks=None, vms=False):
        agent = Agent(self.history, self.history.world.boxes[self.rental.name_on_cloud])
        if not (self.by_rank or agent.is_reachable()):
            return {0: errors.NodeUnreachable("It does not answer.")}
        self.by_rank.setdefault(0, agent)
        return {}

    def join(self, guarding=None, busy=False):
        self.rental.nodes[0].login.boot = self.head.boot


class Agent:
    """One connection to a head. `call` takes the name of one of the methods below it."""

    label = "head"

    def __init__(self, history, box):
        self._history, self._world, self.box, self.boot = history, history.world, box, str(box.boot)

    def is_reachable(self):
        world, box = self._world, self.box
        is_up = box.state == "on" and str(box.boot) == self.boot
        return is_up and not world.is_offline and world.now >= box.silent_until

    def close(self):
        self.box.holders.discard(self)

    def call(self, operation, **arguments):
        def effect():
            if not self.is_reachable():
                raise errors.NodeUnreachable("It does not answer.")
            return getattr(self, operation)(**arguments)

        return self._history.call(effect, errors.NodeUnreachable, operation != "guard")

    def hold(self):
        self.box.holders.add(self)
        self.box.active = self._world.now

    def guard(self):
        box = self.box
        box.came_back_unseen = False
        ledger = {"spent": box.billed, "ran": box.billed / box.rate * 3600}
        return {"limits": {**asdict(box.limits), "grace": 0}, "ledger": ledger, "halting": None}

    def arm(self, limits):
        self.box.limits = limits

    def expect_stop(self):
        return []

    def submit_managed(self, runs):
        box = self.box
        for key, run in runs.items():
            if key not in box.barred and box.state == "on":
                box.runs.setdefault(key, run)
                box.holders.discard(self)
        if box.state == "on":
            self._world.work(box)

    def by_keys(self, keys):
        found = {}
        for key in keys & self.box.runs.keys():
            run = self.box.runs[key]
            run.is_told = bool(run.exited)
            found[key] = {
                "id": key,
                "name": None,
                "user": "",
                "num_nodes": 1,
                "gpus": 0,
                "submitted": 0,
                "status": run.status,
                "exit_code": run.code,
                "cause": run.cause,
                "reason": "",
                "started": run.started,
                "run_began": run.started,
                "ended": run.ended,
                "log_size": 0,
                "exit": run.exited and not run.ended,
                "unsaved": run.was_cut_off and not run.is_saved,
                "was_cut_off": run.was_cut_off,
            }
        return found

    def watch_managed(self, keys, since, seconds, stay_awake):
        now, self.box.unheard = self._world.now, 0
        if stay_awake:
            self.box.active = now
        return {
            "jobs": self.by_keys(keys),
            "mark": "",
            "now": now,
            "halting": False,
            "notice": False,
        }

    def withdraw_managed(self, keys, started_too):
        runs = self.box.runs
        back = [key for key in keys if key not in runs or runs[key].status == "PENDING"]
        self.box.barred.update(keys - runs.keys())
        for run in (runs[key] for key in keys if key in runs):
            if run.status == "PENDING" or (started_too and not (run.ended or run.exited)):
                self._world.end(run, "CANCELLED", 130, "cancelled")
        return back

    def settle_managed(self, job_ids, discarded):
        pass

    def save_results(self, key):
        """Download a job's results, or finish their upload."""
        if self._world.chance(0.15, "loss during a download", self.box.name):
            self._world.preempt(self.box)
            raise errors.NodeUnreachable("The connection was lost.")
        if (run := self.box.runs.get(key)) and run.exited:
            run.is_saved = True

    def equip_replica(self, probe, public_key):
        pass

    def queue(self):
        return [self.box.server] if self.box.server else []

    def serve(self, kind):
        self.box.server = self.box.server or Server(kind, self._world.now, self.box.boot)


class SimulatedHead(Head):
    """A head whose jobs are scripts of the world's, and which has no files."""

    history = None

    def arm(self, limits):
        with self._host.nodes() as nodes:
            nodes.head.call("arm", limits=limits)
            nodes.rental = rentals.limited(rentals.current(nodes.rental), limits)
            real_limits.read_back_limits(nodes)

    def submit(self, owner, submission, records):
        runs = {}
        for job in records:
            snapshot.restore(submission.stages[job.stage].held)
            what = (job.id, job.stage)
            runs[job.attempt.key] = Run(what, self.history.scripts[what], job.attempt.share)
        with self._host.nodes() as nodes:
            agent, world = nodes.head, self.history.world
            if agent.is_reachable() and world.chance(0.1, "late submit"):
                world.in_flight.append(lambda: agent.submit_managed(runs))
                raise errors.NodeUnreachable("It timed out.")
            agent.call("submit_managed", runs=runs)

    def set_up(self, stage):
        kind = snapshot.restore(stage.held).setup
        crash = kind if kind in ("on", "halted", "stopped") else ""
        script = Script(SETUP_SECONDS, code=int(kind == "fails"), crash=crash)
        with self._host.nodes() as nodes:
            nodes.head.call("submit_managed", runs={SETUP_KEY: Run((), script, 1)})

    def copy_log(self, job_id, key, seen):
        pass

    def remark(self, job_id, text):
        self.history.world.note(f"    job {job_id}: {text}")

    def fetch(self, submission, job, seen):
        if submission.stages[job.stage].held.task.local_results:
            self._save(job)
        return Fetched()

    def upload(self, submission, job, seen):
        snapshot.restore(submission.stages[job.stage].held)
        self._save(job)
        return True

    def _save(self, job):
        with self._host.nodes() as nodes:
            nodes.head.call("save_results", key=job.attempt.key)


def collect_awaited(nodes, report, running_too=False):
    """Fetch the results that were left on a machine for `down`."""
    for each in jobs.awaited(nodes.rental.name_on_cloud):
        nodes.head.call("save_results", key=each.key)
        jobs.collected(each)


@dataclass
class Server:
    """A replica's server. It is "sound", "dead", or "brief" and so ends soon after each start."""

    kind: str
    began: float
    boot: int
    served: int = 0

    def health(self, box, now):
        """Return its health, how often that has lapsed, and since when it is ready."""
        lapses, age = (
            divmod(now - self.began, 15) if self.kind == "brief" else (0, now - self.began)
        )
        if box.boot != self.boot:
            return "restarted", 0, None
        if self.kind == "dead" or lapses > 3:
            return "exited", int(lapses), None
        return (
            ("ready", int(lapses), now - age + 5) if age >= 5 else ("starting", int(lapses), None)
        )


class Proxy:
    """A service's proxy on the laptop. Its heartbeats go on without the controller."""

    def __init__(self, history):
        self._history, self._world = history, history.world
        self.rate, self.last_load = 0, 0.0
        self._orders = {}  # By replica, these are its machine and whether it gets requests.
        self._heard = {}
        self._ends = None

    def sync(self):
        world, service = self._world, services.find("web")
        if world.chance(0.02, "mute proxy"):
            raise errors.NodeError("The proxy does not answer.")
        limit = budget.nearest(service, world.date)
        self._ends = limit and world.now + limit[1]
        boxes = {box.name: box for box in world.boxes.values()}
        before = self._orders
        self._orders = {
            str(each.id): (boxes[each.cluster], service.serves(each))
            for each in service.live
            if each.phase in (MachinePhase.PREPARING, MachinePhase.READY) and each.is_equipped
        }
        for key in before.keys() - self._orders.keys():
            before[key][0].is_dropped = True
        self.beat()
        report = {"rate": self.rate, "in_flight": 0, "recent": {}, "problem": ""}
        report |= {"last_load": self.last_load, "now": world.now}
        report["replicas"] = {key: self._said(*order) for key, order in self._orders.items()}
        return proxy._on_our_clock(self._history.call(lambda: report, errors.NodeError))

    def beat(self):
        world = self._world
        self.last_load = world.now if self.rate else self.last_load
        for box, is_serving in self._orders.values():
            if Agent(self._history, box).is_reachable():
                box.active = self._heard[box.name] = world.now
                box.unheard, box.deadline = 0, self._ends or float("inf")
                if box.server and box.server.kind == "sound" and is_serving:
                    box.server.served += bool(self.rate)
                    world.progress()

    def _said(self, box, is_serving):
        world, (health, lapses, since) = self._world, ("", 0, None)
        if Agent(self._history, box).is_reachable():
            health = "starting"
            if box.server:
                health, lapses, since = box.server.health(box, world.now)
        heard = self._heard.get(box.name, box.worked)
        return {
            **dict.fromkeys(("exposed", "dismissed", "busy"), False),
            "health": health,
            "detail": "",
            "lapses": lapses,
            "failed": 0,
            "ready_since": since,
            "silent_since": None if health else heard,
            "served": box.server.served if box.server else 0,
            "drained": not is_serving and world.draw.random() < 0.3,
        }

    def remove(self):
        self._orders = {}

    def close(self):
        pass
