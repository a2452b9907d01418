"""Managed jobs as their user sees them, and what a test does on their machines."""

import contextlib
import re
import socket
import time
import urllib.request

from tests.fakes.waiting import eventually

LOCAL = ("--infra", "local")
L4 = ("--infra", "runpod", "--gpus", "L4")
WAIT = "until [ -e /tmp/go ]; do sleep .1; done"
SERVE = "python3 -m http.server -b 127.0.0.1 8123 >/dev/null 2>&1 &"


class Jobs:
    """`sky-ext jobs` on one laptop."""

    def __init__(self, cli):
        self.cli = cli

    def launch(self, *arguments, **options):
        return self.cli.run("jobs", "launch", "-y", *arguments, **options)

    def rows(self):
        return self.cli.run("jobs", "queue", "-o", "json").json

    def row(self, job=1):
        return next(row for row in self.rows() if row["id"] == job)

    def log(self, job=1):
        return self.cli.run("jobs", "logs", job, "--no-follow").stdout

    def until(self, status, job=1, timeout=90):
        """Returns its row."""
        rows = []

        def reached():
            time.sleep(0.2)
            rows[:] = [row for row in self.rows() if row["id"] == job]
            assert rows[0]["status"] == status or not rows[0]["ended"], self.story(rows)
            return rows[0]["status"] == status

        eventually(reached, timeout, lambda: self.story(rows))
        return rows[0]

    def until_ended(self, job=1, timeout=90):
        """Return its row, whatever its outcome."""
        eventually(lambda: self.row(job)["ended"], timeout, self.story)
        return self.row(job)

    def until_waiting(self, job=1, **options):
        """Return why it waits. The options are those of the command that asks."""

        def reason():
            row = self.cli.run("jobs", "queue", "-o", "json", **options).json[job - 1]
            assert not row["ended"], self.story([row])
            return row["waiting"] and row["details"]

        return eventually(reason, 60, self.story)

    def until_logged(self, text, times=1, job=1):
        """Reads the file, so that no command revives the controller."""
        file = self.cli.state / f"logs/jobs/{job}.log"
        eventually(lambda: file.exists() and file.read_text().count(text) >= times, 90, self.story)

    def until_over(self):
        eventually(lambda: not self.cli.controller(), 90, self.story)
        assert "Traceback" not in self.story(), self.story()
        for cloud in self.cli.clouds:
            assert not cloud.holdings()
        assert self.cli.status() == {}

    def story(self, rows=()):
        files = [self.cli.state / "logs/controller.log", *self.cli.state.glob("logs/jobs/*.log")]
        texts = [f"{file.name}:\n{file.read_text()[-3000:]}" for file in files[:6] if file.exists()]
        return "\n".join([*texts, *map(str, rows)])


def let_go(node):
    """End a `WAIT` on this node."""
    node.machine.run("touch /tmp/go")


def has_recorded_an_end(node):
    """Return whether a job has ended on this head."""
    records = "/root/.sky_ext/jobs/*.json /home/*/.sky_ext/jobs/*.json"
    return bool(re.search(r'"ended": ?\d', node.machine.run(f"cat {records}", check=False)))


def node_with(cloud, path):
    """Return a running node that has this file, or None."""
    for node in list(cloud.nodes):
        with contextlib.suppress(AssertionError, OSError):  # It is off, or is going off.
            if node.machine.path(path).exists():
                return node
    return None


def billing(cloud):
    return [node for node in list(cloud.nodes) if cloud.is_billing(node)]


def rented(cloud):
    """Return how many machines the cloud has been asked for."""
    return sum(call.kind == "create" for call in cloud.calls)


def page_through(cli, *login):
    """Return the file `mine` of a job that runs `SERVE`, read through a forwarded port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    tunnel = cli.start("jobs", "ssh", *login, "-N", "-L", f"{port}:127.0.0.1:8123")

    def page():
        assert not tunnel.ended, tunnel.stderr
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return direct.open(f"http://127.0.0.1:{port}/mine", timeout=5).read().decode()
        except OSError:
            return None

    try:
        return eventually(page, 60)
    finally:
        tunnel.kill()
