"""What the profile and ~/.bashrc give an interactive shell, for shells that are not.

A child bash reads them, so their guards pass, and nothing that they print, start or get wrong
reaches a job or a file copy.
"""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from . import node, tools

_SECONDS = 30
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PER_SHELL = ("PS1", "PWD", "OLDPWD", "SHLVL", "SKY_EXT_RC_READER", "_")
# ~/.bashrc starts with a line that reads this, and returns if it fails.
HOOK = """\
[ "${{BASH-}}" ] || return 0
# The agent's own connection must work whatever the rest of the file does.
case ${{SKY_EXT_PATH:+job}}:${{BASH_EXECUTION_STRING-}} in
  :*/agent/main.py* | ':: ~/.sky_ext/;'*) return 1
esac
_sky_ext_files=${{SKY_EXT_PATH:+bashrc}}
. {profile}
if [ "${{SKY_EXT_RC_READER-}}" = $$ ]; then _sky_ext_read=1; return 0; fi
# A shell that the file itself starts must not start another.
! kill -0 "${{SKY_EXT_RC_READER-}}" 2>/dev/null || return 1
case $- in *i*) return 0;; esac
eval "$({agent} rc "${{_sky_ext_files:-login}}")"
return 1
"""
_FILES = {
    "none": "",
    "bashrc": ". ~/.bashrc",
    "login": """. /etc/profile
for _sky_ext_name in ~/.bash_profile ~/.bash_login ~/.profile; do
  if [ -r "$_sky_ext_name" ]; then . "$_sky_ext_name"; break; fi
done
[ "${_sky_ext_read-}" ] || . ~/.bashrc""",
}
# Ends in: exported variables, an empty entry, and the other variables and functions as bash.
_READER = """
unset HISTFILE
export SKY_EXT_RC_READER=$$
_sky_ext_known=" $(compgen -v | tr '\\n' ' ') "
# `exec zsh` and `tmux; exit` would end the shell before the lines that setup has appended.
function exec {{ ((BASH_SUBSHELL)) && builtin exec "$@"; :; }}
function exit {{ ((BASH_SUBSHELL)) && builtin exit "$@"; :; }}
. {profile}
{files}
set +eu
unalias -a
unset IFS
unset -f exec exit command_not_found_handle
for _sky_ext_name in $(compgen -A function); do
  case $_sky_ext_name in *conda*|*mamba*|nvm*) export -f "$_sky_ext_name";; esac
done
{{
  command -p env -0
  printf '\\0'
  for _sky_ext_name in $(compgen -v); do
    case $_sky_ext_name in _sky_ext_*|BASH*|HIST*|PS?|PROMPT*|PIPESTATUS|TMOUT) continue;; esac
    [[ $_sky_ext_known = *" $_sky_ext_name "* || ${{!_sky_ext_name@a}} = *x* ]] ||
      declare -p "$_sky_ext_name"
  done
  if shopt -q extglob; then shopt -p extglob; fi  # functions may hold such patterns
  declare -f
  printf '\\0'
}} >|"$0"
"""


class Login(NamedTuple):
    variables: dict[str, str]
    definitions: str  # bash
    problem: str = ""


def read(files: str, env: dict[str, str]) -> Login:
    """`files` is "bashrc", or "login" for the profile as well."""
    if login := _ask_bash(files, env):
        return login
    problem = f"~/.bashrc or a profile file failed or took over {_SECONDS} s, so they were skipped."
    return (_ask_bash("none", env) or Login(env, ""))._replace(problem=problem)


def print_changes(files: str) -> None:
    """For the hook to `eval`."""
    os.environ["HOME"] = os.environ.pop("CALLER_HOME")
    login = read(files, dict(os.environ))
    gone = [name for name in os.environ if name not in (*login.variables, *_PER_SHELL)]
    text = "".join(f"unset {name}\n" for name in gone if _NAME.fullmatch(name))
    text += exports({k: v for k, v in login.variables.items() if os.environ.get(k) != v})
    if login.problem:
        print(f"sky-ext: {login.problem}", file=sys.stderr)
    sys.stdout.buffer.write(os.fsencode(text + login.definitions))


def exports(variables: dict[str, str]) -> str:
    """POSIX sh. With `command`, a name that the shell keeps for itself does not end it."""
    names = filter(_NAME.fullmatch, variables)
    return "".join(f"command export {name}={shlex.quote(variables[name])}\n" for name in names)


def _ask_bash(files: str, env: dict[str, str]) -> Login | None:
    path = f"{node.MEMORY}/environment-{os.getpid()}"  # a daemon would hold a pipe open
    script = _READER.format(profile=shlex.quote(node.PROFILE), files=_FILES[files])
    node.write(path, "")
    nothing = subprocess.DEVNULL
    process = subprocess.Popen(
        [tools.find("bash") or "/bin/bash", "--norc", "-ic", script, path],
        env=env,
        stdin=nothing,
        stdout=nothing,
        stderr=nothing,
        start_new_session=True,
    )
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS)
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    with open(path, "rb") as file:
        exported, whole, rest = os.fsdecode(file.read()).partition("\0\0")
    node.remove(path)
    if not (whole and rest.endswith("\0")):
        return None
    pairs = (pair.partition("=") for pair in exported.split("\0"))
    variables = {name: value for name, _, value in pairs if name not in _PER_SHELL}
    return Login(variables, rest[:-1])
