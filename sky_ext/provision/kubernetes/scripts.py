"""The POSIX sh that starts a pod, enters it, warns it, links it to the others and ends it."""

from __future__ import annotations

import shlex
import zlib

from sky_ext import routes
from sky_ext.agent.node import START_COMMAND
from sky_ext.provision import boot, unprivileged
from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.kubernetes.host import link

# The dots spare these from a job's `rm -rf /*`.
POD = "/.sky-ext-pod"  # This volume outlasts a restart of the container.
CLAIM = "/.sky-ext-claim"
NODE_VARIABLE = "SKY_EXT_NODE"
RESUMING = {"name": "SKY_EXT_RESUMING", "value": "1"}  # A pod has this if it follows another.
# A pod that has ended itself leaves one of these as its message.
STOPPED, DELETED = "sky-ext: stopped", "sky-ext: deleted"
PURGED = "sky-ext: purged"  # It was to go on with files that are no longer on the claim.
LINKED, UNLINKED = "sky-ext: linked", "sky-ext: unlinked"
_SIGNALS = {"STOP": 60, "DOWN": 61, "RESTART": 62}  # No job sends these to process 1 by mistake.
STOP, DOWN = (f"kill -{_SIGNALS[name]} 1" for name in ("STOP", "DOWN"))
HAS_FILES = f'test -e "{CLAIM}/.sky-ext/${NODE_VARIABLE}"'
_TIDYING_SECONDS = 2
_LINK_SECONDS = 30

_AT_HOME = f"[ ! -d {POD}/home ] || export HOME={POD}/home; M=$HOME/.sky_ext/memory"
ENTER = f"{_AT_HOME}; {routes.READ_AND_RUN}"
# A stop would lose the disk with the pod. Only a node that nobody has claimed has nothing on it.
_HALT = """\
if [ "$1" = down ] || {{ [ "$2" = unclaimed ] && [ ! -e {store}/.sky-ext/${node}/agent/claimed ]; }}
then {down}
else {stop}
fi"""
# A `halt_script` is Python, and a node without one has no halt at all.
_THROUGH_PYTHON = "import os, sys; os.execvp('sh', ['sh', '-c', {!r}, 'sh', *sys.argv[1:]])"
_NO_STOP = "echo 'Without a volume claim, a stop would delete its files.'; false"
_NOTICE = """read -r by <~/.sky_ext/memory/notice-by &&
echo $((by - $(date +%s))) Kubernetes is taking the pod away"""
# Kubernetes runs this before it signals a pod, and waits for it for the whole grace period.
_BEFORE_STOP = """{at_home}
echo $(($(date +%s) + {seconds})) >"$M/notice-by"
[ ! -e ~/.sky_ext/claimed ] || ({agent} leave) || sleep {seconds}
kill -{restart} 1"""
# Process 1 runs this now and then, since a job may kill every other process.
_KEEP_LINK = f"""{_AT_HOME}
read -r pid <"$M/link-pid" && read -r _ name state _ <"/proc/$pid/stat" &&
  [ "$name" = "(sky-ext)" ] && [ "$state" != Z ] && exit
cd /
(until [ -e "$M/ready" ]; do sleep 0.1; done
exec sh -c {shlex.quote(routes.READ_AND_RUN)} <{POD}/link-call) </dev/null >/dev/null 2>&1 &
"""
# The call has the cluster's key, so it comes through exec: all who may list pods can read a spec.
_LINK = f"""{_AT_HOME}
until [ -e "$M/ready" ] || [ -e "$M/failed" ]; do sleep 0.05; {_AT_HOME}; done
[ ! -e "$M/failed" ] || exit 0
umask 077
cat >{POD}/link-draft && mv {POD}/link-draft {POD}/link-call || exit
echo {shlex.quote(f"exec 2>/dev/null; {_KEEP_LINK}")} >{POD}/link
if read -r pid 2>/dev/null <"$M/link-pid" && grep -qsx sky-ext "/proc/$pid/comm"; then
  kill -9 "$pid"; sleep 0.1
fi
rm -f "$M"/*.heard
umask 022
sh {POD}/link
echo {UNLINKED}
"""
_AWAIT_WORKERS = """
heard() {{ set -- "$M"/*.heard; [ -e "$1" ] && [ $# = {workers} ]; }}
tries={tries}
until heard || [ $((tries -= 1)) -le 0 ]; do sleep 0.05; done
! heard || echo {linked}
"""
_FROM_HEAD = """M=$HOME/.sky_ext/memory tries=200
until [ -S "$M/{rank}.socket" ] || [ $((tries -= 1)) = 0 ]; do sleep 0.1; done
exec "$M/sky-ext-relay" -IS "$M/relay.py" "$M/{rank}.socket"
"""


def node_setup(has_claim: bool) -> NodeSetup:
    store = CLAIM if has_claim else POD
    values = {"POD": POD, "STORE": store, **_SIGNALS}
    stop = STOP if has_claim else _NO_STOP
    halt = _HALT.format(store=store, node=NODE_VARIABLE, down=DOWN, stop=stop)
    # Assignments would overwrite the image's own variables of these names.
    prelude = boot.script("pod.sh")
    for name, value in values.items():
        prelude = prelude.replace(f"${name}", str(value))
    return NodeSetup(
        user="",
        storage=store,
        id_variable=NODE_VARIABLE,
        start_sshd=False,
        prelude=prelude,
        halt_script=_THROUGH_PYTHON.format(halt),
        halt_fallback=halt,
        notice_script=_NOTICE,
        upkeep=f"[ ! -e {POD}/link ] || sh {POD}/link",
    )


def before_stop(grace_seconds: int) -> str:
    seconds, restart = grace_seconds - _TIDYING_SECONDS, _SIGNALS["RESTART"]
    return _BEFORE_STOP.format(
        at_home=_AT_HOME, seconds=seconds, agent=START_COMMAND, restart=restart
    )


def linking(rank: int, size: int) -> str:
    """Return what starts a pod's link, given `link_call` as input. A head then waits a little."""
    return _LINK if rank else _LINK + _awaiting(size, 2)


def awaiting_workers(size: int) -> str:
    return _AT_HOME + _awaiting(size, _LINK_SECONDS)


def link_call(cluster: str, rank: int, size: int, secret: str, head: str) -> bytes:
    arguments = {"rank": rank, "size": size, "secret": secret, "head": head}
    return unprivileged.request(link.serve, {**arguments, "port": link_port(cluster)})


def link_port(cluster: str) -> int:
    """Return a port for the head. Clusters differ, as pods may be on their hosts' network."""
    return 21000 + zlib.crc32(cluster.encode()) % 8000


def from_head(rank: int) -> tuple[str, ...]:
    return ("sh", "-c", _FROM_HEAD.format(rank=rank)) if rank else ()


def sweeping(cluster: str) -> str:
    """Return what removes a cluster's folders from the claim, and no others."""
    top = f"{CLAIM}/.sky-ext"
    ours = f"{top}/{cluster}-head {top}/{cluster}-worker-*"
    return (
        f"chmod -R u+rwX {ours} 2>/dev/null; rm -rf {ours} || exit; rmdir {top} 2>/dev/null; exit 0"
    )


def _awaiting(size: int, seconds: int) -> str:
    return _AWAIT_WORKERS.format(workers=size - 1, tries=20 * seconds, linked=LINKED)
