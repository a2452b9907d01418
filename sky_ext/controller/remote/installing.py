"""Puts this version of sky-ext, and the keys that it is given, on the rented controller.

The running code may be a checkout and on no index, so it is sent as a wheel that is made here.
"""

from __future__ import annotations

import functools
import hashlib
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata, resources
from pathlib import Path

from sky_ext.config import Config
from sky_ext.events import Report, Step, ignore
from sky_ext.provision import registry
from sky_ext.remote import transfer
from sky_ext.remote.connection import Agent
from sky_ext.state import rented

_WHEELS = "~/.sky_ext/controller/wheels/"
_PACKAGES = ("sky_ext", "sky_ext.templates", "sky_ext.catalogs")
_SUFFIXES = (".py", ".j2", ".sh", ".csv", ".json")
_WHEEL = "Wheel-Version: 1.0\nGenerator: sky-ext\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def install(
    head: Agent,
    extras: tuple[str, ...],
    keys: Mapping[str, str],
    files: Mapping[str, str],
    report: Report,
) -> None:
    """Install the code unless it is there, and add the keys. Work that is under way goes on."""
    code, record = fingerprint(), rented.record()
    if not record or (record.code, record.extras) != (code, extras):
        with_extras = f", with the extras for {', '.join(extras)}" if extras else ""
        report(Step(f"Installing this version of sky-ext on the controller{with_extras}"))
        with tempfile.TemporaryDirectory() as folder:
            upload = transfer.Upload.of(_write_wheel(Path(folder)), _WHEELS)
            transfer.sync([head], upload, ignore)
        head.call("install_controller", code=code, wheel=upload.destination, extras=extras)
    head.call("activate_controller", code=code, keys=dict(keys), files=dict(files))
    rented.change(code=code, extras=extras)


def settings(config: Config) -> Config:
    """Return the user's settings with their owner id, less those that make sense only here."""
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


@functools.cache
def fingerprint() -> str:
    """Return a mark that changes with anything that would be installed."""
    return hashlib.sha256(repr(sorted(_contents().items())).encode()).hexdigest()[:12]


def _write_wheel(folder: Path) -> Path:
    path, contents = folder / f"{_stem()}-py3-none-any.whl", _contents()
    record = f"{_stem()}.dist-info/RECORD"
    contents[record] = "".join(f"{name},,\n" for name in (*contents, record)).encode()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data)
    return path


def _contents() -> dict[str, bytes]:
    """Return the wheel's files by their names."""
    found = {}
    for package in _PACKAGES:
        root = Path(str(resources.files(package)))
        for file in (each for each in root.rglob("*") if each.suffix in _SUFFIXES):
            found[f"{package.replace('.', '/')}/{file.relative_to(root)}"] = file.read_bytes()
    info = f"{_stem()}.dist-info"
    return found | {f"{info}/{name}": text.encode() for name, text in _metadata().items()}


def _stem() -> str:
    return f"sky_ext-{metadata.version('sky-ext')}"


def _metadata() -> dict[str, str]:
    installed = metadata.distribution("sky-ext")
    lines = ["Metadata-Version: 2.1", "Name: sky-ext", f"Version: {installed.version}"]
    for key in ("Requires-Python", "Provides-Extra"):
        lines += [f"{key}: {value}" for value in installed.metadata.get_all(key) or ()]
    lines += [f"Requires-Dist: {each}" for each in installed.requires or ()]
    return {
        "METADATA": "\n".join([*lines, ""]),
        "WHEEL": _WHEEL,
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
    }
