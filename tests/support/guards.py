"""Proof that a node's guard has had its chance to act, for tests which show that it does not."""

from tests.fakes.waiting import eventually

_MEMORY = "cd /dev/.sky-ext 2>/dev/null || cd /run/sky-ext"


def _last_heartbeat(node):
    """Return the second of the node's uptime in which its guard last finished a round."""
    words = node.machine.run(f"{_MEMORY}; cat guard-beat", check=False).split()
    return int(words[1]) if words else 0


def let_it_watch(node, seconds):
    """Wait until the guard has finished a round that began this long from now, or later."""
    due = float(node.machine.run("cat /proc/uptime").split()[0]) + seconds
    first = eventually(lambda: (beat := _last_heartbeat(node)) > due + 0.5 and beat, seconds + 60)
    eventually(lambda: _last_heartbeat(node) > first)


def wait_until_it_has_left(node):
    """Wait until neither a guard nor its timer runs, so that nothing could stop the node."""
    pids = "$(cut -d' ' -f1 guard-beat) $(cat timer-pid)"
    script = f"{_MEMORY}; for pid in {pids}; do grep -h '^State:.[^Z]' /proc/$pid/status; done"
    eventually(lambda: not node.machine.run(script, check=False))
