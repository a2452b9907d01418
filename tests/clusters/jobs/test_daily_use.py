"""Which code a job runs, and finding jobs again."""

import pytest

from tests.fakes.waiting import eventually

WAIT = "until [ -e ~/go ]; do sleep 0.05; done"


@pytest.fixture
def code(cli):
    (folder := cli.cwd / "my code").mkdir()
    (folder / "train.sh").write_text("echo one\n")
    return folder


def test_a_bare_command_says_when_the_workdir_has_changed(cli, on_local, code):
    on_local(workdir=str(code))
    assert "has changed" not in cli.run("exec", "work", "sh train.sh").stderr
    (code / "train.sh").write_text("echo two\n")

    stale = cli.run("exec", "work", "sh train.sh")

    assert stale.stdout == "one\n"
    assert f"--workdir '{code}'" in " ".join(stale.stderr.split())
    assert cli.run("exec", "work", "--workdir", code, "sh train.sh").stdout == "two\n"


def test_a_sync_names_the_jobs_that_it_affects_and_spares_isolated_ones(cli, on_local, code):
    on_local(workdir=str(code))
    script = f"{WAIT}; sh train.sh; echo edit >>train.sh"
    cli.run("exec", "work", "-d", "-n", "own", "--isolated", script)
    cli.run("exec", "work", "-d", "-n", "shared", f"{WAIT}; sh train.sh")
    (code / "train.sh").write_text("echo two\n")

    later = cli.run("exec", "work", "--workdir", code, "touch ~/go")

    assert "job 2 (shared)." in " ".join(later.stderr.split())
    assert cli.run("logs", "work", "own").stdout == "one\n"
    assert cli.run("logs", "work", "shared").stdout == "two\n"
    assert cli.run("exec", "work", "cat train.sh").stdout == "echo two\n"


@pytest.mark.parametrize(
    "words",
    [
        ("--env", "A=1", "B=2", "t.yaml"),
        ("t.yaml", "B=2"),
        ("--secret", "A=1", "B=2", "t.yaml"),
        ("--gpus", "L4", "H100", "t.yaml"),
    ],
)
def test_a_stray_value_beside_a_task_file_is_refused_first(cli, runpod, words):
    (cli.cwd / "t.yaml").write_text("run: 'true'\n")

    refused = cli.run("launch", "-y", *words, check=False)

    assert (refused.exit_code, runpod.pods) == (2, [])
    assert "t.yaml" in refused.stderr


def test_jobs_show_their_command_and_envs_and_go_by_name(cli, on_pod, statuses):
    on_pod()
    given = ("--env", "LR=0.10", "--secret", "TOKEN=hunter2", "--gpus", "1")
    cli.run("exec", "work", "-d", "-n", "a", *given, "echo gpu $CUDA_VISIBLE_DEVICES; sleep 100")
    eventually(lambda: cli.run("logs", "work", "a", "--no-follow").stdout == "gpu 0\n")

    (job,) = cli.run("queue", "work", "-o", "json").json
    assert (job["envs"], job["gpus"]) == ({"LR": "0.10"}, 1)
    assert job["command"].startswith("echo gpu")
    table = cli.run("queue", "work").stdout
    assert ("echo gpu" in table, "LR=0.10" in table, "hunter2" in table) == (True, True, False)
    assert "no job named 'b'" in cli.run("cancel", "work", "-y", "b", check=False).stderr
    cli.run("cancel", "work", "-y", "a")
    assert statuses() == ["CANCELLED"]


def test_the_tail_of_a_progress_bar_is_its_last_state(cli, on_local):
    on_local("-d", run=r"echo start; seq -f '%.0f%%' 200000 | tr '\n' '\r'; printf 'done\n'")
    cli.run("logs", "work")

    assert cli.run("logs", "work", "--tail", 2).stdout == "start\ndone\n"
    cli.run("down", "-y", "work")
    assert cli.run("logs", "work", "--tail", 1).stdout == "done\n"
