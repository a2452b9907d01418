"""An injected fault does to a call what its name says."""

import pytest
import requests

from tests.fakes import faults
from tests.fakes.cloud import FakeCloud
from tests.fakes.web import Router


class Counter(FakeCloud):
    name = "counter"
    count = 0

    def start(self):
        super().start()
        router = Router()
        router.add("POST", "/add/{amount}", self.add, kind="create")
        self.url = self.serve(router)
        self.secure_url = self.serve(router, tls=True)

    def add(self, request, amount):
        self.count += int(amount)
        return {"count": self.count}

    def post(self):
        with requests.Session() as session:
            session.trust_env = False
            return session.post(f"{self.url}/add/1", timeout=60)


@pytest.fixture
def counter():
    with Counter() as fake:
        yield fake


def test_a_status_hits_only_the_nth_call_and_has_no_effect(counter):
    counter.inject(faults.throttled(7), on="create", nth=2)
    replies = [counter.post() for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 429, 200]
    assert (replies[1].headers["Retry-After"], counter.count) == ("7", 2)
    assert {call.name for call in counter.calls} == {"POST /add/{amount}"}


@pytest.mark.parametrize(
    ("fault", "error"),
    [(faults.lost_reply(), requests.ConnectionError), (faults.garbled(), requests.JSONDecodeError)],
)
def test_a_lost_or_garbled_reply_comes_after_the_effect(counter, fault, error):
    counter.inject(fault)
    with pytest.raises(error):
        counter.post().json()
    assert counter.count == 1


def test_machines_trust_a_fake_and_escape_faults_meant_for_the_client(counter):
    counter.inject(faults.html_502(), times=None)
    machine = counter.new_machine()
    machine.start()
    fetch = (
        f"import urllib.request as u; print(u.urlopen('{counter.secure_url}/add/2', b'').read())"
    )
    assert '"count": 2' in machine.run(f'python3 -c "{fetch}"')


def test_the_command_runs_with_a_home_of_its_own(cli):
    assert cli.run("--version").stdout.startswith("sky-ext ")
    assert cli.run("lunch", check=False).exit_code == 2
    assert "Usage" in cli.run("--help", terminal=True).stdout
    assert cli.environment()["HOME"] == str(cli.home)
