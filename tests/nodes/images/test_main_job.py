"""The job that users run first, on each cloud's default image, with a real pip."""

import pytest
import yaml

from tests.fakes import cloud as fakes


@pytest.mark.parametrize("name", fakes.names())
def test_launch_with_a_pip_setup_then_refresh_and_down(cli, start_fake, name):
    cloud = start_fake(name)
    cli.configure(plan_timeout=120)
    (cli.cwd / "train.py").write_text("import cowsay\ncowsay.cow('trained')\n")
    task = {"name": "mycluster", "resources": cloud.one_node, "workdir": "."}
    task |= {"setup": "pip install cowsay", "run": "python3 train.py"}
    (cli.cwd / "cluster.yaml").write_text(yaml.safe_dump(task))

    assert "| trained |" in cli.run("launch", "cluster.yaml", "-y").stdout
    assert cli.status(refresh=True)["mycluster"]["status"] == "UP"
    cli.run("down", "mycluster", "-y")

    assert (cloud.holdings(), cli.status()) == ([], {})
