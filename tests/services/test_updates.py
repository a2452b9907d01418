"""Updates, good and bad, under steady load."""

import contextlib
import itertools
import json
import re
import subprocess

import pytest

from tests.fakes.waiting import eventually
from tests.services.driver import creations, failures

pytestmark = pytest.mark.slow


def words(outcomes):
    return [word for word, _ in itertools.groupby(each["word"] for each in outcomes)]


def test_no_request_fails_in_a_rolling_or_a_blue_green_update(web):
    web.up(replicas=2)
    web.wait_for({1: "READY", 2: "READY"})

    with contextlib.ExitStack() as stack:
        talk = stack.enter_context(web.websocket())
        busy = 3 - web.ask()["replica"]
        outcomes = stack.enter_context(web.load())
        web.update("-d", word="two", replicas=2)
        eventually(lambda: web.replicas()[busy] == "DRAINING")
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
    for said in (
        "no such model",
        "Version 2 was given up",
        "No replica of version 2 runs any more. Version 1 goes on serving. ",
    ):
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
    web.url, web.token = web.status()["endpoint"], web.run("token").stdout.strip()
    assert json.loads(web.request().text)["error"]["code"] == "failed"

    web.up()
    replica = web.ask()["replica"]
    web.up()
    assert web.replicas() == {replica: "READY"}
    other = cli.run("serve", "up", web.file(word="two"), "-n", "web", "-y", check=False)
    assert "serve update web" in other.stderr


def test_an_update_that_dies_after_a_probe_gets_no_request_and_two_machines(web, runpod):
    web.resources, runpod.boot_delay = runpod.one_node, 0
    web.up()

    with web.load(clients=1) as outcomes:
        result = web.update(word="two", envs={"LIFE": "1"}, min_ready_seconds=30, check=False)

    assert (result.exit_code, "never stayed so" in result.stderr) == (1, True)
    assert "the service bills $0.61/h" in result.stderr
    assert (failures(outcomes), words(outcomes)) == ([], ["one"])
    assert (web.replicas(), creations(runpod), len(runpod.nodes)) == ({1: "READY"}, 3, 1)


def test_an_update_that_dies_of_its_first_requests_leaves_the_old_version_serving(web):
    web.up()
    fragile = 'sed \'s/url.path == "\\/crash"/self.command == "POST"/\' server.py | python3 -'

    with web.load(clients=1):
        result = web.update(
            "--mode", "blue_green", word="two", run=fragile, min_ready_seconds=4, check=False
        )

    assert (result.exit_code, web.replicas(), web.ask()["word"]) == (1, {1: "READY"}, "one")


def test_a_rollback_brings_back_the_files_and_the_settings_that_ran(cli, web):
    told = "WORD=$(cat note)$KEY exec python3 server.py"
    (web.folder / "note").write_text("first")
    web.up("--secret", "KEY=1", run=told)
    assert "no earlier version" in web.run("rollback", "-y", check=False).stderr
    (web.folder / "note").write_text("second")
    web.update("--secret", "KEY=2", run=told)

    with web.load(clients=1) as outcomes:
        assert "files of version 1" in web.run("rollback", "-y").stderr
    assert (failures(outcomes), web.ask()["word"]) == ([], "first1")
    web.run("rollback", "-y")
    assert (web.ask()["word"], web.status()["version"]) == ("second2", 4)

    replicas = web.replicas()
    web.update("--secret", "KEY=2", run=told, auth="none")
    assert web.request(Authorization=None).status == 200
    web.run("rollback", "-y")
    assert (web.request(Authorization=None).status, web.replicas()) == (401, replicas)
    web.down()
    assert not list(cli.state.glob("snapshots/*"))


def test_a_replacement_runs_the_commit_that_its_version_began_with(cli, web):
    def commit(text):
        (web.folder / "note").write_text(text)
        who = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
        for words in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", text]):
            subprocess.run(["git", *words], cwd=web.folder, check=True)

    commit("tested")
    web.up("--git-url", f"file://{web.folder}", run="WORD=$(cat note) exec python3 server.py")
    commit("never tested")

    web.run("down", "--replica-id", "1", "-y")

    web.wait_for({2: "READY"})
    assert web.ask()["word"] == "tested"


def test_draining_replicas_count_against_the_plan(web, runpod):
    web.resources, runpod.boot_delay = runpod.one_node, 0
    web.up(replicas=2)
    web.wait_for({1: "READY", 2: "READY"})

    with contextlib.ExitStack() as streams:
        for _ in range(2):
            next(streams.enter_context(contextlib.closing(web.stream(2, 3600))))
        plan = web.update("-d", word="two", replicas=2).stderr
        web.wait_for({1: "READY", 2: "DRAINING", 3: "READY"})
        for _ in range(5):
            status = web.status()
            assert (len(status["replicas"]), len(runpod.nodes)) == (3, 3)
        most = float(re.search(r"to at most \$([\d.]+)/h", plan)[1])
        assert most == pytest.approx(status["hourly_cost"], abs=0.005)

    web.wait_for({3: "READY", 4: "READY"})


def test_an_update_that_finds_no_machine_does_not_say_that_nothing_bills(web, runpod):
    web.resources, runpod.boot_delay = runpod.one_node, 0
    web.up()
    update = web.cli.start("serve", "update", "web", web.file(word="two"), terminal=True)
    update.wait_for("Serve web at up to")
    runpod.sold_out = True
    update.send("y\n")

    said = update.wait().output

    assert "no machine could be had" in said
    assert not re.search(r"(?i)nothing is billing|retry-until-up", said)


def test_a_rollback_that_lacks_its_secret_says_so_and_waits_in_the_background(cli, web):
    web.up("--secret", "KEY=old")
    web.update("--secret", "KEY=new", word="two")
    cli.kill_controller()

    result = web.run("rollback", "-y", check=False)

    assert (result.exit_code, "lacks the secret KEY" in result.stderr) == (1, True)
    assert web.ask()["word"] == "two"
    web.run("status", env={"KEY": "old"})
    eventually(lambda: web.ask()["word"] == "one")
