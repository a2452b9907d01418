"""The user's side of a test: a scratch home, with credentials for some fakes and no others."""

import os
import shutil
import sys

import yaml

from tests.fakes import network, prepare
from tests.fakes.cloud import names

NOWHERE = "https://127.0.0.1:1"


class Laptop:
    def __init__(self, clouds):
        self.clouds = clouds
        self.env = {}
        self.folder = network.scratch("laptop")
        self.home = self.folder / "home"
        self.state = self.home / ".sky-ext"
        self.cwd = self.home / "project"
        self.cwd.mkdir(parents=True)
        self._config = {}

    def configure(self, **settings):
        """Add to config.yaml. A mapping is merged into the section of that name."""
        for key, value in settings.items():
            both = isinstance(value, dict) and isinstance(self._config.get(key), dict)
            self._config[key] = self._config[key] | value if both else value
        self.state.mkdir(mode=0o700, exist_ok=True)
        (self.state / "config.yaml").write_text(yaml.safe_dump(self._config))

    def environment(self):
        """All variables for a command. Brings the credential files up to date too."""
        variables = {
            "PATH": f"{os.path.dirname(sys.executable)}:{prepare.path()}",
            "HOME": str(self.home),
            "SKY_EXT_HOME": str(self.state),
            "USER": "root",
            "LANG": "C.UTF-8",
        }
        # Some calls need no credentials, so a cloud with no fake must still lead nowhere real.
        variables |= {f"SKY_EXT_{name.upper()}_URL": NOWHERE for name in names()}
        for cloud in self.clouds:
            cloud.write_home(self.home)
            variables |= cloud.client_env()
            section = self._config.get(cloud.name, {})
            lost = self._config and not (self.state / "config.yaml").exists()
            if cloud.settings and (lost or not cloud.settings.keys() <= section.keys()):
                self.configure(**{cloud.name: cloud.settings | section})
        return variables | self.env

    def close(self):
        shutil.rmtree(self.folder)
