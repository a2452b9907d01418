"""What a sync needs to know of git: which files belong to a project, and what of `.git` is sent.

A copy of `.git` has the history, and nothing that logs in.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sky_ext import home
from sky_ext.agent.sync import blocks
from sky_ext.errors import TaskError

# A git hook that runs us has these set for its own repository.
_REDIRECTING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_PLACEHOLDERS = (".", "README")

_CACHE = "git-files"  # This folder of the home has rewritten files, named by their content.
# The rest of a git folder may quote a URL or a header: FETCH_HEAD, logs, hooks, included files.
_SHARED = "objects|refs|packed-refs|reftable|config|info|shallow|lfs|annex|description"
_OWN = r"(?!FETCH_)\w*HEAD|index|sharedindex\.\w+|config\.worktree"
_LINKING = "modules|worktrees|commondir|gitdir"
_QUOTING = ("FETCH_HEAD", "logs", "hooks", "branches", "remotes")
# Any other setting may hold a credential, or name a program or a file that only this computer has.
_HARMLESS = re.compile(
    r"core\.(?!askpass|sshcommand|gitproxy|fsmonitor|hookspath|editor|pager|alternaterefs)\w+"
    r"|(extensions|index|status|pull|push|fetch|init|gc|pack|feature|color|rebase|log)\.\w+"
    r"|remote\.(url|pushurl|fetch|push|pushdefault|promisor|partialclonefilter|mirror|tagopt)"
    r"|branch\.(remote|pushremote|merge|rebase)|submodule\.(url|active|branch|ignore|recurse)"
    r"|user\.(name|email)|lfs\.(url|repositoryformatversion)"
)
_QUOTED = r'"(?:[^"\\\n]|\\(?s:.))*"'
_ITEM = re.compile(
    rf"\[(?P<section>[-\w]+)(?P<rest>(?:{_QUOTED}|[^\]\n])*)\]|[#;].*"
    rf'|(?P<key>[A-Za-z][-\w]*)[ \t]*(?:=(?P<value>(?:{_QUOTED}|\\(?s:.)|[^"\\#;\n])*))?'
)


@dataclass(frozen=True, eq=False)
class Repository:
    """A folder of a work tree. All names start with `prefix`, which stands for that folder."""

    folder: Path
    prefix: str
    listed: set[str]  # These are tracked or not ignored, or are folders that lead to such files.

    @classmethod
    def at(cls, folder: Path, prefix: str) -> Repository | None:
        """Ask git for a folder's files. Return None if git is missing, or sees no work tree."""
        try:
            done = _run_git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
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
        """Return the names that git ignores. It lists no empty folder, so `listed` cannot tell."""
        paths = "".join(f"./{name[len(self.prefix) :]}\0" for name in names)
        done = _run_git(self.folder, "check-ignore", "-z", "--stdin", "--no-index", paths=paths)
        if done.returncode > 1:
            said = os.fsdecode(done.stderr).strip()
            hint = "Mend the repository, or give the folder a .skyignore."
            raise TaskError(f"git cannot tell what {self.folder} ignores: {said}", hint)
        return [self.prefix + path.removeprefix("./") for path in _names(done)]

    def ignores_all(self) -> bool:
        """Tell whether git ignores the whole folder, apart from a .gitkeep or a README."""
        spared = all(name.startswith(_PLACEHOLDERS, len(self.prefix)) for name in self.listed)
        return spared and bool(self.ignored([f"{self.prefix}any-name"]))


def ignored_files(folder: Path, names: list[str]) -> list[str] | None:
    """Return those of the folder's files that git ignores, or None if git cannot tell."""
    with suppress(OSError):
        paths = "".join(f"./{name}\0" for name in names)
        if (done := _run_git(folder, "check-ignore", "-z", "--stdin", paths=paths)).returncode <= 1:
            return [path.removeprefix("./") for path in _names(done)]
    return None


def has_stored(file: Path, values: list[str]) -> bool:
    """Tell whether the repository around a file has its content, or a version with these values."""
    with suppress(OSError):
        log = ("log", "--all", "--patch", "--text", "--no-ext-diff", "--no-textconv", "--format=")
        versions = _run_git(file.parent, *log, "--", file.name).stdout if values else b""
        if any(os.fsencode(value) in versions for value in values):
            return True
        blob = _run_git(file.parent, "hash-object", "--no-filters", "--", file.name).stdout.strip()
        return not _run_git(file.parent, "cat-file", "-e", blob.decode()).returncode
    return False


def against_head(folder: Path) -> tuple[str, set[str], set[str]] | None:
    """Return a folder's commit, its tracked files, and the paths that differ from that commit.

    Returns None if git is missing, or has no commit with files of this folder.
    """
    questions = (
        ("rev-parse", "--short=10", "HEAD"),
        ("ls-files", "-z", "--recurse-submodules"),
        ("diff", "-z", "--name-only", "--no-renames", "--relative", "HEAD", "--"),
    )
    answers = []
    with suppress(OSError):
        for question in questions:
            if (done := _run_git(folder, *question)).returncode:
                return None
            answers.append(done)
        head, tracked, changed = answers
        if tracked.stdout:
            return head.stdout.decode().strip(), set(_names(tracked)), set(_names(changed))
    return None


def _run_git(folder: Path, *arguments: str, paths: str = "") -> subprocess.CompletedProcess[bytes]:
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


@dataclass(frozen=True)
class GitFolder:
    """A folder of git's own. A linked worktree's is put together from two."""

    roots: tuple[str, ...]  # Where a name is in both, the first one's counts.
    is_moved: bool = False  # It lies outside the upload, and becomes the copy's `.git`.
    is_bare: bool = False  # It is not named .git, so the user's own files may be in it.

    def sends(self, name: str, root: str) -> bool:
        """Tell whether this entry of one of the roots is sent."""
        if self.is_bare:
            return name not in _QUOTING
        patterns = [_SHARED]
        if root == self.roots[0]:
            patterns.append(_OWN)
        if not self.is_moved:
            patterns.append(_LINKING)
        return bool(re.fullmatch("|".join(patterns), name))

    def config(self, path: str) -> str:
        """Return the path of a config with only this one's harmless settings."""
        text, lines, current = _text(path), [], None
        for header, name, key, value in _settings(text):
            if name == "core.worktree" and (self.is_moved or os.path.isabs(value.strip('"'))):
                continue
            if _HARMLESS.fullmatch(name):
                value = "false" if name == "core.bare" and self.is_moved else value
                if header != current:
                    lines.append(header)
                lines.append(f"\t{key} = {value}")
                current = header
        return _as_file(without_logins("".join(f"{line}\n" for line in lines)), text, path)


def is_git_folder(names: Set[str]) -> bool:
    return "HEAD" in names and ({"objects", "refs"} <= names or {"commondir", "gitdir"} <= names)


def pointed_to(pointer: str, source: Path, may_rewrite: bool) -> GitFolder | str:
    """Follow the `.git` file or link of a linked worktree or a submodule.

    Return the folder to send in its place, or the path of a pointer that also holds on the node.
    """
    folder, text = os.path.dirname(pointer), ""
    if os.path.isdir(pointer):
        own = os.path.realpath(pointer)
    elif (text := _text(pointer)).startswith("gitdir:"):
        own = os.path.realpath(os.path.join(folder, text.removeprefix("gitdir:").strip()))
    else:
        return pointer
    if not os.path.isfile(f"{own}/HEAD"):
        return pointer
    common = os.path.realpath(os.path.join(own, _text(f"{own}/commondir").strip()))
    if all(Path(each).is_relative_to(source) for each in (own, common)):
        relative = f"gitdir: {os.path.relpath(own, folder)}\n"
        return _as_file(relative, text, pointer) if may_rewrite else pointer
    # A pointer may have come from a node, and must not fetch any repository of this computer.
    if Path(folder) != source and not _points_back(own, folder):
        return pointer
    return GitFolder(tuple(dict.fromkeys([own, common])), is_moved=True)


def named_files(config: str, work_tree: str) -> Iterator[str]:
    """Yield the files with credentials that this config includes, or has its helper keep."""
    for _, name, _, value in _settings(_text(config)):
        if name in ("include.path", "includeif.path"):
            path = os.path.join(os.path.dirname(config), os.path.expanduser(value.strip('"')))
            text = _text(path)
            if without_logins(text) != text or re.search(r"(?i)extraheader|password|token", text):
                yield os.path.realpath(path)
        elif name == "credential.helper" and (file := re.search(r"--file[= ]+(\S+)", value)):
            path = os.path.expanduser(file[1].strip("\\\"'"))
            yield os.path.realpath(os.path.join(work_tree, path))


def with_plain_urls(path: str) -> str:
    """Return the path of this file, or of a copy whose URLs have no logins."""
    text = _text(path)
    return _as_file(without_logins(text), text, path)


def without_logins(text: str) -> str:
    """Remove the logins from URLs. An SSH user's name stays; over HTTP it is often the token."""
    text = re.sub(r"(ssh://[^/:@\s]+):[^/\s]*@", r"\1@", text)
    text = re.sub(r"(?<!ssh)://(?:[^/:\s]*:(?!\d+/)\S*@|[^/\s]*@)", "://", text)
    return re.sub(r'(://[^\s?"]*)\?[^\s"]*', r"\1", text)


def _points_back(own: str, work_tree: str) -> bool:
    places = [os.path.dirname(_text(f"{own}/gitdir").strip())]
    for config in ("config", "config.worktree"):
        settings = _settings(_text(f"{own}/{config}"))
        places += [value.strip('"') for _, name, _, value in settings if name == "core.worktree"]
    return any(os.path.realpath(os.path.join(own, place)) == work_tree for place in places)


def _settings(text: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield each setting's header, name without the subsection, key, and value as written.

    Git itself is not asked, since it may be missing.
    """
    header = section = ""
    for item in _ITEM.finditer(text.replace("\r\n", "\n")):
        if item["section"]:
            header, section = item[0], item["section"]
        elif key := item["key"]:
            value = "true" if item["value"] is None else item["value"].strip()
            yield header, f"{section}.{key}".lower(), key, value


def _text(path: str) -> str:
    return os.fsdecode(Path(path).read_bytes()) if os.path.isfile(path) else ""


def _as_file(text: str, original_text: str, original: str) -> str:
    """Return a path with this text. It is the same at each sync, so that it is sent only once."""
    if text == original_text and not os.path.islink(original):
        return original
    path = home.path() / _CACHE / blocks.key(text)
    if not path.exists():
        draft = home.folder(_CACHE) / f".{os.urandom(4).hex()}"
        try:
            draft.write_bytes(os.fsencode(text))
            draft.replace(path)
        except OSError as error:
            raise home.unwritable(path, error) from error
    return str(path)
