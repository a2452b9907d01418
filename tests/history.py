"""The checkout's git history."""

import subprocess
from pathlib import Path

RELEASE = "fa34541"


def git(*arguments):
    """Works as root in a checkout that is somebody else's."""
    command = ["git", "-c", "safe.directory=*", "-C", Path(__file__).parents[1], *arguments]
    return subprocess.check_output(command)


def unpack_release(into, folder=""):
    """The contents of one of its folders, or all of it."""
    subprocess.run(["tar", "-xC", into], input=git("archive", f"{RELEASE}:{folder}"), check=True)
