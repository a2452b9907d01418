"""Every key that a release printed with `-o json` is still there, with its type."""

import pytest

from tests.project.upgrade.comparing import opened_whole, shapes
from tests.project.upgrade.conftest import each_of
from tests.services import driver
from tests.support.history import RELEASES, WITH_CONTROLLER

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

POD = "--infra runpod --gpus L4"
OF_CLUSTERS = (
    "status",
    "status --refresh",
    "queue dev",
    "cost-report",
    "check",
    "gpus",
    "gpus L4",
    "volumes ls",
    f"launch --dryrun {POD} -i 10 --max-cost 5 true",
    "launch --dryrun -c dev true",
)
OF_THE_CONTROLLER = (
    "cost-report --by job",
    f"launch --dryrun {POD} --race 2 true",
    "jobs queue",
    f"jobs launch --dryrun {POD} --sweep A=1,2 true",
    "jobs launch --dryrun --pool crew true",
    f"jobs pool apply --dryrun -p other --workers 1 {POD} pool.yaml",
    "jobs pool status",
    "serve status",
    "controller status",
    "jobs launch -y -d --infra local true",
)


@each_of(RELEASES)
def test_no_key_is_gone_or_has_another_type(cli, release, released, pods, task_file):
    limited = {"ports": [8080], "labels": {"team": "a"}, "autostop": 60, "max_cost": 20}
    task = task_file(resources=pods.one_node | limited, envs={"A": "1"}, setup="true", run="true")
    released.run("volumes", "create", "-y", "data", "--infra", "runpod/EU-RO-1", "--size", 10)
    released.run("launch", "-y", "-c", "dev", task)
    listings = OF_CLUSTERS
    if release in WITH_CONTROLLER:
        listings += OF_THE_CONTROLLER
        (cli.cwd / "pool.yaml").write_text("{pool: {workers: 1}, setup: 'true'}")
        released.run("jobs", "pool", "apply", "-y", "-p", "crew", "--infra", "local", "pool.yaml")
        sweep = ("--sweep", "A=1,2", "--results", "out=runs")
        released.run("jobs", "launch", "-y", "--pool", "crew", *sweep, "echo $A >out")
        driver.install_caddy(cli)
        driver.Service(released).up()
        assert "volumes" in opened_whole(cli)

    old = shapes(released, listings)

    assert sorted(old - shapes(cli, listings)) == []
