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
def released(released_site, cli):
    """Runs the released `sky-ext` in the same home as today's."""

    def start(*arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "sky_ext", *arguments],
            env=cli.environment() | {"PYTHONPATH": str(released_site)},
            cwd=cli.cwd,
            stdin=subprocess.DEVNULL,
        )

    def run(*arguments):
        assert start(*arguments).wait() == 0

    run.start = start
    return run
