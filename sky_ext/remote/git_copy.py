"""What a copy of a repository's `.git` consists of: the history, and nothing that logs in."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path

from sky_ext import home
from sky_ext.agent.sync import blocks

_CACHE = "git-files"  # in the home: rewritten files, named by their content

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


@dataclass(frozen=True)
class GitFolder:
    """A folder of git's own. A linked worktree's is put together from two."""

    roots: tuple[str, ...]  # Where a name is in both, the first one's counts.
    is_moved: bool = False  # It lies outside the upload, and becomes the copy's `.git`.
    is_bare: bool = False  # It is not named .git, so the user's own files may be in it.

    def sends(self, name: str, root: str) -> bool:
        if self.is_bare:
            return name not in _QUOTING
        own = [_OWN] * (root == self.roots[0]) + [_LINKING] * (not self.is_moved)
        return bool(re.fullmatch("|".join([_SHARED, *own]), name))

    def config(self, path: str) -> str:
        """Return the path of a config with only this one's harmless settings."""
        text, lines, current = _text(path), [], None
        for header, name, key, value in _settings(text):
            if name == "core.worktree" and (self.is_moved or os.path.isabs(value.strip('"'))):
                continue
            if _HARMLESS.fullmatch(name):
                value = "false" if name == "core.bare" and self.is_moved else value
                lines += [header] * (header != current) + [f"\t{key} = {value}"]
                current = header
        return _as_file(without_logins("".join(f"{line}\n" for line in lines)), text, path)


def is_git_folder(names: Set[str]) -> bool:
    return "HEAD" in names and ({"objects", "refs"} <= names or {"commondir", "gitdir"} <= names)


def pointed_to(pointer: str, source: Path) -> GitFolder | str:
    """Follow the `.git` file or link of a linked worktree or a submodule.

    Returns the folder to send in its place, or the path of a pointer that also holds on the node.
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
        return _as_file(f"gitdir: {os.path.relpath(own, folder)}\n", text, pointer)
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
    """An SSH user's name stays. Over HTTP, the name alone is often the token."""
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
    """Yield each one's header, its name without the subsection, its key and its value as written.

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
