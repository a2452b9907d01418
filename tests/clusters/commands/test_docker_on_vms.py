"""A task's Docker image on a VM cloud, with a real container runtime."""

import pytest

from tests.fakes import images
from tests.fakes.gpu import Gpus
from tests.fakes.waiting import eventually


@pytest.fixture
def launch(cli, task_file):
    def run(cloud, image, script, *flags, num_nodes=1, check=True, **resources):
        cloud.boot_delay = 0
        shape = cloud.one_node if num_nodes == 1 else cloud.two_nodes
        resources = shape | {"image_id": f"docker:{image}", **resources}
        task = task_file(num_nodes=num_nodes, resources=resources, run=script)
        return cli.run("launch", task, "-c", "work", "-y", *flags, check=check)

    cli.configure(plan_timeout=120)
    return run


@pytest.mark.parametrize("name", ["azure", "nebius"])
def test_every_rank_runs_in_the_image_and_a_stop_keeps_its_files(cli, start_fake, launch, name):
    cloud = start_fake(name)
    script = "echo $(image-tool) $(id -un) $(nvidia-smi -L | head -c 5) | tee kept"

    result = launch(cloud, images.WITH_ENV, script, num_nodes=2)

    assert result.stdout.count("image tool root GPU 0") == 2
    assert cli.run("ssh", "work-worker1", "image-tool").stdout == "image tool\n"
    cli.run("stop", "-y", "work")
    cli.run("start", "-y", "work")
    assert cli.run("exec", "work", "--num-nodes", 2, "cat kept").stdout.count("image tool") == 2
    cli.run("down", "-y", "work")
    assert cloud.holdings() == []


def test_a_private_image_needs_its_login_which_stays_nowhere(azure, launch):
    refused = launch(azure, images.PRIVATE, "true", check=False)
    assert "SKYPILOT_DOCKER_USERNAME" in refused.stderr
    assert azure.holdings() == []
    assert len([call for call in azure.calls if call.kind == "create"]) == 1

    user, password = images.LOGIN
    login = {"USERNAME": user, "PASSWORD": password, "SERVER": "docker.io"}
    flags = [f"--secret=SKYPILOT_DOCKER_{key}={value}" for key, value in login.items()]
    assert launch(azure, images.PRIVATE, "cat /etc/private-image", *flags).stdout == "private\n"

    assert azure.nodes[0].machine.run("grep -rls '\"auths\"' /run /root /home", False) == ""
    assert not any(b"s3cret" in call.request.body for call in azure.calls)


def test_an_image_that_cannot_boot_fails_early_and_says_why(azure, launch):
    result = launch(azure, images.NO_PACKAGES, "true", check=False)

    assert "the image lacks python3" in result.stderr
    assert azure.holdings() == []


def equip(cloud, *file_sets):
    """Gives each new VM the next set of files, while there is one."""
    new_machine, left = cloud.new_machine, list(file_sets)

    def equipped(*arguments, **keys):
        machine = new_machine(*arguments, **keys)
        machine.files |= left.pop(0) if left else {}
        return machine

    cloud.new_machine = equipped


def test_the_container_gets_each_gpu_device_and_the_vms_nccl_files(cli, azure, launch):
    # As on a real VM, the device files are missing after a boot until the driver is used.
    modprobe = "#!/bin/sh\nfor name in 0 ctl -uvm; do mknod /dev/nvidia$name c 1 3; done\n"
    nccl = {"/etc/nccl.conf": "NCCL_TOPO_FILE=x\n", "/opt/microsoft/ndv5/topo.xml": "<system/>\n"}
    equip(azure, {"/usr/bin/nvidia-modprobe": modprobe, **nccl})
    script = "echo /dev/nvidia*; cat /etc/nccl.conf /opt/microsoft/*/topo.xml"
    expected = "/dev/nvidia-uvm /dev/nvidia0 /dev/nvidiactl\nNCCL_TOPO_FILE=x\n<system/>\n"

    assert launch(azure, images.WITH_ENV, f"LC_ALL=C; {script}").stdout == expected

    cli.run("stop", "-y", "work")
    cli.run("start", "-y", "work")
    assert cli.run("exec", "work", f"LC_ALL=C; {script}").stdout == expected


def test_an_amd_container_waits_for_its_driver_at_every_boot(cli, azure, launch, monkeypatch):
    rocm = Gpus("AMD Instinct MI300X", 8, 196592).programs()
    monkeypatch.setitem(images.IMAGES, "fakes/rocm:1", images.Image(files=rocm))
    azure.amd_driver_delay = 4
    azure.load_driver = lambda node: node.machine.run("mknod /dev/kfd c 1 3")
    amd = {"infra": "azure/westus3", "accelerators": "MI300X:8"}

    launched = launch(azure, "fakes/rocm:1", "ls /dev/kfd", **amd)

    assert launched.stdout == "/dev/kfd\n"
    vm = azure.nodes[0]
    azure.amd_driver_delay = None
    azure.restart_node(vm)
    eventually(lambda: vm.machine.boots == 2 and vm.machine.path("/run/sky-ext/ready").exists())
    azure.load_driver(vm)
    eventually(lambda: cli.run("exec", "work", "ls /dev/kfd", check=False).stdout == "/dev/kfd\n")


BROKEN_MIRROR = "#!/bin/sh\n[ $1 = update ] || { echo 'E: 404  Not Found'; exit 100; }\n"
BROKEN_GPU = """#!/bin/sh
[ $1 = start ] && { echo 'nvidia-container-cli: device error: 0: unknown device'; exit 1; }
exec /usr/libexec/docker "$@"
"""


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            {"/usr/bin/docker": None, "/usr/bin/podman": None, "/usr/bin/apt-get": BROKEN_MIRROR},
            "Installing Docker on head failed: E: 404",
        ),
        ({"/usr/local/bin/docker": BROKEN_GPU}, "Starting the container on head failed"),
    ],
)
def test_a_fault_of_one_host_leads_to_the_next(azure, launch, files, said):
    equip(azure, files)

    launched = launch(azure, images.WITH_ENV, "image-tool", accelerators=None)

    assert said in launched.stderr
    assert (launched.stdout, len(azure.nodes)) == ("image tool\n", 1)
