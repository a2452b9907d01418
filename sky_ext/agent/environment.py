"""The environment of jobs and logins. docs/nodes.md says what it promises."""

from __future__ import annotations

import os
import resource
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import conda, dotfiles, node, python, rcfiles, shims, ssh, tools

_ENVS = f"{node.LASTING}/envs.json"
_HOOK = f"{node.MEMORY_LINK}/bashrc"
_MOST_FILES = 1 << 20
_CACHES = (
    *("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME"),
    *("PIP_CACHE_DIR", "UV_CACHE_DIR", "VIRTUALENV_OVERRIDE_APP_DATA"),
)
# SKY_EXT_PATH is set once the rest has been, so that a shell inside a job or a session keeps what
# that has changed. It also brings back the PATH, which Debian's /etc/profile replaces.
_PROFILE = """\
_sky_ext_rest=$PATH
if [ -z "${{SKY_EXT_PATH-}}" ]; then
  if [ -z "${{SKY_EXT_JOB-}}" ]; then
    {defaults}
    . {image}
  fi
  {variables}
  PATH={first}:$PATH
  if [ "${{SKY_EXT_JOB-}}" ]; then unset SKY_EXT_JOB; else
    {envs} :
  fi
  export SKY_EXT_PATH="$PATH"
  ulimit -Sn "$(ulimit -Hn)" 2>/dev/null || :
  _sky_ext_rest=$_sky_ext_rest:{last}
  if [ "${{BASH-}}" ]; then
    {conda}
  fi
else
  case :$PATH: in *:{shims}:*) _sky_ext_rest= ;; *)
    PATH=$SKY_EXT_PATH _sky_ext_rest=$_sky_ext_rest:{last}
  esac
fi
while [ "$_sky_ext_rest" ]; do
  _sky_ext_folder=${{_sky_ext_rest%%:*}}
  case :$PATH: in *:"$_sky_ext_folder":*) ;; *) PATH=$PATH:$_sky_ext_folder;; esac
  _sky_ext_rest=${{_sky_ext_rest#"$_sky_ext_folder"}}
  _sky_ext_rest=${{_sky_ext_rest#:}}
done
"""


def prepare() -> None:
    """When the node is claimed, and at each boot after that. It installs nothing."""
    try:
        ssh.write_files()
        shims.write()
        _write_profile()
    except OSError:  # a full disk must not keep the node from getting its limits
        node.log_exception()
    mend()


def remember_envs(envs: dict[str, str]) -> None:
    """Keep the envs of a launch, for logins and for later jobs."""
    if envs != (node.load(_ENVS) or {}):
        node.save(_ENVS, envs)
        _write_profile()


def with_launch_envs(spec: dict[str, Any]) -> dict[str, Any]:
    """Lay a job's variables over those of the last launch. The head passes them to its workers."""
    envs = node.load(_ENVS) or {}
    if 0 < spec["gpus"] < node.settings()["gpus"]:  # the queue chooses this job's GPUs
        envs.pop("CUDA_VISIBLE_DEVICES", None)
    return {**spec, "env": {**envs, **spec["env"]}}


def over_login(login: dict[str, str], given: dict[str, str]) -> dict[str, str]:
    """Lay a job's variables over a login's.

    A PATH that lacks the system's folders, or that counts on `$PATH` being expanded, is followed
    by the login's.
    """
    env, folders = {**login, **given}, os.get_exec_path(given)
    if "PATH" in given and ("$" in given["PATH"] or not {"/bin", "/usr/bin"} & set(folders)):
        env["PATH"] = ":".join([*filter(None, folders), *os.get_exec_path(login)])
    return tools.on_path(env)


def mend() -> None:
    """Put our lines back into the files that a mount or a script may have replaced."""
    memory, hook = node.MEMORY, shlex.quote(_HOOK)
    with suppress(OSError):
        line = f"if [ -r {hook} ]; then . {hook} || return 0; fi  # sky-ext: keep this first"
        earlier = f"[ ! -r {memory}/env ] || . {memory}/env"  # an earlier boot script's
        dotfiles.put_first(dotfiles.BASHRC, line, [earlier])
    with suppress(OSError):
        ssh.mend_config()


@contextmanager
def kept() -> Iterator[None]:
    """Around a sync, which may bring its own ~/.bashrc or ~/.ssh."""
    try:
        with ssh.keys_kept():
            yield
    finally:
        mend()


def for_script(defaults: dict[str, str]) -> rcfiles.Login:
    """What a login has, since setups add to ~/.bashrc and expect `run` to see it."""
    if not os.path.exists(node.PROFILE):  # an earlier release claimed the node
        prepare()
    env = {"PYTHONUNBUFFERED": "1", **defaults, **os.environ, "SKY_EXT_JOB": "1"}
    for name in ("SSH_CLIENT", "SSH_CONNECTION", "SKY_EXT_PATH"):
        env.pop(name, None)
    # A local node has this computer's environment already.
    return rcfiles.read("bashrc" if node.settings().get("local") else "login", env)


def raise_file_limit() -> None:
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MOST_FILES), hard))


def _write_profile() -> None:
    settings, envs = node.settings(), node.load(_ENVS) or {}
    variables, first = _lasting_caches(), [f"{node.HOME}/.local/bin"]
    if python.is_ours():
        folder, activation = python.choose()
        first = [tools.WRAPPERS, f"{folder}/bin", *first]
        variables.update(activation)
    profile = _PROFILE.format(
        defaults=rcfiles.exports(settings.get("envs", {})),
        image=shlex.quote(f"{node.MEMORY}/env"),
        variables=rcfiles.exports(variables),
        envs=rcfiles.exports(envs),
        first=shlex.quote(":".join(first)),
        last=shlex.quote(f"{conda.OURS}/bin:{tools.SHIMS}"),
        shims=shlex.quote(tools.SHIMS),
        conda=conda.FUNCTION,
    )
    node.write(node.PROFILE, profile)
    node.write(_HOOK, rcfiles.HOOK.format(profile=shlex.quote(node.PROFILE), agent=tools.AGENT))
    if os.getuid() == 0 and not settings.get("own"):  # on a VM, the boot script has done this
        os.makedirs("/etc/profile.d", exist_ok=True)
        line = f"[ ! -r {node.PROFILE} ] || . {node.PROFILE}\n"
        node.write("/etc/profile.d/sky-ext.sh", line, 0o644)


def _lasting_caches() -> dict[str, str]:
    """New places for the caches that the image puts on a disk that a stop wipes."""
    lasting, moved = f"{node.HOME}/.cache", {}
    if not os.path.islink(node.LASTING):  # the whole disk lasts
        return {}
    for name in filter(os.environ.get, _CACHES):
        path = existing = os.path.abspath(os.environ[name])
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        wiped = os.stat(existing).st_dev == os.stat("/").st_dev
        # Models that a user's image brings stay where they are.
        if wiped and (python.is_ours() or not any(files for _, _, files in os.walk(path))):
            moved[name] = f"{lasting}/{os.path.basename(path)}"
    return moved
