"""Links a pod to its cluster's others, so that the head reaches its workers without sshd."""

from __future__ import annotations

import fcntl
import os
import signal
from contextlib import suppress

from sky_ext.agent import main as agent
from sky_ext.provision.unprivileged.host import folders, scripts, workers


def serve(rank: int, size: int, secret: str, head: str, port: int) -> None:
    """Serve this pod's end of the links until it is killed, unless another process does."""
    agent.take_own_name()
    home = os.environ["HOME"]
    memory = os.path.realpath(f"{home}/.sky_ext/memory")
    lock = os.open(f"{memory}/link-pid", os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    os.ftruncate(lock, 0)
    os.write(lock, b"%d\n" % os.getpid())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A job's `kill -1` must not cut its workers off.
    if rank:
        contact = {"addresses": [head], "port": port, "secret": secret}
        folders.save(f"{memory}/head.json", contact)
        workers.serve_worker(home, memory, rank, lambda _: None)
    else:
        scripts.install_relay(memory)
        for each in range(1, size):
            with suppress(FileNotFoundError):
                os.unlink(f"{memory}/{each}.socket")
        entrances = {each: workers.entrance(memory, each) for each in range(1, size)}
        workers.serve_head(memory, secret, workers.listen(port), entrances)
