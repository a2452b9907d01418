import pytest


@pytest.fixture
def launch(cli, task_file):
    """Launches `work` on a fake, with these task keys."""
    cli.configure(plan_timeout=120)

    def run(cloud, *flags, num_nodes=1, resources=None, check=True, **keys):
        cloud.boot_delay = 0
        shape = cloud.one_node if num_nodes == 1 else cloud.two_nodes
        task = task_file(num_nodes=num_nodes, resources=shape | (resources or {}), **keys)
        return cli.run("launch", task, "-c", "work", "-y", *flags, check=check, timeout=600)

    return run


@pytest.fixture
def job(cli):
    """The output of a script, which stops at its first error."""
    return lambda script: cli.run("exec", "work", f"set -e\n{script}", timeout=600).stdout


@pytest.fixture
def ssh(cli):
    return lambda command, node="work": cli.run("ssh", node, command).stdout
