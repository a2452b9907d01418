"""SSH between nodes, caches, and what a VM needs. Nothing here comes from a package index."""

import pytest

from tests.fakes import images
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow

EVERY_PAIR = """
set -e
echo $SKYPILOT_NODE_RANK >mine
for ip in $SKYPILOT_NODE_IPS; do
  scp mine $ip:from$SKYPILOT_NODE_RANK
  ssh $ip "cat from$SKYPILOT_NODE_RANK; hostname; image-tool 2>/dev/null; true" | xargs echo reached
done
"""


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("name", "image"), [("runpod", None), ("azure", None), ("nebius", images.WITH_ENV)]
)
def test_every_node_reaches_every_other_with_plain_ssh_and_scp(start_fake, launch, name, image):
    cloud = start_fake(name)
    resources = {"image_id": f"docker:{image}"} if image else {}

    result = launch(cloud, num_nodes=2, resources=resources, run=EVERY_PAIR)

    hosts = [node.machine.run("hostname").strip() for node in cloud.nodes]
    inside = " image tool" if image else ""
    seen = sorted(line.partition(") ")[2] for line in result.stdout.splitlines())
    assert seen == sorted(f"reached {rank} {host}{inside}" for rank in (0, 1) for host in hosts)


def test_mounts_at_ssh_and_bashrc_lock_nobody_out(cli, runpod, launch, ssh):
    (folder := cli.cwd / "dot_ssh").mkdir()
    (folder / "authorized_keys").write_text("ssh-ed25519 AAAA theirs")
    (folder / "authorized_keys").chmod(0o666)
    (folder / "config").write_bytes(b"# caf\xe9\nHost *\n  User nobody\n")
    (cli.cwd / "rc").write_text("exec sh\nexport MOUNTED=yes\n")

    mounts = {"~/.ssh": str(folder), "~/.bashrc": str(cli.cwd / "rc")}
    launch(runpod, num_nodes=2, file_mounts=mounts)

    assert ssh("ssh worker1 'echo $MOUNTED; grep -c theirs .ssh/authorized_keys'") == "yes\n1\n"
    config = runpod.pods[0].machine.path("/root/.ssh/config").read_bytes()
    assert config.endswith((folder / "config").read_bytes())


def test_the_images_caches_outlast_a_stop_when_a_volume_is_mounted_elsewhere(
    cli, runpod, launch, job, ssh
):
    cli.run("volumes", "create", "models", "--infra", "runpod/US-KS-2", "--size", 120, "-y")
    fill = (
        'for d in "$HF_HOME" "$PIP_CACHE_DIR" "$UV_CACHE_DIR"; do mkdir -p $d; touch $d/kept; done'
    )
    launch(runpod, volumes={"/data": "models"}, run=f"{fill}; touch ~/wiped")

    runpod.restart_node(runpod.pods[0])

    look = "ls ~/wiped {$HF_HOME,$PIP_CACHE_DIR,$UV_CACHE_DIR}/kept | wc -l"
    eventually(lambda: cli.run("ssh", "work", look, check=False).stdout == "3\n")


def test_the_python_names_are_one_environment_before_anything_is_installed(runpod, launch, ssh):
    look = "for p in python python3 'sudo python3'; do $p -c 'import sys; print(sys.prefix)'; done"

    assert launch(runpod, run=look).stdout == ssh(look) == "/root/.sky_ext_python\n" * 3
    assert int(ssh("du -sk .sky_ext_python | cut -f1")) < 100


def test_a_node_with_the_first_boot_script_keeps_the_python_that_has_its_packages(
    cli, runpod, launch, job
):
    launch(runpod)
    hook = "[ ! -r /dev/.sky-ext/env ] || . /dev/.sky-ext/env"
    runpod.pods[0].machine.run(f"cd /dev/.sky-ext; rm version profile; echo '{hook}' >~/.bashrc")

    cli.run("start", "--all", "--no-setup", "-y")  # This claims the node, as after a boot.

    assert job("command -v python; grep -c ext/env ~/.bashrc || :") == "/usr/local/bin/python\n0\n"


def test_a_conda_that_cannot_be_had_is_named_and_leaves_nothing_in_the_way(cli, runpod, launch):
    broken = "echo 'mkdir $3; echo disk full; exit 1' >/tmp/it.sh"
    create = "SKY_EXT_CONDA_INSTALLER=file:///tmp/it.sh conda create -n x"

    result = launch(runpod, run=f"{create}\n{broken}\n{create}\n{create}", check=False)

    assert "conda could not be fetched from file:///tmp/it.sh" in result.stdout
    assert result.stdout.count("Installing conda failed: disk full") == 2


@pytest.mark.parametrize("name", ["runpod", "vast"])
def test_the_start_command_fits_in_four_thousand_characters(start_fake, launch, name):
    cloud = start_fake(name)

    launch(cloud)

    body = cloud.nodes[0].body
    assert 2000 < len(body.get("onstart") or " ".join(body["entrypoint"] + body["cmd"])) < 4000


def test_docker_needs_no_sudo_and_is_installed_where_the_image_has_none(azure, launch):
    script = f"docker run --rm docker.io/{images.WITH_ENV} image-tool"
    resources = {"accelerators": None, "cpus": "2+"}

    lines = launch(azure, resources=resources, run=script).stdout.splitlines()

    assert (lines[0], lines[-1]) == ("sky-ext: installing docker", "image tool")


@pytest.mark.parametrize("lock", ["/var/lib/apt/lists/lock", "/var/lib/dpkg/lock-frontend"])
def test_a_tasks_apt_waits_for_the_automatic_upgrade(cli, nebius, launch, lock):
    launch(nebius)
    machine = nebius.nodes[0].machine
    hold = f"import fcntl,os,time; fcntl.lockf(f := open('{lock}', 'a'), 2); open('/held', 'w')"
    machine.spawn(f"""python3 -c "{hold}\nwhile os.path.exists('/held'): time.sleep(0.05)" """)
    eventually(machine.path("/held").exists)

    install = "sudo apt-get update && sudo apt-get install -y docker.io"
    running = cli.start("exec", "work", install)
    waiting = "LOCK_EX" if "lists" in lock else "apt-get install"
    eventually(lambda: running.ended or waiting in machine.run("ps -wweo args"))
    machine.run("sleep 1; rm /held")

    assert "Setting up docker.io" in running.wait(check=True).stdout
