"""One node's part in a job: runs the scripts that the supervisor sends, and ends their trees."""

from __future__ import annotations

import os
import select
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import (
    activity,
    buckets,
    conda,
    environment,
    gpu_history,
    handover,
    isolation,
    jobs,
    kept,
    node,
    notice,
    processes,
    redirect,
    tools,
    trees,
    writers,
)
from .wire import CHUNK, Link, Refusal

if TYPE_CHECKING:
    from .stragglers import Stragglers

# On the ordinary disk, so that it is wiped whenever what the setup installed is wiped.
SETUP_DONE = f"{node.HOME}/.sky_ext_setup"
_SILENCE_SECONDS = 90  # without a heartbeat for this long, the head is gone
_ORPHAN_GRACE = 5.0
# Takes over the job's output when we end or are killed: with no reader, printing would kill it.
_RELIEF = 'while read -r line <&2; do log=$line; done; cat >>"${log:-/dev/null}"; exec cat'


class _Runner:
    def __init__(self) -> None:
        self.link = Link.over(0, 1)
        self.output, self.output_writer = os.pipe()
        self.signals, signal_writer = os.pipe()
        os.set_blocking(signal_writer, False)
        signal.set_wakeup_fd(signal_writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.script_path = f"{node.MEMORY}/script-{os.getpid()}"
        self.script: subprocess.Popen[bytes] | None = None
        self.setup_key: str | None = None  # while a setup runs
        self.job_id: int | None = None  # a head of the first release sends none
        self.order: dict[str, Any] = {}  # the latest script's
        self.stragglers: Stragglers | None = None  # while they are waited for
        self.is_whole_job = False
        self.has_warned = False
        self.gpu_use: gpu_history.Average | None = None  # while `run` runs
        self.open_files = writers.Watch() if buckets.attached() else None
        lifeline, self.to_relief = os.pipe()
        self.relief = subprocess.Popen(
            ["/bin/sh", "-c", _RELIEF],
            cwd="/",
            env={"PATH": os.defpath},
            stdin=self.output,
            stdout=subprocess.DEVNULL,
            stderr=lifeline,
            start_new_session=True,
        )
        os.close(lifeline)
        self.spared = [self.relief.pid]  # and the daemons of a setup that succeeded

    def serve(self) -> float | None:
        """Obey until told to end. Returns the grace period, or None to leave daemons running."""
        self.link.greet()
        heard = copied = time.monotonic()
        while True:
            ready = select.select([0, self.output, self.signals], [], [], 1)[0]
            if self.output in ready:
                self.forward()
            if time.monotonic() - copied > 5:
                copied = time.monotonic()
                kept.save_soon()
            if self.gpu_use and self.script and self.script.returncode is None:
                self.gpu_use.tick()
            if notice.heard():
                self.warn()
            if self.signals in ready:
                os.read(self.signals, CHUNK)
                self.reap()
            elif self.open_files:
                self.open_files.tick()
            if self.stragglers:
                self.await_stragglers(self.stragglers)
            if 0 in ready:
                heard, order = time.monotonic(), self.link.receive()
                assert isinstance(order, dict)
                if "end" in order:
                    return None if order["grace"] is None else float(order["grace"])
                if "script" in order:
                    self.start(order)
            elif time.monotonic() - heard > _SILENCE_SECONDS:
                raise EOFError

    def warn(self) -> None:
        """The supervisor then ends the job on all nodes, whatever its scripts exit with."""
        if not self.has_warned:
            self.has_warned = True
            self.link.send({"lost": notice.REASON, "grace": notice.grace()})

    def start(self, order: dict[str, Any]) -> None:
        if notice.heard():
            self.warn()
            return
        if order["phase"] == "setup":
            if node.load(SETUP_DONE) == order["key"] and not order["repeat"]:
                self.link.send({"exit": 0, "skipped": 1})
                return
            node.remove(SETUP_DONE)
            self.setup_key = order["key"]
        self.order = order
        try:
            bash = tools.ensure("bash")
            os.makedirs(os.path.realpath(node.WORKDIR), exist_ok=True)
            if order.get("isolate") or "left_out" in order:  # The latter is protocol 1's word.
                isolation.isolate(order["workdir"])
            if handover.holds_results():
                from . import results

                results.begin(order["job"], order["phase"])
            if order.get("notes_start") and not os.path.exists(jobs.began_path(order["job"])):
                os.makedirs(jobs.FOLDER, exist_ok=True)
                node.write(jobs.began_path(order["job"]), "")
            login = environment.for_script(order["defaults"])
            if login.problem:
                self.link.send(f"sky-ext: {login.problem}\n".encode())
            definitions = login.definitions + conda.for_script(order["script"])
            script, env = order["script"], environment.over_login(login.variables, order["env"])
            if copy := order.get("workdir"):
                script, definitions = redirect.text(copy, script), redirect.text(copy, definitions)
                env = redirect.variables(copy, env)
            node.write(self.script_path, self.with_definitions(script, definitions))
            self.script = subprocess.Popen(
                [bash, self.script_path],
                cwd=node.resolve(order.get("workdir") or "."),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self.output_writer,
                stderr=self.output_writer,
                start_new_session=True,
            )
            self.note_job(order, self.script.pid)
            if order["phase"] == "run":
                devices = order["env"].get("CUDA_VISIBLE_DEVICES", "").split(",")
                self.gpu_use = gpu_history.Average(list(filter(str.isdigit, devices)))
        except (Refusal, OSError, ValueError) as error:
            text = " ".join(error.args) if isinstance(error, Refusal) else str(error)
            self.link.send(f"sky-ext: cannot start the script: {text}\n".encode(errors="replace"))
            self.link.send({"exit": 127})

    def note_job(self, order: dict[str, Any], script_pid: int) -> None:
        """What lets the job go on, and be found, should this process be killed."""
        self.job_id = job_id = order.get("job")
        with suppress(OSError):
            if job_id:
                trees.note(job_id, script_pid)
            if job_id and node.settings()["rank"] == 0:
                os.write(self.to_relief, os.fsencode(f"{jobs.log_path(job_id)}\n"))
                self.is_whole_job = order["env"]["SKYPILOT_NUM_NODES"] == "1"

    def with_definitions(self, script: str, definitions: str) -> str:
        """They are read on the script's first line, so that its line numbers stay true."""
        if not definitions:
            return script
        path = f"{self.script_path}.rc"
        node.write(path, definitions)
        return f". {shlex.quote(path)} 2>/dev/null; {script}"

    def forward(self) -> None:
        """Pass on what is in the pipe now, and no more: a daemon may never fall silent."""
        if select.select([self.output], [], [], 0)[0]:
            self.link.send(os.read(self.output, 1 << 20))

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self.script and ended[0] == self.script.pid:
                    killed_by = os.WTERMSIG(ended[1]) if os.WIFSIGNALED(ended[1]) else 0
                    self.script_ended(128 + killed_by if killed_by else os.WEXITSTATUS(ended[1]))

    def script_ended(self, code: int) -> None:
        assert self.script
        self.script.returncode = code
        if self.open_files and code > 128:
            self.open_files.note_death()
        if notice.ask():
            self.warn()
        if self.setup_key and code == 0:
            with suppress(OSError):  # on a full disk it only runs again
                node.save(SETUP_DONE, self.setup_key)
            self.spared = processes.descendants()
        self.setup_key = None
        environment.mend()
        self.forward()
        if code == 0 and self.order.get("has_results"):
            from . import results
            from .stragglers import Stragglers

            if self.order["phase"] == "setup":
                with suppress(OSError):  # Only the later jobs' results would lack its files.
                    results.note_setup(self.order["job"])
            elif self.leftovers():
                self.stragglers = Stragglers(self.order["job"])
                return
        self.link.send({"exit": code})

    def leftovers(self) -> set[int]:
        return {*processes.descendants(self.spared), *trees.members(self.order["job"])}

    def await_stragglers(self, stragglers: Stragglers) -> None:
        """The job lasts until its results are whole, so that a cancel or a limit still ends it."""
        if (left := self.leftovers()) and stragglers.may_finish(left):
            if stragglers.is_news():
                self.link.send(b"sky-ext: waiting for processes that may still write results\n")
            return
        # A trial's daemon would otherwise write among the next trial's files.
        if left and (stragglers.have_written or self.order.get("isolate")):
            self.link.send(b"sky-ext: ending the processes that the job left running\n")
            self.kill(jobs.CANCEL_GRACE)
        self.stragglers = None
        self.forward()
        self.link.send({"exit": 0})

    def kill(self, grace: float) -> None:
        """SIGTERM to the whole tree, and SIGKILL to what is left of it after `grace`."""
        deadline = time.monotonic() + grace
        if not (notice.was_signalled and notice.heard()):  # a second one may cut its saving short
            trees.signal_job(processes.descendants(self.spared), signal.SIGTERM)
        while (left := processes.descendants(self.spared)) and time.monotonic() < deadline + 10:
            if time.monotonic() > deadline:
                trees.signal_job(left, signal.SIGKILL)
            if select.select([self.output], [], [], 0.05)[0]:
                with suppress(OSError):
                    self.forward()
        if self.script:  # where orphans cannot be adopted, the group is the best that we know
            with suppress(OSError):
                os.killpg(self.script.pid, signal.SIGKILL)
        with suppress(OSError):
            self.forward()


def serve() -> None:
    notice.prepare()  # first, or its listener would be adopted, and ended with the job
    processes.adopt_orphans()
    environment.raise_file_limit()
    with suppress(OSError), open("/proc/self/oom_score_adj", "r+") as file:
        if int(file.read()) < 0:  # the guard may have started this job, and is spared
            file.write("0")
    activity.hold()
    runner = _Runner()
    grace: float | None = _ORPHAN_GRACE
    try:
        grace = runner.serve()
    except (EOFError, BrokenPipeError, ConnectionError):
        if runner.is_whole_job:  # it needs no supervisor to go on, and `trees` finds it
            os._exit(0)
    finally:
        if notice.was_signalled and notice.ask():
            grace = notice.grace()
            with suppress(OSError):
                runner.warn()
        if grace is not None:
            runner.kill(grace)
        node.remove(runner.script_path)
        node.remove(f"{runner.script_path}.rc")
    signal.set_wakeup_fd(-1)
    os.close(runner.output_writer)
    with suppress(OSError):
        os.write(runner.to_relief, b"\n")  # what daemons print from now on is dropped
    os.close(runner.to_relief)
    if runner.job_id:
        trees.forget(runner.job_id)
    unsaved = isolation.save_to_mounts(copy) if (copy := runner.order.get("workdir")) else []
    problems = kept.save()
    unsaved += buckets.flush(final=False)
    gpu_use = runner.gpu_use and runner.gpu_use.result()
    activity.touch()
    with suppress(OSError):
        runner.link.send(
            {"problems": [*problems, *unsaved], "unsaved": bool(unsaved), "gpu_use": gpu_use}
        )
