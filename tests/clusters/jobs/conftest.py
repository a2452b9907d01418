import pytest


@pytest.fixture
def on_pod(cli, runpod, task_file):
    """Launches `work` on the fake RunPod, with these task keys."""
    runpod.boot_delay = 0

    def launch(*flags, num_nodes=1, resources=(), check=True, **keys):
        shape = runpod.one_node if num_nodes == 1 else runpod.two_nodes
        task = task_file(num_nodes=num_nodes, resources=shape | dict(resources), **keys)
        return cli.run("launch", task, "-c", "work", "-y", *flags, check=check)

    return launch


@pytest.fixture
def on_local(cli, task_file):
    """Launches `work` on this machine, with these task keys."""

    def launch(*flags, resources=(), check=True, **keys):
        task = task_file(resources={"infra": "local", **dict(resources)}, **keys)
        return cli.run("launch", task, "-c", "work", "-y", *flags, check=check)

    return launch


@pytest.fixture
def statuses(cli):
    return lambda: [job["status"] for job in cli.run("queue", "work", "-o", "json").json]
