"""The cgroups that a site makes for its nodes, beneath that of the tests, and removes again."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from tests.fakes.waiting import eventually


class Cgroup(NamedTuple):
    """What a machine needs of a disk, in order to mount it."""

    path: Path


def unified():
    """Where cgroup v2 is mounted. That is one folder down on a machine that has v1 as well."""
    top = Path("/sys/fs/cgroup")
    return top if (top / "cgroup.controllers").exists() else top / "unified"


@contextlib.contextmanager
def child(hierarchy, controller, name):
    """A new cgroup in the hierarchy of this controller, which is "" for cgroup v2."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = next(line.split(":", 2)[2] for line in lines if line.split(":")[1] == controller)
    parent = hierarchy / own.lstrip("/")
    parent = parent if parent.exists() else hierarchy  # A container may see only its own part.
    for stale in parent.glob("sky-ext-test-*"):  # A killed test run leaves empty ones.
        if not Path("/proc", stale.name.split("-")[3]).exists():
            _remove(stale)
    path = parent / f"sky-ext-test-{os.getpid()}-{name}"
    path.mkdir()
    try:
        yield Cgroup(path)
    finally:
        eventually(lambda: _remove(path))


def thaw(path):
    """A suspended job is frozen, and not even SIGKILL ends it until it is thawed."""
    for folder, _, _ in os.walk(path):
        with contextlib.suppress(OSError):
            Path(folder, "freezer.state").write_text("THAWED")


def _remove(path):
    thaw(path)
    for folder, _, _ in os.walk(path, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return not path.exists()
