"""Runs rclone against a bucket, and chooses which rclone this node runs.

Those that distributions package are too old to trust, so a pinned release is fetched. Only flags
that 1.53, the last resort, has too are used.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime
from typing import IO, Any, Callable  # The Callable in collections.abc takes no [] on Python 3.8.

from .. import node, pinned, programs
from ..wire import Refusal

Progress = Callable[[int], None]  # It gets the bytes moved so far.

OURS = ".sky-ext"  # This folder of a bucket holds our records, and none of the user's files.

RESTARTED = "the node has restarted, and credentials do not outlast that"
_NOT_FOUND = 3  # This is an exit code of rclone.
_REQUEST_SECONDS = 180
_STALL_SECONDS = 1800  # Hashing one huge file shows no progress either.
_MOST_ERRORS = 20  # With no file moved, the others would only fail in the same way.
_BOUNDS = ("--contimeout=15s", "--timeout=120s", "--low-level-retries=3", "--use-json-log")
_COPY = ("-v", "--stats=1s", "--transfers=8", "--checkers=32")
_ALL_FILES = ("--recursive", "--files-only")
_NAMED = ("--ignore-times", "--no-traverse", "--files-from=/dev/stdin")
# An image's own rclone or cloud settings must not redirect us.
_INHERITED = re.compile(r"PATH|HOME|LD_LIBRARY_PATH|SSL_CERT_\w+|(?i:\w+_proxy)")
_VARIABLE = "env."  # Options that start so are rclone's environment, and not its settings.
# rclone has one exit code for all of these, and for a refusal too.
_NO_WAY_THERE = re.compile(
    r"dial tcp|proxyconnect|socks connect|x509:|tls:|TLS handshake|i/o timeout|no such host"
    r"|connection reset|request send failed|send request failed|Proxy Authentication|Bad Gateway"
)

RELEASE = pinned.Release(
    "rclone",
    # Mounts by 1.53, 1.60 and 1.61 were seen to lose a folder that is renamed as it uploads.
    (1, 63, 1),
    "https://github.com/rclone/rclone/releases/download/v{version}/rclone-v{version}-{os}-{arch}.zip",
    # The checksums are the ones in cashapp/hermit-packages, and unrelated projects pin the same.
    (
        pinned.Pin(
            "1.73.3",
            "sha256",
            {
                "linux-amd64": "70278c22b98c7d02aed01828b70053904dbce4c8a1a15d7781d836c6fdb036ea",
                "linux-arm64": "ed2a638b4cb15abe4f01d6d9c015f3a1cb41aa7a17c96db2725542c61f353b8e",
            },
        ),
        pinned.Pin(
            "1.75.0",
            "sha256",
            {
                "linux-amd64": "aa2804e08f48250e71009c727124b6341cd0288465804a9a09d14663cabafbaa",
                "linux-arm64": "d0ad88ba4c8e285b7c9efa591e0ab643280a91741e13c27f3a9c0957ccfa5203",
            },
        ),
    ),
)
_CHOICE_SECONDS = 300  # A launch with several buckets then waits only once for a dead address.


class Failure(Refusal):
    """rclone gave up. The argument is its reason, in one line."""

    hint = "Check the bucket's name, the endpoint and the credentials in the task's secrets."


class Unreachable(Failure):
    """The store did not answer, so it has said nothing about the credentials."""

    hint = (
        "Check the endpoint, and the node's network. If that needs a proxy or its own "
        "certificates, set https_proxy or SSL_CERT_FILE in the task's envs."
    )


class Missing(Failure):
    """There is no such bucket."""


class Remote:
    """A bucket, or a folder in one. Its credentials are in a file in the node's memory."""

    def __init__(self, key: str, location: str) -> None:
        self.key = key
        self.config = f"{node.MEMORY}/bucket-{key}.conf"
        self.location = location  # It is BUCKET or BUCKET/PREFIX.
        self.root = f"bucket:{location}"

    def configure(self, options: dict[str, str]) -> bool:
        """Store the options, and return whether they or the program have changed.

        A backend's option belongs here: as a flag or variable it would rename a mount's cache.
        """
        program, version = chosen_program()
        if options["type"] == "s3" and version[:2] == (1, 60):
            options = {**options, "no_head": "true"}  # R2 refuses its check after an upload.
        variables = json.dumps(network_variables(options))
        settings = [pair for pair in options.items() if not pair[0].startswith(_VARIABLE)]
        lines = [f"# for {program}", f"#{variables}", "[bucket]", *map(" = ".join, settings), ""]
        text = "\n".join(lines)
        with suppress(FileNotFoundError), open(self.config, encoding="utf-8") as file:
            if file.read() == text:
                return False
        node.write(self.config, text)
        return True

    def at(self, folder: str) -> Remote:
        """Return another folder of the bucket, named from this one, with the same credentials."""
        return Remote(self.key, os.path.normpath(f"{self.location}/{folder}"))

    def environment(self) -> dict[str, str]:
        """Return rclone's variables: the node's network settings, and over them the task's."""
        found = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        with suppress(FileNotFoundError), open(self.config, encoding="utf-8") as file:
            for line in file:
                if line.startswith("#{"):
                    found.update(json.loads(line[1:]))
        return found

    def command(self, *arguments: str) -> list[str]:
        return [chosen_program()[0], f"--config={self.config}", *_BOUNDS, *arguments]

    def probe(self) -> None:
        """Raise unless it can be listed. A folder that is not there lists quickly."""
        self._ask("lsf", f"{self.root}/.sky-ext-probe/")

    def create(self) -> None:
        bucket = self.root.partition("/")[0]
        self._ask("mkdir", bucket, RCLONE_CONFIG_BUCKET_NO_CHECK_BUCKET="false")

    def probe_or_create(self) -> None:
        try:
            self.probe()
        except Missing:
            self.create()

    def object_version(self) -> str:
        """Return the time and size of the one object that the location names.

        Empty for a folder.
        """
        parent, _, name = self.location.rpartition("/")
        if not parent:
            return ""
        flags = ("--files-only", "--format=ts", "--no-traverse", "--files-from=/dev/stdin")
        with suppress(Failure):  # `probe` gives the better reason.
            found = self._ask("lsf", *flags, f"bucket:{parent}", given=f"/{name}\n")
            return found.decode(errors="replace").strip()
        return ""

    def download(self, folder: str, unless_in: str | None, progress: Progress) -> None:
        """Fetch into `folder` all that is not, the same, in the folder `unless_in`."""
        # Old versions would set the time of what they compare with, and so make it look changed.
        compare = [f"--compare-dest={unless_in}", "--no-update-modtime"] if unless_in else []
        flags = ("--retries=3", "--use-server-modtime", f"--exclude={OURS}/**", *compare)
        self._copy([*flags, self.root, folder], "", progress)

    def fetch(self, names: Iterable[str], folder: str, progress: Progress) -> None:
        self._copy([*_NAMED, "--retries=3", self.root, folder], _listed(names), progress)

    def upload(
        self, folder: str, names: Collection[str], progress: Progress, as_they_are: bool = False
    ) -> None:
        """Send these files, and return once the store holds them all.

        Unless they go `as_they_are`, a file that changes on the way fails, and leaves its object
        as it was. rclone sees such a change only when it reads with one thread.
        """
        if not names:
            return
        flags = ["--retries=1", "--copy-links", "--multi-thread-streams=0"]
        flags += ["--local-no-check-updated"] if as_they_are else []
        self._copy([*_NAMED, *flags, folder, self.root], _listed(names), progress)
        held = self.stamps(names)
        # rclone passes over a name that it would spell otherwise, and says nothing.
        for name in sorted(set(names) - held.keys()):
            with open(f"{folder}/{name}", "rb") as file:
                self._ask("rcat", f"{self.root}/{name}", source=file)

    def copy_to(self, other: Remote, names: Collection[str], progress: Progress) -> None:
        """Copy objects within the store, or through this node if the key may not copy."""
        arguments = [*_NAMED, "--retries=1", self.root, other.root]
        try:
            if names:
                self._copy(arguments, _listed(names), progress)
        except Unreachable:
            raise
        except Failure:
            self._copy(["--disable=copy", *arguments], _listed(names), progress)

    def duplicate(self, name: str, new_name: str) -> None:
        arguments = ["--retries=1", "--ignore-times", f"{self.root}/{name}"]
        self._copy([*arguments, f"{self.root}/{new_name}"], "", lambda _: None, "copyto")

    def stamps(self, names: Collection[str]) -> dict[str, str]:
        """Return the `stamp` of each of these objects that exists."""
        if not (listed := _listed(names)):
            return {}
        flags = (*_ALL_FILES, "--no-traverse", "--files-from=/dev/stdin", "--checkers=32")
        return {each["Path"]: _stamp_of(each) for each in self._list(*flags, given=listed)}

    def sizes(self) -> dict[str, int]:
        """Return the size of every object in this folder and below it."""
        return {each["Path"]: each["Size"] for each in self._list(*_ALL_FILES, "--no-modtime")}

    def entries(self) -> dict[str, int | None]:
        """Return what is directly in this folder: each object's size, and None for each folder."""
        listed = self._list("--no-modtime")
        return {each["Path"]: None if each["IsDir"] else each["Size"] for each in listed}

    def read_all(self) -> dict[str, Any]:
        """Return the content of each small object in this folder, or None if it is not JSON."""
        with tempfile.TemporaryDirectory(dir=node.MEMORY) as folder:
            with suppress(Missing):
                self._ask("copy", "--max-depth=1", "--retries=3", self.root, folder)
            return {name: node.load(f"{folder}/{name}") for name in os.listdir(folder)}

    def write(self, name: str, data: Any) -> None:
        self._ask("rcat", f"{self.root}/{name}", given=json.dumps(data))

    def read(self, name: str, offset: int, count: int) -> bytes:
        return self._ask("cat", f"--offset={offset}", f"--count={count}", f"{self.root}/{name}")

    def delete(self, names: Collection[str]) -> None:
        if listed := _listed(names):
            self._ask("delete", "--no-traverse", "--files-from=/dev/stdin", self.root, given=listed)
        for name in names:
            if not can_be_listed(name):
                self._ask("deletefile", f"{self.root}/{name}")

    def _list(self, *flags: str, given: str = "") -> list[dict[str, Any]]:
        with suppress(Missing):
            listed = self._ask("lsjson", "--no-mimetype", *flags, self.root, given=given)
            return list(json.loads(listed))
        return []

    def _ask(
        self, *arguments: str, given: str = "", source: IO[bytes] | None = None, **env: str
    ) -> bytes:
        seconds = _REQUEST_SECONDS + given.count("\n") // 10  # Each name takes a request.
        try:
            done = subprocess.run(
                self.command("--retries=1", *arguments),
                stdin=source,
                input=None if source else given.encode(),
                capture_output=True,
                env={**self.environment(), **env},
                timeout=None if source else seconds,
            )
        except subprocess.TimeoutExpired:
            raise Unreachable(f"no answer in {seconds} s") from None
        if done.returncode:
            reason = last_reason(done.stderr) or f"rclone exited with code {done.returncode}"
            raise Missing(reason) if done.returncode == _NOT_FOUND else _failure(reason)
        return done.stdout

    def _copy(
        self, arguments: list[str], given: str, progress: Progress, verb: str = "copy"
    ) -> None:
        """Run a copy, and follow its log. If we die, rclone's next log line ends it too."""
        pipe, watch = subprocess.PIPE, _Watch(progress)
        command = self.command(verb, *_COPY, *arguments)
        with subprocess.Popen(
            command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, env=self.environment()
        ) as process:
            assert process.stdin and process.stderr
            try:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(given.encode())
                for entry in map(_entry, process.stderr):
                    watch.see(entry)
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise _failure(watch.reason or f"rclone exited with code {process.returncode}")


def network_variables(options: dict[str, str]) -> dict[str, str]:
    """Return the task's proxies and certificates, from among a bucket's options."""
    found = {
        name[len(_VARIABLE) :]: value
        for name, value in options.items()
        if name.startswith(_VARIABLE)
    }
    return {
        name: node.resolve(value) if name.startswith("SSL_") else value
        for name, value in found.items()
    }


def stamp(path: str) -> str:
    """Return a file's size and time, as the store will report them for its object."""
    status = os.stat(path)
    return f"{status.st_size}:{status.st_mtime_ns // 1000}"


def can_be_listed(name: str) -> bool:
    """Tell whether a name survives rclone's lists, which hold one a line and strip its spaces."""
    return name.isprintable() and name == name.strip()


def last_reason(log: bytes) -> str:
    entries = [entry for entry in map(_entry, log.splitlines()) if entry["msg"].strip()]
    return _reason(entries[-1]) if entries else ""


def choose_program(url: str | None, sha256: str | None, network: dict[str, str]) -> list[str]:
    """Settle on a program, for all later work on buckets. Return warnings.

    `network` has the task's variables for proxies and certificates.
    """
    before, source = node.load(_choice_path()), [url, sha256, network]
    if before and before["source"] == source and time.time() < before["until"]:
        return []
    warnings = []
    try:
        path = pinned.ensure(
            RELEASE, f"{node.PERSISTENT_DIR}/programs", url, sha256, network=network
        )
    except pinned.Unavailable as error:
        cause, hint = error.args
        try:  # An old one still copies, and some hosts reach only a package mirror.
            path = programs.ensure("rclone")
        except Refusal as refusal:
            raise Refusal(f"{cause} {refusal.args[0]}", hint) from None
        warnings.append(f"{cause} The older {path} is used. {hint}")
    use_program(path, source)
    return warnings


def use_program(path: str, source: object = None) -> None:
    """Record the program for all later work. `source` is the settings that it was chosen by."""
    choice = {"path": path, "version": pinned.version(path), "source": source}
    node.save(_choice_path(), {**choice, "until": time.time() + _CHOICE_SECONDS})


def has_program() -> bool:
    return os.path.exists(_choice_path())


def chosen_program() -> tuple[str, tuple[int, ...]]:
    """Return the program and its version."""
    if not (choice := node.load(_choice_path())):
        raise Failure(RESTARTED)
    return choice["path"], tuple(choice["version"])


def check_can_mount() -> None:
    if (version := chosen_program()[1]) < RELEASE.oldest:
        raise Refusal(
            f"a mount by rclone {'.'.join(map(str, version))} can lose writes",
            "Launch again once the node can fetch a newer one: see rclone_url in config.yaml.",
        )


class _Watch:
    """Follows the log of a copy, and gives up on one that gets nowhere."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.reason = ""
        self.counts: list[int] = []
        self.moved = time.monotonic()

    def see(self, entry: dict[str, Any]) -> None:
        if not (stats := entry.get("stats")):
            if entry.get("level") not in ("info", "debug") and entry["msg"]:
                self.reason = _reason(entry)
            return
        self.progress(stats["bytes"])
        counts = [stats.get(name, 0) for name in ("bytes", "checks", "transfers", "listed")]
        if counts != self.counts:
            self.counts, self.moved = counts, time.monotonic()
        if stats["errors"] >= _MOST_ERRORS and not stats["transfers"]:
            raise _failure(self.reason)
        if time.monotonic() - self.moved > _STALL_SECONDS:
            raise Unreachable(f"no progress in {_STALL_SECONDS} s")


def _entry(line: bytes) -> dict[str, Any]:
    """Parse a line of rclone's log.

    Old versions end in plain text, whose indented lines add only request ids.
    """
    text = line.decode(errors="replace")
    with suppress(ValueError, TypeError):
        return {"msg": "", **json.loads(text)}
    return {"msg": "" if text[:1].isspace() else text}


def _reason(entry: dict[str, Any]) -> str:
    text = " ".join(entry["msg"].partition("\n\t")[0].split())
    text = re.sub(r"^[\d/]+ [\d:]+ |^(Failed to \w+( with \d+ errors)?: )", "", text)
    text = re.sub(r"sig=[^&\s\"]+", "sig=***", text)  # Azure's errors quote the signed URL.
    text = re.sub(r"(?<=//)[^/\s]*@", "", text)  # A proxy's address may hold a password.
    return text.rpartition("last error was: ")[2][:400].rstrip(".")


def _failure(reason: str) -> Failure:
    return Unreachable(reason) if _NO_WAY_THERE.search(reason) else Failure(reason)


def _listed(names: Iterable[str]) -> str:
    return "".join(f"/{name}\n" for name in names if can_be_listed(name))


def _stamp_of(listed: dict[str, Any]) -> str:
    whole, fraction, zone = re.split(r"(\.\d+|)(?=Z|[-+]\d\d:)", listed["ModTime"], maxsplit=1)
    seconds = int(datetime.strptime(whole + zone, "%Y-%m-%dT%H:%M:%S%z").timestamp())
    return f"{listed['Size']}:{seconds * 10**6 + int(fraction[1:7].ljust(6, '0'))}"


def _choice_path() -> str:
    return f"{node.MEMORY}/rclone.json"
