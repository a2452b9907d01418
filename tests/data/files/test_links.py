"""Slow and dead links to a real sshd, which a proxy command stands in the way of."""

import os
import re
import shlex
import signal
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import paramiko
import pytest

from sky_ext import events
from sky_ext.errors import NodeUnreachable
from sky_ext.remote import connection, downloads, transfer, transport
from sky_ext.state.records import Login

MB = 1 << 20
# Passes everything on until it has sent LIMIT bytes up. It then pauses, or stops both ways.
PROXY = """
import os, select, socket, sys, time
host, port, limit, pause = sys.argv[1], *map(float, sys.argv[2:])
node = socket.create_connection((host, int(port)))
while True:
    for ready in select.select([0, node], [], [])[0]:
        data = os.read(0, 1 << 15) if ready == 0 else node.recv(1 << 15)
        if not data:
            sys.exit()
        if ready == 0:
            node.sendall(data)
            limit -= len(data)
            time.sleep(pause if limit < 0 else 0)
        else:
            os.write(1, data)
"""


def proxy(limit, pause):
    return f"{shlex.join([sys.executable, '-c', PROXY])} %h %p {limit} {pause}"


@pytest.mark.slow
def test_a_dead_link_ends_an_upload_and_a_slow_one_does_not(cli, runpod, here, monkeypatch):
    runpod.boot_delay = 0
    cli.run("launch", "-c", "work", "-y", "--infra", "runpod", "--gpus", "L4")
    (config,) = cli.state.glob("ssh/*.conf")
    options = dict(re.findall(r'(?m)^  (\w+) "?(.*?)"?$', config.read_text()))
    login = Login([(options["HostName"], int(options["Port"]))], options["User"])
    key = Path(options["IdentityFile"])
    (here / "big").write_bytes(data := os.urandom(6 * MB))

    def upload(through):
        with closing(connection.connect("head", login, key, through)) as agent:
            transfer.sync([agent], transfer.Upload.of(here, "~/sky_workdir"), events.ignore)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    began = time.monotonic()
    ctrl_c = threading.Timer(4, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    ctrl_c.start()
    with pytest.raises(KeyboardInterrupt):
        upload(proxy(MB // 2, 600))
    assert time.monotonic() - began < transport.SILENCE_SECONDS

    with monkeypatch.context() as patch, pytest.raises(NodeUnreachable, match="no answer for 3 s"):
        patch.setattr(transport, "SILENCE_SECONDS", 3)
        upload(proxy(MB // 2, 600))

    # Each rekey waits behind data for longer than paramiko would, were its limit this short.
    start = paramiko.Transport.__init__

    def impatient(self, *arguments, **named):
        start(self, *arguments, **named)
        self.clear_to_send_timeout = 0.01

    key.chmod(0o644)
    with monkeypatch.context() as patch:
        patch.setattr(paramiko.Transport, "__init__", impatient)
        patch.setattr(transport, "_REKEY_BYTES", MB)
        upload(proxy(0, 0.005))
    assert key.stat().st_mode & 0o777 == 0o600

    runpod.pods[0].machine.run("rm /usr/bin/python3* ~/.sky_ext/memory/python")
    copy = downloads.download_with_tar("head", login, key, "big", here / "copy", events.ignore)
    assert copy.read_bytes() == data

    with pytest.raises(NodeUnreachable, match=r"ssh_proxy_command failed: .*no-such-program"):
        upload("no-such-program %h")
