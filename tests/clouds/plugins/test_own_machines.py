"""The example plugin, on machines with a real sshd."""

import contextlib
import subprocess

import pytest
import yaml

from sky_ext import testing
from sky_ext.provision.offers import OfferRequest
from tests.clouds.plugins import traces
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow

KEYS = "/home/ada/.ssh/authorized_keys"


@pytest.fixture(autouse=True)
def plugin(install):
    install("ssh", "sky_ext_ssh")


def launch(cli, command="true", *flags, name="lab", **options):
    return cli.run("launch", "-y", "-c", name, "--infra", "ssh", *flags, command, **options)


def test_two_nodes_run_a_task_and_down_leaves_the_machines_as_found(cli, own_machines):
    pair = own_machines(2)
    pair[0].run(f"truncate -s -1 {KEYS}")  # as saved by an editor that adds no last newline
    pair[0].run("su ada -c 'mkdir ~/sky_workdir; echo mine >~/sky_workdir/notes'")
    pair[1].spawn("exec su ada -c 'exec sleep 4321'")
    eventually(lambda: "sleep 4321 " in traces.of(pair[1]))
    before = [traces.of(machine) for machine in pair]
    assert "ssh: ready" in cli.run("check", "ssh").stdout

    result = launch(
        cli,
        'echo "rank $SKYPILOT_NODE_RANK on $(hostname) of" $SKYPILOT_NODE_IPS; '
        "mkdir -p ~/.cache/x; touch ~/.cache/x/y; chmod 500 ~/.cache/x",
        *("--num-nodes", "2"),
    )
    cli.run("exec", "lab", "-d", "--num-nodes", "2", "env -i sleep 999")
    cli.run("ssh", "lab", "setsid sleep 998 >/dev/null 2>&1 </dev/null &")
    eventually(lambda: all("sleep 999 " in traces.of(machine) for machine in pair))

    for rank, machine in enumerate(pair):
        name = machine.run("hostname").strip()
        assert f"rank {rank} on {name} of {pair[0].address} {pair[1].address}" in result.stdout
    assert cli.status(refresh=True)["lab"]["status"] == "UP"
    refused = launch(cli, name="second", check=False)
    assert refused.exit_code == 1 and "in use by sx-lab-" in refused.stderr

    cli.run("down", "-y", "lab")

    for machine, found in zip(pair, before, strict=True):
        traces.assert_as_found(machine, found)


def test_a_reboot_reads_as_a_stop_and_keys_added_meanwhile_outlast_down(cli, own_machines):
    (machine,) = own_machines(1)
    own_keys = machine.run(f"cat {KEYS}")
    launch(cli, "echo kept >result")
    machine.run(f"echo 'ssh-ed25519 AAAA colleague' >>{KEYS}")

    machine.stop()
    assert "Cannot reach" in cli.run("status", "--refresh", check=False).output
    machine.start()
    eventually(lambda: cli.status(refresh=True)["lab"]["status"] == "STOPPED")
    cli.run("start", "-y", "lab")
    assert "kept" in cli.run("exec", "lab", "cat result").stdout
    copy = ["scp", "-F", next(cli.state.glob("ssh/*.conf")), "lab:sky_workdir/result", cli.cwd]
    subprocess.run(copy, env=cli.environment(), check=True)
    assert (cli.cwd / "result").read_text() == "kept\n"

    cli.run("down", "-y", "lab")
    assert machine.run(f"cat {KEYS}") == f"{own_keys}ssh-ed25519 AAAA colleague\n"


def test_autodown_cleans_up_with_no_help_from_the_laptop(cli, own_machines):
    (machine,) = own_machines(1)
    before = traces.of(machine)

    launch(cli, "true", "-i", "1s", "--down")

    eventually(lambda: traces.of(machine) == before)
    assert cli.status(refresh=True) == {}


def test_a_missing_program_is_never_installed_on_the_users_machine(cli, own_machines):
    (machine,) = own_machines(1)
    machine.run("rm /usr/bin/git /bin/git -f")

    result = launch(cli, "git --version", check=False)

    assert result.exit_code != 0
    assert "installing git" not in result.output


def test_a_machine_that_is_off_is_passed_over_and_named(cli, own_machines):
    off, on = own_machines(2)
    off.stop()

    assert f"Cannot reach ada@{off.address}" in cli.run("check", "ssh").stdout
    assert on.run("hostname").strip() in launch(cli, "hostname").stdout


def test_one_machine_under_two_names_is_refused_and_left_clean(cli, own_machines):
    (machine,) = own_machines(1)
    before = traces.of(machine)
    cli.configure(ssh={"hosts": [f"ada@{machine.address}", f"ada@{machine.address}:22"]})

    result = launch(cli, "true", "--num-nodes", "2", check=False)

    assert result.exit_code == 1 and "same home folder" in result.stderr
    traces.assert_as_found(machine, before)


@pytest.mark.parametrize(
    ("hosts", "words"),
    [
        ([], "not set up"),
        (["-oProxyCommand=x"], "USER@HOST:PORT"),
        (["ssh ada@box"], "USER@HOST:PORT"),
        (["box", "box"], "twice"),
    ],
)
def test_check_explains_a_bad_list_of_hosts(cli, hosts, words):
    cli.configure(ssh={"hosts": hosts})

    assert words in cli.run("check", "ssh", check=False).stdout


def test_the_example_keeps_the_contract(cli, cloud_env, own_machines):

    pair = own_machines(2)

    @contextlib.contextmanager
    def outage():
        for machine in pair:
            machine.run("mv /usr/bin/python3 /usr/bin/away")
        yield
        for machine in pair:
            machine.run("mv /usr/bin/away /usr/bin/python3")

    settings = yaml.safe_load((cli.state / "config.yaml").read_text())["ssh"]
    testing.check_package("ssh")
    testing.check_lifecycle("ssh", OfferRequest(num_nodes=2), settings, outage=outage, timeout=60)
