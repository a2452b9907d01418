"""Asks git which files of a folder belong to the project."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sky_ext.errors import TaskError

# A git hook that runs us has these set for its own repository.
_REDIRECTING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_PLACEHOLDERS = (".", "README")


@dataclass(frozen=True, eq=False)
class Repository:
    """A folder of a work tree. All names start with `prefix`, which stands for that folder."""

    folder: Path
    prefix: str
    listed: set[str]  # tracked or not ignored, with the folders that lead to them

    @classmethod
    def at(cls, folder: Path, prefix: str) -> Repository | None:
        """None where git is not installed, or does not take this for a work tree."""
        try:
            done = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        except OSError:
            return None
        if done.returncode:
            return None
        listed = {prefix + name.rstrip("/") for name in _names(done)}
        parents = listed
        while parents := {name.rpartition("/")[0] for name in parents} - listed - {""}:
            listed |= parents
        return cls(folder, prefix, listed)

    def ignored(self, names: list[str]) -> list[str]:
        """Git lists no empty folder, so not being listed does not settle it."""
        paths = "".join(f"./{name[len(self.prefix) :]}\0" for name in names)
        done = _git(self.folder, "check-ignore", "-z", "--stdin", "--no-index", paths=paths)
        if done.returncode > 1:
            said = os.fsdecode(done.stderr).strip()
            hint = "Mend the repository, or give the folder a .skyignore."
            raise TaskError(f"git cannot tell what {self.folder} ignores: {said}", hint)
        return [self.prefix + path.removeprefix("./") for path in _names(done)]

    def ignores_all(self) -> bool:
        """As with `data/` or `data/*`, which may spare a .gitkeep or a README."""
        spared = all(name.startswith(_PLACEHOLDERS, len(self.prefix)) for name in self.listed)
        return spared and bool(self.ignored([f"{self.prefix}any-name"]))


def ignores(folder: Path, names: list[str]) -> list[str] | None:
    """Return those of the folder's files that git ignores, or None if git cannot tell."""
    with suppress(OSError):
        paths = "".join(f"./{name}\0" for name in names)
        if (done := _git(folder, "check-ignore", "-z", "--stdin", paths=paths)).returncode <= 1:
            return [path.removeprefix("./") for path in _names(done)]
    return None


def has_stored(file: Path, values: list[str]) -> bool:
    """Tell whether the repository around a file has its content, or a version with these values."""
    with suppress(OSError):
        log = ("log", "--all", "--patch", "--text", "--no-ext-diff", "--no-textconv", "--format=")
        versions = _git(file.parent, *log, "--", file.name).stdout if values else b""
        if any(os.fsencode(value) in versions for value in values):
            return True
        blob = _git(file.parent, "hash-object", "--no-filters", "--", file.name).stdout.strip()
        return not _git(file.parent, "cat-file", "-e", blob.decode()).returncode
    return False


def _git(folder: Path, *arguments: str, paths: str = "") -> subprocess.CompletedProcess[bytes]:
    variables = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
    return subprocess.run(
        ["git", "-c", "core.fsmonitor=", *arguments],
        cwd=folder,
        # A partial clone would ask its remote for a missing object, if any protocol were allowed.
        env={**variables, "GIT_FLUSH": "0", "GIT_ALLOW_PROTOCOL": "none"},
        input=os.fsencode(paths),
        capture_output=True,
    )


def _names(done: subprocess.CompletedProcess[bytes]) -> list[str]:
    return os.fsdecode(done.stdout).split("\0")[:-1]
