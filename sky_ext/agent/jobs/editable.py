"""Makes an editable install of the workdir import from the job's own copy.

A job's Python loads this file as `sitecustomize`, so it must import nothing of the agent. Jobs
share their environments, whose editable installs name the original or, after `uv run`, any copy.
"""

import os
import sys
from contextlib import suppress


def _moved(path: str, copy: str, original: str) -> str:
    """Return the same place in the copy. A path into what the jobs share stays as it is."""
    if not os.path.isabs(path):
        return path
    real, copies = os.path.realpath(path) + "/", os.path.dirname(copy) + "/"
    if real.startswith(original + "/"):
        inside = real[len(original) + 1 :]
    elif real.startswith(copies):
        inside = real[len(copies) :].partition("/")[2]
    else:
        return path
    moved = os.path.normpath(os.path.join(copy, inside))
    return moved if (os.path.realpath(moved) + "/").startswith(copy + "/") else path


def _listed_paths() -> "list[str]":
    """Return the lines of the .pth files, which Python skips if they name a copy that is gone."""
    lines = []
    for folder in (each for each in sys.path if each.endswith("-packages") and os.path.isdir(each)):
        for name in (each for each in os.listdir(folder) if each.endswith(".pth")):
            with suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
                lines += file.read().splitlines()
    return lines


def _redirect(copy: str, original: str) -> None:
    sys.path[:] = [_moved(path, copy, original) for path in sys.path]
    for line in _listed_paths():
        moved = _moved(line, copy, original)
        if moved != line and moved not in sys.path:
            sys.path.append(moved)
    for name, finder in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools keeps its paths in such a module.
            for package, path in getattr(finder, "MAPPING", {}).items():
                finder.MAPPING[package] = _moved(path, copy, original)
            for paths in getattr(finder, "NAMESPACES", {}).values():
                paths[:] = [_moved(path, copy, original) for path in paths]


def _load_hidden() -> None:
    """Load the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    with suppress(ImportError):
        __import__(__name__)
    sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    if "SKY_EXT_WORKDIRS" in os.environ:
        _redirect(*map(os.path.realpath, os.environ["SKY_EXT_WORKDIRS"].split(os.pathsep)))
    _load_hidden()
