"""Putting this version of sky-ext, and the keys that it is given, on the rented controller."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sky_ext.config import Config
from sky_ext.events import Report, Step, ignore
from sky_ext.provision import registry
from sky_ext.remote import transfer
from sky_ext.remote.connection import Agent
from sky_ext.rented import package
from sky_ext.state import rented

_WHEELS = "~/.sky_ext/controller/wheels/"


def install(
    head: Agent,
    extras: tuple[str, ...],
    keys: Mapping[str, str],
    files: Mapping[str, str],
    report: Report,
) -> None:
    """pip there fetches the dependencies. Work that is under way goes on with the new code."""
    code, record = package.fingerprint(), rented.record()
    if not record or (record.code, record.extras) != (code, extras):
        with_extras = f", with the extras for {', '.join(extras)}" * bool(extras)
        report(Step(f"Installing this version of sky-ext on the controller{with_extras}"))
        with tempfile.TemporaryDirectory() as folder:
            upload = transfer.Upload.of(package.write(Path(folder)), _WHEELS)
            transfer.sync([head], upload, ignore)
        head.call("install_controller", code=code, wheel=upload.destination, extras=extras)
    head.call("activate_controller", code=code, keys=dict(keys), files=dict(files))
    rented.change(code=code, extras=extras)


def settings(config: Config) -> Config:
    """The user's, with this computer's owner id, and less those that make sense only here."""
    clouds = {}
    for name in config.clouds.keys() & registry.installed():
        own = registry.load(name, replace(config, lenient=True)).capabilities.credential_settings
        clouds[name] = {key: value for key, value in config.clouds[name].items() if key not in own}
    return replace(
        config,
        owner_id=config.owner,
        clouds=clouds,
        ssh_proxy_command=None,
        cloud_proxies={},
        notices=(),
    )
