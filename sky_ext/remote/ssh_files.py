"""Each cluster's SSH files: its key pair, and the config that makes `ssh NAME` work.

A cluster has a key of its own, so that a stranger's host learns nothing that opens another.
"""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from pathlib import Path

from sky_ext import home, names
from sky_ext.errors import NodeUnreachable
from sky_ext.state.records import Login, Rental

# Addresses and users come from clouds, and a shell or ssh gives many other characters a meaning.
PLAIN_WORD = re.compile(r"[A-Za-z0-9_][-A-Za-z0-9_.:]*")


def key_folder(name_on_cloud: str) -> Path:
    return home.path() / "clusters" / name_on_cloud


def key_path(name_on_cloud: str) -> Path:
    return key_folder(name_on_cloud) / "key"


def public_key(name_on_cloud: str) -> str:
    """Return the public key in OpenSSH's form. The first call makes the pair."""
    path = home.folder("clusters", name_on_cloud) / "key.pub"
    if not path.exists():
        from cryptography.hazmat.primitives import serialization as forms
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key = Ed25519PrivateKey.generate()
        secret = key.private_bytes(
            forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()
        )
        home.write(key_path(name_on_cloud), secret.decode())
        line = key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
        home.write(path, line.decode())
    return path.read_text(encoding="utf-8")


def make_private(path: Path) -> None:
    """Restore a key's mode, since OpenSSH refuses a key that others can read.

    What loosened it, such as a `chmod -R` or a restored backup, has loosened our configs too. One
    included config that others can write stops `ssh` to any host, so those are mended as well.
    """
    with suppress(OSError):  # Whoever uses the key says what is wrong with it.
        if path.stat().st_mode & 0o777 not in (0o600, 0o400):
            for file in (path, *home.path().glob("ssh/*.conf")):
                file.chmod(0o600)
            home.path().chmod(0o700)


def remove_keys(name_on_cloud: str) -> None:
    shutil.rmtree(key_folder(name_on_cloud), ignore_errors=True)


def config_path(name_on_cloud: str) -> Path:
    return home.path() / "ssh" / f"{name_on_cloud}.conf"


def include_line() -> str:
    """Return the line with which ~/.ssh/config includes all clusters' configs."""
    pattern = home.path() / "ssh" / "*.conf"
    if pattern.is_relative_to(Path.home()):
        pattern = "~" / pattern.relative_to(Path.home())
    return f'Include "{pattern}"' if " " in str(pattern) else f"Include {pattern}"


def is_included() -> bool:
    own = Path.home() / ".ssh" / "config"
    return own.is_file() and f"{home.path().name}/ssh/*".encode() in own.read_bytes()


def alias(cluster: str, rank: int) -> str:
    return f"{cluster}-{names.label(rank)}" if rank else cluster


def write_config(rental: Rental, proxy: str | None = None) -> None:
    """Write the config and the pinned host keys for the nodes that have been reached."""
    known_hosts = key_folder(rental.name_on_cloud) / "known_hosts"
    key, blocks, pinned = key_path(rental.name_on_cloud), [], []
    for rank, node in enumerate(rental.nodes):
        if _is_usable(node.login):
            host, label = alias(rental.name, rank), names.label(rank)
            pinned.append(f"{label} {node.login.host_key}\n")
            blocks.append(_block(host, label, node.login, (key, known_hosts), proxy))
    if blocks:
        home.folder("ssh")
        home.write(known_hosts, "".join(pinned))
        home.write(config_path(rental.name_on_cloud), "\n".join(blocks))


def write_host(host: str, login: Login, name_on_cloud: str, proxy: str | None) -> Path:
    """Write a config for one node that this rental's key opens, and return its path.

    It is kept beside that key, and so goes with it.
    """
    if not (_is_usable(login) and PLAIN_WORD.fullmatch(host)):
        raise NodeUnreachable(f"The address of {host} cannot be given to ssh.")
    folder = home.folder("clusters", name_on_cloud, "hosts")
    known_hosts, config = folder / f"{host}.known", folder / f"{host}.conf"
    home.write(known_hosts, f"{host} {login.host_key}\n")
    home.write(config, _block(host, host, login, (key_path(name_on_cloud), known_hosts), proxy))
    return config


def _is_usable(login: Login) -> bool:
    if not (login.addresses and login.host_key):
        return False
    return all(map(PLAIN_WORD.fullmatch, (login.addresses[0][0], login.user)))


def _block(host: str, label: str, login: Login, files: tuple[Path, Path], proxy: str | None) -> str:
    """Return a node's part of a config. `files` are the key, and the one that pins `label`."""
    (address, port), (key, known_hosts) = login.addresses[0], files
    options = {
        "HostName": address,
        "Port": int(port),
        "User": login.user,
        "IdentityFile": _quoted(key),
        "IdentitiesOnly": "yes",
        "ForwardAgent": "no",  # The host is a stranger's.
        "HostKeyAlias": label,
        "UserKnownHostsFile": _quoted(known_hosts),
        "StrictHostKeyChecking": "yes",
        "CheckHostIP": "no",
        "UpdateHostKeys": "no",
        "ServerAliveInterval": 30,
        **({"ProxyCommand": proxy} if proxy else {}),
    }
    lines = [f"  {option} {value}\n" for option, value in options.items()]
    return f"Host {host}\n{''.join(lines)}"


def _quoted(file: Path) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", str(file)).replace("%", "%%") + '"'
