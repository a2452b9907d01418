"""Stores and downloads that a node reaches only through the task's proxy."""

import contextlib
import http.server
import select
import socket
import threading
from urllib.parse import urlsplit

import pytest

from sky_ext.cluster import buckets
from sky_ext.task.spec import Bucket
from tests.fakes import network, tls
from tests.support.buckets import mounted

STORE, MIRROR = f"{network.HUB}:1", f"{network.HUB}:2"  # where nothing listens


class Proxy(http.server.ThreadingHTTPServer):
    """Leads closed ports to servers, and ends TLS with its own certificate."""

    def __init__(self, hosts, context):
        super().__init__((network.HUB, 0), Tunnel)
        self.hosts, self.context = hosts, context
        self.url = f"http://{network.HUB}:{self.server_port}"


class Tunnel(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        target = urlsplit(self.server.hosts[self.path])
        self.send_response(200)
        self.end_headers()
        with (
            contextlib.suppress(OSError),
            self.server.context.wrap_socket(self.connection, server_side=True) as client,
            socket.create_connection((target.hostname, target.port)) as server,
        ):
            other = {client: server, server: client}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(cli, store, served_rclone):
    (cli.cwd / "ca.pem").write_text(tls.ca_file().read_text())
    with Proxy({STORE: store.url, MIRROR: served_rclone.url}, tls.server_context()) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cloud", "given_in", "names"),
    [
        ("runpod", "envs", ("https_proxy", "SSL_CERT_FILE")),
        ("nebius", "secrets", ("HTTPS_PROXY", "AWS_CA_BUNDLE")),
    ],
)
def test_the_proxy_serves_mounts_results_and_the_fetch_of_rclone(
    cli, with_rclone, store, launch, proxy, served_rclone, cloud, given_in, names
):
    fake = with_rclone(cloud, "1.61.1")
    cli.configure(**served_rclone.settings | {"rclone_url": f"https://{MIRROR}/release.zip"})
    store.put("runs", {"in": "text\n"})
    keys = {**store.variables, "envs": {"AWS_ENDPOINT_URL": f"https://{STORE}"}}
    keys[given_in].update(zip(names, (proxy.url, "ca.pem"), strict=True))
    keys.update(resources=fake.one_node, workdir=".", results={"model": "s3://runs/v1"})

    launch({"/out": mounted("s3://runs")}, "tee /out/out model </out/in", **keys)

    assert store.files("runs") == dict.fromkeys(("in", "out", "v1/model"), "text\n")
    assert len(served_rclone.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("use", ["file_mounts", "results"])
def test_a_store_that_does_not_answer_is_not_blamed_on_the_credentials(store, launch, use):
    envs = {**store.variables["envs"], "http_proxy": f"http://me:hidden@{network.HUB}:1"}
    mounts, results = (
        ({"~/in": "s3://runs"}, {}) if use == "file_mounts" else ({}, {"a": "s3://runs"})
    )

    failed = launch(mounts, "true", envs=envs, results=results, check=False)

    assert failed.exit_code == 1
    assert "https_proxy" in failed.stderr
    assert not any(word in failed.stderr for word in ("credentials", "hidden"))


def test_either_spelling_of_a_proxy_counts_over_the_images_own():
    given = {"ALL_PROXY": "socks5://all", "https_proxy": "http://secure", "NO_PROXY": ""}

    options = buckets.resolve_access(Bucket("/b", "s3", "b"), given).options

    expected = {"https_proxy": "http://secure", "http_proxy": "socks5://all", "no_proxy": ""}
    for name, value in expected.items():
        assert options[f"env.{name}"] == options[f"env.{name.upper()}"] == value
