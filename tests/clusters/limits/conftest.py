import pytest


@pytest.fixture
def guarded(cli, task_file):
    """Launches `work`, detached, so that no client is there when a limit is reached."""

    def launch(cloud, *flags, num_nodes=1, run="true", resources=(), check=True):
        cloud.boot_delay = 0
        shape = cloud.one_node if num_nodes == 1 else cloud.two_nodes
        task = task_file(num_nodes=num_nodes, resources=shape | dict(resources), run=run)
        return cli.run("launch", task, "-c", "work", "-y", "-d", *flags, check=check)

    cli.configure(plan_timeout=120)
    return launch
