"""Runs `sky-ext` for a test, as a process of its own."""

import contextlib
import fcntl
import functools
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import threading
from dataclasses import dataclass
from pathlib import Path

from tests.fakes import network, orphans
from tests.fakes.laptop import Laptop
from tests.fakes.waiting import eventually

# None of these may read the environment as it is imported.
PRELOAD = """
    click difflib dotenv jinja2 paramiko pathspec requests tarfile
    sky_ext.cluster.launch sky_ext.cluster.status sky_ext.config.reader
    sky_ext.planner.verification sky_ext.provision.local sky_ext.provision.template
    sky_ext.remote.transport sky_ext.task.task
""".split()  # noqa: SIM905
CRASH_MARKS = ("Traceback (most recent call last)", "This is a bug.")


@dataclass(frozen=True)
class Result:
    arguments: tuple[str, ...]
    exit_code: int  # minus the signal's number, if one ended it
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return json.loads(self.stdout)

    def __repr__(self):
        return f"sky-ext {' '.join(self.arguments)}: exit {self.exit_code}\n{self.output}"


class ForkServer:
    def __init__(self):
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with network.inside(), theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.fakes.fork_server", str(theirs.fileno())],
                cwd=Path(__file__).parents[2],
                env={"HOME": str(network.scratch("server")), "LANG": "C.UTF-8"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, request, descriptors=()):
        """Start a command and return its pid; or, given no descriptors, end all processes."""
        with self._lock:
            socket.send_fds(self._control, [json.dumps(request).encode()], descriptors)
            return int(self._control.recv(32))

    def signal_all(self, number):
        """Signal every command, and whatever it has left running or starts meanwhile."""
        told = set()
        while untold := set(orphans.descendants(self._process.pid)) - told:
            for pid in untold:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            told |= untold


fork_server = functools.cache(ForkServer)


class Running:
    """A command in progress. On a terminal, all of its output counts as stdout."""

    def __init__(self, request, laptop, input, terminal):
        self.arguments = tuple(request["arguments"])
        self._logs = laptop.state / "logs"
        folder = Path(tempfile.mkdtemp(dir=laptop.folder))
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        self._exit_code = self._keyboard = self._screen = None
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        streams = [os.open(path, flags) for path in (self._stdout, self._stderr)]
        if terminal:
            streams = self._open_terminal(*streams)
        elif input is None:
            reading, self._keyboard = os.pipe()
            streams.insert(0, reading)
        else:
            (folder / "stdin").write_text(input)
            streams.insert(0, os.open(folder / "stdin", os.O_RDONLY))
        self._report, report = os.pipe()
        self.pid = fork_server().ask(request, [*streams, report])
        for descriptor in {*streams, report}:
            os.close(descriptor)
        if terminal and input:
            self.send(input)

    def _open_terminal(self, stdout, stderr):
        os.close(stderr)
        self._keyboard, device = os.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))

        def record(screen):
            with contextlib.suppress(OSError):
                while data := os.read(screen, 1 << 16):
                    os.write(stdout, data)
            os.close(stdout)
            os.close(screen)

        self._screen = threading.Thread(target=record, args=[os.dup(self._keyboard)], daemon=True)
        self._screen.start()
        return [device] * 3

    @property
    def stdout(self):
        return self._stdout.read_bytes().decode(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_bytes().decode(errors="replace")

    @property
    def ended(self):
        return self._ends_within(0)

    def _ends_within(self, seconds):
        if self._exit_code is not None:
            return True
        report = select.poll()
        report.register(self._report)
        return bool(report.poll(seconds * 1000))

    def send(self, text):
        """Type on its terminal, or on the open stdin that `input=None` gives."""
        os.write(self._keyboard, text.encode())

    def kill(self, signal=signal.SIGKILL):
        if not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal)

    def interrupt(self):
        self.kill(signal.SIGINT)

    def wait_for(self, text, timeout=60):
        def output():
            return self.stdout + self.stderr

        eventually(lambda: self.ended or text in output(), timeout, output)
        assert text in output(), f"It ended without saying {text!r}:\n{output()}"

    def wait(self, timeout=120, check=False):
        in_time = self._ends_within(timeout)
        self.kill()
        if self._exit_code is None:
            self._exit_code = int(os.read(self._report, 32))
            os.close(self._report)
            if self._screen:
                self._screen.join(5)
            if self._keyboard:
                os.close(self._keyboard)
        result = Result(self.arguments, self._exit_code, self.stdout, self.stderr)
        print(result)  # pytest shows it if the test fails
        assert in_time, f"Still running after {timeout} s: {result}"
        crashed = any(mark in result.stderr for mark in CRASH_MARKS)
        assert not crashed, f"{result}\n{self._debug_log()}"
        assert not (check and result.exit_code), result
        return result

    def _debug_log(self):
        logs = sorted(self._logs.rglob("*.log"), key=os.path.getmtime)
        return logs[-1].read_text(errors="replace")[-4000:] if logs else ""


class Cli(Laptop):
    """`sky-ext` on a laptop of its own. A traceback or an unexpected error fails the test."""

    def __init__(self, clouds):
        super().__init__(clouds)
        self._started = []

    def start(self, *arguments, input="", env=None, cwd=None, terminal=False, prelude=""):
        """`prelude` is Python that runs in the command's process first, to spoil this computer."""
        screen = {"TERM": "xterm-256color"} if terminal else {}
        request = {
            "arguments": [str(argument) for argument in arguments],
            "env": {k: str(v) for k, v in (self.environment() | screen | (env or {})).items()},
            "cwd": str(cwd or self.cwd),
            "prelude": prelude,
            "preload": [*PRELOAD, *self._modules_of_clouds()],
        }
        self._started.append(running := Running(request, self, input, terminal))
        return running

    def _modules_of_clouds(self):
        for cloud in self.clouds:
            yield from (f"sky_ext.provision.{cloud.name}", *cloud.preload)

    def run(self, *arguments, check=True, timeout=120, **options):
        return self.start(*arguments, **options).wait(timeout, check)

    def printed(self):
        """All that its commands have printed so far."""
        return "\n".join(each.stdout + each.stderr for each in self._started)

    def status(self, refresh=False):
        """The rows of `status`, by name."""
        result = self.run("status", "-o", "json", *["--refresh"] * refresh, check=False)
        assert result.stdout, result
        return {row["name"]: row for row in result.json}

    def controller(self):
        """The pid of this laptop's controller, or None. Asking revives nothing."""
        with (
            contextlib.suppress(FileNotFoundError),
            (self.state / "locks/controller").open() as file,
        ):
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read() or 0) or None
        return None

    def kill_controller(self):
        os.kill(eventually(self.controller), signal.SIGKILL)
        eventually(lambda: not self.controller())

    @contextlib.contextmanager
    def asleep(self):
        """Freeze every process of this laptop until the block ends."""
        fork_server().signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            fork_server().signal_all(signal.SIGCONT)

    def power_off(self):
        """End every process of this laptop without warning. Its files stay."""
        fork_server().signal_all(signal.SIGSTOP)  # or the last would see the first ones die
        fork_server().ask("end all")

    def close(self):
        try:
            if self._started:
                fork_server().ask("end all")
            for running in self._started:
                if running._exit_code is None:
                    running.wait()
        finally:
            super().close()
