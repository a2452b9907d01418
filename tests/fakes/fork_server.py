"""Runs `sky-ext` commands as forks of one process that has the slow modules imported.

It adopts whatever a command leaves running, such as `local` nodes, and ends all of it when told
to, or when the test process dies. Run as a script by command.py, which holds the other end.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import termios
import threading
import traceback

from tests.fakes import orphans


def serve(control):
    orphans.adopt()
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    reports = {}  # pid -> the pipe that gets its exit code
    while True:
        if woken in select.select([control, woken], [], [])[0]:
            os.read(woken, 4096)
            reap(reports)
            continue
        message, descriptors, _, _ = socket.recv_fds(control, 1 << 20, 4)
        if not descriptors:
            orphans.end_all(lambda pid: reap(reports, pid, 0))
            if not message:
                return
            control.send(b"0")
            continue
        request = json.loads(message)
        preload(request["preload"])
        if (pid := os.fork()) == 0:
            run(request, descriptors[:3])
        reports[pid] = descriptors.pop()
        for descriptor in descriptors:
            os.close(descriptor)
        control.send(str(pid).encode())


def preload(modules):
    for module in modules:
        if module not in sys.modules:
            with contextlib.suppress(Exception):  # the command will meet it again, and say so
                importlib.import_module(module)
    gc.freeze()


def reap(reports, pid=-1, options=os.WNOHANG):
    """Collect children that have ended, and report the exit codes of those that are commands."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(pid, options))[0]:
            if (report := reports.pop(ended[0], None)) is not None:
                with contextlib.suppress(BrokenPipeError):
                    os.write(report, str(os.waitstatus_to_exitcode(ended[1])).encode())
                os.close(report)


def run(request, streams):
    """Become the command. Never returns."""
    code = 1
    try:
        become(request, streams)
        exec(request["prelude"], {})
        from sky_ext.cli.main import main

        main()
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        # What the interpreter does on its way out, less the slow freeing of every module.
        with contextlib.suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(code if isinstance(code, int) else 1)


def become(request, streams):
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if int(name) > 2 and os.readlink(f"/proc/self/fd/{name}") != "/dev/urandom":
                os.close(int(name))
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # The old streams remember what kind of file they were opened on.
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[:1] = filter(None, os.environ.get("PYTHONPATH", "").split(":"))
    sys.argv = ["sky-ext", *request["arguments"]]


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
