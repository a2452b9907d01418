"""The agent's entry point on a node: `python -I main.py MODE [ARGUMENT...]`."""

import os
import sys
from contextlib import suppress

if __name__ == "__main__":
    # Under its own name, a job's `pkill python` spares it.
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("sky-ext")
    # On a node this folder is the top-level package `agent`.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
    module, function = {
        "serve": ("server", "serve"),
        "wake": ("server", "wake"),
        "guard": ("guard", "wake"),
        "rank": ("rank", "serve"),
        "shell": ("shell", "interactive"),
        "tool": ("shims", "run"),
        "provide": ("shims", "provide"),
        "rc": ("rcfiles", "print_changes"),
    }[sys.argv[1]]
    getattr(__import__(f"agent.{module}", fromlist=[function]), function)(*sys.argv[2:])
