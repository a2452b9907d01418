"""What commands send the controller, which it holds only in memory: secrets and shells' variables.

Its own environment takes only what is declared here. The rest of a shell's variables serve to
find a job's secrets, and a cloud's keys are kept apart, since they may be another account's.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Mapping

from sky_ext import shell_keys
from sky_ext.provision import registry
from sky_ext.remote.transport import LOCAL_VARIABLES
from sky_ext.shell_keys import Keys
from sky_ext.state import controller_process
from sky_ext.state.controller_process import Message

# These follow the newest shell, even where that has none.
_NETWORK = re.compile(r"(?i:\w+_proxy)|SSL_CERT_\w+|\w+_CA_BUNDLE|GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
# These follow the newest shell that has them.
_SETTINGS = re.compile(
    r"SKY_EXT_(?!HOME$|SECRET_)\w+|SSH_AUTH_SOCK|KRB5CCNAME|KRB5_CONFIG|KUBECONFIG"
)
_MOST_VALUES = 16

secrets: dict[str, Mapping[str, str]] = {}  # These are by the handle of their task.
keys: dict[str, list[Keys]] = {}  # By cloud, these are all the sets that shells had, oldest first.
values: dict[str, list[str]] = {}  # By variable, these are its latest values, newest first.
newest: dict[str, tuple[Keys, float]] = {}  # By cloud, this is the last shell's set, and its time.
changes = 0  # This counts the shells that brought something new, which a wait may be for.


def listen() -> None:
    """Take in this process's own variables, and from now on every message."""
    _take_variables(dict(os.environ), is_submitting=False)

    def receive() -> None:
        for message in controller_process.receive():
            take(message)

    threading.Thread(target=receive, daemon=True).start()


def take(message: Message) -> None:
    """Act on one message, from a command or from the controller that this one replaces."""
    if message.get("hand_over"):
        controller_process.hand_over([{"secrets": secrets, "keys": keys, "values": values}])
    for cloud, older in message.get("keys", {}).items():
        keys[cloud] = [*older, *(each for each in keys.get(cloud, ()) if each not in older)]
    for name, older in message.get("values", {}).items():
        values[name] = list(dict.fromkeys([*values.get(name, ()), *older]))[:_MOST_VALUES]
    if "environment" in message:
        _take_variables(message["environment"], is_submitting=bool(message["secrets"]))
    secrets.update(message.get("secrets", {}))


def _take_variables(shell: Mapping[str, str], is_submitting: bool) -> None:
    global changes
    before = dict(os.environ), sum(map(len, keys.values()))
    for name, value in shell.items():
        values[name] = list(dict.fromkeys([value, *values.get(name, ())]))[:_MOST_VALUES]
        is_for_local_nodes = is_submitting and LOCAL_VARIABLES.fullmatch(name)
        if _NETWORK.fullmatch(name) or _SETTINGS.fullmatch(name) or is_for_local_nodes:
            os.environ[name] = value
    for name in filter(_NETWORK.fullmatch, os.environ.keys() - shell.keys()):
        del os.environ[name]
    for cloud in registry.installed():
        if (own := shell_keys.keys_in(shell, cloud)) not in keys.setdefault(cloud, []):
            keys[cloud].append(own)
        newest[cloud] = own, time.monotonic()
        os.environ.update(own)  # A plugin may read them from there.
    changes += before != (dict(os.environ), sum(map(len, keys.values())))
