"""Builds a cluster's boot script, in the forms that clouds take it."""

from __future__ import annotations

import base64
import gzip
import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources

from sky_ext.provision.instances import NodeSetup

# What the script and the agent write to the node's console, for `read_console` to bring back.
FAILED_MARK = "sky-ext: boot failed: "
HOST_FAULT = "on this host, "  # after FAILED_MARK: another host may do better
READY_MARK = "sky-ext: ready"
HALTED_MARK = "sky-ext: halting: "


@dataclass(frozen=True)
class BootScript:
    """The script that every node of a cluster runs at each boot."""

    text: str
    user: str
    public_key: str

    @property
    def command(self) -> str:
        """Return it as a command for `/bin/sh -c` in a container. The command never exits."""
        return f'eval "$(echo {_base64(self.text.encode())}|base64 -d)"'

    @property
    def short_command(self) -> str:
        """Return `command` compressed to under 4,000 characters.

        On an image without gzip, it says so and does not exit.
        """
        packed = _base64(gzip.compress(self.text.encode(), mtime=0))
        otherwise = f"echo {FAILED_MARK}the image lacks gzip;sleep 99d"
        return f'eval "$(echo {packed}|base64 -d|gzip -d)";{otherwise}'

    @property
    def cloud_init(self) -> str:
        """Return a VM's user data, which makes the user and starts the script at each boot."""
        start = "#!/bin/sh\nsetsid sh /var/lib/sky-ext-boot.sh </dev/null >>/var/log/sky-ext.log"
        files = {
            "/var/lib/sky-ext-boot.sh": self.text,
            "/var/lib/cloud/scripts/per-boot/sky-ext.sh": f"{start} 2>&1 &\n",
        }
        user = {
            "name": self.user,
            "shell": "/bin/bash",
            "sudo": "ALL=(ALL) NOPASSWD:ALL",
            # The boot script adds it too, but a login may begin before that and outlast it.
            "groups": "docker",
            "ssh_authorized_keys": [self.public_key],
        }
        write_files = [
            {
                "path": path,
                "permissions": "0755",
                "encoding": "b64",
                "content": _base64(text.encode()),
            }
            for path, text in files.items()
        ]
        return "#cloud-config\n" + json.dumps({"users": [user], "write_files": write_files}) + "\n"


def build(
    setup: NodeSetup,
    public_key: str,
    guard_seconds: float,
    container: bool,
    ssh_port: int = 22,
    agent: bool = True,
) -> BootScript:
    """Fill the shared boot script in with a cloud's setup and a cluster's key."""
    values = {
        "KEY": public_key,
        "LOGIN": setup.user,
        "STORAGE": setup.storage or "",
        "ID_VARIABLE": setup.id_variable or "",
        "HIDDEN": " ".join(setup.hidden_variables),
        "PORT": str(ssh_port) if setup.start_sshd else "",
        "CONTAINER": "1" if container else "",
        "VM": "" if container else "1",
        "NO_AGENT": "" if agent else "1",
        "GUARD": str(round(guard_seconds)),
        "HALT": _halt_command(setup),
    }
    # These are left out when empty, since clouds limit the size.
    rare = {"NOTICE": setup.notice_script, "UPKEEP": setup.upkeep}
    given = values | {name: value for name, value in rare.items() if value}
    assignments = [f"{name}={shlex.quote(value)}" for name, value in given.items()]
    # The image's variables are saved first, since some may have the same names as ours.
    save = ['[ "$BASH" ] && set -o posix', "IMAGE_ENV=$(export -p)"]
    unset = [name for name, value in (values | rare).items() if not value]
    text = "\n".join([setup.prelude, *save, *assignments, script("boot.sh", unset)])
    return BootScript(text, setup.user, public_key)


def halt_script(package: str, **arguments: object) -> str:
    """Make `NodeSetup.halt_script` from a package's halt.py and a call of its `main`."""
    source = (resources.files(package) / "halt.py").read_text(encoding="utf-8")
    return f"{source}\nmain(**{arguments!r})"


def notice_script(package: str, **arguments: object) -> str:
    """Make `NodeSetup.notice_script` from a package's notice.py and a call of its `main`."""
    source = (resources.files(package) / "notice.py").read_text(encoding="utf-8")
    return shlex.join(["exec", "python3", "-ISc", f"{source}\nmain(**{arguments!r})"])


def halt_fallback(source: str, **variables: str) -> str:
    """Make `NodeSetup.halt_fallback` from a shell script and the variables that it reads."""
    return "".join(f"{name}={shlex.quote(value)}\n" for name, value in variables.items()) + source


def script(name: str, unset: Iterable[str] = ()) -> str:
    """Read a bundled shell script, less comments, indentation and the `unset` blocks."""
    source = (resources.files("sky_ext.templates") / name).read_text(encoding="utf-8")
    for variable in unset:
        source = re.sub(rf'(?ms)^if \[ "\${variable}" \]; then$.*?^fi\n', "", source)
    return re.sub(r"(?m)^[ \t]*(#(?!!).*\n|\n)?", "", source)


def _halt_command(setup: NodeSetup) -> str:
    """Make one command that needs no other file, so that the timer can hold it in memory."""
    if not setup.halt_script:
        return ""
    python = f'python3 -Ic {shlex.quote(setup.halt_script)} "$@"'
    if not setup.halt_fallback:
        return python
    return f"{python}||({setup.halt_fallback.strip()})>/dev/null 2>&1"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
