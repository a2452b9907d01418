"""The sky-ext that is running now, as a wheel. It may be a checkout, and on no index."""

from __future__ import annotations

import functools
import hashlib
import zipfile
from importlib import metadata, resources
from pathlib import Path

_PACKAGES = ("sky_ext", "sky_ext.templates", "sky_ext.catalogs")
_SUFFIXES = (".py", ".j2", ".sh", ".csv", ".json")
_WHEEL = "Wheel-Version: 1.0\nGenerator: sky-ext\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@functools.cache
def fingerprint() -> str:
    return hashlib.sha256(repr(sorted(_contents().items())).encode()).hexdigest()[:12]


def write(folder: Path) -> Path:
    path, contents = folder / f"{_stem()}-py3-none-any.whl", _contents()
    record = f"{_stem()}.dist-info/RECORD"
    contents[record] = "".join(f"{name},,\n" for name in (*contents, record)).encode()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data)
    return path


def _contents() -> dict[str, bytes]:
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
