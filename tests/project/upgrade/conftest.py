import subprocess
import sys
from functools import partial

import pytest

from tests.fakes import cache
from tests.fakes.command import Cli
from tests.support.history import FIRST, RELEASES

pytest.register_assert_rewrite("tests.project.upgrade.comparing")

WAIT = "until [ -e /tmp/go ]; do sleep .1; done"
_FORGET_TODAYS = """
import sys
for name in [name for name in sys.modules if name.partition(".")[0] == "sky_ext"]:
    del sys.modules[name]
"""


class ReleasedCli(Cli):
    """A released `sky-ext`, on the same laptop as today's."""

    def __init__(self, cli, site):
        vars(self).update(vars(cli), site=site)

    def start(self, *arguments, env=None, **options):
        env = {"PYTHONPATH": self.site, **(env or {})}
        return super().start(*arguments, env=env, prelude=_FORGET_TODAYS, **options)


def each_of(releases):
    """Run a test with each of these as its `release`."""
    return pytest.mark.parametrize("release", releases, ids=str)


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    """By release, the folder that it is installed in. Its dependencies are this environment's."""

    def install(release, site):
        source = tmp_path_factory.mktemp("source")
        release.unpack(source)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", "--target", site, source], check=True)

    return {
        release: cache.once(cache.FOLDER / "installed" / release.commit, partial(install, release))
        for release in RELEASES
    }


@pytest.fixture
def released(release, sites, cli, monkeypatch):
    if release is FIRST:
        # It cannot start on a VM whose /etc/profile.d has a file that only bash can read.
        monkeypatch.setattr("tests.fakes.images.VM_IMAGES", {})
        # Its start command is longer than the fake RunPod now takes.
        monkeypatch.setattr("tests.fakes.runpod.bodies.LONGEST_COMMAND", 8000)
    return ReleasedCli(cli, sites[release])
