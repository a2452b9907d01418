"""Light use, with a server that counts what it begins: each request once, and none cut."""

import contextlib
import copy
import http.client
import json
import os
import re
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fakes import releases
from tests.fakes.waiting import eventually
from tests.services import driver

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("caddy", releases.CADDIES),
    pytest.mark.sample(1),
]

MOST_LOG_BYTES = 4 << 20
LONG = 130  # seconds, which is past the two minutes that proxies commonly allow


def error_of(reply):
    """Return the error, after checking that OpenAI's client and a browser's script can read it."""
    assert reply.headers["Content-Type"] == "application/json"
    assert reply.headers["Access-Control-Allow-Origin"] == "*"
    error = json.loads(reply.text)["error"]
    assert error["code"] == reply.headers["X-Sky-Ext-Error"]
    return error


def gateway_log(web):
    return web.run("logs", "--load-balancer", "--no-follow").stdout


def test_each_request_is_begun_once_and_waits_for_no_other(web):
    policy = {"min_replicas": 1, "max_replicas": 5, "target_in_flight_per_replica": 50}
    web.up(replica_policy=policy)
    sent = []

    for method in ("POST", "GET", "PUT", "DELETE"):
        web.ask(f"/{method}", method, None if method == "GET" else "body")
        sent.append(f"{method} /{method}")
    assert len(list(web.stream(3, 0.1))) == 3
    with contextlib.closing(web.stream(2, 3600)) as stream:
        next(stream)
        for number in range(20):  # One that waited for the stream would time out.
            web.ask(f"/beside/{number}", "POST", "body")
            sent.append(f"POST /beside/{number}")
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda number: web.ask(f"/many/{number}", "POST", "body"), range(200)))

    sent += ["GET /stream"] * 2 + [f"POST /many/{number}" for number in range(200)]
    assert sorted(web.begun()) == sorted(sent)


def test_a_request_that_crashes_its_server_is_not_passed_round_and_the_server_restarts(web):
    web.up(replicas=3, task={"setup": f"echo setup >>{web.record}"})
    everyone = {1: "READY", 2: "READY", 3: "READY"}
    web.wait_for(everyone)

    for method, body, headers, tries in [
        ("POST", "poison", {}, 1),
        ("POST", None, {"Idempotency_Key": "1"}, 1),
        ("DELETE", None, {}, 1),
        ("GET", None, {}, 2),
    ]:
        eventually(lambda: len({web.ask()["replica"] for _ in range(20)}) == 3)
        web.record.write_text("setup\n" * web.begun().count("setup"))
        reply = web.request("/crash", method, body, **headers)
        assert (reply.status, error_of(reply)["code"]) == (502, "replica_lost")
        assert reply.headers["X-Should-Retry"] == "false"
        time.sleep(2)  # A dead server may get requests for this long.
        assert [web.request("/", "POST", "next").status for _ in range(10)] == [200] * 10
        assert web.begun().count(f"{method} /crash") == tries

    web.wait_for(everyone)
    assert web.begun().count("setup") == 3
    assert re.search(r"POST /crash status=502 .* replica=\d cause=replica_lost", gateway_log(web))


@pytest.mark.parametrize("cloud", ["local", "runpod"])
def test_a_request_that_a_live_server_drops_is_not_sent_over_each_idle_connection(
    web, runpod, cloud
):
    if cloud == "runpod":
        web.resources, runpod.boot_delay = runpod.one_node, 0
    web.up()

    for method, headers, tries in [
        ("GET", {}, 2),
        ("POST", {"Idempotency_Key": "1"}, 1),
        ("PUT", {}, 1),
    ]:
        with ThreadPoolExecutor(8) as pool:
            before = max(pool.map(lambda _: web.ask("/?sleep=0.3")["drops"], range(8)))
        reply = web.request("/drop", method, **headers)
        assert (reply.status, error_of(reply)["code"]) == (502, "replica_lost")
        assert web.ask()["drops"] - before == tries


@pytest.mark.full
@pytest.mark.timeout(400)
def test_the_defaults_cut_no_slow_answer_no_slow_upload_and_no_quiet_websocket(web):
    def trickle():
        for _ in range(LONG // 10):
            time.sleep(10)
            yield b"x" * 200_000

    web.up()

    with web.websocket() as talk, ThreadPoolExecutor() as pool:
        answer = pool.submit(web.ask, f"/?sleep={LONG}", "POST", "body", timeout=300)
        size = str(LONG // 10 * 200_000)
        upload = pool.submit(web.ask, "/", "POST", trickle(), timeout=300, Content_Length=size)
        assert answer.result()["body"] == "body"
        assert len(upload.result()["body"]) == int(size)
        assert talk("still here") == "still here"


def test_each_refusal_names_its_cause_and_its_setting(web):
    web.up(load_balancer={"stream_timeout_seconds": 1, "hold_seconds": 1})

    for status, words, reply in [
        (401, "serve token", web.request(Authorization=None)),
        (504, "stream_timeout_seconds", web.request("/?sleep=30", "POST", "body")),
    ]:
        assert (reply.status, words in error_of(reply)["message"]) == (status, True)
    assert web.begun() == ["POST /"]
    assert len(list(web.stream(8, 0.5))) == 8
    with contextlib.suppress(http.client.IncompleteRead):
        assert len(list(web.stream(2, 30))) == 1, "A silence within an answer counts too."

    web.ask("/fall-sick")
    late = eventually(lambda: (reply := web.request()).status == 503 and reply)
    assert "hold_seconds" in error_of(late)["message"]

    web.update(replicas=0)
    eventually(lambda: error_of(web.request())["code"] == "no_replicas")
    for cause in ("invalid_token", "replica_silent", "no_replica\n", "no_replicas"):
        eventually(lambda cause=cause: f"cause={cause}" in gateway_log(web))


def test_each_teammate_has_a_token_and_the_log_has_only_its_name(cli, web):
    web.up()
    ann, bob = (web.run("token", "--name", who).stdout.strip() for who in ("ann", "bob"))

    seen = web.ask("/ann?query=1", "POST", "private body", Authorization=None, X_Api_Key=ann)
    assert "x-api-key" not in seen["headers"]
    web.ask(f"/bob/{bob}", Authorization=f"Bearer {bob}")
    web.request("/crash", "POST")
    web.run("token", "--name", "bob", "--revoke")

    assert web.request(Authorization=f"Bearer {bob}").status == 401
    assert web.request(Authorization=None, X_Api_Key=bob).status == 401
    assert web.request(Authorization=f"Bearer {ann}").status == 200
    assert web.run("token", "--name", "ann").stdout.strip() == ann
    assert web.run("token", "--list").stdout == "ann\ndefault\n"
    for flags, words in [
        ("--name bob --revoke", "no token named 'bob'"),
        ("--name bob --rotate", "no token named 'bob'"),
        ("--name Ann", "has a token named 'ann'"),
        ("--name ../key", "not a valid token name"),
        ("--revoke", "needs --name"),
    ]:
        assert words in web.run("token", *flags.split(), check=False).stderr

    status = eventually(lambda: (row := web.status())["recent_requests"] == 6 and row)
    assert status["recent_errors"] == 1
    assert 0 < status["median_seconds"] <= status["p95_seconds"]
    assert "Requests in the last 5 minutes: 6" in web.run("status").stdout
    log = gateway_log(web)
    line = r"(?m)^[\d/]+ [\d:]+ token=ann POST /ann status=200 seconds=[\d.]+ replica=1$"
    assert re.search(line, log)
    assert "token=bob GET /bob/sx-*** status=200" in log
    assert not [each for each in (ann, bob, web.token, "query", "private") if each in log]

    path = cli.state / "stations/web/station.log"
    with path.open("a") as file:
        file.write("filler\n" * (MOST_LOG_BYTES // 6))
    eventually(lambda: path.stat().st_size < MOST_LOG_BYTES)


def test_a_revoked_token_loses_its_websockets_and_its_held_requests(web):
    web.up(run="until [ ! -e $BEGUN.shut ]; do sleep 0.1; done; exec python3 server.py")
    ann, eve = copy.copy(web), copy.copy(web)
    ann.token, eve.token = (web.run("token", "-n", who).stdout.strip() for who in ("ann", "eve"))

    with web.websocket() as stays, ann.websocket() as goes:
        assert goes("before") == "before"
        web.run("token", "--name", "ann", "--revoke")
        with contextlib.suppress(ConnectionError):
            assert goes("after") == ""
        assert stays("after") == "after"
    eventually(
        lambda: re.search(r"token=ann GET /socket status=101 .* replica=1", gateway_log(web))
    )

    (shut := web.record.with_name(f"{web.record.name}.shut")).touch()
    web.request("/crash", "POST")
    web.wait_for({1: "NOT_READY"})
    with contextlib.closing(held := eve.connect()):
        held.request("POST", "/held", "body", {"Authorization": f"Bearer {eve.token}"})
        web.run("token", "--name", "eve", "--revoke")
        shut.unlink()
        assert held.getresponse().status == 503
    web.ask()
    assert "POST /held" not in web.begun()


def test_a_replica_that_fails_its_probe_finishes_its_stream_first(web):
    web.up(readiness_probe={**driver.PROBE, "consecutive_failure_threshold_timeout": 1})

    next(stream := web.stream(9, 1))
    web.ask("/fall-sick")

    assert len(list(stream)) == 8
    web.wait_for({2: "READY"})


def test_no_other_user_has_a_way_past_the_token(cli, web, runpod):
    web.resources, runpod.boot_delay = runpod.one_node, 0
    assert "more than loopback" not in web.up().stderr

    folder = cli.state / "stations/web"
    assert stat.S_ISSOCK(os.stat(folder / "tunnels/1.ssh").st_mode)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    caller = driver.Service(cli, "caller")
    ports = driver.ports_of(folder)
    assert len(ports) == 2  # The other is for Caddy's own checks.
    for port in ports:
        caller.url = f"http://127.0.0.1:{port}"
        assert "replica" not in caller.request(Authorization=None).text

    open_one = driver.Service(cli, "open")
    assert "more than loopback" in open_one.up(envs={"HOST": "0.0.0.0"}).stderr
    assert "more than loopback" in open_one.run("status").stdout
