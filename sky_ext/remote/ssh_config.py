"""A file per cluster that makes `ssh NAME`, scp and VS Code work with OpenSSH."""

from __future__ import annotations

import re
from pathlib import Path

from sky_ext import home, names
from sky_ext.remote import keys
from sky_ext.remote.proxy import PLAIN
from sky_ext.state.records import Rental


def path(name_on_cloud: str) -> Path:
    return home.path() / "ssh" / f"{name_on_cloud}.conf"


def include_line() -> str:
    pattern = home.path() / "ssh" / "*.conf"
    if pattern.is_relative_to(Path.home()):
        pattern = "~" / pattern.relative_to(Path.home())
    return f'Include "{pattern}"' if " " in str(pattern) else f"Include {pattern}"


def is_included() -> bool:
    own = Path.home() / ".ssh" / "config"
    return own.is_file() and f"{home.path().name}/ssh/*".encode() in own.read_bytes()


def alias(cluster: str, rank: int) -> str:
    return f"{cluster}-{names.label(rank)}" if rank else cluster


def write(rental: Rental, proxy: str | None = None) -> None:
    known_hosts = keys.folder(rental.name_on_cloud) / "known_hosts"
    blocks, pinned = [], []
    for rank, node in enumerate(rental.nodes):
        login = node.login
        if not (login.addresses and login.host_key):
            continue
        host, port = login.addresses[0]
        if not (PLAIN.fullmatch(host) and PLAIN.fullmatch(login.user)):
            continue
        pinned.append(f"{names.label(rank)} {login.host_key}\n")
        options = {
            "HostName": host,
            "Port": int(port),
            "User": login.user,
            "IdentityFile": _quoted(keys.private_path(rental.name_on_cloud)),
            "IdentitiesOnly": "yes",
            "ForwardAgent": "no",  # the host is a stranger's
            "HostKeyAlias": names.label(rank),
            "UserKnownHostsFile": _quoted(known_hosts),
            "StrictHostKeyChecking": "yes",
            "CheckHostIP": "no",
            "UpdateHostKeys": "no",
            "ServerAliveInterval": 30,
            **({"ProxyCommand": proxy} if proxy else {}),
        }
        lines = [f"  {option} {value}\n" for option, value in options.items()]
        blocks.append(f"Host {alias(rental.name, rank)}\n{''.join(lines)}")
    if blocks:
        home.folder("ssh")
        home.write(known_hosts, "".join(pinned))
        home.write(path(rental.name_on_cloud), "\n".join(blocks))


def _quoted(file: Path) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", str(file)).replace("%", "%%") + '"'
