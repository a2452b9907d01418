"""One service as its user sees it: through the command, and through HTTP."""

import collections
import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from tests.fakes import releases
from tests.fakes.waiting import eventually

PORT = 8000
PROBE = {"path": "/health", "endpoint_probe_interval_seconds": 0.5}
Reply = collections.namedtuple("Reply", "status headers text")


def install_caddy(cli, version=releases.CADDIES[0]):
    cli.env["PATH"] = f"{releases.program('caddy', version).parent}:{cli.environment()['PATH']}"


def kill_controller(cli):
    os.kill(pid := eventually(cli.controller), signal.SIGKILL)
    eventually(lambda: cli.controller() != pid)


def node_of(cloud, web, replica):
    marker = f"grep -qs 'replica {replica} listens' ~/.sky_ext/jobs/1.log && echo yes"
    return next(node for node in cloud.nodes if node.machine.run(marker, check=False))


def station_of(cli):
    folder = cli.state / "stations/web"
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            named = (process / "comm").read_text() == "sky-ext\n"
            if named and (process / "cwd").readlink() == folder:
                yield int(process.name)


def ports_of(folder):
    """The TCP ports on which the processes that run in this folder listen."""
    ports = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink() == folder:
                own = {str(each.readlink()) for each in (process / "fd").iterdir()}
                tables = (each.read_text() for each in (process / "net").glob("tcp*"))
                for row in map(str.split, "".join(tables).splitlines()):
                    if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                        ports.add(int(row[1].partition(":")[2], 16))
    return ports


def creations(cloud):
    return sum(call.kind == "create" for call in cloud.calls)


class Service:
    def __init__(self, cli, name="web", resources=None):
        self.cli, self.name = cli, name
        self.resources = resources or {"infra": "local"}
        self.url = self.token = self.tls = self.address = None
        self.folder = cli.cwd / name
        self.record = cli.cwd / f"{name}.begun"
        self.folder.mkdir()
        shutil.copy(Path(__file__).with_name("server.py"), self.folder)

    def file(self, word="one", run="exec python3 server.py", task=None, envs=None, **service):
        trial = {} if hasattr(self.cli, "site") else {"min_ready_seconds": 1}  # 0.1 lacks the key.
        counting = {"BEGUN": str(self.record)} if self.resources.get("infra") == "local" else {}
        keys = {
            "resources": {**self.resources, "ports": PORT},
            "workdir": str(self.folder),
            "envs": {"WORD": word, **counting, **(envs or {})},
            "run": run,
            "service": {"readiness_probe": PROBE, **trial, **service},
            **(task or {}),
        }
        (path := self.cli.cwd / f"{self.name}.yaml").write_text(yaml.safe_dump(keys))
        return path

    def up(self, *flags, **keys):
        result = self.cli.run("serve", "up", self.file(**keys), "-n", self.name, "-y", *flags)
        self.url = result.stdout.strip()
        self.token = self.run("token", check=False).stdout.strip()
        return result

    def update(self, *flags, check=True, **keys):
        return self.run("update", self.file(**keys), "-y", *flags, check=check)

    def run(self, verb, *arguments, **options):
        return self.cli.run("serve", verb, self.name, *arguments, **options)

    def status(self):
        return self.run("status", "-o", "json").json[0]

    def replicas(self):
        """The status of each that has not ended, by id."""
        return {r["id"]: r["status"] for r in self.status()["replicas"] if not r["ended"]}

    def wait_for(self, replicas, timeout=90):
        def arrived():
            time.sleep(0.4)
            return self.replicas() == replicas

        eventually(arrived, timeout, lambda: self.run("logs", "--controller", "--no-follow"))

    def down(self):
        self.run("down", "-y")
        assert not [name for name in self.cli.status() if name.startswith(self.name)]

    def connect(self, timeout=60):
        url = urlsplit(self.url)
        connection = http.client.HTTPConnection(url.netloc, timeout=timeout)
        place = (self.address or url.hostname, url.port or 443)
        connection.sock = socket.create_connection(place, timeout)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.tls:
            connection.sock = self.tls.wrap_socket(connection.sock, server_hostname=url.hostname)
        return connection

    def send(self, connection, path="/", method="GET", body=None, **headers):
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        given = {name.replace("_", "-"): text for name, text in headers.items() if text is not None}
        connection.request(method, urlsplit(self.url).path + path, body, given)
        return connection.getresponse()

    def request(self, *arguments, timeout=60, **options):
        with contextlib.closing(self.connect(timeout)) as connection:
            reply = self.send(connection, *arguments, **options)
            return Reply(reply.status, reply.headers, reply.read().decode())

    def ask(self, *arguments, **options):
        """What the replica saw."""
        reply = self.request(*arguments, **options)
        assert reply.status == 200, reply
        return json.loads(reply.text)

    def is_listening(self):
        with contextlib.suppress(OSError):
            self.connect().close()
            return True

    def begun(self):
        """The requests that servers on this computer have begun, as their methods and paths."""
        return self.record.read_text().splitlines() if self.record.exists() else []

    def answers(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return self.request().status == 200

    def stream(self, count, gap):
        """Its events, each with the time at which it `arrived`."""
        with contextlib.closing(self.connect()) as connection:
            for line in self.send(connection, f"/stream?count={count}&gap={gap}"):
                if line.startswith(b"data:"):
                    yield {**json.loads(line[5:]), "arrived": time.time()}

    @contextlib.contextmanager
    def websocket(self):
        """Yields a function that sends a text and returns the answer."""
        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec_WebSocket_Version": "13"}
        with contextlib.closing(connection := self.connect()):
            wire = connection.sock
            reply = self.send(connection, "/socket", Sec_WebSocket_Key="A" * 22 + "==", **upgrade)
            assert reply.status == 101

            def talk(text):
                wire.sendall(bytes([0x81, 0x80 | len(text), 0, 0, 0, 0]) + text.encode())
                return wire.recv(200)[2:].decode()

            yield talk

    @contextlib.contextmanager
    def load(self, clients=2, sleep=0.05):
        """Steady POSTs. Yields the answers so far, and a failure as its exception."""
        outcomes, done = [], threading.Event()

        def client():
            while not done.is_set():
                try:
                    outcomes.append(self.ask(f"/?sleep={sleep}", "POST", "work"))
                except (AssertionError, OSError, http.client.HTTPException) as error:
                    outcomes.append(error)
                    time.sleep(sleep)

        threads = [threading.Thread(target=client, daemon=True) for _ in range(clients)]
        for thread in threads:
            thread.start()
        try:
            yield outcomes
        finally:
            done.set()
            for thread in threads:
                thread.join()


def failures(outcomes):
    return [each for each in outcomes if isinstance(each, Exception)]
