"""The last resort behind the guard: a shell loop that needs no Python and, once it runs, no file.

It brings the guard back, and stops the node if the guard is late or stays away. It runs under a
user id of its own where `setpriv` allows that, so that killing all of root's processes spares it.
A node that cannot stop is deleted. If it is free, idleness does that only with all its work saved.
"""

from __future__ import annotations

import os
import shlex
import time
from typing import Any

from .. import node, programs, traits, waiting
from ..buckets import attachments
from ..jobs import outcomes

# Its date says when the timer stopped the node.
STOPPED_MARK = f"{node.PERSISTENT_DIR}/stopped-by-timer"
_SCRIPT_PATH = f"{node.MEMORY}/timer"  # The boot script runs this too.
_PLAN = f"{node.MEMORY}/timer-plan"
_KNOWN = f"{node.MEMORY}/timer-knows"  # It holds the plan that the timer has read last.
_TIMER_PID = f"{node.MEMORY}/timer-pid"
_BEAT = f"{node.MEMORY}/guard-beat"
_NAME = "limit-timer"
_NEVER = 10**9
_STUCK_SECONDS = 300  # A guard that has completed no round for this long is replaced.
_ABSENCE_SECONDS = 15  # A guard that is not back after this long is done without.

_SCRIPT = r"""
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH
runs() { read -r _ name state _ <"/proc/$1/stat" && [ "$name" = "($2)" ] && [ "$state" != Z ]; }
start() {
  read -r pid <"$TIMER_PID" && runs "$pid" "$NAME" && return
  read -r first _ <"$PLAN" && [ "$first" != off ] || return
  [ "$(id -u)" = 0 ] || ! sudo -n true || exec sudo -n sh "$SCRIPT" start
  command exec 3>>"$MEMORY/console"
  caps=+setuid,+setgid,+dac_override,+kill
  apart="setpriv --reuid=65533 --inh-caps=$caps --ambient-caps=$caps"
  $apart cat "$SCRIPT" || apart=
  cd /
  $(command -v setsid) $apart sh -s watch <"$SCRIPT" &
}
as() {
  [ "$(id -u)" != "$1" ] || { shift; "$@"; return; }
  caps=-setuid,-setgid,-dac_override,-kill who=$1
  shift
  setpriv --reuid="$who" --regid="$(id -g "$who")" --init-groups \
    --inh-caps=$caps --ambient-caps=$caps "$@"
}
clock() { read -r now _ </proc/uptime; now=${now%.*}; }
guard_runs() {
  read -r guard beat <"$BEAT" && runs "$guard" sky-ext || return
  if [ "$state" = T ]; then
    for each in /proc/[0-9]*; do runs "${each#/proc/}" sky-ext && kill -CONT "${each#/proc/}"; done
  fi
  [ $((now - beat)) -lt $STUCK ] || { kill -9 "$guard"; false; }
}
note_jobs() {
  [ -d "$MEMORY" ] || return
  scripts=
  for file in "$MEMORY"/tree-*; do read -r pid <"$file" && scripts="$scripts $pid"; done
}
signal_jobs() {
  missed=1
  for pid in $scripts; do kill "-$1" "-$pid" && missed=0; done
  return $missed
}
in_use() {
  [ "$wait_for" != none ] || return
  signal_jobs 0 && return
  [ "$wait_for" = jobs_and_ssh ] && ls /dev/pts/[0-9]* && return
  timeout 10 nvidia-smi --query-gpu=utilization.gpu --format=csv,noheader | grep -q '^[1-9]'
}
ask() {
  (eval "$halt") || printf '%s\n' "$halt" | as 0 sh -s "$@"
}
may_hold_work() { set -- "$UNCOLLECTED"/*; [ -e "$1" ] || [ -e "$BUCKETS" ]; }
halt_for() {
  verb=$action
  [ "$1:$patience" != idle:waits ] || ! may_hold_work || verb=stop
  as "$OWNER" touch "$STOPPED"
  (echo "sky-ext: halting: $1 at $(date +%s)" >&3)
  ask "$verb" "$1" || ask stop "$1" || command -v curl ||
    as 0 timeout 120 sh -c 'apt-get update; apt-get install -y curl || dnf install -y curl ||
      apk add curl'
  asked=$now
}
watch() {
  printf %s "$NAME" >/proc/$$/comm
  echo $$ >"$TIMER_PID"
  as 0 sh -c "echo -1000 >/proc/$$/oom_score_adj"
  trap : HUP INT
  # systemd would hold up a VM's shutdown, and so the end of its bill, for a process that stays.
  trap '[ "$(as 0 timeout 5 systemctl is-system-running)" != stopping ] || exit' TERM
  halt=$(cat "$MEMORY/halt")
  clock
  seen=$now used=$now revived=0 asked=-99 warned= plan=
  while :; do
    clock
    read -r pid <"$TIMER_PID" && [ "$pid" != $$ ] && runs "$pid" "$NAME" && exit
    read -r line <"$PLAN" && [ "$line" != "$plan" ] && plan=$line warned= used=$now &&
      echo "$plan" >"$KNOWN"
    [ "$plan" != off ] || exit
    set -- $plan
    limit=$1 last=$2 idle=$3 grace=$4 wait_for=$5 action=$6 reason=$7 patience=$8
    note_jobs
    eval "$WHOLE" || as "$OWNER" sh "$RESTORE"
    if guard_runs; then
      seen=$now used=$now
    elif [ $((now - revived)) -ge 3 ]; then
      revived=$now
      as "$OWNER" sh -c "$REVIVE" 3>&- &
    fi
    due=
    if [ $((now - seen)) -ge $ABSENCE ]; then
      if [ "$now" -ge "$limit" ]; then due=$reason
      elif in_use; then used=$now
      elif [ $((now - used)) -ge "$idle" ]; then due=idle
      fi
    fi
    if [ "$due" ]; then
      [ "$warned" ] || { warned=$now; signal_jobs TERM; }
      signal_jobs 0 && [ $((now - warned)) -lt "$grace" ] && due=
    fi
    [ "$now" -lt "$last" ] || due=$reason
    [ -z "$due" ] || [ $((now - asked)) -lt 20 ] || halt_for "$due"
    sleep 1
  done
}
"${1:-start}" </dev/null >/dev/null 2>&1
"""


def plan(limits: dict[str, Any], reason: str, left: float | None, last: float | None) -> None:
    """Tell the timer that a limit is reached in `left` seconds, and the node stops in `last`."""
    if not _is_wanted():
        return
    now, idle = _uptime(), limits["idle_seconds"]
    ends = [_NEVER if each is None else now + each for each in (left, last)]
    times = (*ends, _NEVER if idle is None else idle, limits["grace"])
    action = "down" if limits["down"] and not limits["can_stop"] else "stop"
    words = [*(str(int(min(each, _NEVER)) + 1) for each in times), limits["wait_for"], action]
    patience = " waits" if waits_for_saving(limits) else ""
    node.write(_PLAN, f"{' '.join(words)} {reason}{patience}\n")


def waits_for_saving(limits: dict[str, Any]) -> bool:
    """Tell whether an idle node may run on for its unsaved work, as that costs nothing."""
    return not (limits["can_stop"] or limits["hourly_cost"])


def dismiss() -> None:
    if os.path.exists(_PLAN):
        node.write(_PLAN, "off\n")


def beat() -> None:
    """Show the timer that the guard lives."""
    if _is_wanted():
        node.write(_BEAT, f"{os.getpid()} {_uptime():.0f}\n")


def guard_is_stuck() -> bool:
    words = _read(_BEAT).split()
    return bool(words) and _uptime() - int(words[1]) > _STUCK_SECONDS


def start() -> None:
    """Start the timer, unless it is already running."""
    if not _is_wanted() or _read(f"/proc/{_read(_TIMER_PID) or 0}/comm") == _NAME:
        return
    inherited = {name: os.environ.get(name, "") for name in ("PATH", "USER", "LOGNAME", "SHELL")}
    exports = shlex.join(
        f"{name}={value}" for name, value in {**inherited, "HOME": node.HOME}.items()
    )
    revive = (
        f"export {exports}; cd ~/.sky_ext && . memory/env; "
        "exec ~/.sky_ext/memory/python -IS -X utf8 ~/.sky_ext/agent/main.py guard"
    )
    values = {
        "MEMORY": node.MEMORY,
        "SCRIPT": _SCRIPT_PATH,
        "PLAN": _PLAN,
        "KNOWN": _KNOWN,
        "BEAT": _BEAT,
        "TIMER_PID": _TIMER_PID,
        "NAME": _NAME,
        "STOPPED": STOPPED_MARK,
        "UNCOLLECTED": outcomes.UNCOLLECTED,
        "BUCKETS": attachments.WRITTEN_BACK,
        "WHOLE": node.IS_WHOLE_TEST,
        "RESTORE": node.RESTORE_SCRIPT,
        "REVIVE": revive,
        "OWNER": os.getuid(),
        "STUCK": _STUCK_SECONDS,
        "ABSENCE": _ABSENCE_SECONDS,
    }
    lines = [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]
    node.write(_SCRIPT_PATH, "\n".join([*lines, _SCRIPT]))
    for path in (_KNOWN, _TIMER_PID):
        node.write(path, "")  # It is then ours to read, whoever writes it.
    programs.run_script('sh "$SCRIPT"', {"SCRIPT": _SCRIPT_PATH}, 20)


def wait_until_it_knows() -> None:
    """Wait until the timer has read its plan.

    A job's very first line may kill the guard or remove the plan.
    """
    waiting.until(lambda: _read(_KNOWN) == _read(_PLAN), 5)


def _is_wanted() -> bool:
    """Tell whether this node needs a timer. The user's own machines have no bill to end."""
    return traits.may_power_off() and os.path.exists(f"{node.MEMORY}/halt")


def _uptime() -> float:
    """Read the one steady clock that a shell can read too."""
    return float(_read("/proc/uptime").partition(" ")[0] or time.monotonic())


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8") as file:
            return file.read().strip()
    except OSError:
        return ""
