"""Warns of local files that a task may count on, and that will not be on its nodes."""

from __future__ import annotations

import os
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from sky_ext.agent.filesystem import is_inside
from sky_ext.agent.sync import signatures
from sky_ext.agent.sync.blocks import ROOT
from sky_ext.agent.sync.manifest import is_gits
from sky_ext.names import first_few
from sky_ext.remote.listing import Ignorer
from sky_ext.remote.transfer import Upload
from sky_ext.task import command_paths, node_paths
from sky_ext.task.node_paths import WORKDIR
from sky_ext.task.task import Task

_LONGEST_WARNING = 150
_MOST_OF_A_FOLDER = 3  # With more ignored files than this, only their folder is named.
_MOST_HOPS = 40  # Linux follows no more links than this.

# Tools make these for themselves, and nobody wants them sent.
_CLUTTER = re.compile(
    r"(?i)(^|/)(\.?venv[-_.\d\w]{0,20}|\.?(conda|direnv|tox|nox|pixi|idea|vscode|DS_Store|eggs)"
    r"|node_modules|site-packages|\.ipynb_checkpoints|\.?(\w{1,20}[-_])?caches?|__pycache__"
    r"|(\w{1,20}_)?logs?|wandb|mlruns|[^/]{1,99}\.(egg-info|py[co]|log|sw[op]))(/|$)"
)
_INPUT_FOLDER = re.compile(
    r"(?i)(.+[-_.])?(data|data_?sets?|weights|checkpoints?|ckpts?|models?|pretrained|corpus"
    r"|corpora|inputs?|embeddings|assets)([-_.\d].*)?"
)
_INPUT_FILE = re.compile(r"(?i)\.(pt|pth|ckpt|safetensors|gguf|onnx|h5|np[yz]|parquet|arrow)$")
# A node has its own of these, and this computer's are of no use there.
_SYSTEM = re.compile(
    r"/(usr|etc|dev(?!/shm/.)|proc|sys|s?bin|lib\w*|opt|run(?!/media)|snap|nix|var/(log|lib))/"
)
_NODES_OWN = re.compile(
    rf"{_SYSTEM.pattern}.*|~|/[^/]*|/home/[^/]*"
    r"|(~|/root|/home/[^/]*)/(\.(?!\.)|(mini|ana|micro)(conda|forge|mamba)|sky_|go/).*"
)

_IGNORED: dict[Ignorer, str] = {
    "git": "Not sent, as git ignores it: {}. Name it in file_mounts, or add a .skyignore to "
    "replace git's rules.",
    ".skyignore": "Not sent, as .skyignore lists it: {}. To send it, name it in file_mounts.",
}
_SECRET = (
    "Not sent, to keep secrets off the nodes: {}. To send such a file, name it in file_mounts."
)
_COMMITTED = (
    "Git's history is left out, since it holds the secrets in {}. Git can only name the commit."
)
_DANGLING = "A link will dangle, as its target is not sent: {}. Name the link in file_mounts."
_MAY_DANGLE = (
    "A link works only on a machine that has its target, which is not sent: {}. Name the link in "
    "file_mounts."
)
_DANGLING_IN_BUCKET = (
    "A link will not reach the bucket, as its target is not sent: {}. Copy the target in."
)
_OUTSIDE = "The task names {}, which is outside what is sent. Add it to file_mounts."
_MOVED = "The task names a file by its path on this computer. On the node, {}. Use that path."


@dataclass(frozen=True)
class Earlier:
    """What the nodes may hold without this task sending it."""

    workdir: bool
    prepared: Task  # They have its mounts, and what its setup made.
    absolute_paths: bool  # They are the user's own machines, and may share this disk.
    results: Sequence[str] = ()  # A pipeline's earlier tasks hand these on.


def warnings(
    task: Task, uploads: Sequence[Upload], staged: Sequence[Upload], earlier: Earlier
) -> list[str]:
    """Return few and short warnings. `staged` are the uploads that go on into buckets."""
    audit = _Audit(task, uploads, staged, earlier)
    for path in audit.paths.read:
        audit.check_named(path)
    for at, upload in enumerate((*uploads, *staged)):
        audit.check_ignored(upload)
        audit.check_links(upload, _DANGLING if at < len(uploads) else _DANGLING_IN_BUCKET)
        audit.check_secrets(upload)
    return [_sentence(text, [*names]) for text, names in audit.findings.items()]


class _Node:
    """The files that a node will have from this computer, and the places that others fill."""

    def __init__(self, uploads: Sequence[Upload], filled: Sequence[str]) -> None:
        places = [(each.destination.rstrip("/"), each) for each in uploads]
        places += [(node_paths.full(place), each) for place, each in places]
        self.places = sorted(places, key=lambda pair: -len(pair[0]))
        self.filled = [*filled, *map(node_paths.full, filled)]

    def locate(self, path: str) -> Iterator[tuple[Upload, str]]:
        """Yield each upload that covers the path, innermost first, with the path's name in it."""
        for place, upload in self.places:
            if is_inside(path, place):
                yield upload, path[len(place) + 1 :] or ROOT

    def has(self, path: str) -> bool:
        return (
            any(name in upload.files for upload, name in self.locate(path))
            or any(is_inside(path, place) or is_inside(place, path) for place in self.filled)
            or any(is_inside(place, path) for place, _ in self.places)
        )

    def resolve(self, path: str) -> str:
        """Return where the links that are sent lead a path."""
        for _ in range(_MOST_HOPS):
            if not (target := self._through_link(path)):
                break
            path = target
        return path

    def _through_link(self, path: str) -> str | None:
        for upload, name in self.locate(path):
            link = next((each for each in _lineage(name) if each in upload.files), ROOT)
            if signatures.is_link(upload.files[link]):
                folder = posixpath.dirname(path.removesuffix(name) + link)
                with suppress(OSError):
                    target = posixpath.join(folder, os.readlink(upload.path(link)))
                    return posixpath.normpath(target + name[len(link) :])
            break
        return None


class _Audit:
    """Collects the names that each kind of warning is about."""

    def __init__(
        self, task: Task, uploads: Sequence[Upload], staged: Sequence[Upload], earlier: Earlier
    ) -> None:
        self.task, self.earlier = task, earlier
        self.paths = command_paths.find(task, earlier.prepared)
        mounts = (*task.buckets, *earlier.prepared.buckets)
        filled = [*(bucket.path for bucket in mounts), *task.volumes, *earlier.prepared.file_mounts]
        if not isinstance(task.workdir, Path) and (task.workdir or earlier.workdir):
            filled.append(WORKDIR)
        self.uploads, self.all_uploads = uploads, [*uploads, *staged]
        self.node = _Node(self.all_uploads, filled)
        self.findings: defaultdict[str, dict[str, None]] = defaultdict(dict)
        # The commands name these paths on the node. They are sent, or are tops of what is ignored.
        self.named: set[str] = set()
        beside_task = [path.parent for path in task.sources[-1:]]
        self.folders = [*dict.fromkeys([*_current_folder(), *beside_task])]

    def check_named(self, spelled: str) -> None:
        """Check a path that a command reads."""
        direct = node_paths.full(spelled)
        path = self.node.resolve(direct)
        substitutes = map(node_paths.full, command_paths.substitutes(spelled))
        if any(map(self.node.has, (path, *substitutes))):
            self.named.add(path)
        elif _CLUTTER.search(self._shown(spelled)) or self._is_result(path):
            return
        elif not self._check_left_out(path) and path == direct:  # A link has its own warning.
            self._check_unsent(spelled)

    def _check_left_out(self, path: str) -> bool:
        """Note the path if it is left out of an upload. Return whether it is."""
        for upload, name in self.node.locate(path):
            if os.path.lexists(upload.path(name)):
                ignored = upload.listing.ignored
                top = next((each for each in _lineage(name) if each in ignored), None)
                if there := top and self._place_of(upload.path(name)):
                    self.findings[_MOVED][f"{name} is {there}"] = None
                elif top and not _is_environment(upload.path(top)):
                    self.named.add(f"{upload.destination}/{top}")
                return True
        return False

    def _check_unsent(self, spelled: str) -> None:
        """Note the path if it names something on this computer that no upload puts there."""
        is_relative = not spelled.startswith(("/", "~"))
        if not (local := self._local(spelled) if is_relative else self._users_own(spelled)):
            return
        shown = self._shown(spelled) + _slash(local)
        folder = self._folder_to_send(spelled if is_relative else None, local)
        if there := self._place_of(local):
            self.findings[_MOVED][f"{shown} is {there}"] = None
        elif folder and not self.task.workdir and not self.earlier.workdir:
            self.findings[self._no_workdir(folder, is_relative)][shown] = None
        else:
            self.findings[_OUTSIDE][shown] = None

    def _folder_to_send(self, relative: str | None, local: str) -> Path | None:
        """Return the folder that, as the workdir, would bring the local path to its place."""
        around = (each for each in self.folders if is_inside(local, str(each)))
        return next(
            (each for each in around if not relative or local == f"{each}/{relative}"), None
        )

    def _local(self, relative: str) -> str | None:
        """Return the file or folder that a relative path would name on this computer."""
        workdir = [self.task.workdir] if isinstance(self.task.workdir, Path) else []
        paths = (os.path.normpath(f"{each}/{relative}") for each in (*workdir, *self.folders))
        is_above = not relative.strip("./")
        found = (each for each in paths if os.path.exists(each) and not _is_environment(each))
        return None if is_above else next(found, None)

    def _users_own(self, absolute: str) -> str | None:
        """Return what an absolute path names on this computer, unless a node may have it too."""
        path = os.path.expanduser(absolute) if absolute.startswith("~/") else absolute
        if not os.path.exists(path) or (self.earlier.absolute_paths and absolute.startswith("/")):
            return None
        projects = [*self.folders, *(each.source for each in self.uploads)]
        wide = (os.path.expanduser("~"), "/")
        if any(is_inside(path, str(each)) for each in projects if str(each) not in wide):
            return path
        # An earlier launch may have mounted anything.
        return None if self.earlier.workdir or _NODES_OWN.fullmatch(absolute) else path

    def _place_of(self, local: str) -> str | None:
        """Return the path on the node of a local file that is sent."""
        for upload in self.uploads:
            if is_inside(local, str(upload.source)):
                name = os.path.relpath(local, upload.source)
                if name in upload.files:
                    place = posixpath.normpath(f"{upload.destination}/{name}")
                    return place.removeprefix(f"{WORKDIR}/")
        return None

    def _no_workdir(self, folder: Path, is_relative: bool) -> str:
        name = self._shown(str(folder))
        flag = shlex.quote(name) if name.isprintable() and len(name) < 40 else "FOLDER"
        fix = f"Add --workdir {flag}" if flag != "." else "Add `workdir: .` or `--workdir .`"
        more = "" if is_relative else ", and use a relative path"
        return f"The task names {{}}, but no workdir will be sent. {fix}{more}."

    def check_ignored(self, upload: Upload) -> None:
        """Note what is ignored, if a command names it or if it looks like input."""
        by_folder, ignored = defaultdict(list), upload.listing.ignored
        for name in ignored:
            by_folder[name.rpartition("/")[0]].append(name)
        with_files = _folders_with_files(upload) if by_folder else set()
        for folder, names in by_folder.items():
            if _CLUTTER.search(folder) or is_gits(folder):
                continue
            is_input = self._is_input_folder(upload, folder, folder in with_files)
            found = (name for name in names if self._is_missed(upload, name, is_input))
            missed = [*islice(found, _MOST_OF_A_FOLDER + 1 if folder else None)]
            for name in missed:
                if folder and is_input and folder not in with_files:  # As after the rule `data/*`.
                    shown = f"{self._name(upload, folder)}/*"
                elif folder and missed[_MOST_OF_A_FOLDER:]:
                    shown = f"files in {self._name(upload, folder)}/"
                else:
                    shown = self._name(upload, name) + _slash(upload.path(name))
                self.findings[_IGNORED[ignored[name]]][shown] = None

    def _is_input_folder(self, upload: Upload, folder: str, has_files: bool) -> bool:
        """Tell whether all that is in a folder of the upload is likely to be wanted."""
        # A folder is mounted for its content, and git's rules may be meant for the project's.
        is_mount = upload.destination != WORKDIR and ".git" not in upload.files
        if is_mount and ".skyignore" not in upload.files:
            return True
        names = _lineage(folder) if folder else []
        is_named = any(f"{upload.destination}/{name}" in self.named for name in names)
        looks_so = any(map(_INPUT_FOLDER.fullmatch, folder.split("/")))
        return looks_so or (is_named and not has_files)

    def _is_missed(self, upload: Upload, name: str, in_input: bool) -> bool:
        """Tell whether the task is likely to look for an ignored file or folder in vain."""
        base, path = name.rpartition("/")[2], f"{upload.destination}/{name}"
        if path in self.named:
            return True
        local = upload.path(name)
        is_input_folder = _INPUT_FOLDER.fullmatch(base) and os.path.isdir(local)
        is_input = in_input or is_input_folder or _INPUT_FILE.search(base)
        if not is_input or base.startswith(".") or _CLUTTER.search(base):
            return False
        is_there = self._is_supplied(path) or self._is_result(path, local)
        return not (is_there or self._is_mounted_elsewhere(local) or _is_empty(local))

    def _is_mounted_elsewhere(self, local: str) -> bool:
        """Tell whether a mount sends the path, or stands in for it under the same name."""
        names = map(posixpath.basename, (*self.node.filled, *self.task.file_mounts))
        sources = (str(each.source) for each in self.all_uploads)
        return os.path.basename(local) in names or any(is_inside(each, local) for each in sources)

    def check_links(self, upload: Upload, text: str) -> None:
        """Note the links that lead somewhere on this computer, and nowhere on a node."""
        for name, signature in upload.files.items():
            if signatures.is_link(signature) and not (_CLUTTER.search(name) or is_gits(name)):
                path, local = posixpath.normpath(f"{upload.destination}/{name}"), upload.path(name)
                target = self.node.resolve(path)
                is_there = _SYSTEM.match(target) or self._is_supplied(target)
                if os.path.exists(local) and not (is_there or self._is_result(target)):
                    may_work = self.earlier.absolute_paths and target.startswith("/")
                    self.findings[_MAY_DANGLE if may_work else text][self._name(upload, name)] = (
                        None
                    )

    def check_secrets(self, upload: Upload) -> None:
        """Note the secret files that are held back, unless `file_mounts` sends them anyway."""
        found, named = upload.listing, {*map(os.path.realpath, self.task.file_mounts.values())}
        held = [name for name in found.secret if os.path.realpath(found.path(name)) not in named]
        for text, names in ((_SECRET, held), (_COMMITTED, found.committed)):
            for name in names:
                self.findings[text][self._name(upload, name)] = None

    def _is_supplied(self, path: str) -> bool:
        relative = path.removeprefix(f"{WORKDIR}/")
        return self.node.has(path) or self.paths.is_made(relative)

    def _is_result(self, path: str, local: str = "") -> bool:
        """Tell whether results are at a node's path, or they come home to `local`."""
        wanted = (node_paths.full(each) for each in (*self.task.results, *self.earlier.results))
        if any(each != WORKDIR and _covers(each, path) for each in wanted):
            return True
        results = self.task.local_results.items()
        arrivals = (f"{folder}/{posixpath.basename(result)}" for result, folder in results)
        return bool(local) and any(_covers(each, local) for each in arrivals)

    def _name(self, upload: Upload, name: str) -> str:
        """Return what a warning calls a file of an upload."""
        path = f"{upload.source}/{name}"
        if isinstance(self.task.workdir, Path) and is_inside(path, str(self.task.workdir)):
            return os.path.relpath(path, self.task.workdir)
        return self._shown(path)

    def _shown(self, path: str) -> str:
        """Return a local path as briefly as the user could type it."""
        for folder in map(str, _current_folder()):
            if is_inside(path, folder):
                return path[len(folder) + 1 :] or "."
        return path


def _covers(result: str, path: str) -> bool:
    """Tell whether a path holds a result, or lies in one."""
    if "**" in result and result.rpartition("/**")[0] == WORKDIR:
        return False
    return node_paths.overlap(result, path)


def _slash(path: str) -> str:
    return "/" if os.path.isdir(path) else ""


def _lineage(name: str) -> list[str]:
    """Return a relative name, and then the folders above it."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _current_folder() -> list[Path]:
    with suppress(OSError):  # It may have been deleted.
        return [Path.cwd()]
    return []


def _folders_with_files(upload: Upload) -> set[str]:
    """Return the folders of which more is sent than a placeholder."""
    parts = (
        name.rpartition("/") for name, kind in upload.files.items() if signatures.is_file(kind)
    )
    return {folder for folder, _, base in parts if not base.startswith((".", "README"))}


def _is_environment(path: str) -> bool:
    """Tell whether the path is in a virtual environment, whatever that is called."""
    folder = path.rpartition("/bin/")[0] or path
    return any(os.path.exists(f"{folder}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))


def _is_empty(path: str) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return not any(entries)
    return False


def _short(name: str, most: int) -> str:
    name = first_few([name])
    return name if len(name) <= most else f"...{name[3 - most :]}"


def _sentence(text: str, names: list[str]) -> str:
    """Fill in as many names as fit."""
    short = [*(_short(name, 45) for name in names[:3]), *names[3:]]
    tries = [text.replace("{}", first_few(short, most), 1) for most in (3, 2, 1)]
    return next((each for each in tries if len(each) <= _LONGEST_WARNING), tries[-1])
