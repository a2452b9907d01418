"""Updates, good and bad, under steady load."""

import itertools

import pytest

from tests.fakes.waiting import eventually
from tests.services.driver import failures

pytestmark = pytest.mark.slow


def words(outcomes):
    return [word for word, _ in itertools.groupby(each["word"] for each in outcomes)]


def test_no_request_fails_in_a_rolling_or_a_blue_green_update(web):
    web.up(replicas=2)
    web.wait_for({1: "READY", 2: "READY"})

    with web.load() as outcomes, web.websocket() as talk:
        web.update("-d", word="two", replicas=2)
        eventually(lambda: web.replicas().get(4) == "READY")
        eventually(lambda: sorted(web.replicas().values()) == ["DRAINING", "READY", "READY"])
        assert talk("still here") == "still here"
    web.wait_for({3: "READY", 4: "READY"})
    assert failures(outcomes) == []
    assert (words(outcomes)[0], web.ask()["word"]) == ("one", "two")

    with web.load(clients=1) as outcomes:
        slow_second = '[ "$SKYPILOT_SERVE_REPLICA_ID" = 5 ] || sleep 3; exec python3 server.py'
        web.update("--mode", "blue_green", word="three", run=slow_second, replicas=2)
    assert failures(outcomes) == []
    assert words(outcomes) == ["two", "three"]
    assert (web.replicas(), web.status()["version"]) == ({5: "READY", 6: "READY"}, 3)


def test_a_bad_update_shows_its_log_and_leaves_the_old_version_serving(cli, web):
    web.up()

    with web.load(clients=1) as outcomes:
        result = web.update(run="echo no such model; exit 3", auth="none", check=False)

    assert result.exit_code == 1
    for said in ("no such model", "Version 2 was given up", "Version 1 goes on serving"):
        assert said in result.stderr
    assert (failures(outcomes), words(outcomes)) == ([], ["one"])
    assert web.request(Authorization=None).status == 401
    status = web.status()
    assert [each["status"] for each in status["replicas"]] == ["READY", "FAILED", "FAILED"]
    assert (status["status"], status["version"], status["updating"]) == ("READY", 1, False)
    assert list(cli.status()) == ["web-replica-1"]
    assert "no such model" in web.run("logs", "2", "--no-follow").stdout


def test_a_first_version_that_never_gets_ready_costs_nothing_more_and_can_be_mended(cli, web):
    never = web.file(run="echo loading; sleep 600", readiness_probe={"initial_delay_seconds": 1})

    result = cli.run("serve", "up", never, "-n", "web", "-y", check=False)

    assert result.exit_code == 1
    assert "nothing listens on port 8000" in result.stderr
    assert "loading" in result.stderr
    assert (web.status()["status"], cli.status()) == ("FAILED", {})
    eventually(lambda: not cli.controller())

    web.up()
    replica = web.ask()["replica"]
    web.up()
    assert web.replicas() == {replica: "READY"}
    other = cli.run("serve", "up", web.file(word="two"), "-n", "web", "-y", check=False)
    assert "serve update web" in other.stderr
