"""The cloud that docs/plugins.md builds, taken from the page."""

import secrets
import sys

import pytest

from sky_ext.provision import kit
from tests.fakes import faults
from tests.fakes.cloud import FakeCloud, Node
from tests.fakes.machine import Gpus
from tests.fakes.waiting import eventually
from tests.fakes.web import HttpError, Router
from tests.support.manual import ROOT, blocks

GUIDE = ROOT / "docs/plugins.md"


class Acme(FakeCloud):
    name = "acme"

    def start(self):
        super().start()
        self.nodes, self.env, router = [], {"ACME_KEY": secrets.token_hex()}, Router()
        router.before = self._authorise
        router.add("GET", "/account", lambda _: {"id": "1"})
        router.add("GET", "/price", lambda _: {"per_hour": 0.5})
        router.add("GET", "/machines", lambda _: self._listing())
        router.add("POST", "/machines", self._create, "create")
        router.add("POST", "/machines/{id}/{action}", self._act)
        router.add("DELETE", "/machines/{id}", self._act)
        self.env["ACME_URL"] = self.serve(router)

    def _authorise(self, request):
        own = [node.machine.env["ACME_TOKEN"] for node in self.nodes if node.id in request.path]
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in (self.env["ACME_KEY"], *own):
            raise HttpError(401)

    def _listing(self):
        return {"machines": list(map(self._row, self.nodes)), "next": None}

    def _row(self, node):
        machine = node.machine
        state, ip = ("on", machine.address) if machine.running else ("off", "")
        return {"id": node.id, "name": node.name, "state": state, "ip": ip, "rate": 0.5}

    def _create(self, request):
        body, key = request.json, secrets.token_hex(4)
        env = {
            "ACME_TOKEN": secrets.token_hex(),
            "ACME_SELF": f"{self.env['ACME_URL']}/machines/{key}",
        }
        name = body.pop("name")
        node = Node(key, self.new_machine(**body, env=env, gpus=Gpus("NVIDIA L4", 1, 23034)))
        node.name = name
        self.nodes.append(node)
        node.machine.start()
        return {"id": key}

    def _act(self, request, id, action="destroy"):
        if not (node := next((node for node in self.nodes if node.id == id), None)):
            raise HttpError(404)
        getattr(node.machine, action)()
        if action == "destroy":
            self.nodes.remove(node)
        return {}


@pytest.fixture
def acme(fakes, install):
    package = install("acme", "sky_ext_acme").with_suffix("")
    package.mkdir()
    (package / "__init__.py").write_text(blocks(GUIDE, "python")[0])
    (package / "node.yml.j2").write_text(*blocks(GUIDE, "jinja"))
    with Acme() as cloud:
        fakes.append(cloud)
        yield cloud
    sys.modules.pop("sky_ext_acme", None)


def test_the_page_is_short_and_its_cloud_passes_its_checks(acme, cloud_env, monkeypatch):
    assert len(GUIDE.read_text().splitlines()) <= 300
    monkeypatch.setattr(kit.create, "LAG", 0.1)
    cloud_env()
    acme.inject(faults.lost_reply(), on="create")

    exec(blocks(GUIDE, "python")[1], {})

    assert [call.kind for call in acme.calls].count("create") == 2
    assert acme.nodes == []


def test_it_runs_a_task_and_its_node_deletes_itself(acme, cli):
    flags = ("--infra", "acme", "--gpus", "L4", "-i", "1s", "--down")

    assert "token: ." in cli.run("launch", "-y", *flags, "echo token: $ACME_TOKEN.").stdout

    eventually(lambda: acme.nodes == [])
    assert cli.status(refresh=True) == {}
