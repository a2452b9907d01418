"""`notify`: one message when a job ends or a limit fires."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def hook(private_network):
    from tests.fakes import network

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer((network.HUB, 0), Handler) as server:
        server.posts, server.status = [], 204
        server.url = f"http://{network.HUB}:{server.server_port}/hooks/t0ps3cret"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_the_head_tells_of_an_ended_job_and_of_a_limit(cli, runpod, on_pod, hook):
    done = on_pod("-d", "-i", "2s", name="<!channel>", run="exit 3", notify=hook.url)

    eventually(lambda: not runpod.is_billing(runpod.pods[0]))
    job, limit = hook.posts
    assert "Job 1 (<!channel>) on work failed" in job["content"]
    assert "code 3" in job["content"]
    assert "&lt;!channel&gt;" in job["text"]  # which Slack would otherwise obey
    assert "work has reached a limit (idle), and is stopping" in limit["content"]
    assert "t0ps3cret" not in done.output
    files = (path for path in cli.state.rglob("*") if path.is_file())
    assert not any(b"t0ps3cret" in path.read_bytes() for path in files)
    assert not any("t0ps3cret" in repr(call) for call in runpod.calls)


def test_an_address_that_a_restart_lost_is_missed_aloud_and_start_takes_it(
    cli, runpod, on_pod, hook
):
    on_pod(run="true", notify=hook.url)
    eventually(lambda: hook.posts)
    (pod,) = runpod.pods
    runpod.restart_node(pod)

    eventually(lambda: "lost the `notify`" in cli.status(refresh=True)["work"]["reason"])
    assert "lost the `notify`" in cli.run("exec", "work", "true").stderr
    assert cli.status(refresh=True)["work"]["reason"] == ""

    start = ("start", "-y", "work", "-i", "1s", "--secret")
    mistyped = cli.run(*start, "SKY_EXT_NOTIFY=t0ps3cret", check=False)
    assert (mistyped.exit_code, "t0ps3cret" in mistyped.output) == (2, False)
    cli.run(*start, f"SKY_EXT_NOTIFY={hook.url}")
    eventually(lambda: not runpod.is_billing(pod))
    assert "has reached a limit" in hook.posts[1]["content"]


def test_a_refused_message_is_in_the_log_without_its_address(cli, on_pod, hook):
    cli.configure(notify=hook.url)
    hook.status = 404

    assert on_pod(run="true").exit_code == 0

    eventually(lambda: "HTTP 404" in cli.run("logs", "work").stdout)
    assert "t0ps3cret" not in cli.run("logs", "work").output
    assert len(hook.posts) == 1


def test_a_mistyped_address_is_refused_without_repeating_it(on_local):
    refused = on_local(run="true", notify="hooks.example.com/t0ps3cret", check=False)

    assert refused.exit_code == 2
    assert "notify is not a URL" in refused.stderr
    assert "t0ps3cret" not in refused.output
