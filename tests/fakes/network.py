"""The private network that holds the fakes, their machines and the command under test.

It has no way out. Namespaces belong to threads, so a thread is inside only if it entered, or was
started by one that was inside.
"""

import contextlib
import functools
import hashlib
import ipaddress
import itertools
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fakes import linux, prepare

# Both ranges are set aside for tests (RFC 2544), and are routed nowhere.
HUB = "198.18.0.1"
_PUBLIC = "198.19.0.0"
# A routing table for packets whose source is fixed. That of a new connection is not, as yet.
_ANSWERS = 100
_SCRATCH = "/dev/shm"
_numbers = itertools.count(2)


@contextlib.contextmanager
def inside():
    """Move this thread into the private network for a while."""
    before = _current()
    try:
        linux.call("setns", _private(), linux.NEW_NETWORK)
        yield
    finally:
        linux.call("setns", before, linux.NEW_NETWORK)
        os.close(before)


def scratch(name):
    """A new folder in memory that only this process and its children see. It dies with them."""
    return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=_SCRATCH))


def new_address():
    return str(ipaddress.ip_address(HUB) + next(_numbers))


def new_public_address():
    """An address on which only published ports answer."""
    return str(ipaddress.ip_address(_PUBLIC) + next(_numbers))


@contextlib.contextmanager
def answering(cidr, gateway):
    """Let the hub answer addresses that lie behind a machine, though it cannot call them."""
    route = f"{cidr} via {gateway} table {_ANSWERS}"
    with inside():
        _ip(f"route add {route}")
    try:
        yield
    finally:
        with inside():
            _ip(f"route delete {route}")


class Stack:
    """A machine's own network namespace, wired to the hub and to its cluster's networks."""

    def __init__(self, address, lans):
        self.lans = dict(lans)
        uplink = "uplink0" if "eth0" in lans else "eth0"
        wires = {name: (_bridge(lan), cidr) for name, (lan, cidr) in lans.items()}
        wires[uplink] = ("hub", f"{address}/16")
        self._plugs = {name: f"plug{next(_numbers)}" for name in wires}
        with ThreadPoolExecutor(1) as thread:
            self.descriptor = thread.submit(self._build, wires).result()

    def _build(self, wires):
        linux.call("unshare", linux.NEW_NETWORK)
        own = _current()
        where = f"/proc/{os.getpid()}/fd/{own}"
        outer, inner = [], ["link set lo up"]
        for name, (bridge, cidr) in wires.items():
            # The same address always gets the same MAC, so no neighbour's cache goes stale.
            mac = "02:00:" + ipaddress.ip_interface(cidr).ip.packed.hex(":")
            peer = f"peer name {name} address {mac} netns {where}"
            outer.append(f"link add {self._plugs[name]} up master {bridge} type veth {peer}")
            inner += [f"address add {cidr} dev {name}", f"link set {name} up"]
        with inside():
            _ip(*outer)
        _ip(*inner, f"route add default via {HUB}")
        return own

    def close(self):
        with inside():
            _ip(*(f"link set {plug} down" for plug in self._plugs.values()))
        os.close(self.descriptor)


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@functools.cache
def _private():
    prepare.ensure()
    linux.call("unshare", linux.NEW_NETWORK | linux.NEW_MOUNTS)
    linux.mount(None, "/", flags=linux.RECURSIVE | linux.SLAVE)
    linux.mount("scratch", _SCRATCH, "tmpfs", options="size=100%")
    _ip(
        "link set lo up",
        "link add hub up address 02:00:00:00:00:01 type bridge",
        f"address add {HUB}/16 dev hub",
        f"route add local {_PUBLIC}/16 dev lo",
        f"rule add from {HUB}/15 table {_ANSWERS}",
    )
    return _current()


@functools.cache
def _bridge(lan):
    name = "lan" + hashlib.sha256(lan.encode()).hexdigest()[:12]
    with inside():
        _ip(f"link add {name} up type bridge")
    return name


def _ip(*commands):
    program = shutil.which("ip", path=prepare.path())
    done = subprocess.run(
        [program, "-batch", "-"], input="\n".join(commands), text=True, capture_output=True
    )
    assert done.returncode == 0, f"ip: {commands}: {done.stderr}"
