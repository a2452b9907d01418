"""Runs a task's Docker image on a VM, with the same boot script that container clouds get."""

from __future__ import annotations

from sky_ext.errors import BadHost, InvalidRequest, NodeError, NodeUnreachable
from sky_ext.provision import boot
from sky_ext.provision.instances import NodeSetup
from sky_ext.provision.offers import Offer, OfferRequest
from sky_ext.provision.registry import Cloud
from sky_ext.remote.connection import Agent
from sky_ext.task.model import RegistryLogin

SSH_PORT = 10022

_RUNTIME = """
runtime=$(command -v docker || command -v podman)
root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@"; fi; }
engine() { root "$runtime" "$@"; }
relay=$HOME/.sky_ext/relay
"""
_INSTALL = """
[ "$runtime" ] && exit
[ -z "$GPUS" ] || { echo "the VM's image has neither docker nor podman"; exit 1; }
root sh -c 'apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qqy docker.io'
"""
# The login lasts only for the pull, and only in memory.
_PULL = """
engine inspect --type container sky-ext >/dev/null 2>&1 && exit
[ "$PASSWORD" ] || { engine pull -q -- "$IMAGE"; exit; }
logins=$HOME/.sky_ext/memory/registry
trap 'root rm -rf "$logins"' EXIT
mkdir -p "$logins"
engine() {
  root env "DOCKER_CONFIG=$logins" "REGISTRY_AUTH_FILE=$logins/config.json" "$runtime" "$@"
}
printf %s "$PASSWORD" |
  engine login "--username=$USERNAME" --password-stdin -- ${SERVER:+"$SERVER"} &&
  engine pull -q -- "$IMAGE"
"""
_CREATE = """
engine inspect --type container sky-ext >/dev/null 2>&1 && exit
mkdir -p "$relay"
options=
for device in /dev/fuse /dev/infiniband /dev/kfd /dev/dri; do
  [ -e $device ] && options="$options --device $device"
done
[ -e /dev/infiniband ] && options="$options --ulimit memlock=-1"
if [ "$GPUS" ] && [ ! -e /dev/kfd ]; then
  if "$runtime" --version | grep -qi podman
  then options="$options --device nvidia.com/gpu=all"
  else options="$options --gpus all"
  fi
fi
engine create --name sky-ext --restart unless-stopped --user 0 --network host $options \
  --shm-size "$(awk '/MemTotal/ {printf "%.0fk", $2 / 2}' /proc/meminfo)" \
  --cap-add IPC_LOCK --cap-add SYS_ADMIN --security-opt apparmor=unconfined \
  -v "$relay:/.sky-ext-relay" --entrypoint /bin/sh -- "$IMAGE" -c "$BOOT"
"""
# A cloud's halt script may need the VM itself, so the container asks through a shared folder.
ON_BOOT = f"""{_RUNTIME}
rm -f "$relay/request"
setsid flock -n "$HOME/.sky_ext/memory/relay.lock" sh -c '
  while sleep 1; do
    read -r action reason <"$0/request" || continue
    rm -f "$0/request"
    sh "$HOME/.sky_ext/memory/halt" "$action" "$reason" >"$0/output" 2>&1
    echo $? >"$0/draft" && mv "$0/draft" "$0/code"
  done' "$relay" </dev/null >/dev/null 2>&1 &
engine start sky-ext
"""
_ASK_THE_VM = """\
import os, sys, time
os.chdir("/.sky-ext-relay")
if os.path.exists("code"):
    os.remove("code")
with open("asking", "w") as file:
    print(*sys.argv[1:], file=file)
os.rename("asking", "request")
for _ in range(200):
    time.sleep(0.5)
    if os.path.exists("code"):
        print(open("output").read())
        sys.exit(int(open("code").read()))
sys.exit("the VM did not answer")
"""
_IMAGE_FAULTS = ("denied", "unauthorized", "unknown", "not found", "invalid", "authentication")


def is_needed(request: OfferRequest, cloud: Cloud) -> bool:
    return cloud.capabilities.machines != "container" and bool(request.docker_image)


def start(
    vm: Agent,
    image: str,
    offer: Offer,
    public_key: str,
    login: RegistryLogin | None,
    timeout: float,
) -> None:
    """Pull, create and start, skipping what an earlier try has done."""
    # The VM's own boot guard covers the container's start, so the container's is a late second.
    script = boot.build(
        NodeSetup(halt_script=_ASK_THE_VM), public_key, timeout + 600, True, SSH_PORT
    )
    env = {"IMAGE": image, "BOOT": script.command, "GPUS": "1" if offer.gpu_count else ""}
    credentials = {"PASSWORD": login.password if login else ""}
    if login:
        credentials.update(USERNAME=login.username, SERVER=login.server)
    try:
        vm.run("Installing Docker", _RUNTIME + _INSTALL, env, timeout)
        _pull(vm, {**env, **credentials}, timeout)
        vm.run("Creating the container", _RUNTIME + _CREATE, env, timeout)
        vm.run("Starting the container", ON_BOOT, env, timeout)
    except NodeUnreachable:
        raise
    except NodeError as error:
        raise InvalidRequest(
            error.message,
            "The image must have /bin/sh, and the VM's image Docker with GPU support.",
        ) from error


def console(vm: Agent) -> str:
    done = vm.call("run", script=_RUNTIME + "engine logs --tail 20 sky-ext", env={}, timeout=20)
    return str(done["output"])


def _pull(vm: Agent, env: dict[str, str], timeout: float) -> None:
    try:
        vm.run(f"Pulling {env['IMAGE']}", _RUNTIME + _PULL, env, timeout)
    except NodeError as error:
        # Runtimes have no exit code for "no such image", so their words must do.
        if any(word in error.message.lower() for word in _IMAGE_FAULTS):
            raise InvalidRequest(
                error.message,
                "Check image_id. A private image needs SKYPILOT_DOCKER_USERNAME, "
                "SKYPILOT_DOCKER_PASSWORD and SKYPILOT_DOCKER_SERVER.",
            ) from error
        raise BadHost(error.message) from error
