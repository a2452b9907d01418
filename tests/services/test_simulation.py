"""Random histories of updates, rollbacks, losses and load, played on a service's record alone."""

import random

import pytest

from sky_ext.serve import health, planning, rollout, store
from sky_ext.serve.views import ServicePlan
from sky_ext.state.machines import MachinePhase
from sky_ext.state.services import EndReason, ServiceRecord, Version
from sky_ext.task.spec import Routing, Scaling, ServiceSpec
from sky_ext.task.task import HeldTask, StoredTask, Task
from tests.services.test_decisions import said

pytestmark = pytest.mark.slow

STEP = 4  # seconds
# By the first word of a task's fingerprint: how many steps its server lives once it is ready.
LIVES = {"sound": None, "brief": 2, "dead": 0}


class World:
    def __init__(self, seed):
        self.random, self.now = random.Random(seed), 1.0
        self.service = ServiceRecord("web", "id", None, 1)
        self.servers = {}  # by replica: its age in steps, since when it is ready, and its lapses
        self.released = set()
        spec = self.spec()
        self.service.versions.append(self.version("sound 0", spec))
        self.approved = spec.scaling.most

    def spec(self):
        least = self.random.randint(0, 3)
        scaling = Scaling(least, least + self.random.randint(1, 2), 1, None, 60, 0, 20)
        auth = self.random.choice(["token", "token", "none"])
        return ServiceSpec(80, scaling=scaling, routing=Routing(auth))

    def version(self, task, spec, held=None):
        held = held or HeldTask(StoredTask(Task()), f"{task} {self.random.random()}")
        return Version(1, held, spec, task, 1.0, 1.0)

    def update(self, version):
        service, most = self.service, version.spec.scaling.most
        assert version.held.handle not in self.released
        whole = ServicePlan("web", None, None, 0, most, 0, most, most_at_once=most)
        mode = self.random.choice(["rolling", "blue_green"])
        plan = planning.with_update(whole, service, version.spec, mode, 1.0)
        version.blue_green, service.most_at_once = plan.blue_green, plan.most_at_once
        before = [*service.held, version.held]
        store.advance(service, version)
        self.release(rollout.unneeded(service, before))
        self.approved = plan.most_cost

    def release(self, tasks):
        self.released |= {each.handle for each in tasks}

    def meddle(self):
        service, chance = self.service, self.random.random()
        if chance < 0.03:
            task = f"{self.random.choice(list(LIVES))} {self.random.randint(0, 2)}"
            self.update(self.version(task, self.spec()))
        elif chance < 0.045 and (old := service.before_last_update):
            self.update(self.version(old.fingerprint, old.spec, old.held))
        elif chance < 0.06 and service.live:
            health.fail(service, self.random.choice(service.live), EndReason.LOST, "preempted")
        elif chance < 0.1:
            service.rate = self.random.randint(0, 5)

    def step(self):
        service, self.now = self.service, self.now + STEP
        for replica in service.live:
            if self.random.random() < 0.4 and not replica.machine.paused_for(self.now):
                is_leaving = replica.phase is MachinePhase.LEAVING
                replica.machine.advance(MachinePhase.GONE if is_leaving else MachinePhase.READY)
        running = [each for each in service.live if each.phase is MachinePhase.READY]
        health.take(service, {str(each.id): self.hear(each) for each in running}, self.now)
        if service.current and service.current.proven:
            rollout.autoscale(service, service.current.spec.scaling, self.now)
        before = service.last_replica
        rollout.balance(service, (), self.now)
        self.release(rollout.prune(service))
        if service.last_replica > before:
            assert len(service.live) <= self.approved
        assert not self.released & {each.handle for each in service.held}
        for replica in service.live:
            version = service.version_of(replica)
            assert not (version.proven and not version.fingerprint.startswith("sound"))
            if replica.ready and service.serves(replica) and not version.given_up:
                assert version.spec.routing.auth == service.in_force.spec.routing.auth

    def hear(self, replica):
        life = LIVES[self.service.version_of(replica).fingerprint.split()[0]]
        age, since, lapses = self.servers.get(replica.id, (0, self.now, 0))
        is_over = life is not None and age >= life
        self.servers[replica.id] = (
            (0, self.now + STEP, lapses + 1) if is_over else (age + 1, since, lapses)
        )
        more = {"lapses": lapses + is_over, "drained": self.random.random() < 0.2}
        if is_over:
            return said("exited" if lapses >= 3 or not life else "starting", **more)
        is_used = bool(self.service.rate) and self.service.serves(replica)
        return said("ready", since, served=int(is_used), **more)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_the_plan_holds_and_every_history_comes_to_rest(first):
    for seed in range(first, first + 50):
        world = World(seed)
        for _ in range(200):
            world.meddle()
            world.step()
        for _ in range(250):
            world.step()

        service, rented = world.service, world.service.last_replica
        for _ in range(30):
            world.step()
        assert service.last_replica == rented, seed
        if (version := service.current) and not health.is_halted(version):
            wanted = [(version.number, True)] * rollout.target_size(service, version)
            found = [(each.version, each.ready and service.serves(each)) for each in service.live]
            assert (found, version.proven) == (wanted, True), seed
