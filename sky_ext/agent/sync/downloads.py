"""The node's side of a download: what a path or pattern matches, and those files' bytes."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import node
from ..jobs import outcomes
from ..limits import activity
from ..wire import Link, Refusal
from . import blocks, signatures
from .blocks import ROOT, Block

_VANISHED = (FileNotFoundError, NotADirectoryError)


def split_pattern(pattern: str) -> tuple[str, list[str]]:
    """Return the folder before the first wildcard, and the parts from there on."""
    parts = pattern.split("/")
    first = next((at for at, part in enumerate(parts) if set(part) & set("*?[")), len(parts))
    folder = "/".join(parts[:first]) or ("/" if pattern.startswith("/") else ".")
    return folder, [part for part in parts[first:] if part not in ("", ".")]


def find(path: str, staged: bool = False) -> dict[str, Any]:
    """Return each file's signature and link target, by its name under `root`, with parents first.

    A path that exists is never taken as a pattern. In a `staged` result, an absolute link stands
    for the file that it leads to.
    """
    root, found = node.resolve(path), {}
    folder, parts = split_pattern(path)
    is_pattern = bool(parts) and not os.path.exists(root)
    with _explained():
        if is_pattern:
            root = node.resolve(folder)
            found = _matches(root, "/".join(parts))
        elif os.path.exists(root):
            _add_tree(root, ROOT, True, found)
    for name, (_, target) in list(found.items()) if staged else ():
        if target and os.path.isabs(target):
            del found[name]
            with _explained():
                _add_tree(root, name, True, found)
    return {"root": root, "is_pattern": is_pattern, "files": found}


def send(
    link: Link, root: str, wanted: list[list[Any]], check: Callable[[], None] = lambda: None
) -> None:
    """Send these blocks. `check` may refuse each frame, between its reading and its sending."""
    _stay_busy()
    with _explained():
        for frame in blocks.read(Block(blocks.join(root, name), *at) for name, *at in wanted):
            check()
            link.send(frame)
    link.send(b"")


def checksums(root: str, sizes: dict[str, int]) -> dict[str, str]:
    _stay_busy()
    found = {}
    with _explained():
        for name, size in sizes.items():
            with suppress(*_VANISHED):
                found[name] = blocks.checksum(os.path.realpath(blocks.join(root, name)), size)
    return found


def _stay_busy() -> None:
    if outcomes.is_passive:
        outcomes.note_fetch()
    else:
        _hold()


_hold = functools.lru_cache(maxsize=None)(activity.hold)


def _matches(root: str, pattern: str) -> dict[str, list[Any]]:
    names = {os.path.relpath(path, root) for path in _glob(root, pattern.split("/"))} - {ROOT}
    real_root = os.path.realpath(root)
    found: dict[str, list[Any]] = {}
    for name in sorted(names):
        parts = name.split("/")
        parents = [ROOT, *("/".join(parts[:end]) for end in range(1, len(parts)))]
        if blocks.PARTIAL in name or names.intersection(parents):
            continue
        path = f"{root}/{name}"
        # A `latest` that points to another match would bring the same data twice.
        twin = os.path.islink(path) and not os.path.isabs(os.readlink(path))
        twin = twin and os.path.relpath(os.path.realpath(path), real_root) in names
        with suppress(*_VANISHED):
            for parent in parents:
                found.setdefault(parent, [signatures.of(os.stat(f"{root}/{parent}")), None])
            _add_tree(root, name, os.path.exists(path) and not twin, found)
    return found


def _glob(path: str, parts: list[str]) -> Iterator[str]:
    """Yield the matches of a pattern.

    Unlike in the standard library, `**` enters no link, where it could go round for ever.
    """

    if not parts:
        yield path
    elif parts[0] != "**":
        for match in glob.glob(os.path.join(glob.escape(path), parts[0])):
            yield from _glob(match, parts[1:])
    elif os.path.isdir(path):
        yield from _glob(path, parts[1:])
        for inner in glob.glob(os.path.join(glob.escape(path), "*")):
            if os.path.isdir(inner) and not os.path.islink(inner):
                yield from _glob(inner, parts)
            elif not parts[1:]:
                yield inner


def _add_tree(root: str, top: str, follow: bool, found: dict[str, list[Any]]) -> None:
    todo = [top]
    while todo:
        name = todo.pop()
        path = blocks.join(root, name)
        with suppress(*_VANISHED):
            signature = signatures.of(os.stat(path, follow_symlinks=follow and name == top))
            if signatures.is_folder(signature):
                prefix = "" if name == ROOT else f"{name}/"
                inside = (each for each in os.listdir(path) if not each.startswith(blocks.PARTIAL))
                todo += sorted((prefix + each for each in inside), reverse=True)
            if signature[0] != "?":
                target = os.readlink(path) if signatures.is_link(signature) else None
                found[name] = [signature, target]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        hint = "Mend it on the node, or download a path that leaves it out."
        raise Refusal(f"Cannot read {str(error.filename)[:200]}: {error.strerror}.", hint) from None
