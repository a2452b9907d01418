"""What passes through the gateway on this computer, with real Caddy."""

import contextlib
import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fakes import releases, tls
from tests.fakes.waiting import eventually
from tests.services import driver

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("caddy", releases.CADDIES),
    pytest.mark.sample(1),
]

NASTY = '{env.HOME} {file./etc/passwd} "$(id)" `id` \\ %s'


def test_a_token_is_needed_and_all_kinds_of_request_pass(cli, web):
    probe = {**driver.PROBE, "headers": {"X-Odd": NASTY, "X-Key": "Bearer $KEY"}}
    probe["post_data"] = {"max_tokens": 1, "stream": False, "text": "1", "key": "${KEY}"}
    secret = 'hush"hush'
    web.up("--secret", f"KEY={secret}", readiness_probe=probe, replicas=2, word=NASTY)
    web.wait_for({1: "READY", 2: "READY"})

    assert web.run("status", "--endpoint").stdout.strip() == web.url
    assert web.request(Authorization=None).status == 401
    for wrong in ("", f"sx-{'0' * 48}", web.token[:-1], "sx-*", "../key", "{http.vars.x}"):
        assert web.request(Authorization=f"Bearer {wrong}").status == 401
    for method in ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"):
        seen = web.ask("/a%20b/?x=1", method, "body", X_Odd=NASTY)
        assert (seen["method"], seen["path"], seen["body"]) == (method, "/a%20b/?x=1", "body")
        assert (seen["headers"]["x-odd"], seen["word"]) == (NASTY, NASTY)
        assert "authorization" not in seen["headers"]
    assert web.request(method="HEAD").status == 200
    assert len(web.ask("/", "POST", "x" * 3_000_000)["body"]) == 3_000_000

    sent = seen["probe"]
    assert json.loads(sent["body"]) == {
        "max_tokens": 1,
        "stream": False,
        "text": "1",
        "key": secret,
    }
    assert (sent["headers"]["x-odd"], sent["headers"]["x-key"]) == (NASTY, f"Bearer {secret}")
    stored = [cli.state / "state.db", *cli.state.glob("stations/web/*.json")]
    assert len(stored) > 2
    assert not [path for path in stored if b"hush" in path.read_bytes()]
    assert "X-Odd" not in (cli.state / "stations/web/caddy.json").read_text()

    with contextlib.closing(web.stream(2, 3600)) as stream:  # its first event is not held back
        busy = next(stream)["replica"]
        assert {web.ask()["replica"] for _ in range(10)} == {3 - busy}

    old, web.token = web.token, web.run("token", "--rotate").stdout.strip()
    assert web.request(Authorization=f"Bearer {old}").status == 401
    with web.websocket() as talk:
        assert talk("before") == "before"
        web.update(
            *("--secret", f"KEY={secret}"),
            readiness_probe=probe,
            replicas=2,
            word=NASTY,
            auth="passthrough",
            load_balancer={"sticky_sessions": True},
        )
        eventually(lambda: web.request(Authorization="own").status == 200)
        assert talk("after") == "after"
    assert web.replicas() == {1: "READY", 2: "READY"}, "Only routing changed, so they are kept."
    first = web.request(Authorization="own")
    assert json.loads(first.text)["headers"]["authorization"] == "own"
    cookie = first.headers.get_all("Set-Cookie")[-1].partition(";")[0]  # as in a browser
    stuck = {web.ask(Cookie=cookie)["replica"] for _ in range(20)}
    assert stuck == {json.loads(first.text)["replica"]}

    assert "replica 1 listens" in web.run("logs", "1", "--no-follow").stdout
    assert "Replica 2 gets requests" in web.run("logs", "--load-balancer", "--no-follow").stdout
    assert f"Service web (READY, 2/2 replicas): {web.url}" in cli.run("status").stdout
    following = cli.start("serve", "logs", "web")
    following.wait_for("replica 2 listens")
    web.run("down", "--replica-id", "2", "-y")
    assert following.wait(check=True).stdout.count("listens") == 1
    web.wait_for({1: "READY", 3: "READY"})
    web.down()
    assert not web.answers()
    assert not [*cli.state.glob("snapshots/*"), *cli.state.glob("clusters/*")]
    eventually(lambda: not cli.controller())


def test_a_request_wakes_a_service_at_zero_and_load_scales_it(web):
    policy = {"min_replicas": 0, "max_replicas": 2, "target_in_flight_per_replica": 2}
    policy.update(window_seconds=1, upscale_delay_seconds=1, downscale_delay_seconds=2)
    web.up(replica_policy=policy)
    web.wait_for({})
    for _ in range(5):
        assert web.request(Authorization=None).status == 401
        time.sleep(0.3)
    assert (web.status()["status"], web.replicas()) == ("NO_REPLICA", {})

    held = web.ask("/", "POST", "kept while it waited")
    assert (held["replica"], held["body"]) == (2, "kept while it waited")

    with web.load(clients=1) as steady:
        with web.load(clients=7, sleep=0.5) as peak:
            eventually(lambda: len({each["replica"] for each in peak[:]}) == 2)
        assert web.status()["target"] == 2
        eventually(lambda: len(web.replicas()) == 1)
    assert driver.failures(steady + peak) == []


def test_a_held_request_ends_at_its_deadline(web):
    web.up("-d", run="sleep 600", load_balancer={"hold_seconds": 1})
    web.wait_for({1: "STARTING"})

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(web.request).result(timeout=30)

    assert (reply.status, reply.headers["Retry-After"]) == (503, "30")
    web.down()


def test_caddy_is_fetched_and_serves_ones_own_certificate_on_a_lasting_port(cli, caddy):
    web = driver.Service(cli)
    own = {"certfile": str(tls.ca_file()), "keyfile": str(tls.ca_file().with_name("key.pem"))}
    cli.configure(caddy_url="file:///nowhere.zip")
    missing = cli.run("serve", "up", web.file(), "-y", check=False)
    assert "caddy could not be fetched" in missing.stderr
    assert (cli.status(), cli.run("serve", "status").stdout) == ({}, "No services.\n")

    with releases.served("caddy", caddy) as server:
        cli.configure(**server.settings)
        said = web.up(tls=own, auth="none").stderr
    web.tls = ssl.create_default_context(cafile=tls.ca_file())
    web.tls.check_hostname = False

    assert "any program on this computer can use the service" in said
    assert "authorization" not in web.ask(Authorization="anything")["headers"]
    port = int(web.url.rpartition(":")[2])
    web.down()
    with socket.create_server(("127.0.0.1", port)):
        taken = cli.run("serve", "up", web.file(), "--port", port, "-y", check=False)
    assert f"Port {port} is in use" in taken.stderr
    web.up("-d")
    assert web.url == f"http://127.0.0.1:{port}"
