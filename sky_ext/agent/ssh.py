"""~/.ssh: plain `ssh IP` reaches the cluster's other nodes, and no mount locks the user out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import dotfiles, node
from .dotfiles import AUTHORIZED_KEYS, SSH_CONFIG

# ssh checks file modes, which volumes may not keep, so these are in memory.
KEY = f"{node.MEMORY}/cluster_key"
KNOWN_HOSTS = f"{node.MEMORY}/known_hosts"
_HOSTS = f"{node.MEMORY_LINK}/ssh_config"
_FIRST_KEYS = f"{node.LASTING}/first_authorized_keys"
# Addresses come from clouds, and ssh gives many other characters a meaning.
_PLAIN = re.compile(r"\w[-\w.:]*")
_HOST = """\
Host {ip} {name}
  HostName {host}
  Port {port:d}
  User {user}
  HostKeyAlias {name}
  IdentityFile "{key}"
  UserKnownHostsFile "{known}"
  IdentitiesOnly yes
  StrictHostKeyChecking yes
  CheckHostIP no
  UpdateHostKeys no
  LogLevel ERROR
"""


def write_files() -> None:
    settings = node.settings()
    if settings.get("local") or "private_key" not in settings:
        return
    hosts = known = ""
    for rank, entry in enumerate(settings["nodes"]):
        name, (host, port) = node.label(rank), entry["ssh"] or ("", 0)
        known += f"{name} {entry['host_key']}\n"
        words = {"ip": entry["ip"], "host": host, "user": entry["user"]}
        if all(map(_PLAIN.fullmatch, words.values())):
            hosts += _HOST.format(name=name, port=port, key=KEY, known=KNOWN_HOSTS, **words)
    node.write(KNOWN_HOSTS, known)
    node.write(_HOSTS, hosts)
    node.write(KEY, settings["private_key"])


def mend_config() -> None:
    """On the user's own machines ssh reads the account's ~/.ssh, which is not ours to change."""
    if os.path.exists(_HOSTS) and not node.settings().get("own"):
        dotfiles.put_first(SSH_CONFIG, f'Include "{_HOSTS}"')
        os.chmod(SSH_CONFIG, 0o600)


@contextmanager
def keys_kept() -> Iterator[None]:
    """Whatever is written meanwhile, the keys that the node came with still open it."""
    if not os.path.exists(_FIRST_KEYS) and (keys := dotfiles.lines(AUTHORIZED_KEYS)):
        node.save(_FIRST_KEYS, keys)
    try:
        yield
    finally:
        if first := node.load(_FIRST_KEYS):
            now = dotfiles.lines(AUTHORIZED_KEYS)
            if lost := [key for key in first if key and key not in now]:
                dotfiles.write(AUTHORIZED_KEYS, [*now, *lost])
            with suppress(OSError):
                os.chmod(os.path.dirname(AUTHORIZED_KEYS), 0o700)
                os.chmod(AUTHORIZED_KEYS, 0o600)
