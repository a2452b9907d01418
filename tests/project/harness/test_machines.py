"""The fake clouds' machines are what the other tests take them to be."""

import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes import images
from tests.fakes.machine import Disk, Gpus
from tests.fakes.waiting import eventually

PROJECT = Path(__file__).parents[3]
SERVER = ["python3", "-m", "http.server", "80"]


@pytest.fixture
def started(machines):
    def start(**arguments):
        machine = machines(**arguments)
        machine.start()
        return machine

    return start


def answers(address):
    try:
        with socket.create_connection(address, timeout=30) as connection:
            connection.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
            return connection.recv(4) == b"HTTP"
    except ConnectionError:
        return False


def test_neither_tests_nor_machines_have_a_way_out(started):
    routes = Path("/proc/thread-self/net/route").read_text().splitlines()[1:]
    assert [route.split()[0] for route in routes] == ["hub"]
    machine = started()
    assert machine.run("ls -A /home /tmp /mnt").split() == ["/home:", "/mnt:", "/tmp:"]
    assert not machine.path(PROJECT).exists()


def test_a_stop_keeps_or_wipes_the_disk_and_always_keeps_a_volume(started):
    volume = Disk(500)
    machine = started(disk_gb=50, mounts={"/workspace": volume})
    machine.run("touch /root/a /workspace/b")
    assert machine.run("df -BG --output=size / /workspace").split()[1:] == ["50G", "500G"]

    machine.restart()
    assert machine.path("/root/a").exists()
    machine.restart(wipe=True)
    assert not machine.path("/root/a").exists()
    assert machine.path("/workspace/b").exists()
    volume.destroy()


def test_a_public_address_has_only_the_published_ports(started):
    machine = started(command=SERVER)
    published = machine.publish(80)
    eventually(lambda: answers(published))
    assert not answers((machine.public_address, 80))
    machine.unpublish()
    assert not answers(published)


def test_clusters_may_use_the_same_private_addresses_without_meeting(started):
    for lan in ("one", "two"):
        started(command=SERVER, lans={"ens1": (lan, "10.65.0.2/24")}, files={"/lan": lan})
    for lan in ("one", "two"):
        worker = started(lans={"ens1": (lan, "10.65.0.3/24")})
        assert eventually(lambda w=worker: w.run("curl -s 10.65.0.2/lan", check=False)) == lan


def test_a_container_runs_its_command_with_the_clouds_variables_and_may_exit(started):
    exits = []
    command = ["sh", "-c", 'echo "$$ $POD $(hostname)"']
    machine = started(
        command=command, env={"POD": "p"}, hostname="h", on_exit=lambda: exits.append(1)
    )
    eventually(lambda: exits)
    assert (machine.console(), machine.running) == ("1 p h\n", False)


def test_only_a_vm_has_fuse_and_a_user_who_can_power_it_off(started):
    assert not started().path("/dev/fuse").exists()
    vm = started(user_data="#cloud-config\nruncmd: [touch /ran]", users={"ann": []})
    eventually(lambda: "Cloud-init finished" in vm.console())
    vm.run("test -e /ran -a -c /dev/fuse")
    vm.run("su ann -c 'sudo -n poweroff'", check=False)
    eventually(lambda: not vm.running)


def test_a_vm_runs_images_with_its_gpus_and_starts_them_again_after_a_reboot(started):
    vm = started(vm=True, gpus=Gpus())
    script = "image-tool; nvidia-smi -L; sleep 999"
    vm.run(f"docker run -d --name c --restart always --gpus all {images.WITH_ENV} sh -c '{script}'")
    eventually(lambda: "image tool\nGPU 0: NVIDIA L4" in vm.run("docker logs c"))
    vm.restart()
    eventually(lambda: vm.run("docker logs c").count("NVIDIA L4") == 2)


def test_a_vm_pulls_a_private_image_only_after_a_login(started):
    vm = started(vm=True)
    assert "denied" in vm.run(f"docker pull {images.PRIVATE} 2>&1", check=False)
    user, password = map(shlex.quote, images.LOGIN)
    vm.run(f"echo {password} | docker login -u {user} --password-stdin docker.io")
    assert vm.run(f"docker run {images.PRIVATE} cat /etc/private-image") == "private\n"


def test_nvidia_smi_answers_as_the_real_one_does(started):
    machine = started(gpus=Gpus("NVIDIA H100 80GB HBM3", 2, 81559))
    query = "nvidia-smi --query-gpu=name,memory.total --format=csv"
    assert machine.run(query).splitlines() == [
        "name, memory.total [MiB]",
        *["NVIDIA H100 80GB HBM3, 81559 MiB"] * 2,
    ]
    assert machine.run(f"{query},noheader,nounits") == "NVIDIA H100 80GB HBM3, 81559\n" * 2
    assert "CUDA Version: 12.8" in machine.run("nvidia-smi")


def test_a_command_under_the_fakes_has_credentials_and_leaves_no_process():
    script = "setsid sleep 999 >/dev/null 2>&1 & echo $! $SKY_EXT_HOME $RUNPOD_API_KEY; exit 3"
    command = [sys.executable, "-m", "tests.fakes", "sh", "-c", script]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert done.returncode == 3, done.stderr
    pid, home, _key = done.stdout.split()
    assert not Path(f"/proc/{pid}").exists()
    assert not Path(home).exists()


KILLED_TEST = """
import os
from tests.fakes import command, machine, network
with network.inside():
    node = machine.Machine()
    node.start()
    print(node._pid, command.fork_server()._process.pid, node._disk.path, flush=True)
    os.kill(os.getpid(), 9)
"""


def test_a_killed_test_process_leaves_nothing_behind():
    done = subprocess.run([sys.executable, "-c", KILLED_TEST], cwd=PROJECT, capture_output=True)
    *pids, disk = done.stdout.decode().split()

    def is_alive(pid):
        return Path(f"/proc/{pid}/cwd").exists()

    assert len(pids) == 2
    eventually(lambda: not any(map(is_alive, pids)))
    assert not Path(disk).exists()
