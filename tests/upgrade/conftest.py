import subprocess
import sys

import pytest

from tests.history import unpack_release


@pytest.fixture(scope="session")
def released_site(tmp_path_factory):
    """The released commit, installed into a folder. Its dependencies are this environment's."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    unpack_release(source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", "--target", site, source], check=True)
    return site


@pytest.fixture
def released(released_site, cli, monkeypatch):
    """Runs the released `sky-ext` in the same home as today's."""
    # The release cannot start on a VM whose /etc/profile.d has a file that only bash can read.
    monkeypatch.setattr("tests.fakes.images.VM_IMAGES", {})
    # Its start command is longer than the fake RunPod now takes.
    monkeypatch.setattr("tests.fakes.runpod.bodies.LONGEST_COMMAND", 8000)
    started = []

    def start(*arguments):
        process = subprocess.Popen(
            [sys.executable, "-m", "sky_ext", *arguments],
            env=cli.environment() | {"PYTHONPATH": str(released_site)},
            cwd=cli.cwd,
            stdin=subprocess.DEVNULL,
        )
        started.append(process)
        return process

    def run(*arguments):
        assert start(*arguments).wait(120) == 0

    run.start = start
    yield run
    for process in started:
        process.kill()
        process.wait()
