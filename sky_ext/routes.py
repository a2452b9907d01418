"""A way to a node through a command, for nodes that are not reached by SSH to an address."""

from __future__ import annotations

from dataclasses import dataclass

# A route's command ends in this POSIX sh on the node. What is to run travels through standard
# input, so it passes through no login shell's quoting, and shows in no list of processes.
READ_AND_RUN = 'read -r c && exec sh -c "$c"'


@dataclass(frozen=True)
class Route:
    """Commands whose standard input and output reach a node.

    Each reads one line, and has `sh` run it there with the node's home as `HOME`. What follows the
    line is the input of what it starts, and the command exits with that program's code.
    """

    command: tuple[str, ...] = ("sh", "-c", READ_AND_RUN)  # This computer runs it.
    folder: str | None = None  # The node's home is this folder of this computer.
    from_head: tuple[str, ...] = ()  # The head runs this to reach the node, if it is a worker.
    # This reaches the node's files while the node is queued or stopped, where they outlast it.
    to_storage: tuple[str, ...] = ()
    channels: int = 1  # A large transfer may run this many commands at once.
    hint: str = ""  # This says what to do when the command gets no answer.
    # The further commands of a large transfer try this first. It is faster, and may not work.
    for_bulk: tuple[str, ...] = ()

    @classmethod
    def here(cls, folder: str) -> Route:
        """Return the route to a node whose home is a folder of this computer."""
        return cls(folder=folder, from_head=("env", f"HOME={folder}", *cls.command))


def line(script: str) -> bytes:
    """Return the one line that has a route's command run this POSIX sh."""
    escaped = script.replace("\\", "\\\\").replace("\n", "\\n").replace("'", "\\0047")
    return f"eval \"$(printf %b '{escaped}')\"\n".encode()
