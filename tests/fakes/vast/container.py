"""What Vast runs in place of an image's entrypoint under the SSH runtypes."""

BANNER = (
    "Welcome to vast.ai. If authentication fails, try again after a few seconds, and double "
    "check your ssh key.\nHave fun!\n"
)

TMUX_HOOK = """
if [ ! -e ~/.no_auto_tmux ] && [ -z "$TMUX" ]; then
  tmux new-session -s ssh_tmux
  exit
fi
"""

SSHD_CONFIG = """\
HostKey /.vast/host_key
Banner /.vast/banner
PermitRootLogin prohibit-password
PasswordAuthentication no
StrictModes yes
Subsystem sftp internal-sftp
"""

# sshd is up before `onstart` has run, and its logins get none of the container's variables.
LAUNCH = """\
PATH=$PATH:/usr/sbin
if ! command -v sshd >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends openssh-server
fi >/dev/null 2>&1
if [ ! -e /.vast/host_key ]; then
  ssh-keygen -qt ed25519 -N '' -f /.vast/host_key
  cat /.vast/tmux_hook >>/root/.bashrc
  mkdir -p -m "$(cat /.vast/ssh_mode)" /root/.ssh
  cat /.vast/keys >>/root/.ssh/authorized_keys
fi
mkdir -p /run/sshd
env -i "$(command -v sshd)" -f /.vast/sshd_config
PATH=${PATH%:/usr/sbin} bash /root/onstart.sh &
while :; do sleep 86400 & wait; done
"""

COMMAND = ["/bin/sh", "/.vast/launch"]


def files(image, onstart, keys, loose_modes):
    found = {
        "/.vast/launch": LAUNCH,
        "/.vast/banner": BANNER,
        "/.vast/tmux_hook": TMUX_HOOK,
        "/.vast/sshd_config": SSHD_CONFIG,
        "/.vast/ssh_mode": "777" if loose_modes else "700",
        "/.vast/keys": "".join(f"{key}\n" for key in keys),
        "/root/onstart.sh": onstart or "",
    }
    if image.startswith("vastai/"):
        found["/venv/main/bin/in-vast-venv"] = "#!/bin/sh\necho in the venv\n"
    return found
