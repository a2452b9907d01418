# Runs before the boot script in a Kubernetes pod, as its process 1, with or without root.
#
# No job can kill process 1, and the pod ends when it does. So the pod needs no credential to end
# itself: a signal tells this shell to exit. sky_ext/provision/kubernetes/scripts.py fills in:
#   POD       a folder that outlasts a restart of the container
#   STORE     the folder that holds the workdir, which is POD or a volume claim
#   STOP, DOWN, RESTART   the numbers of the signals

# Exiting with 0 ends the pod for good, and the API then shows these words.
finish() { echo "$*"; echo "$*" >/dev/termination-log; exit 0; }
refuse() { finish "sky-ext: boot failed: $*"; }
[ $$ = 1 ] || refuse "the pod shares its processes with other containers or with its host"

# A home on a volume may be that of other clusters too.
rm -rf "$POD/home" /dev/shm/.sky-ext
if [ "${HOME:-/}" = / ] || [ ! -w "$HOME" ] || [ "$(stat -c %d "$HOME")" != "$(stat -c %d /)" ]; then
  export HOME=$POD/home
  mkdir -p "$HOME"
fi
# Python's getpass, and so PyTorch, needs these when the user id has no entry in /etc/passwd.
_name=$(id -un 2>/dev/null) || _name=user
export USER=${USER:-$_name} LOGNAME=${LOGNAME:-$_name}

[ "$(id -u)" = 0 ] || command -v python3 >/dev/null ||
  refuse "the image lacks python3, and user $(id -u) cannot install it"
_folder=$STORE/.sky-ext/$SKY_EXT_NODE
# A start must not pass off an empty folder as the node that was stopped.
[ ! "$SKY_EXT_RESUMING" ] || [ -e "$_folder" ] || [ ! -x "$STORE" ] || finish "sky-ext: purged"
unset SKY_EXT_RESUMING
# Pods of other user ids may use the same claim.
mkdir -m 1777 "$STORE/.sky-ext" 2>/dev/null
mkdir -p -m 700 "$_folder" && [ -w "$_folder" ] ||
  refuse "user $(id -u) cannot write to the volume claim that is to hold the workdir"

trap 'kill -9 -1; finish "sky-ext: stopped"' $STOP
# Kubernetes itself removes what is not on a claim.
trap 'kill -9 -1; [ "$STORE" = "$POD" ] || { rm -rf "$_folder"; rmdir "$STORE/.sky-ext"; }
  [ "$STORE" = "$POD" ] || [ ! -e "$_folder" ] || finish "sky-ext: stopped"
  finish "sky-ext: deleted"' $DOWN
trap 'exit 143' $RESTART
[ ! -e "$POD/link" ] || sh "$POD/link"
