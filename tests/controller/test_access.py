"""Looking into a job whose machine the rented controller holds the key to."""

import re
import sys

import pytest

from tests.fakes.waiting import eventually
from tests.support.jobs import L4, SERVE, WAIT, let_go, page_through
from tests.support.rented import up, working

# It stands for a firewall that lets this computer reach only one port.
ONLY_ONE_PORT = """
import os, select, socket, sys
if sys.argv[2] != sys.argv[3]:
    sys.exit("blocked")
far = socket.create_connection((sys.argv[1], int(sys.argv[2])))
while True:
    for source in select.select([0, far.fileno()], [], [])[0]:
        data = os.read(source, 1 << 16) or sys.exit()
        far.sendall(data) if source == 0 else (sys.stdout.buffer.write(data), sys.stdout.flush())
"""


@pytest.mark.slow
def test_logins_forwards_downloads_and_times_reach_this_computer(cli, index, jobs, pods, tmp_path):
    _, controller = up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")
    run = f"echo own | tee mine; head -c 40000000 /dev/zero >big; {SERVE}\ntouch /tmp/begun; {WAIT}"
    jobs.launch("-d", *L4, run)
    node = working(pods, controller)
    eventually(lambda: jobs.row()["status"] == "RUNNING")
    keys = set(cli.state.rglob("key"))

    assert cli.run("jobs", "ssh", 1, "cat mine").stdout == "own\n"
    cli.run("jobs", "download", 1, "mine")
    assert (cli.cwd / "mine").read_text() == "own\n"

    (config,) = cli.state.glob("ssh/*.conf")
    port = re.search(r"Port (\d+)", config.read_text())[1]
    (proxy := tmp_path / "proxy.py").write_text(ONLY_ONE_PORT)
    cli.configure(runpod={"ssh_proxy_command": f"{sys.executable} {proxy} %h %p {port}"})
    assert page_through(cli, 1) == "own\n"
    cli.run("jobs", "download", 1, "big")
    assert (cli.cwd / "big").stat().st_size == 40_000_000
    assert "-W" in next(cli.state.glob("clusters/*/hosts/*.conf")).read_text()
    private = {f for f in cli.state.rglob("*") if f.is_file() and b"PRIVATE KEY" in f.read_bytes()}
    assert private == keys

    live = cli.run("jobs", "logs", 1, "--no-follow", "--timestamps").stdout
    assert re.search(r"(?m)^[-\d]{10} [:\d]{8} own$", live)
    let_go(node)
    cli.run("jobs", "wait", 1)
    eventually(lambda: jobs.row() and (cli.state / "logs/jobs/1.log").exists())
    assert cli.run("jobs", "logs", 1, "--timestamps").stdout.startswith(live)
    assert "is over" in cli.run("jobs", "ssh", 1, check=False).stderr
