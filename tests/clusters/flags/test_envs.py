"""A task's variables reach its jobs as typed, and what would surprise is said before renting."""

import pytest

from sky_ext import Task

TEXT = "stays text"


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("PATH", "/x:$PATH", 'export PATH="/x:$PATH"'),
        ("LD_LIBRARY_PATH", "${LD_LIBRARY_PATH}:/x", 'PATH="${LD_LIBRARY_PATH}:/x"'),
        ("PYTHONPATH", "/x:~/lib", 'export PYTHONPATH="/x:$HOME/lib"'),
        ("HF_HOME", "~/hf", 'export HF_HOME="$HOME/hf"'),
        ("DATA", "$HOME", "export DATA="),
        ("RUN", "$(date +%s)", "export RUN="),
        ("PATH", "/x", "lacks /bin"),
    ],
)
def test_a_value_that_a_shell_would_expand_draws_a_notice(name, value, advice):
    task = Task.from_dict({"envs": {name: value}})

    assert task.envs == {name: value} and advice in task.notices[0]


@pytest.mark.parametrize("value", ["$5", "pa$sword", "a~b", "^a.*$", "~1"])
def test_other_dollars_and_tildes_draw_none(value):
    assert Task.from_dict({"envs": {"A": value}}).notices == ()


def test_the_notice_never_shows_a_secret():
    task = Task.from_dict({"envs": {"A": "hu$SH"}, "secrets": {"B": "/hush/$HOME"}})

    assert "SH" not in task.notices[0] and not task.notices[1:]


def test_validate_and_every_plan_say_that_it_stays_text(cli, task_file):
    keys = {"resources": {"infra": "local"}, "run": "ls", "service": {"ports": 80}}
    file = task_file(envs={"PATH": "/x:$PATH"}, **keys)

    assert TEXT in cli.run("validate", file).stderr
    assert TEXT in cli.run("launch", file, "--dryrun", "-o", "json").json["notices"][0]
    for verb in ("launch", "jobs launch", "serve up", "jobs pool apply -p p --workers 1"):
        assert cli.run(*verb.split(), file, "--dryrun").output.count(TEXT) == 1


def test_a_swept_name_draws_no_notice(cli):
    plan = cli.run("jobs", "launch", "--infra", "local", "--sweep", "A=1,2", "--dryrun", "true")

    assert TEXT not in plan.output


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/x:$PATH", "/x"])
def test_such_a_path_still_finds_the_nodes_programs(cli, on_pod, path):
    script = 'ls -d / && python -V && echo "PATH=$PATH"'

    launched = on_pod(envs={"PATH": path}, setup=script, run=script)

    assert launched.stdout.count(f"PATH={path}:") == 2
    cli.run("exec", "work", script)
    cli.run("ssh", "work", script)


@pytest.mark.slow
def test_exec_has_the_launchs_envs_on_every_node_and_after_a_start(cli, nebius, task_file):
    nebius.boot_delay = 0
    envs = {"A": "launch", "B": "launch", "C": "launch"}
    file = task_file(resources=nebius.two_nodes, num_nodes=2, envs=envs, secrets={"S": "hush"})
    show = ("exec", "work", "--num-nodes", "2", 'echo "[$A,$B,$C,${#S}]"')
    cli.run("launch", "-c", "work", "-y", file)

    assert cli.run(*show, "--env", "B=own", "--env", "C=").stdout.count("[launch,own,,0]") == 2
    cli.run("stop", "work", "-y")
    cli.run("start", "work", "-y")
    assert cli.run(*show).stdout.count("[launch,launch,launch,0]") == 2


def test_a_queued_job_keeps_the_envs_of_its_submission(cli, on_local):
    on_local(envs={"A": "first"})
    cli.run("exec", "work", "-d", 'until [ -e go ]; do sleep 0.05; done; echo "[$A]"')

    on_local(envs={"A": "second"}, run="touch go")

    assert "[first]" in cli.run("logs", "work", "1").stdout


@pytest.mark.slow
def test_a_choice_of_gpus_is_obeyed_unless_the_queue_makes_it(cli, on_pod):
    show, chosen = 'echo "[$CUDA_VISIBLE_DEVICES]"', "CUDA_VISIBLE_DEVICES"

    assert "[1]" in on_pod(resources={"accelerators": "L4:2"}, envs={chosen: 1}, run=show).stdout
    assert "[0]" in cli.run("exec", "work", "--gpus", "1", show).stdout
    refused = cli.run("exec", "work", "--gpus", "1", "--env", f"{chosen}=1", show, check=False)
    assert refused.exit_code == 2 and f"the queue sets {chosen}" in refused.stderr
