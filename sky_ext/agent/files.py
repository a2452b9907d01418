"""The node's side of sync and download.

For each destination, a manifest lists what sync put there: the laptop's signature of the file,
and its size and time here. Only such a file, while no job has changed it, is ever deleted.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from . import activity, node, shell
from .wire import Link, Refusal

_MANIFESTS = f"{node.LASTING}/synced"
_JOBS = [-1]  # in place of a size and time: the file here is a job's, and not our copy


def compare(destination: str, digest: str) -> dict[str, str] | None:
    """None if nothing needs sending; else the signatures of the synced files that are here."""
    root = node.resolve(destination)
    manifest = _load(root)
    present = {
        name: entry[0]
        for name, entry in manifest["files"].items()
        if os.path.lexists(os.path.join(root, name) if name != "." else root)
    }
    same = manifest["digest"] == digest and len(present) == len(manifest["files"])
    return None if same else present


def receive(
    link: Link, destination: str, digest: str, changed: dict[str, str], removed: list[str]
) -> list[str]:
    """Returns the names of the files that were left as jobs made them."""
    from . import archive

    activity.hold()
    root, pieces = node.resolve(destination), link.stream()
    with node.locked("sync"):
        files = _load(root)["files"]
        complete = None
        kept = _made_by_jobs(root, files, changed)

        def written(name: str) -> None:
            here = _JOBS if name in kept else _fingerprint(archive.join(root, name))
            files[name] = [changed[name], *here]

        try:
            for name in sorted(removed, reverse=True):  # a folder's content before the folder
                _remove(archive.join(root, name), files.pop(name, None))
            if archive.ROOT in changed:
                shell.make_folder(
                    root if changed[archive.ROOT][0] == "d" else os.path.dirname(root)
                )
            archive.unpack(pieces, root, True, written, kept)
            complete = digest
        finally:
            for _ in pieces:  # or the launcher would wait to send, and never read the error
                pass
            os.makedirs(_MANIFESTS, exist_ok=True)
            node.save(_manifest_path(root), {"digest": complete, "files": files})
    return sorted(kept)


def _made_by_jobs(root: str, files: dict[str, list[Any]], changed: dict[str, str]) -> set[str]:
    """A checkpoint that was downloaded into the workdir must not come back over a newer one."""
    found = set()
    for name, signature in changed.items() if root == node.WORKDIR and files else ():
        if signature[0] == "f" and (name not in files or files[name][1:] == _JOBS):
            with suppress(OSError):
                if os.lstat(f"{root}/{name}").st_mtime_ns >= int(signature.split(":")[2]):
                    found.add(name)
    return found


def send(link: Link, path: str) -> None:
    from . import archive

    activity.hold()
    root = node.resolve(path)
    if not os.path.exists(root):
        raise Refusal(f"{root} does not exist.", "A relative path starts in ~/sky_workdir.")
    for piece in archive.pack(root, _names(root)):
        link.send(piece)
    link.send(b"")


def _names(root: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
            raise error

    yield "."
    for folder, folders, files in os.walk(root, onerror=fail):
        yield from (os.path.relpath(f"{folder}/{name}", root) for name in (*folders, *files))


def _manifest_path(root: str) -> str:
    import zlib

    path = os.fsencode(root)
    return f"{_MANIFESTS}/{zlib.crc32(path):08x}{zlib.adler32(path):08x}.json"


def _load(root: str) -> dict[str, Any]:
    return dict(node.load(_manifest_path(root)) or {"digest": None, "files": {}})


def _fingerprint(path: str) -> list[int]:
    status = os.lstat(path)
    return [] if stat.S_ISDIR(status.st_mode) else [status.st_size, status.st_mtime_ns]


def _remove(path: str, entry: list[Any] | None) -> None:
    with suppress(OSError):  # gone already, or a folder that holds a job's files
        if entry and entry[0][0] == "d":
            os.rmdir(path)
        elif entry and entry[1:] == _fingerprint(path):
            os.unlink(path)
