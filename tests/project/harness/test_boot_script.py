"""templates/boot.sh, on real machines, with a real ssh client."""

import shutil
import subprocess

import pytest

from sky_ext.provision import boot
from sky_ext.provision.instances import NodeSetup
from tests.fakes import images, prepare
from tests.fakes.machine import Disk
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow

READY = "sky-ext: ready"
HALT = "import os, sys; print('halt', *sys.argv[1:], os.environ.get('NODE_KEY'))"
NODE_KEY = "it's \\n $ecret"
GUARDED = NodeSetup(hidden_variables=("NODE_KEY",), halt_script=HALT)


class Bench:
    def __init__(self, machines, folder):
        self.machines = machines
        self.key = folder / "key"
        self._openssh("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.key)

    def script(self, setup=GUARDED, guard=3600, container=True):
        return boot.build(setup, self.key.with_suffix(".pub").read_text().strip(), guard, container)

    def container(self, script=None, shell="/bin/sh", **arguments):
        arguments["env"] = {"NODE_KEY": NODE_KEY, **arguments.get("env", {})}
        machine = self.machines(
            command=[shell, "-c", (script or self.script()).command], **arguments
        )
        machine.start()
        return machine

    def ssh(self, machine, command, user="root"):
        known = self.key.with_name("known_hosts")
        options = ["BatchMode=yes", "StrictHostKeyChecking=accept-new", "IdentitiesOnly=yes"]
        options = [f"-o{option}" for option in (*options, f"UserKnownHostsFile={known}")]
        login = f"{user}@{machine.address}"
        return self._openssh("ssh", "-Fnone", "-i", self.key, *options, login, command)

    def _openssh(self, program, *arguments):
        command = [shutil.which(program, path=prepare.path()), *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def bench(machines, tmp_path):
    return Bench(machines, tmp_path)


def shows(machine, text, times=1):
    eventually(lambda: machine.console().count(text) >= times, 150, machine.console)


def test_a_bare_debian_gets_sshd_and_python(bench):
    machine = bench.container(image=images.BARE)
    shows(machine, READY)
    assert "installing python3 openssh-server" in machine.console()
    assert bench.ssh(machine, "~/.sky_ext/memory/python -c 'print(6 * 7)'") == "42\n"


@pytest.mark.parametrize(("manager", "verb"), [("dnf", "install -qy"), ("apk", "add -q")])
def test_dnf_and_apk_are_asked_for_only_what_is_missing(bench, manager, verb):
    whole = prepare.ROOTS / "standard"
    stand_in = f"#!/bin/sh\necho \"$*\" >/asked\ncp '{whole}/usr/sbin/sshd' /usr/sbin\n"
    files = {"/usr/bin/apt-get": None, "/usr/sbin/sshd": None, f"/usr/bin/{manager}": stand_in}
    machine = bench.container(files=files, shared=[whole])
    shows(machine, READY)
    assert bench.ssh(machine, "cat /asked") == f"{verb} openssh-server\n"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"image": images.NO_PACKAGES}, "lacks python3 openssh-server, and has no apt, dnf or apk"),
        (
            {"image": images.BARE, "files": {"/usr/bin/apt-get": "echo E: no mirror; exit 100"}},
            "installing failed: E: no mirror",
        ),
        ({"files": {"/usr/bin/python3": "#!/bin/sh\nexit 1"}}, "python3 is older than 3.8"),
    ],
)
def test_an_image_that_cannot_serve_says_why_and_does_not_exit(bench, arguments, reason):
    machine = bench.container(**arguments)
    shows(machine, boot.FAILED_MARK)
    assert reason in machine.console().partition(boot.FAILED_MARK)[2]
    assert machine.running


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_it_saves_the_images_environment_and_not_the_clouds_credential(bench, shell):
    clashing = {"PORT": "8080", "KEY": "k", "S": "s"}
    machine = bench.container(shell=shell, image=images.WITH_ENV, env=clashing)
    shows(machine, READY)
    in_plain_sh = "env -i sh -c '. /root/.sky_ext/memory/env; env'"
    seen = dict(line.split("=", 1) for line in bench.ssh(machine, in_plain_sh).splitlines())
    assert seen.items() >= (images.ENV | clashing).items()
    assert "NODE_KEY" not in seen
    assert bench.ssh(machine, "sh ~/.sky_ext/memory/halt down x") == f"halt down x {NODE_KEY}\n"


def test_where_no_agent_will_run_it_hands_the_images_environment_to_logins_itself(bench):
    key = bench.key.with_suffix(".pub").read_text().strip()
    script = boot.build(NodeSetup(), key, 0, container=True, agent=False)
    machine = bench.container(script, image=images.WITH_ENV)
    shows(machine, READY)
    assert bench.ssh(machine, "image-tool; bash -lc image-tool") == "image tool\n" * 2


def test_the_workdir_cache_and_host_key_outlive_a_wiped_disk(bench):
    volume = Disk(10)
    script = bench.script(NodeSetup(storage="/workspace"))
    machine = bench.container(script, mounts={"/workspace": volume})
    shows(machine, READY)
    bench.ssh(machine, "touch ~/sky_workdir/a ~/.cache/b ~/c ~/.sky_ext/memory/secret")

    machine.restart(wipe=True)

    shows(machine, READY, times=2)
    listing = "for f in sky_workdir/a .cache/b c .sky_ext/memory/secret; do ls $f; done; true"
    assert bench.ssh(machine, listing).split() == ["sky_workdir/a", ".cache/b"]


def test_a_volume_mounted_inside_the_cache_keeps_its_files(bench):
    models = Disk(10)
    (models.path / "weights").touch()
    mounts = {"/workspace": Disk(10), "/root/.cache/models": models}
    machine = bench.container(bench.script(NodeSetup(storage="/workspace")), mounts=mounts)
    shows(machine, READY)
    assert (models.path / "weights").exists()


def test_nodes_that_share_a_volume_keep_apart(bench):
    volume = Disk(10)
    script = bench.script(NodeSetup(storage="/data", id_variable="ID"))
    for name in ("one", "two"):
        machine = bench.container(script, mounts={"/data": volume}, env={"ID": name})
        shows(machine, READY)
        assert bench.ssh(machine, f"cd sky_workdir; touch {name}; ls") == f"{name}\n"


def test_running_it_again_changes_nothing(bench):
    machine = bench.container()
    shows(machine, READY)
    state = "cat .ssh/authorized_keys .bashrc .sky_ext/host_key.pub .sky_ext/memory/sshd.pid"
    before = bench.ssh(machine, state)
    machine.spawn(bench.script().short_command)
    shows(machine, READY, times=2)
    assert bench.ssh(machine, state) == before


def test_an_unclaimed_node_asks_to_be_stopped_even_if_its_boot_failed(bench):
    machine = bench.container(bench.script(guard=1), files={"/root/.ssh": "not a folder"})
    shows(machine, f"{boot.HALTED_MARK}unclaimed\nhalt stop unclaimed {NODE_KEY}")
    assert boot.FAILED_MARK in machine.console()


def test_a_node_that_was_given_no_credential_does_not_pretend_that_it_can_halt(bench):
    machine = bench.container(env={"NODE_KEY": ""})
    shows(machine, READY)
    assert "cannot halt without NODE_KEY" in machine.console()
    assert not machine.path("/dev/.sky-ext/halt").exists()


def test_a_claimed_node_that_restarts_wakes_its_agent_and_is_left_alone(bench):
    agent = "import sys; print('agent:', sys.argv[1])"
    files = {"/root/.sky_ext/claimed": "", "/root/.sky_ext/agent/main.py": agent}
    # The guard's clock runs out at once, and says so.
    files["/usr/local/bin/sleep"] = '#!/bin/sh\n[ $1 = 7 ] && echo time is up || /bin/sleep "$@"'
    machine = bench.container(bench.script(guard=7), files=files)
    shows(machine, READY)
    shows(machine, "time is up")
    assert "agent: wake" in machine.console()
    assert boot.HALTED_MARK not in machine.console()


def test_a_vm_runs_it_at_every_boot_for_its_login_user(bench, machines):
    setup = NodeSetup(user="ann", start_sshd=False, halt_script=HALT)
    machine = machines(user_data=bench.script(setup, container=False).cloud_init)
    for _ in range(2):
        machine.restart()
        eventually(machine.path("/run/sky-ext/ready").exists, explain=machine.console)
        halted = bench.ssh(machine, "touch sky_workdir/a; sh .sky_ext/memory/halt stop x", "ann")
        assert halted == "halt stop x None\n"


def test_keys_that_the_host_rewrites_later_are_mended(bench):
    hurried = {"/usr/local/bin/sleep": '#!/bin/sh\n[ $1 = 20 ] && set 0.1\nexec /bin/sleep "$@"'}
    machine = bench.container(files=hurried)
    shows(machine, READY)

    machine.run("cd ~/.ssh; echo theirs >new; chown nobody new .; chmod 777 new .; mv new auth*")

    owners = "stat -c %U%a ~/.ssh ~/.ssh/auth*"
    eventually(lambda: machine.run(owners).split() == ["root700", "root600"])
    assert bench.ssh(machine, "head -n 1 .ssh/authorized_keys") == "theirs\n"


def test_an_image_without_gzip_says_so_and_does_not_exit(bench, machines):
    command = ["/bin/sh", "-c", bench.script().short_command]
    machine = machines(command=command, files={"/usr/bin/gzip": None})
    machine.start()
    shows(machine, f"{boot.FAILED_MARK}the image lacks gzip")
    assert machine.running
