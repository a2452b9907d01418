"""A task's Docker image on a VM cloud, with a real container runtime."""

import pytest

from tests.fakes import images


@pytest.fixture
def launch(cli, task_file):
    def run(cloud, image, script, *flags, num_nodes=1, check=True):
        cloud.boot_delay = 0
        shape = cloud.one_node if num_nodes == 1 else cloud.two_nodes
        resources = shape | {"image_id": f"docker:{image}"}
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
