"""The example plugin as a user gets it: built, and installed into a clean environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clouds.plugins import traces

ROOT = Path(__file__).parents[3]
UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Of module scope, so that it installs before the test enters the private network."""
    folder = tmp_path_factory.mktemp("clean")
    # From a copy, since a build writes beside its sources.
    unwanted = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=unwanted)
    subprocess.run([UV, "venv", "-q", "-p", sys.executable, folder / "env"], check=True)
    install = [UV, "pip", "install", "-q", "-p", folder / "env/bin/python"]
    subprocess.run([*install, source, source / "examples/ssh-plugin"], check=True)
    shutil.rmtree(source)
    return folder / "env/bin"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_once_installed_it_shows_in_check_and_runs_two_nodes(programs, cli, own_machines):
    pair = own_machines(2)
    before = [traces.of(machine) for machine in pair]

    def sky(*arguments):
        command = [programs / "sky-ext", *arguments]
        done = subprocess.run(
            command, env=cli.environment(), cwd=cli.cwd, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "ssh: ready" in sky("check", "ssh")
    (cli.cwd / "greeting").write_text("hello")
    task = 'echo "$(cat greeting) from rank $SKYPILOT_NODE_RANK on $(hostname)"'
    flags = ("--infra", "ssh", "--num-nodes", "2", "--workdir", ".")

    output = sky("launch", "-y", "-c", "lab", *flags, task)

    for rank, machine in enumerate(pair):
        assert f"hello from rank {rank} on {machine.run('hostname').strip()}" in output
    assert " UP " in sky("status", "--refresh")
    sky("down", "-y", "lab")
    for machine, found in zip(pair, before, strict=True):
        traces.assert_as_found(machine, found)
