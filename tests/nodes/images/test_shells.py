"""What jobs and logins get from rc files, profiles and the image. Nothing here is installed."""

import resource
import shlex

import pytest

from tests.fakes import images
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.slow

GUARDS = [
    '[ -z "$PS1" ] && return',
    "case $- in *i*) ;; *) return;; esac",
    "[[ $- != *i* ]] && return",
    'if [[ -z "${PS1-}" ]]; then\n  return 0\nfi',
    "set -o noclobber",
]
TAKEOVERS = ["exec sh", "bash -i", "exec bash -l", "tmux new-session -s a; exit", "read answer"]


def rewrite_bashrc(text):
    return f"printf '%s\\n' {shlex.quote(text)} >~/.bashrc"


def test_what_is_appended_to_bashrc_counts_under_any_guard_or_takeover(runpod, launch, job, ssh):
    guards = [f"{guard}\necho a banner" for guard in GUARDS]
    launch(runpod)

    for start in [*guards, *TAKEOVERS]:
        job(rewrite_bashrc(start))
        added = """echo 'export T=yes; plain=1; greet() { echo "$T $plain $1"; }' >> ~/.bashrc"""
        assert job(f"set -u; {added}; source ~/.bashrc; greet job") == "yes 1 job\n", start
        assert ssh("greet ssh") == "yes 1 ssh\n", start


def test_functions_and_profiles_reach_run_whose_line_numbers_stay_true(runpod, launch, ssh):
    setup = """
        echo 'shopt -s extglob' >>~/.bashrc
        echo 'kind() { case $1 in +([0-9])) echo number;; esac; }' >>~/.bashrc
        echo 'LIST=(a b); export FROM_PROFILE=${LIST[1]}' >/etc/profile.d/array.sh
        mkdir -p ~/.local/bin; ln -s /bin/echo ~/.local/bin/say
    """
    result = launch(runpod, setup=setup, run="kind 42\nsay $FROM_PROFILE $LINENO")

    assert result.stdout == "number\nb 2\n"
    assert ssh("say $FROM_PROFILE") == "b\n"


def test_sourcing_bashrc_keeps_what_the_script_has_changed(runpod, launch):
    run = "PATH=/first:$PATH; export OWN=script; . ~/.bashrc; echo ${PATH%%:*} $OWN $PWD"

    assert (
        launch(runpod, envs={"OWN": "task"}, run=f"cd /tmp; {run}").stdout == "/first script /tmp\n"
    )


def test_a_bashrc_that_kills_its_shell_is_named_and_the_job_runs(runpod, launch):
    result = launch(runpod, setup="echo 'kill -9 $$' >>~/.bashrc", run="python -c 'print(42)'")

    assert result.stdout.startswith("sky-ext: ~/.bashrc or a profile file failed")
    assert result.stdout.endswith("42\n")


def test_a_users_image_keeps_its_environment_and_its_python_in_every_shell(
    cli, runpod, launch, job, ssh
):
    launch(runpod, resources={"image_id": images.WITH_ENV})

    look = "image-tool; printenv IMAGE_GREETING; command -v python3 python; true"
    expected = f"image tool\n{images.ENV['IMAGE_GREETING']}\n/usr/bin/python3\n"
    for script in (look, f"bash -lc '{look}'"):
        assert job(script) == ssh(script) == expected
    typed = cli.run("ssh", "work", terminal=True, input="image-tool; exit\n")
    assert "image tool" in typed.stdout


def test_logins_get_the_last_launchs_envs_and_no_secret_even_after_a_restart(
    cli, runpod, launch, job, ssh
):
    text = 'it\'s "two"\nlines $(touch ~/ran) `\\'
    launch(runpod, envs={"OLD": "1"})
    launch(runpod, "--secret", "TOKEN=hush", envs={"TEXT": text, "UID": "7"})

    assert ssh('echo "$TEXT|$OLD|$TOKEN"; ls ~/ran; true') == f"{text}||\n"
    runpod.restart_node(runpod.pods[0])
    eventually(lambda: cli.run("ssh", "work", "printenv TEXT", check=False).stdout == f"{text}\n")


def test_jobs_and_logins_may_open_as_many_files_as_the_machine_allows(runpod, launch, ssh):
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20)

    assert int(launch(runpod, run="ulimit -n").stdout) == most
    assert int(ssh("ulimit -n")) >= most


@pytest.mark.parametrize("name", ["azure", "nebius"])
def test_no_profile_file_locks_the_launcher_out_or_keeps_the_guard_away(
    cli, start_fake, launch, job, name
):
    cloud = start_fake(name)
    lines = ("A=(1 2)", "exit 3", "exec sh")
    files = "; ".join(f"echo '{line}' | sudo tee {n}.sh" for n, line in enumerate(lines))
    launch(cloud, "--idle-minutes-to-autostop", 60, run=f"cd /etc/profile.d; {files}")
    machine = cloud.nodes[0].machine

    cloud.restart_node(cloud.nodes[0])

    eventually(lambda: machine.running and "sky-ext\n" in machine.run("ps -eo comm"), 60)
    assert job("echo in") == "in\n"


def test_a_vm_whose_boot_script_read_the_profile_in_dash_can_still_be_reached(azure, launch, job):
    launch(azure)

    azure.nodes[0].machine.run("echo '. /etc/profile >/dev/null 2>&1 </dev/null' >/run/sky-ext/env")

    assert job("module load") == "module load\n"
