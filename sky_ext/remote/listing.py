"""The local files that a sync covers. docs/files.md has the rules."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from sky_ext import home
from sky_ext.agent import blocks, signatures
from sky_ext.errors import TaskError
from sky_ext.remote.repository import Repository

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    # A name's path from the rules' folder is `above` + the name less `inside`. Innermost first.
    Rules = tuple[tuple[str, str, GitIgnoreSpec], ...]

SNAPSHOTS = "snapshots"  # in the home. They hold only what git's rules have let through.
_DEEPEST = 500  # many tools, and Python's own, fail on trees not much deeper


@dataclass
class Listing:
    files: dict[str, str]  # signatures by relative name, parents first, with "." for the source
    left_out_by_git: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Folder:
    prefix: str  # its name with a final slash, or nothing for the source
    heeds_git: bool
    repository: Repository | None = None
    git_rules: Rules = ()  # where git itself cannot be asked
    sky_rules: Rules = ()

    def inner(self, name: str) -> _Folder:
        if name == f"{self.prefix}.git":
            return _Folder(f"{name}/", heeds_git=False, sky_rules=self.sky_rules)
        return replace(self, prefix=f"{name}/")


def read(source: Path) -> Listing:
    try:
        found = Listing({blocks.ROOT: signatures.of(source.stat())})
        if source.is_dir():
            _walk(source.resolve(), found)
    except OSError as error:
        path, hint = str(error.filename), "Mend the path or its permissions"
        if error.errno == errno.ENAMETOOLONG:
            path, hint = f"{path[:200]}...", "Shorten that path"
        cause = f"Cannot read {path}: {error.strerror}."
        raise TaskError(cause, f"{hint}, or list it in .skyignore.") from error
    return found


def _walk(source: Path, found: Listing) -> None:
    """A level at a time, so that git is asked about a whole level at once."""
    level = [_top(source)]
    for _ in range(_DEEPEST):
        scans = [_scan(source, folder) for folder in level]
        unlisted: dict[Repository, list[str]] = {}
        for folder, files in scans:
            if git := folder.repository:
                names = files.keys() - git.listed - {f"{folder.prefix}.git"}
                unlisted.setdefault(git, []).extend(names)
        ignored = {name for git, names in unlisted.items() if names for name in git.ignored(names)}
        found.left_out_by_git += sorted(ignored)
        level = []
        for folder, files in scans:
            for name in files.keys() & ignored:
                del files[name]
            found.files.update(files)
            level += [folder.inner(name) for name in files if signatures.is_folder(files[name])]
        if not level:
            return
    raise TaskError(
        f"{source / level[0].prefix.partition('/')[0]} has folders over {_DEEPEST} levels deep.",
        "Remove them, or list that folder in .skyignore.",
    )


def _top(source: Path) -> _Folder:
    if (source / ".skyignore").exists() or (home.path() / SNAPSHOTS).resolve() in source.parents:
        return _Folder("", heeds_git=False)
    above = [source, *source.parents]
    depth = next((at for at, path in enumerate(above) if os.path.lexists(path / ".git")), 0)
    if not depth:
        return _Folder("", heeds_git=True)
    # Whoever names a folder that git ignores as a whole, such as data/, wants what is in it.
    if repository := Repository.at(source, ""):
        return _Folder("", True, None if repository.ignores_all() else repository)
    rules: Rules = ()
    for folder, file in [
        *((folder, ".gitignore") for folder in above[1 : depth + 1]),
        (above[depth], ".git/info/exclude"),
    ]:
        rules += _rules(folder / file, "", f"{source.relative_to(folder)}/")
    return _Folder("", True, git_rules=() if _ignored("any-name", rules) else rules)


def _scan(source: Path, folder: _Folder) -> tuple[_Folder, dict[str, str]]:
    """The folder with its own rules, and the signatures of what our own rules let through."""
    path, files = f"{source}/{folder.prefix}", {}
    try:
        with os.scandir(path) as scan:
            entries = {entry.name: entry for entry in scan}
    except FileNotFoundError:
        return folder, {}
    folder, our_home = _with_own_rules(folder, path, entries), home.path()
    if our_home.name in entries and _is_same(our_home, entries[our_home.name]):
        del entries[our_home.name]  # it holds every cluster's keys
    for base in sorted(entries):
        name, entry = folder.prefix + base, entries[base]
        tested = f"{name}/" if entry.is_dir(follow_symlinks=False) else name
        if folder.sky_rules and _ignored(tested, folder.sky_rules):
            continue
        if folder.git_rules and base != ".git" and _ignored(tested, folder.git_rules):
            continue
        try:
            signature = signatures.of(entry.stat(follow_symlinks=False))
        except FileNotFoundError:
            continue
        if signature[0] != "?" and not base.startswith(blocks.PARTIAL):
            files[name] = signature
    return folder, files


def _with_own_rules(folder: _Folder, path: str, entries: dict[str, os.DirEntry[str]]) -> _Folder:
    prefix = folder.prefix
    if ".skyignore" in entries:
        rules = _rules(Path(path, ".skyignore"), prefix)
        folder = replace(folder, sky_rules=rules + folder.sky_rules)
    if folder.heeds_git and ".git" in entries:  # the source itself, a submodule or a clone inside
        repository = Repository.at(Path(path), prefix)
        rules = () if repository else _rules(Path(path, ".git/info/exclude"), prefix)
        folder = replace(folder, repository=repository, git_rules=rules + folder.git_rules)
    if folder.heeds_git and ".gitignore" in entries:
        if folder.repository:
            _lines(Path(path, ".gitignore"))  # git takes UTF-16 for no patterns, and is silent
        else:
            rules = _rules(Path(path, ".gitignore"), prefix)
            folder = replace(folder, git_rules=rules + folder.git_rules)
    return folder


def _is_same(path: Path, entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False) and path.exists() and path.samefile(entry)


def _lines(path: Path) -> list[str]:
    """Patterns are bytes, as file names are, so a comment may be in any 8-bit encoding."""
    data = path.read_bytes() if path.is_file() else b""
    if b"\0" in data:
        raise TaskError(f"Cannot read the patterns in {path}.", "Save it as UTF-8, not UTF-16.")
    return [os.fsdecode(line) for line in data.removeprefix(b"\xef\xbb\xbf").splitlines()]


def _rules(path: Path, inside: str, above: str = "") -> Rules:
    if not (lines := _lines(path)):
        return ()
    from pathspec import GitIgnoreSpec

    def is_valid(line: str) -> bool:
        """To git, a broken pattern such as `build\\` matches nothing."""
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError as error:
            if path.name == ".skyignore":
                cause = f"Cannot read the pattern {line!r} in {path}."
                raise TaskError(cause, "Mend it. A folder is written as `build/`.") from error
            return False
        return True

    return ((inside, above, GitIgnoreSpec.from_lines(filter(is_valid, lines))),)


def _ignored(name: str, rules: Rules) -> bool:
    for inside, above, spec in rules:
        if (verdict := spec.check_file(above + name[len(inside) :]).include) is not None:
            return verdict
    return False
