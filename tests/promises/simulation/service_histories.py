"""Histories of a service's updates, rollbacks and load, and the checks on its replicas."""

from sky_ext.serve import handlers, health, planning, rollout, store
from sky_ext.serve.store import ServiceRequest
from sky_ext.serve.views import ServicePlan
from sky_ext.state import controller, services
from sky_ext.state.services import Version
from sky_ext.task.spec import Limits, Routing, Scaling, ServiceSpec
from sky_ext.task.task import Task
from tests.promises.simulation.history import SECRET, TROUBLES, History
from tests.promises.simulation.stand_ins import CEILING
from tests.promises.simulation.world import promise

STEADY_TURNS = 25  # A service is at rest once it has been as it should be for so long.
SLACK = CEILING * 60 / 3600


class Service(History):
    troubles = (*TROUBLES, "update", "rollback", "load", "mute proxy", "serve down")

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.world.troubles |= {"update", "load"}
        self.max_cost = self.draw.choice([None, None, None, 1.0])
        self.approved = self.replicas_made = self.steady = 0

    def begin(self):
        self.deploy(self.version(self.draw.choice(["sound 0"] * 8 + ["brief 0", "dead 0"])))

    def version(self, fingerprint, spec=None, held=None):
        draw, least = self.draw, self.draw.randint(0, 2)
        scaling = Scaling(least, least + draw.randint(1, 2), 1, None, 60, 0, 20)
        routing = Routing(draw.choice(["token", "token", "none"]))
        spec = spec or ServiceSpec(80, scaling=scaling, routing=routing)
        held = held or self.hold(Task(run=fingerprint.split()[0], service=spec))
        return Version(1, held, spec, fingerprint, CEILING, CEILING, accounts=self.accounts)

    def deploy(self, version):
        promise(version.held.handle not in self.released, "A version's files are gone.")
        old, most = services.named("web"), version.spec.scaling.most
        plan = ServicePlan("web", None, None, 0, most, 0, most * CEILING, most_at_once=most)
        if old:
            mode = self.draw.choice(["rolling", "blue_green"])
            plan = planning.with_update(plan, old, version.spec, mode, CEILING)
        version.blue_green, limits = plan.blue_green, Limits(max_cost=self.max_cost)
        self.world.note(f"deploy {version.fingerprint} {version.spec.scaling} {plan.blue_green}")
        store.add_version(
            ServiceRequest("web", version, bool(old), plan.most_at_once, limits, Limits())
        )
        controller.send_secrets({version.held.handle: SECRET})
        self.approved, self.world.in_vain = plan.most_at_once, 0
        handlers.wake("web")

    def act(self):
        super().act()
        world, draw = self.world, self.draw
        if not (service := services.named("web")):
            return
        if world.chance(0.03, "update"):
            kind = draw.choice(["sound", "brief", "dead"])
            self.command(self.deploy, self.version(f"{kind} {draw.randint(0, 2)}"))
        elif (old := service.before_last_update) and world.chance(0.02, "rollback"):
            self.command(self.deploy, self.version(old.fingerprint, old.spec, old.held))
        elif world.chance(0.04, "load"):
            self.proxy.rate = draw.randint(0, 4)
        elif world.chance(0.005, "serve down"):
            self.take_down()

    def take_down(self):
        self.command(handlers.down, "web", False, False, lambda _: None)

    def look_after(self):
        controller.revive_controller()
        self.proxy.rate = self.proxy.rate or 1

    def check_turn(self):
        if not (service := services.named("web")):
            return
        if service.last_replica > self.replicas_made:
            promise(len(service.live) <= self.approved, "It has more replicas than were approved.")
            self.replicas_made, self.steady = service.last_replica, 0
        held = {each.handle for each in service.held}
        promise(service.ending or not self.released & held, "A version's files are gone.")
        for replica in service.live:
            version = service.version_of(replica)
            is_sound = version.fingerprint.startswith("sound")
            promise(is_sound or not version.proven, "A bad version has passed its trial.")
            if replica.ready and service.serves(replica) and not version.given_up:
                is_alike = version.spec.routing.auth == service.in_force.spec.routing.auth
                promise(is_alike, "A replica serves under another version's auth.")

    def is_at_rest(self):
        service = services.named("web")
        if not service or service.dormant:
            return not self.process.pieces
        self.steady = self.steady + 1 if self.world.is_calm and self.is_as_wanted(service) else 0
        return self.steady > STEADY_TURNS

    def is_as_wanted(self, service):
        if service.ending or service.reached or not (version := service.current):
            return False
        if health.is_halted(version):
            return True
        wanted = [(version.number, True)] * rollout.target_size(service, version)
        found = [(each.version, each.ready and service.serves(each)) for each in service.live]
        return found == wanted and version.proven

    def finish(self):
        world = self.world
        world.is_calm = True
        world.offline_until = world.outage_until = world.full_until = 0
        if service := services.named("web"):
            held = {each.cluster for each in service.live}
            for box in world.boxes.values():
                promise(box.name in held or not box.bills, f"{box.name} is left billing.")
            world.seen["service at rest" if held else "service given up"] += 1
            self.take_down()
        promise(not services.exist(), "The service outlives `serve down`.")
        # A replica learns of the budget from heartbeats, and without them only idles out.
        billed = sum(box.billed - box.unguarded for box in world.boxes.values())
        if self.max_cost:
            most = self.max_cost + SLACK * len(world.boxes)
            promise(billed <= most, f"${billed:.2f} is over the budget of ${self.max_cost}.")
        self.clear_up()
