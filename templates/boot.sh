# Runs at every boot of every node. POSIX sh, safe to run again, and it never exits: a container
# that exits is restarted and keeps billing.
#
# Clouds limit its size, so whatever can wait for the agent belongs there. To the same end,
# sky_ext/provision/boot.py strips comments, indentation, and each unindented `if [ "$NAME" ]` block
# whose variable is empty (so those have no `else`). It sets these above the script:
#   KEY          the cluster's public key          LOGIN      who logs in, if not this user
#   STORAGE      the folder that lasts, if only one does
#   ID_VARIABLE  the variable that names this node HIDDEN     variables that hold credentials
#   PORT         where to start sshd, if we must   CONTAINER  set when the image's ENV matters
#   VM           set when CONTAINER is not        NO_AGENT   set when none will ever run here
#   GUARD        seconds until an unclaimed node stops itself
#   HALT         sh that stops or deletes this node
#   NOTICE       sh that tells whether the cloud is about to take this node
#   UPKEEP       sh that keeps the provisioner's own processes alive
#   IMAGE_ENV    `export -p` from before those were set: an image may have its own PORT or KEY

# The image's PATH may lack the system's own folders.
PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin
eval "H=~$LOGIN"
# The image's WORKDIR may be in a home that the agent moves.
cd /
# S lasts. M is in memory, and holds secrets and whatever must not outlive a boot. Jobs fill and
# empty /dev/shm, so in a container it goes into /dev, which is in memory too.
S=$H/.sky_ext
A=$H/.ssh/authorized_keys
M=/run/sky-ext
if [ "$CONTAINER" ] || [ ! -w /run ]; then M=/dev/.sky-ext; fi
[ -w "${M%/*}" ] || M=/dev/shm/.sky-ext

has() { command -v "$1" >/dev/null; }
# The launcher reads the reason as the login user.
fail() { chown "$LOGIN" "$M"; echo "sky-ext: boot failed: $*" | tee "$M/failed"; rest; }
# Runs $1 now and then, and $2 when something has killed processes wholesale.
rest() { while :; do sleep 20 & wait $! || { sleep 1; $2; }; $1; done; }
# Moves what the image has at $1 into lasting storage $2, and links it back.
keep() {
  [ -L "$1" ] && return
  # A volume that is mounted in there must not be emptied.
  grep -q " $1[/ ]" /proc/mounts && return
  [ -e "$2" ] || { mkdir -p "$2"; cp -a "$1/." "$2" 2>/dev/null; }
  rm -rf "$1"
  ln -s "$2" "$1"
}
# A job's `pkill -f eval` finds the container's start command, and its end would be a restart.
if [ "$CONTAINER" ]; then
  trap : TERM
fi

rm -f "$M/ready" "$M/failed"
mkdir -p -m 700 "$M"
ln -sf /proc/$$/fd/1 "$M/console"
echo 2 >"$M/version"

for name in $HIDDEN; do
  eval "[ \"\$$name\" ]" || { HALT=; echo "sky-ext: cannot halt without $name"; }
done
# The boot guard comes before anything that can hang or fail. It only ever stops: the node may
# hold data.
if [ "$HALT" ]; then
  (export PATH $HIDDEN; export -p; printf '%s\n' "$HALT") >"$M/halt"
  (
    sleep "$GUARD"
    # A claimed node whose agent did not come back would have nobody to enforce its limits.
    until [ -e "$M/awake" ] || { [ -e "$S/claimed" ] && [ ! -e "$S/limits.json" ]; }; do
      echo "sky-ext: halting: unclaimed"
      sh "$M/halt" stop unclaimed
      sleep 30
    done
  ) &
fi
unset $HIDDEN

mkdir -p "$H/.ssh" || fail "$(id -un) cannot write to $H; the image must run as $LOGIN"
if [ "$STORAGE" ]; then
  D=$STORAGE/.sky-ext
  [ "$ID_VARIABLE" ] && eval "D=\$D/\$$ID_VARIABLE"
  keep "$S" "$D/agent"
  keep "$H/sky_workdir" "$D/workdir"
  keep "$H/.cache" "$D/cache"
fi
mkdir -p "$S" "$H/sky_workdir"
[ "$S/memory" -ef "$M" ] || ln -sfn "$M" "$S/memory"

# sshd gives logins a fresh environment, so save the image's. The agent hands it on.
: >"$M/env"
if [ "$CONTAINER" ]; then
  echo "$HOME" >"$M/home"
  (
    set -- $HIDDEN HOME PWD OLDPWD SHLVL TERM HOSTNAME _
    eval "$IMAGE_ENV"
    unset "$@"
    export -p
  ) >"$M/env"
fi

if [ "$NO_AGENT" ]; then
  line="[ ! -r $M/env ] || . $M/env"
  mkdir -p /etc/profile.d
  echo "$line" >/etc/profile.d/sky-ext.sh
  # At the top: most .bashrc files return early for `ssh node command`.
  grep -qs "$M/env" "$H/.bashrc" ||
    { printf '%s\n' "$line" "$(cat "$H/.bashrc" 2>/dev/null)" >"$M/rc"; cat "$M/rc" >"$H/.bashrc"; }
fi

if [ "$VM" ]; then
  : >"$M/vm"
  # A group counts from the next login, so this comes before the launcher's.
  groupadd -f docker
  usermod -aG docker "$LOGIN"
  # Without this, a task's own FUSE mount cannot be open to sudo and to containers.
  # A missing file stays missing, or installing its package would ask which one to keep.
  [ ! -e /etc/fuse.conf ] || grep -qx user_allow_other /etc/fuse.conf ||
    printf '\nuser_allow_other\n' >>/etc/fuse.conf
  # Or systemd deletes the user's files in /dev/shm after a logout.
  has loginctl && timeout 20 loginctl enable-linger "$LOGIN"
  echo "[ ! -r $M/profile ] || . $M/profile" >/etc/profile.d/sky-ext.sh
  # Automatic upgrades hold apt's locks after a boot. apt can be told to wait for only one of them.
  if [ -x /usr/bin/apt-get ] && [ ! -e /usr/local/bin/apt-get ]; then
    echo 'DPkg::Lock::Timeout "600";' >/etc/apt/apt.conf.d/90sky-ext
    cat >/usr/local/bin/apt-get <<'END'
#!/bin/sh
for lock in /var/lib/apt/lists/lock /var/cache/apt/archives/lock; do
[ -w $lock ] && timeout 600 /usr/bin/python3 -ISc "import fcntl; fcntl.lockf(open('$lock', 'a'), fcntl.LOCK_EX)"
done
exec "/usr/bin/${0##*/}" "$@"
END
    chmod 755 /usr/local/bin/apt-get
    [ -e /usr/local/bin/apt ] || ln -s apt-get /usr/local/bin/apt
  fi
fi

lacking() {
  need=
  has python3 || need=python3
  [ -z "$PORT" ] || has sshd || need="$need${need:+ }openssh-server"
  [ "$need" ]
}
if lacking; then
  echo "sky-ext: installing $need"
  has apt-get || has dnf || has apk ||
    fail "the image lacks $need, and has no apt, dnf or apk to install with"
  for try in 1 2 3; do
    if has apt-get; then
      apt-get update -qq
      DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends $need ca-certificates
    elif has dnf; then dnf install -qy $need
    else apk add -q $need
    fi >"$M/install.log" 2>&1 || tail -n 1 "$M/install.log"
    lacking || break
    sleep 1
  done
  lacking && fail "on this host, the image lacks $need, and installing failed: $(tail -n 1 "$M/install.log")"
fi
python3 -Ic 'import sys;sys.exit(sys.version_info<(3,8))' || fail "the image's python3 is older than 3.8"
ln -sf "$(python3 -Ic 'import sys;print(sys.executable)')" "$M/python"

# A cloud's feed of notices may start only at its first use.
if [ "$NOTICE" ]; then
  printf '%s\n' "$NOTICE" >"$M/notice"
  sh "$M/notice" >/dev/null 2>&1 &
fi

authorise() {
  mkdir -p "$H/.ssh"
  grep -qsF "$KEY" "$A" || printf '\n%s\n' "$KEY" >>"$A"
  chown "$LOGIN" "$H/.ssh" "$A"
  chmod go-w "$H"
  chmod 700 "$H/.ssh"
  chmod 600 "$A"
}
authorise
chown -R "$LOGIN" "$M"
chown "$LOGIN" "$S" "$H/sky_workdir" 2>/dev/null
chmod 700 "$S"

# A claimed node that restarts gets its agent back, and with it its limits.
if [ -e "$S/claimed" ]; then
  start=". $M/env; exec $M/python -I $S/agent/main.py wake"
  if [ ! "$LOGIN" ] || [ "$(id -un)" = "$LOGIN" ]; then HOME=$H sh -c "$start"; else su "$LOGIN" -c "$start"; fi
fi

if [ "$PORT" ]; then
  # Our own host key, as images often ship one that all their users share. Volumes may ignore
  # file modes, which sshd checks, so it reads a copy.
  [ -s "$S/host_key" ] || ssh-keygen -qt ed25519 -N '' -f "$S/host_key"
  cp "$S/host_key" "$M/host_key"
  chmod 600 "$M/host_key"
  mkdir -p /run/sshd
  # Without PAM, sshd refuses an account whose password is locked with "!".
  sed -i "s/^$LOGIN:![^:]*/$LOGIN:*/" /etc/shadow 2>/dev/null
  printf '%s\n' "Port $PORT" "HostKey $M/host_key" "PidFile $M/sshd.pid" "MaxStartups 100" \
    "PermitRootLogin prohibit-password" "PasswordAuthentication no" "ClientAliveInterval 30" \
    "Subsystem sftp internal-sftp" >"$M/sshd_config"
  listen() {
    kill -0 "$(cat "$M/sshd.pid" 2>/dev/null)" 2>/dev/null ||
      "$(command -v sshd)" -f "$M/sshd_config" -E "$M/sshd.log"
  }
  listen || fail "sshd did not start: $(tail -n 1 "$M/sshd.log")"
fi
: >"$M/ready"
echo "sky-ext: ready"
mend() {
  # Hosts and jobs rewrite the keys and their modes later on, which would lock the user out.
  authorise
  # The agent's: one puts its files back, and the other starts the last-resort timer.
  for name in restore timer; do [ ! -e "$M/$name" ] || sh "$M/$name"; done
if [ "$UPKEEP" ]; then
  eval "$UPKEEP"
fi
}
rest mend ${PORT:+listen}
