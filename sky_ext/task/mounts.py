"""Reads what goes to a task's nodes and what comes back.

`workdir`, `file_mounts` and `volumes` go there, and `results`, `metrics` and `notify` come back.
`checkpoints` do both. A bucket is named by a URL, or by a mapping with `name` and `store`.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sky_ext.agent.filesystem import is_inside, is_pattern, mount_points, overlap
from sky_ext.errors import UsageError
from sky_ext.task import values
from sky_ext.task.forms import (
    Either,
    Fields,
    Key,
    ListOf,
    MapOf,
    Scalar,
    Section,
    Text,
    ignored,
    refused,
)
from sky_ext.task.parsing import Invalid, Node, ProblemReport
from sky_ext.task.spec import NOTIFY_SECRET, Bucket, Checkpoints, GitSource
from sky_ext.task.variables import Variables

SCHEMES = {
    "s3": "s3",
    "gs": "gcs",
    "r2": "r2",
    "cos": "ibm",
    "oci": "oci",
    "nebius": "nebius",
    "cw": "coreweave",
    "vastdata": "vastdata",
}
_NO_HF = "Download it in `setup`, with `hf download`."
_NAME_RULE = "Use letters, digits, '-', '_' and '.'. If it comes from a variable, give it a value."
_NO_TUNING = "Mounts are not tuned per bucket."
_CREATE_FIRST = "Run `sky-ext volumes create`, then mount the volume by name."
_REMOTE_WORKDIR = "~/sky_workdir"
_NOT_ONE_JOBS = ("~/.cache", "~/.ssh", "/tmp", "/root", "/home", "/usr", "/opt", "/var", "/etc")


def _bucket_name(text: str) -> str:
    return values.match(r"[a-z0-9][-\w.]{0,254}", text)[0]


def _at_region(text: str) -> tuple[str, str | None]:
    """Split NAME@REGION, which is how OCI's buckets may be written."""
    name, at, region = text.partition("@")
    if at and not re.fullmatch(r"[-a-zA-Z0-9]+", region):
        raise Invalid("has no valid region after '@'", "Write it like my-bucket@us-ashburn-1.")
    return name, region.lower() or None


def _name_key(text: str) -> str:
    _bucket_name(_at_region(text)[0])
    return text


def _source(text: str) -> Bucket | str:
    """Parse a bucket's URL, leaving its path on the node empty, or return a local path as it is."""
    if not (url := re.match(r"([a-zA-Z][a-zA-Z0-9]*)://(.*)", values.word(text))):
        return text
    scheme, rest = url[1].lower(), url[2]
    account = region = None
    if azure := re.fullmatch(r"([a-z0-9]+)\.blob\.core\.windows\.net/(.*)", rest, re.IGNORECASE):
        store, account, rest = "azure", azure[1].lower(), azure[2]
        if "?" in rest:
            raise Invalid("carries a token", "Remove it, and give credentials as secrets.")
    elif scheme in SCHEMES:
        store = SCHEMES[scheme]
    else:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        fix = f"Use {known} or https://ACCOUNT.blob.core.windows.net/; fetch others in `setup`."
        raise Invalid("is not a URL of a supported store", _NO_HF if scheme == "hf" else fix)
    if store == "ibm":
        region, _, rest = rest.partition("/")
    name, _, prefix = rest.partition("/")
    if store == "oci":
        name, region = _at_region(name)
    try:
        return Bucket(
            "", store, _bucket_name(name), prefix.strip("/"), account=account, region=region
        )
    except ValueError:
        raise Invalid("has no valid bucket name", _NAME_RULE) from None


SOURCE = Scalar(_source, "a path or a URL", "Write a local path, or a URL such as s3://bucket.")
_STORE = values.choice(*SCHEMES.values(), "azure", "volume", "hf")
STORAGE = Section(
    {
        "name": Key(Scalar(_name_key, "a bucket's name", _NAME_RULE), "Made when it is missing."),
        "source": Key(Either(SOURCE, ListOf(SOURCE, "")), "A bucket's URL, or paths to upload."),
        "store": Key(_STORE, "Who keeps the bucket. The default is s3."),
        "mode": Key(values.choice("MOUNT", "COPY", "MOUNT_CACHED"), "The default is MOUNT."),
        "persistent": Key(values.BOOLEAN, "Buckets are never deleted; false draws a notice."),
        "type": ignored(_NO_TUNING),
        "config": ignored(_NO_TUNING),
    }
)


def _git_word(text: str) -> str:
    return values.match(r"[^-\s]\S*", values.word(text))[0]  # Git takes `-x` for an option.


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
FILE_MOUNTS = MapOf(Either(SOURCE, STORAGE), "Write `PATH_ON_NODE: SOURCE` lines, with no '-'.")
_VOLUME = Section(
    {
        "name": Key(values.WORD, "A volume from `sky-ext volumes ls`."),
        "size": refused(_CREATE_FIRST),
    }
)
VOLUMES = MapOf(Either(values.WORD, _VOLUME), "Write `PATH_ON_NODE: VOLUME` lines, with no '-'.")


class Mounts:
    """Collects a task's mounts, and checks that no two share a path.

    Local paths need not exist when it is `offline`.
    """

    def __init__(self, variables: Variables, report: ProblemReport, offline: bool) -> None:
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

    def checkpoints(self, fields: Fields) -> Checkpoints | None:
        """Return the task's checkpoints. Call it after the mounts, which a restore must spare."""
        given, line = fields.get("checkpoints"), fields.line_of("checkpoints")
        keys = given if isinstance(given, Fields) else {"path": given}
        if isinstance(given, Fields) and "path" not in given.nodes:
            self._report.problem(line, "`checkpoints` names no folder.", "Add `path: ckpt`.")
        if not (path := keys.get("path")):
            return None
        shared = [*(each.path for each in self.buckets if each.mode != "COPY"), *self.volumes]
        covered = [each for each in (_REMOTE_WORKDIR, *self._taken) if is_inside(each, path)]
        if "$" in path and not self._offline:
            cause = f"checkpoints: {path} has a variable that has no single value at the launch."
            fix = "Give it one in `envs`, or leave it out: each job and trial has its own folder."
            self._report.problem(line, cause, fix)
        elif mount := next((each for each in shared if overlap(each, path)), None):
            cause = f"checkpoints: {path} overlaps the mount at {mount}, which other jobs may use."
            fix = "Name a folder outside it. To keep the saves in a bucket, add `to: URL`."
            self._report.problem(line, cause, fix)
        elif covered or path in _NOT_ONE_JOBS or path.startswith("~/.sky_ext"):
            what = covered[0] if covered else "other programs' files"
            cause = f"checkpoints: {path} holds {what}, and a restore replaces the whole folder."
            self._report.problem(line, cause, "Name a folder that is only for them, such as ckpt.")
        return Checkpoints(path, keys.get("to"), keys.get("every") or 0)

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
            source = _storage_bucket(source, uploads, self._report)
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
        """Return the path on the node, starting with `/` or `~`.

        A relative one is in the workdir.
        """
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
        """Make a local path absolute. As in SkyPilot, it starts at the current folder."""
        path = Path(os.path.abspath(os.path.expanduser(text)))
        if not self._offline and not os.path.exists(path):
            folder = os.path.dirname(self._report.source)
            if folder and os.path.exists(os.path.join(folder, text)):
                fix = f"Paths start at the current folder. Run the command in {folder}."
            else:
                fix = f"Check the path. A relative one starts at the current folder, {Path.cwd()}."
            self._report.problem(node.line, f"{place}: {node.shown} does not exist here.", fix)
        return path


def _storage_bucket(
    fields: Fields, uploads: tuple[Path, ...], report: ProblemReport
) -> Bucket | None:
    """Return the bucket that a mapping describes, or None if it is wrong."""
    place, store, source = fields.place, fields.get("store"), fields.get("source")
    mode = fields.get("mode", "MOUNT")
    if fields.get("persistent") is False:
        text = f"{place}.persistent is ignored. Buckets are never deleted."
        report.notice(fields.line_of("persistent"), text)
    name, region = _at_region(fields.get("name", ""))
    if region and (source.store if isinstance(source, Bucket) else store) != "oci":
        cause = f"{place}.name: only a bucket of the store oci takes '@REGION'."
        report.problem(fields.line_of("name"), cause, "Remove that part, or add `store: oci`.")
    elif store == "hf":
        report.problem(fields.line_of("store"), f"{place}: the store hf is not supported.", _NO_HF)
    elif isinstance(source, Bucket):
        _check_beside_url(fields, source, report)
        return replace(source, mode=mode, region=source.region or region)
    elif isinstance(source, list) and any(isinstance(item, Bucket) for item in source):
        cause = f"{place}.source: a list holds local paths only."
        report.problem(fields.line_of("source"), cause, "Give each bucket a mount of its own.")
    elif name:
        if "store" not in fields.nodes:
            report.notice(fields.line, f"{place} names no store, so s3 is taken.")
        named = Bucket("", store or "s3", name, mode=mode, region=region)
        return replace(named, create=True, uploads=uploads)
    elif "name" not in fields.nodes and (source is not None or "source" not in fields.nodes):
        fix = "Add `name`, or give its URL as `source`. To copy local files, write `PATH: LOCAL`."
        report.problem(fields.line, f"{place} names no bucket.", fix)
    return None


def _check_beside_url(fields: Fields, bucket: Bucket, report: ProblemReport) -> None:
    if fields.get("store", bucket.store) != bucket.store:
        cause = f"{fields.place}: store is {fields['store']}, but the URL is of {bucket.store}."
        report.problem(fields.line_of("store"), cause, "Remove `store`, or change the URL.")
    if _at_region(fields.get("name", bucket.name))[0] != bucket.name:
        text = f"{fields.place}.name is ignored. The URL names the bucket."
        report.notice(fields.line_of("name"), text)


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


def _one_path(text: str) -> str:
    if "://" in text:
        raise Invalid("is a URL", "Name the path that the job writes on its node.")
    if is_pattern(text):
        raise Invalid("is a pattern", "Name one path, without `*`, `?` or `[`.")
    if text.startswith("~") and not text.startswith("~/"):
        raise ValueError
    home = re.match(r"\$HOME(?=/)|\$\{HOME\}(?=/)", text)
    return _on_node(f"~{text[home.end() :]}" if home else text)


def _bucket(text: str) -> Bucket:
    if not isinstance(found := _source(text), Bucket):
        raise ValueError
    return found


_FOLDER = Scalar(_one_path, "a folder on the node", "Write a path such as ckpt.")
_BUCKET = Scalar(
    _bucket, "a bucket's URL", "Write s3://BUCKET/FOLDER, or leave it out to need no bucket."
)
CHECKPOINTS = Either(
    _FOLDER,
    Section(
        {
            "path": Key(_FOLDER, "The folder that the job saves into, and resumes from."),
            "to": Key(_BUCKET, "A bucket for the saves, in place of the controller's disk."),
            "every": Key(values.DELAY, "The least time between saves."),
        }
    ),
)
METRICS = Scalar(_one_path, "a file on the node", "Write a path such as metrics.json.")
RESULTS = MapOf(SOURCE, "Write `PATH_ON_NODE: FOLDER_OR_BUCKET` lines, with no '-'.")


class _Webhook(Text):
    """A webhook's URL. It is a secret, so no message repeats it."""

    def convert(self, value: str, node: Node, place: str, report: ProblemReport) -> str | None:
        if re.fullmatch(r"https?://[!-.0-~]+(/[!-~]*)?", url := value.strip()):
            return url
        fix = "Paste the whole webhook address, which starts with https://."
        report.problem(node.line, f"{place} is not a URL.", fix)
        return None


NOTIFY = _Webhook()


def webhook_in(secrets: Mapping[str, str]) -> str | None:
    """Return the webhook's URL among these secrets, for `start`, which has no task file."""
    if NOTIFY_SECRET not in secrets:
        return None
    report = ProblemReport("The command", UsageError)
    url = NOTIFY.convert(secrets[NOTIFY_SECRET], Node(None), NOTIFY_SECRET, report)
    report.raise_problems()
    return url


def build_results(
    given: Fields, variables: Variables, report: ProblemReport, offline: bool
) -> dict[str, Path | Bucket]:
    """Return each result's destination, by its path on the head."""
    found: dict[str, Path | Bucket] = {}
    for key, place in given.items():
        node = given.nodes[key]
        path = variables.fill(Node(key, node.line))
        if not str(path.value).strip():
            report.problem(node.line, "A result has no path.", "Name a file, folder or pattern.")
        elif node.value is None:
            cause = f"The result {path.shown} has no destination."
            report.problem(node.line, cause, "Give a local folder or a bucket's URL, such as `.`.")
        elif place is not None:
            if isinstance(place, str):
                place = Path(os.path.abspath(os.path.expanduser(place)))
                if not offline and not _can_be_a_folder(place):
                    cause = f"The result {path.shown} cannot be written to {node.shown}."
                    report.problem(node.line, cause, "Name a folder that you may write in.")
            found[posixpath.normpath(str(path.value).strip())] = place
    return found


def drives(results: Mapping[str, Path | Bucket]) -> tuple[Path, ...]:
    """Return the mount points that the local destinations are on now."""
    folders = (place for place in results.values() if isinstance(place, Path))
    return tuple(dict.fromkeys(drive_of(Path(os.path.realpath(each))) for each in folders))


def drive_of(real: Path) -> Path:
    """Return the nearest mount point at or above a path."""
    listed = mount_points()
    return next(p for p in (real, *real.parents) if str(p) in listed or os.path.ismount(p))


def _can_be_a_folder(path: Path) -> bool:
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
