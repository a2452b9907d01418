"""The agent's entry point on a node: `python -I main.py MODE [ARGUMENT...]`."""

import gc
import os
import sys
from contextlib import suppress

# `activity` tells our own processes from a user's login by the folder's name.
_TITLE = b"sky-ext ~/.sky_ext/"


def take_own_name() -> None:
    """Rename this process, so that a job's `pkill python` or `pkill -f main.py` spares it."""
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("sky-ext")
    with suppress(OSError, ValueError), open("/proc/self/stat", "rb") as status:
        start, end = map(int, status.read().rpartition(b")")[2].split()[45:47])
        # Python has its own copy of the arguments.
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(_TITLE.ljust(end - start, b"\0")[: end - start])


if __name__ == "__main__":
    take_own_name()
    # On a node this folder is the top-level package `agent`.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
    # Each mode loads only its own modules, since some run before every command of a login.
    module, function = {
        "serve": ("server", "serve"),
        "wake": ("server", "wake"),
        "guard": ("server", "wake_guard"),
        "drain": ("limits.halt", "drain"),
        "leave": ("limits.halt", "leave"),
        "rank": ("jobs.runner", "serve"),
        "replica": ("serve.replica", "watch"),
        "service-proxy": ("serve.proxy_daemon", "start"),
        "shell": ("environment.profile", "shell"),
        "session": ("logins", "session"),
        "sshd": ("logins", "sshd"),
        "sshd-command": ("logins", "sshd_command"),
        "visit": ("jobs.visits", "shell"),
        "redirect": ("jobs.visits", "print_redirected"),
        "devices": ("devices", "print_for_script"),
        "install": ("environment.users_environments", "check"),
        "tool": ("environment.shims", "run"),
        "provide": ("environment.shims", "provide"),
        "rc": ("environment.rc_files", "print_changes"),
    }[sys.argv[1]]
    gc.disable()  # Imports make no garbage that is worth the time to look for it.
    start = getattr(__import__(f"agent.{module}", fromlist=[function]), function)
    gc.enable()
    start(*sys.argv[2:])
