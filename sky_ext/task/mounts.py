"""What a task puts on its nodes: `workdir`, `file_mounts` and `volumes`."""

from __future__ import annotations

import os
import posixpath
from dataclasses import replace
from pathlib import Path

from sky_ext.task import buckets, values
from sky_ext.task.forms import Either, Fields, Key, MapOf, Scalar, Section, refused
from sky_ext.task.parts import Bucket, GitSource
from sky_ext.task.problems import Invalid, Report
from sky_ext.task.tree import Node
from sky_ext.task.variables import Variables

_REMOTE_WORKDIR = "~/sky_workdir"
_CREATE_FIRST = "Run `sky-ext volumes create`, then mount the volume by name."


def _git_word(text: str) -> str:
    return values.match(r"[^-\s]\S*", values.word(text))[0]  # git would take `-x` for an option


def _folder(text: str) -> str:
    if "://" in text or text.startswith("git@"):
        raise Invalid("is a URL", "For git, write `workdir: {url: URL}`, or use --git-url.")
    return values.word(text)


GIT_URL = Scalar(_git_word, "a git URL", "Write it as https://HOST/OWNER/REPOSITORY.git.")
GIT_REF = Scalar(_git_word, "a git ref", "Name a branch, a tag or a commit.")
WORKDIR = Either(
    Scalar(_folder, "a path", "Write a local folder, such as `.`, or {url: URL, ref: REF}."),
    Section({"url": Key(GIT_URL, "A repository."), "ref": Key(GIT_REF, "Branch, tag or commit.")}),
)
FILE_MOUNTS = MapOf(
    Either(buckets.SOURCE, buckets.STORAGE), "Write `PATH_ON_NODE: SOURCE` lines, with no '-'."
)
_VOLUME = Section(
    {
        "name": Key(values.WORD, "A volume from `sky-ext volumes ls`."),
        "size": refused(_CREATE_FIRST),
    }
)
VOLUMES = MapOf(Either(values.WORD, _VOLUME), "Write `PATH_ON_NODE: VOLUME` lines, with no '-'.")


class Mounts:
    """Offline, local paths need not exist."""

    def __init__(self, variables: Variables, report: Report, offline: bool) -> None:
        self._variables = variables
        self._report = report
        self._offline = offline
        self._taken: set[str] = set()
        self.files: dict[str, Path] = {}
        self.buckets: list[Bucket] = []
        self.volumes: dict[str, str] = {}

    def workdir(self, fields: Fields, flags: Fields) -> Path | GitSource | None:
        owner = flags if "workdir" in flags else fields
        given = owner.get("workdir")
        if "workdir" in flags and "git_url" in flags:
            self._report.problem(0, "--workdir and --git-url exclude each other.", "Remove one.")
        git = given if isinstance(given, Fields) else Fields()
        if url := flags.get("git_url", git.get("url")):
            return GitSource(url, flags.get("git_ref", git.get("ref")))
        if "url" in git.nodes or "git_url" in flags.nodes:
            return None
        if given is git or "git_ref" in flags:
            fix = "Give `url` under `workdir`, or --git-url."
            self._report.problem(git.line, "The workdir's git repository is not named.", fix)
        if not isinstance(given, str):
            return None
        path = self._local(given, owner.nodes["workdir"], "workdir")
        if not self._offline and os.path.isfile(path):
            cause = f"workdir: {owner.nodes['workdir'].shown} is a file."
            self._report.problem(owner.line_of("workdir"), cause, "Name its folder.")
        return path

    def add_file_mounts(self, mounts: Fields) -> None:
        for key, source in mounts.items():
            node = mounts.nodes[key]
            if isinstance(source, Fields) and source.get("store") == "volume":
                self._add_volume(key, source, node)
            elif isinstance(source, str):
                local = self._local(source, node, "file_mounts")
                into = key.endswith("/") and not self._offline and os.path.isfile(local)
                if path := self._destination(key, node, local.name if into else ""):
                    self.files[path] = local
            elif node.value is None:
                fix = "Give a local path or a bucket after the colon, or remove the line."
                self._report.problem(node.line, f"The mount {Node(key).shown} has no source.", fix)
            else:
                self._add_bucket(key, source, node)

    def add_volumes(self, volumes: Fields) -> None:
        for key, volume in volumes.items():
            self._add_volume(key, volume, volumes.nodes[key])

    def _add_bucket(self, key: str, source: Fields | Bucket | None, node: Node) -> None:
        if isinstance(source, Fields):
            given = source.get("source")
            paths = given if isinstance(given, list) else [given]
            origin = source.nodes.get("source", node)
            nodes = origin.value if isinstance(origin.value, list) else [origin]
            uploads = tuple(
                self._local(path, item, f"{source.place}.source")
                for path, item in zip(paths, nodes, strict=False)
                if isinstance(path, str)
            )
            source = buckets.from_storage(source, uploads, self._report)
        if (path := self._destination(key, node)) and source:
            self.buckets.append(replace(source, path=path))

    def _add_volume(self, key: str, volume: Fields | str | None, node: Node) -> None:
        nameless = isinstance(volume, Fields) and not {"name", "size"} & volume.nodes.keys()
        if nameless or node.value is None:
            self._report.problem(node.line, f"{Node(key).shown} names no volume.", _CREATE_FIRST)
        if isinstance(volume, Fields) and "source" in volume.nodes:
            fix = "Copy the files with a mount of their own."
            self._report.problem(volume.line_of("source"), "A volume takes no source.", fix)
        name = volume.get("name") if isinstance(volume, Fields) else volume
        path = self._destination(key, node)
        if path and not path.startswith("/"):
            cause = f"A volume cannot be mounted at {Node(key).shown}."
            self._report.problem(node.line, cause, "Use an absolute path, such as /data.")
        elif path and name:
            self.volumes[path] = name

    def _destination(self, key: str, node: Node, file_name: str = "") -> str | None:
        """An absolute path, or one that starts with `~`. A relative one is in the workdir."""
        filled = self._variables.fill(Node(key, node.line))
        path = _DESTINATION.read(filled, "The path on the node", self._report)
        if path is None:
            return None
        path = posixpath.join(path, file_name) if file_name else path
        if path in self._taken:
            cause = f"Two things are mounted at {filled.shown}."
            self._report.problem(node.line, cause, "Give each a path of its own.")
        self._taken.add(path)
        return str(path)

    def _local(self, text: str, node: Node, place: str) -> Path:
        """As in SkyPilot, a relative path starts at the current folder, not at the file's."""
        path = Path(os.path.abspath(os.path.expanduser(text)))
        if not self._offline and not os.path.exists(path):
            folder = os.path.dirname(self._report.source)
            if folder and os.path.exists(os.path.join(folder, text)):
                fix = f"Paths start at the current folder. Run the command in {folder}."
            else:
                fix = f"Check the path. A relative one starts at the current folder, {Path.cwd()}."
            self._report.problem(node.line, f"{place}: {node.shown} does not exist here.", fix)
        return path


def _on_node(text: str) -> str:
    if "://" in values.word(text):
        raise Invalid("is a URL", "Put the path on the node first, then the source.")
    if text.startswith("~") and text.partition("/")[0] != "~":
        raise ValueError
    path = posixpath.normpath(text if text[0] in "/~" else f"{_REMOTE_WORKDIR}/{text}")
    path = "/" + path.lstrip("/") if path[0] == "/" else path
    if path == "/" or path.partition("/")[0] not in ("", "~"):
        raise ValueError
    return path


_DESTINATION = Scalar(_on_node, "a place to mount at", "Write a path such as /data or ~/data.")
