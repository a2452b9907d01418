"""The checkout's git history, and the releases in it."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


def git(*arguments):
    """Works as root in a checkout that is somebody else's."""
    command = ["git", "-c", "safe.directory=*", "-C", Path(__file__).parents[2], *arguments]
    return subprocess.check_output(command)


@dataclass(frozen=True)
class Release:
    commit: str
    schema: int  # of its state file

    def __str__(self):
        return self.commit

    def unpack(self, into, folder=""):
        """Write the contents of one of its folders, or all of it."""
        archive = git("archive", f"{self.commit}:{folder}")
        subprocess.run(["tar", "-xC", into], input=archive, check=True)


# Oldest first. The upgrade tests cover a new release once it has an entry here.
RELEASES = (Release("fa34541", schema=1), Release("6681d81", schema=2))
FIRST = RELEASES[0]
WITH_CONTROLLER = RELEASES[1:]  # the first had no results, managed jobs or services either
