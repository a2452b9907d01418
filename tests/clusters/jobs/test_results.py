"""Results, logs and outcomes come home, attached or not."""

import os

import pytest

from tests.fakes.waiting import eventually

WAIT = "until [ -e ~/go ]; do sleep 0.05; done"


def tree(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_an_attached_job_brings_folders_and_patterns_home_whatever_its_outcome(cli, on_local):
    script = "mkdir -p ckpt logs; echo w >ckpt/a.pt; echo 1 >logs/a.csv; echo 2 >logs/b.txt; exit 3"
    results = {"ckpt": "./runs", "logs/*.csv": "./tables", "absent": "./runs"}

    done = on_local(run=script, results=results, check=False)

    assert done.exit_code == 3
    assert tree(cli.cwd / "runs") == {"ckpt/a.pt": "w\n"}
    assert tree(cli.cwd / "tables") == {"a.csv": "1\n"}
    assert "The result absent of job 1 was not found" in done.stderr
    eventually(lambda: cli.controller() is None)


def test_a_result_replaces_what_we_wrote_and_never_the_users_own_file(cli, on_local):
    (cli.cwd / "out").mkdir()
    (cli.cwd / "out/mine.txt").write_text("mine\n")
    flags = ("--results", "mine.txt=out", "--results", "ours.txt=out")

    first = on_local(*flags, run="echo 1 | tee mine.txt ours.txt")
    cli.run("exec", "work", *flags, "echo 2 | tee mine.txt ours.txt")

    here = tree(cli.cwd / "out")
    assert here["ours.txt"] == "2\n"
    assert {"mine\n", "2\n"} <= {text for name, text in here.items() if "mine" in name}
    assert "mine.txt" in first.stderr.partition("Warning")[2]


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        ({"ckpt": None}, "no destination"),
        ({"ckpt": "/dev/null/runs"}, "cannot be written"),
        (["ckpt"], "PATH_ON_NODE: FOLDER_OR_BUCKET"),
        ({"ckpt": "s3://runs"}, "need credentials"),
    ],
)
def test_a_hopeless_destination_is_refused_before_renting(runpod, on_pod, results, cause):
    refused = on_pod(run="true", results=results, check=False)

    assert (refused.exit_code, runpod.pods) == (2, [])
    assert cause in refused.stderr


def test_the_controller_shows_in_status_holds_nothing_and_exits(cli, runpod, on_pod):
    on_pod("-d", run=f"echo early; {WAIT}; echo late >out.txt", results={"out.txt": "."})

    pid = eventually(cli.controller)
    assert {os.readlink(f"/proc/{pid}/fd/{number}") for number in range(3)} == {"/dev/null"}
    assert (os.readlink(f"/proc/{pid}/cwd"), os.getsid(pid) != os.getsid(0)) == ("/", True)
    assert "controller" in cli.run("status").output.lower()
    eventually(
        lambda: [log.read_text() for log in cli.state.glob("logs/sx-*/1.log")] == ["early\n"]
    )

    runpod.pods[0].machine.run("touch ~/go")
    eventually(lambda: cli.controller() is None)
    assert (cli.cwd / "out.txt").read_text() == "late\n"
    assert "controller" not in cli.run("status").output.lower()


@pytest.mark.parametrize("verb", ["stop", "down"])
def test_logs_and_outcomes_answer_once_the_cluster_is_off(cli, on_local, statuses, verb):
    on_local("-d", run="echo first; exit 4")
    cli.run("exec", "work", "-d", "-n", "long", "echo second; sleep 100")
    eventually(lambda: "second" in cli.run("logs", "work", "--no-follow").stdout)

    cli.run(verb, "-y", "work")

    first = cli.run("logs", "work", 1, check=False)
    assert (first.stdout, first.exit_code) == ("first\n", 4)
    second = cli.run("logs", "work", "long", check=False)
    assert (second.stdout, second.exit_code) == ("second\n", 75)
    assert statuses() == ["FAILED", "FAILED"]


@pytest.mark.slow
def test_a_head_that_hangs_does_not_keep_down_from_ending_the_bill(cli, runpod, on_pod):
    on_pod("-d", run="sleep 100")
    runpod.pods[0].machine.run("pkill -STOP sshd")

    cli.run("down", "-y", "work", timeout=60)

    assert runpod.pods == []


def test_a_detached_jobs_secrets_are_masked_in_the_copy(cli, runpod, on_pod):
    on_pod("-d", "--secret", "TOKEN=hunter2-abc", run='echo "key $TOKEN end"')
    eventually(lambda: "end" in cli.run("logs", "work", "--no-follow").stdout)

    cli.run("down", "-y", "work")

    replayed = cli.run("logs", "work", check=False).stdout
    assert replayed.startswith("key ")
    assert replayed.endswith(" end\n")
    files = (path for path in cli.state.rglob("*") if path.is_file())
    assert not any(b"hunter2" in path.read_bytes() for path in files)
