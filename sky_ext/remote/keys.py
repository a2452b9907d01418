"""A key pair per cluster, so that a stranger's host learns nothing that opens another."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path

from sky_ext import home


def folder(name_on_cloud: str) -> Path:
    return home.path() / "clusters" / name_on_cloud


def private_path(name_on_cloud: str) -> Path:
    return folder(name_on_cloud) / "key"


def public(name_on_cloud: str) -> str:
    """The public key in OpenSSH's form. The pair is made at the first call."""
    path = home.folder("clusters", name_on_cloud) / "key.pub"
    if not path.exists():
        from cryptography.hazmat.primitives import serialization as forms
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key = Ed25519PrivateKey.generate()
        secret = key.private_bytes(
            forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption()
        )
        home.write(private_path(name_on_cloud), secret.decode())
        line = key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
        home.write(path, line.decode())
    return path.read_text(encoding="utf-8")


def make_private(path: Path) -> None:
    """OpenSSH refuses a key that others can read, as after a `chmod -R` or a restored backup.

    What loosened it has loosened the rest, and one included config that others can write stops
    `ssh` to any host.
    """
    with suppress(OSError):  # whoever uses the key says what is wrong with it
        if path.stat().st_mode & 0o777 not in (0o600, 0o400):
            for file in (path, *home.path().glob("ssh/*.conf")):
                file.chmod(0o600)
            home.path().chmod(0o700)


def remove(name_on_cloud: str) -> None:
    shutil.rmtree(folder(name_on_cloud), ignore_errors=True)
