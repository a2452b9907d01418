"""Asks a cluster's API through the user's kubectl, which knows every way to log in.

Requests go by path, since kubectl would otherwise first fetch the server's lists of types.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from sky_ext import errors, waiting
from sky_ext.provision.kit import programs
from sky_ext.provision.kubernetes.patches import CONTAINER
from sky_ext.provision.retry import Throttled, Transient, retrying

Object = dict[str, Any]
ROLE_HINT = "Ask the cluster's administrator for the Role in docs/clouds/kubernetes.md."
_REQUEST_SECONDS = 20
_CALL_SECONDS = 60.0  # A credential plugin may be slow.
_WATCH_SECONDS = 240
_REFUSAL = re.compile(r'Error from server(?: \((\w+)\))?: (.*)|(The \w+ ".*?" is invalid:.*)', re.S)
_OUTAGES = ("InternalError", "ServiceUnavailable", "Timeout", "ServerTimeout", "")
_NO_LOGIN = re.compile(
    r"must be logged in|getting credentials|enter Username|for Password|\(Unauthorized\)"
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class Refusal(errors.InvalidRequest):
    """The server has refused a request. `reason` is its word for that, such as Forbidden."""

    def __init__(self, message: str, hint: str = "", reason: str = "") -> None:
        super().__init__(message, hint)
        self.reason = reason


class NoRight(errors.CredentialsRejected):
    """The user's roles do not allow a request."""


@dataclass(frozen=True)
class Place:
    """One namespace of one cluster. A record keeps it, so a later shell's choices do not count."""

    context: str
    namespace: str
    kubeconfig: tuple[str, ...]
    server: str  # This fingerprint tells whether the context still leads to the same cluster.

    @classmethod
    def of_cluster(cls, provider: Mapping[str, Any]) -> Place:
        if provider["version"] > 1:
            raise errors.StateError("A newer sky-ext made this cluster.", "Upgrade sky-ext.")
        stored = provider["place"]
        files = tuple(stored["kubeconfig"])
        # The user may have moved the file. `confirm` keeps another cluster from answering for it.
        files = files if any(map(os.path.exists, files)) else kubeconfig_files()
        return cls(stored["context"], stored["namespace"], files, stored["server"])

    def to_json(self) -> Object:
        return {**asdict(self), "kubeconfig": list(self.kubeconfig)}

    @property
    def title(self) -> str:
        return f"k8s/{self.context}"

    @property
    def kubectl(self) -> tuple[str, ...]:
        return (*_kubectl(self.kubeconfig), f"--context={self.context}")

    def typed(self, words: str) -> str:
        """Return a command for the user to type."""
        return f"`kubectl --context {self.context} -n {self.namespace} {words}`"

    def path(self, kind: str, name: str = "") -> str:
        inside = f"/api/v1/namespaces/{quote(self.namespace, safe='')}/{kind}"
        return f"{inside}/{quote(name, safe='')}" if name else inside

    def listing(self, path: str, **query: str) -> Object:
        """Return a whole list. Any refusal but for lack of a right means that it is not known."""
        try:
            found = retrying(lambda: self._call("get", _with_query(path, query)))
        except Refusal as error:
            raise errors.CloudUnreachable(error.message, self._check_hint) from error
        if not isinstance(found.get("items"), list) or found["metadata"].get("continue"):
            raise errors.CloudUnreachable(f"{self.title} gave no whole list.", self._check_hint)
        return found

    def items(self, kind: str, **query: str) -> list[Object]:
        return list(self.listing(self.path(kind), **query)["items"])

    def get(self, kind: str, name: str) -> Object | None:
        try:
            return retrying(lambda: self._call("get", self.path(kind, name)))
        except Refusal as error:
            self._check_missing(error, name)
            return None

    def ask(self, path: str, review: Object) -> Object:
        """Put a question that the API takes as a create, and that changes nothing."""
        return retrying(lambda: self._call("create", path, review))

    def create(self, kind: str, body: Object) -> None:
        """Send one create, in which a field that the server does not know is an error."""
        path = f"{self.path(kind)}?fieldValidation=Strict"
        with waiting.uninterruptible():  # It must have landed before any clean-up looks.
            retrying(lambda: self._call("create", path, body), Throttled)

    def delete(self, kind: str, name: str) -> None:
        # With no grace at all, the object would go before its processes are known to have ended.
        options = {"apiVersion": "v1", "kind": "DeleteOptions", "gracePeriodSeconds": 1}
        try:
            retrying(lambda: self._call("delete", self.path(kind, name), options))
        except Refusal as error:
            self._check_missing(error, name)

    def log(self, pod: str, container: str = CONTAINER) -> str:
        path = _with_query(
            f"{self.path('pods', pod)}/log", {"container": container, "tailLines": "200"}
        )
        return self._checked(_run((*self._asking, "get", "--raw", path))).decode(errors="replace")

    def entrance(self, pod: str, script: str) -> tuple[str, ...]:
        """Return the command that runs this POSIX sh in a pod, with our input and output."""
        where = (f"--namespace={self.namespace}", "exec", "-i", "--quiet", "-c", CONTAINER, pod)
        return (*self.kubectl, *where, "--", "sh", "-c", script)

    def bulk_entrance(self, pod: str, script: str) -> tuple[str, ...]:
        """Return `entrance` over SPDY, which some proxies refuse.

        The API server passes that on as it is, whereas it has to translate a WebSocket.
        """
        return ("env", "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false", *self.entrance(pod, script))

    def run(self, pod: str, script: str, stdin: bytes, timeout: float) -> str:
        """Run a script that must succeed in a pod, and return its output."""
        return self._checked(_run(self.entrance(pod, script), stdin, timeout)).decode(
            errors="replace"
        )

    def confirm(self) -> None:
        """Raise unless the context still leads to our cluster. Another would list none of ours."""
        now = contexts(self.kubeconfig).get(self.context)
        if not now or now.server != self.server:
            raise errors.AccountMismatch(
                f"The context {self.context} in {os.pathsep.join(self.kubeconfig)} now leads to "
                "another cluster than the one that was launched on.",
                "Put the old context back. If that cluster is gone for good, forget what ran "
                "there with `sky-ext down --purge`.",
            )

    @property
    def _asking(self) -> tuple[str, ...]:
        return (*self.kubectl, f"--request-timeout={_REQUEST_SECONDS}s")

    @property
    def _check_hint(self) -> str:
        return f"Check your network and VPN, and that {self.typed('get pods')} works."

    def _check_missing(self, error: Refusal, name: str) -> None:
        """Raise unless the server itself says that it lacks the object, as no proxy can."""
        if not (error.reason == "NotFound" and f'"{name}" not found' in error.message):
            raise errors.CloudUnreachable(error.message, self._check_hint) from error

    def _call(self, verb: str, path: str, body: Object | None = None) -> Object:
        words = (*self._asking, verb, "--raw", path, *(("-f", "-") if body else ()))
        output = self._checked(_run(words, json.dumps(body).encode() if body else b""))
        with suppress(ValueError):
            if isinstance(found := json.loads(output), dict) and "metadata" in found:
                return found
        raise Transient(f"The answer of {self.title} is not Kubernetes'.", self._check_hint)

    def _checked(self, done: subprocess.CompletedProcess[bytes]) -> bytes:
        """Return a command's output, or raise its failure, typed by the launcher's next move."""
        if not done.returncode:
            return done.stdout
        said = _words(done.stderr) or f"kubectl exited with {done.returncode}"
        if _NO_LOGIN.search(said):
            hint = f"Log in again, until {self.typed('get pods')} works without a prompt."
            raise errors.CredentialsRejected(f"{self.title} refuses your login: {said}.", hint)
        if re.search(r"context .* does not exist|context was not found|no server found", said):
            hint = f"Put it back into {os.pathsep.join(self.kubeconfig)}."
            raise errors.CredentialsRejected(f"{self.title} cannot be asked: {said}.", hint)
        found = _REFUSAL.search(said)
        reason = found and (found[1] or ("Invalid" if found[3] else ""))
        text = found and f"{self.title} answered: {found[2] or found[3]}."
        if not text or reason in _OUTAGES:
            raise Transient(f"Could not ask {self.title}: {said}.", self._check_hint)
        if reason == "TooManyRequests":
            raise Throttled(text)
        if reason == "Forbidden" and re.search(r'User ".*" cannot \w+ resource', text):
            raise NoRight(text, ROLE_HINT)
        raise Refusal(text, reason=reason or "")


class Watch:
    """Keeps a list of pods current, with one request in place of a poll."""

    def __init__(self, place: Place, selector: str) -> None:
        self._place, self._selector = place, selector
        self._pods: dict[str, Object] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._changed = threading.Event()
        self._is_current = False
        self._began = 0.0

    def pods(self) -> list[Object]:
        self._changed.clear()
        # A connection that a sleeping laptop has lost would stay silent for ever.
        if not self._is_current or abs(time.time() - self._began) > _WATCH_SECONDS:
            self._begin()
        return list(self._pods.values())

    def await_change(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._changed.wait(0.05) and time.monotonic() < deadline:
            waiting.checkpoint()

    def close(self) -> None:
        self._is_current = False
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()

    def _begin(self) -> None:
        self.close()
        path = self._place.path("pods")
        listing = self._place.listing(path, labelSelector=self._selector)
        self._pods = {pod["metadata"]["name"]: pod for pod in listing["items"]}
        query = {"labelSelector": self._selector, "watch": "1"}
        query["resourceVersion"] = listing["metadata"]["resourceVersion"]
        query["timeoutSeconds"] = str(_WATCH_SECONDS)  # It also ends if we are killed.
        words = (*self._place.kubectl, "get", "--raw", _with_query(path, query))
        nothing, pipe = subprocess.DEVNULL, subprocess.PIPE
        self._process = subprocess.Popen(
            words, stdin=nothing, stdout=pipe, stderr=nothing, start_new_session=True
        )
        self._is_current, self._began = True, time.time()
        threading.Thread(target=self._follow, args=[self._process], daemon=True).start()

    def _follow(self, process: subprocess.Popen[bytes]) -> None:
        """Apply events until the stream ends, as it does at once without the right to watch."""
        assert process.stdout
        with suppress(ValueError, KeyError), process.stdout:
            for event in map(json.loads, process.stdout):
                pod = event["object"]
                pods = {**self._pods, (name := pod["metadata"]["name"]): pod}
                if event["type"] == "DELETED":
                    del pods[name]
                if process is self._process:
                    self._pods = pods
                    self._changed.set()
        if process is self._process:
            self._is_current = False


def kubeconfig_files(setting: str | None = None) -> tuple[str, ...]:
    """Return the files that kubectl would read in this shell, unless a setting names others."""
    listed = setting or os.environ.get("KUBECONFIG") or "~/.kube/config"
    return tuple(os.path.abspath(os.path.expanduser(e)) for e in listed.split(os.pathsep) if e)


def contexts(files: tuple[str, ...]) -> Mapping[str, Place]:
    """Return each context with its own namespace. It asks no server, and runs no plugin."""
    stamps = [os.stat(each) for each in files if os.path.exists(each)]
    return (
        _contexts(files, tuple((each.st_mtime_ns, each.st_size) for each in stamps))
        if stamps
        else {}
    )


@functools.lru_cache(8)
def _contexts(files: tuple[str, ...], _stamps: object) -> Mapping[str, Place]:
    done = _run((*_kubectl(files), "config", "view", "--raw", "--output=json"))
    if done.returncode:
        cause = f"kubectl cannot read {os.pathsep.join(files)}: {_words(done.stderr)}."
        raise errors.CredentialsRejected(cause, "Mend it, until `kubectl config view` works.")
    config = json.loads(done.stdout)
    clusters = {each["name"]: each["cluster"] for each in config.get("clusters") or ()}
    return {
        each["name"]: Place(
            each["name"],
            each["context"].get("namespace") or "default",
            files,
            _fingerprint(clusters.get(each["context"].get("cluster"), {})),
        )
        for each in config.get("contexts") or ()
    }


def _fingerprint(cluster: Mapping[str, Any]) -> str:
    """Identify a cluster. One that is behind a tunnel has a new port now and then."""
    url = urlsplit(cluster.get("server", ""))
    authority = cluster.get("certificate-authority-data") or cluster.get("certificate-authority")
    host = "" if authority and url.hostname in _LOOPBACK else url.netloc
    return hashlib.sha256(f"{authority} {host} {url.path.rstrip('/')}".encode()).hexdigest()[:16]


def _kubectl(files: Sequence[str]) -> tuple[str, ...]:
    return ("env", f"KUBECONFIG={os.pathsep.join(files)}", "kubectl")


def _with_query(path: str, query: Mapping[str, str]) -> str:
    return f"{path}?{urlencode(query)}" if query else path


def _words(stderr: bytes) -> str:
    """Return a failure's words in one line, without kubectl's warnings and log lines."""
    lines = stderr.decode(errors="replace").splitlines()
    kept = (each for each in lines if not re.match(r"Warning: |[EWI]\d{4} ", each))
    text = " ".join(" ".join(kept).split())
    return "".join(filter(str.isprintable, text))[:1500].rstrip(".")


def _check_installed() -> None:
    if not shutil.which("kubectl"):
        raise errors.CredentialsRejected("The kubectl command is missing.", "Put it on the PATH.")


def _run(
    words: Sequence[str], stdin: bytes = b"", timeout: float = _CALL_SECONDS
) -> subprocess.CompletedProcess[bytes]:
    _check_installed()
    if not (done := programs.run(words, stdin, timeout)):
        late = f"kubectl gave no answer in {timeout:.0f} s."
        raise errors.CloudUnreachable(late, "Check your network and VPN.")
    return done
