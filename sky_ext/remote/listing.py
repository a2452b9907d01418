"""The local files that a sync covers: `.skyignore` if the folder has one, else `.gitignore`s."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING

from sky_ext import home
from sky_ext.errors import TaskError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    Rules = tuple[tuple[str, GitIgnoreSpec], ...]  # with the folder they apply in; innermost first


def signatures(source: Path) -> dict[str, str]:
    """By relative name, parents first, with "." for the source itself.

    A signature starts with the kind (d, f or l) and changes whenever the file does. A file's
    goes on with its size and its time of change, in nanoseconds.
    """
    try:
        found = {".": _signature(source.stat())}
        if found["."][0] == "d":
            own = source / ".skyignore"
            rules = _rules(own if own.exists() else source / ".git/info/exclude", "")
            _walk(str(source.resolve()), "", rules, not own.exists(), found)
    except OSError as error:
        raise TaskError(
            f"Cannot read {error.filename}: {error.strerror}.",
            "Mend the path or its permissions, or list it in .skyignore.",
        ) from error
    return found


def size(signature: str) -> int:
    return int(signature.split(":")[1]) if signature[0] == "f" else 0


def _walk(folder: str, prefix: str, rules: Rules, use_git: bool, found: dict[str, str]) -> None:
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    if use_git and any(entry.name == ".gitignore" for entry in entries):
        rules = (*_rules(Path(folder, ".gitignore"), prefix), *rules)
    for entry in entries:
        name, is_folder = prefix + entry.name, entry.is_dir(follow_symlinks=False)
        if rules and _ignored(f"{name}/" if is_folder else name, rules):
            continue
        # Our own home holds every cluster's keys.
        if is_folder and entry.name == home.path().name and home.path().samefile(entry):
            continue
        try:
            signature = _signature(entry.stat(follow_symlinks=False))
        except FileNotFoundError:
            continue
        if signature[0] != "?":
            found[name] = signature
        if is_folder:
            _walk(entry.path, f"{name}/", rules, use_git, found)


def _signature(status: os.stat_result) -> str:
    mode = status.st_mode
    if stat.S_ISDIR(mode):
        return f"d:{mode:o}"
    kind = "f" if stat.S_ISREG(mode) else "l" if stat.S_ISLNK(mode) else "?"
    return f"{kind}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{mode:o}"


def _rules(path: Path, prefix: str) -> Rules:
    if not path.is_file():
        return ()
    from pathspec import GitIgnoreSpec

    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        return ((prefix, GitIgnoreSpec.from_lines(lines)),)
    except ValueError as error:
        raise TaskError(
            f"Cannot read the patterns in {path}: {error}.", "Mend it, and save it as UTF-8."
        ) from error


def _ignored(name: str, rules: Rules) -> bool:
    for prefix, spec in rules:
        if (verdict := spec.check_file(name[len(prefix) :]).include) is not None:
            return verdict
    return False
