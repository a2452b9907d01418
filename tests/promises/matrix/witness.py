"""A server outside the machines that sees each run of a job, and hands it the bytes to write.

So the checks know what ran and what it wrote, without asking sky-ext.
"""

import contextlib
import random
import re
import socketserver
import threading
from dataclasses import dataclass, field

from tests.fakes import network

# Bash alone, since every image has it and it starts at once.
ASK = """ask() {
  ( exec 3<>/dev/tcp/%s/%d; echo "$*" >&3; cat <&3 )
}
"""
_HEADER = re.compile(rb"written by (\w+) in run \d+\n")


def author(content):
    """Return the name of the job that wrote these bytes, or None."""
    match = _HEADER.match(content)
    return match and match[1].decode()


@dataclass(eq=False)
class Run:
    """One execution of a job's `run`."""

    job: str
    address: str  # of its machine
    supervisor: int  # the process there that ends once the job's outcome is recorded
    files: dict[str, bytes] = field(default_factory=dict)  # by their path at the destination
    read: list[str] = field(default_factory=list)  # first lines of the files that it found
    secret: str = ""
    gpus: frozenset[str] = frozenset()  # its CUDA_VISIBLE_DEVICES, or "all" if that was not set
    beside: list["Run"] = field(default_factory=list)  # those that ran on its machine as it began
    finished: bool = False
    lost: bool = False  # its machine was taken away before it finished
    unrecorded: bool = False  # or before its outcome was recorded there, as during an upload
    wiped: bool = False  # its disk went too, before its results were known to be home


class Gate:
    """A place in a script, at which the first job to come waits until the test opens it."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()


class Witness(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__((network.HUB, 0), _Handler)
        self.runs = []
        self.least_size = 0
        self.on_finish = lambda: None
        self.has_ended = lambda run: True
        self._gates = {}
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def open_gates(self):
        for gate in self._gates.values():
            gate.opened.set()

    def close(self):
        self.open_gates()
        self.shutdown()
        self.server_close()

    @property
    def shell_function(self):
        return ASK % self.server_address

    def gate(self, phase, job):
        return self._gates.setdefault((phase, job), Gate())

    def runs_of(self, job):
        return [run for run in self.runs if run.job == job]

    def answer(self, address, verb, subject, *words):
        """Answer one `ask`. Its subject is a job's name, or the number that `begin` gave."""
        if verb == "setup":
            return self._pass("setup", subject)
        if verb == "begin":
            with self._lock:
                self.runs.append(Run(subject, address, int(words[0])))
                return b"%d" % (len(self.runs) - 1)
        run = self.runs[int(subject)]
        match verb, words:
            case "secret", _:
                run.secret = " ".join(words)
                self._pass("start", run.job)
            case "gpus", _:
                run.gpus = frozenset(",".join(words).split(",")) - {""}
                run.beside = [other for other in self.runs[:] if self._is_beside(other, run)]
            case "read", _:
                run.read.append(" ".join(words))
            case "content", (path, size):
                return self._content(run, int(subject), path, max(int(size), self.least_size))
            case "halfway", _:
                self._pass("run", run.job)
            case "finish", _:
                self.on_finish()
                run.finished = not run.lost
        return b""

    def _is_beside(self, other, run):
        is_near = other is not run and other.address == run.address
        return is_near and not (other.finished or other.lost or self.has_ended(other))

    def _content(self, run, number, path, size):
        """Make text that names its author, and that no compression shrinks by much."""
        body = random.Random(f"{number} {path}").randbytes(size // 2).hex()
        run.files[path] = f"written by {run.job} in run {number}\n{body}".encode()
        return run.files[path]

    def _pass(self, phase, job):
        if gate := self._gates.get((phase, job)):
            gate.reached.set()
            gate.opened.wait()
        return b""


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):  # machines get cut off
            if words := self.rfile.readline().decode().split():
                self.wfile.write(self.server.answer(self.client_address[0], *words))
