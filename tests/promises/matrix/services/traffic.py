"""Both ends of each request: what its caller got, and how often a server began it."""

import collections
import contextlib
import http.client
import itertools
import threading
from dataclasses import dataclass, field

from tests.promises.matrix.scene import PATIENCE
from tests.promises.matrix.witness import Witness

THINKING = 0.3  # A light caller waits so many seconds between requests.


class ServerWitness(Witness):
    """A witness whose runs are servers, and whose jobs' names are the service's versions."""

    def __init__(self):
        super().__init__()
        self.begun = collections.defaultdict(list)  # These runs began each request, by its name.
        self.written = {}  # This run closed each file, by its path in the bucket.
        self.headers = set()  # This has every word of every header that a server got.
        self.fatal = set()  # These requests crash whichever server begins them.
        self.doomed = set()  # The servers of these versions pass a probe and then exit.

    def answer(self, address, verb, subject, *words):
        match verb, words:
            case "probed", _:
                return b"die" * (self.runs[int(subject)].job in self.doomed)
            case "wrote", (path,):
                self.written[path] = self.runs[int(subject)]
                return b""
            case "request", (name, *headers):
                with self._lock:
                    self.begun[name].append(self.runs[int(subject)])
                self.headers.update(headers)
                self._pass("request", name)
                return b"die" * (name in self.fatal)
        return super().answer(address, verb, subject, *words)


@dataclass(eq=False)
class Request:
    name: str
    method: str
    owed: bool  # It is true if nothing has happened that would excuse a failure.
    status: int | None = None  # It stays None if the connection failed.
    text: str = ""
    ended: threading.Event = field(default_factory=threading.Event)

    def __str__(self):
        return f"{self.method} /{self.name}"

    @property
    def version(self):
        """Return the version that answered, or None."""
        return self.text.split()[-1] if self.status == 200 else None


class Callers:
    """A small team, whose members each send one request at a time and never repeat one."""

    def __init__(self, web, witness):
        self.requests = []
        self._web, self._witness = web, witness
        self._numbers = itertools.count(1)

    def prepare(self, method, owed):
        self.requests.append(request := Request(f"request{next(self._numbers)}", method, owed))
        return request

    def send(self, request, **headers):
        body = "work" if request.method == "POST" else None
        try:
            with contextlib.closing(self._web.connect(PATIENCE / 2)) as connection:
                path = f"/{request.name}"
                reply = self._web.send(connection, path, request.method, body, **headers)
                request.text, request.status = reply.read().decode(), reply.status
        except (OSError, http.client.HTTPException) as error:
            request.text = repr(error)
        request.ended.set()
        return request

    def call(self, method="POST", owed=True, **headers):
        return self.send(self.prepare(method, owed), **headers)

    def crash(self, method):
        """Send a request that crashes the server."""
        request = self.prepare(method, owed=False)
        self._witness.fatal.add(request.name)
        self.send(request)

    def keep_calling(self, count=6, owed=True):
        """Send a few requests at a light caller's pace, which gives sky-ext time to go wrong."""
        with self.calling(owed) as requests:
            while len(requests) < count:
                threading.Event().wait(THINKING)

    @contextlib.contextmanager
    def holding(self, methods, owed=True):
        """Have a server at work on one request of each method until the block ends."""
        held = [self.prepare(method, owed) for method in methods]
        gates = [self._witness.gate("request", request.name) for request in held]
        for request, gate in zip(held, gates, strict=True):
            threading.Thread(target=self.send, args=[request], daemon=True).start()
            while not (gate.reached.wait(0.05) or request.ended.is_set()):
                pass
        try:
            yield
        finally:
            for gate in gates:
                gate.opened.set()
        for request in held:
            request.ended.wait()

    @contextlib.contextmanager
    def calling(self, owed=True):
        """Have one caller send POSTs and GETs in turn. Yield its requests that have ended."""
        requests, done = [], threading.Event()

        def caller():
            for method in itertools.cycle(["POST", "GET"]):
                requests.append(self.call(method, owed))
                if done.wait(THINKING):
                    return

        (thread := threading.Thread(target=caller, daemon=True)).start()
        try:
            yield requests
        finally:
            done.set()
        thread.join()
