"""Pebble, Let's Encrypt's test authority, in the fakes' network. It checks its challenges."""

import contextlib
import json
import socket
import ssl
import subprocess
import urllib.request

from tests.fakes import network, prepare, tls
from tests.fakes.waiting import eventually

_PROGRAMS = prepare.PEBBLE / "usr/bin"


class Authority(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        folder = network.scratch("pebble")
        self._log = self.enter_context((folder / "log").open("w"))
        acme, self._management, dns, self._names = _free_addresses(4)
        own = {
            "certificate": str(tls.ca_file()),
            "privateKey": str(tls.ca_file().parent / "key.pem"),
        }
        own.update(listenAddress=acme, managementListenAddress=self._management)
        config = folder / "pebble.json"
        config.write_text(json.dumps({"pebble": {**own, "httpPort": 80, "tlsPort": 443}}))
        unused = [f"-{name}=" for name in ("http01", "https01", "tlsalpn01")]
        no_default = ("-defaultIPv4=", "-defaultIPv6=")
        self._run(
            "pebble-challtestsrv",
            f"-dns01={dns}",
            f"-management={self._names}",
            *unused,
            *no_default,
        )
        self._run("pebble", f"-config={config}", f"-dnsserver={dns}")
        self.settings = {"acme_url": f"https://{acme}/dir", "acme_ca_file": str(tls.ca_file())}
        for address in (acme, self._management, self._names):
            eventually(lambda address=address: _listens(address), 30, (folder / "log").read_text)

    def point(self, domain, address):
        record = json.dumps({"host": domain, "addresses": [address]}).encode()
        urllib.request.urlopen(f"http://{self._names}/add-a", record).close()

    def client(self):
        """A TLS context that trusts this authority alone."""
        context = ssl.create_default_context(cafile=tls.ca_file())
        with urllib.request.urlopen(f"https://{self._management}/roots/0", context=context) as root:
            return ssl.create_default_context(cadata=root.read().decode())

    def _run(self, program, *arguments):
        quick = {"PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"}
        command = [_PROGRAMS / program, *arguments]
        process = subprocess.Popen(command, env=quick, stdout=self._log, stderr=self._log)
        self.callback(process.wait)
        self.callback(process.kill)


def _free_addresses(count):
    """All are bound at once, since a port that was let go can be drawn again."""
    with contextlib.ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server((network.HUB, 0))) for _ in range(count)]
        return [f"{network.HUB}:{server.getsockname()[1]}" for server in bound]


def _listens(address):
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
