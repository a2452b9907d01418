"""Values arrive intact, and secrets are kept nowhere but in the nodes' memory."""

import hashlib

import pytest

from tests.fakes.waiting import eventually

AWKWARD = 'it\'s "$HOME" `id` \\n {{ x }}\nsecond line; é '
MARK = "zq8secret4711"


def test_a_secret_reaches_every_rank_and_nothing_else(cli, runpod, on_pod):
    secret = f"{MARK} {AWKWARD}"
    run = 'printf %s "$TOKEN$PLAIN" | md5sum; until [ -e ~/go ]; do sleep 0.05; done'
    on_pod("-d", "--secret", f"TOKEN={secret}", num_nodes=2, envs={"PLAIN": AWKWARD}, run=run)
    digest = hashlib.md5((secret + AWKWARD).encode()).hexdigest()
    eventually(lambda: cli.run("logs", "work", "--no-follow").stdout.count(digest) == 2)

    for pod in runpod.pods:
        assert MARK not in pod.machine.run("ps -e ww -o args=")
        pod.machine.install({"/tmp/words": f"{MARK}\n{runpod.key}\n"})
        assert pod.machine.run("grep -rlFf /tmp/words /root /workspace /etc /var/log", False) == ""
        held = pod.machine.run("cat /proc/[0-9]*/environ; grep -r . /dev/.sky-ext", check=False)
        assert MARK in held  # so the search looks where secrets really are
        assert runpod.key not in held
        pod.machine.run("touch ~/go")
    cli.run("logs", "work")

    for pod in runpod.pods:
        assert pod.machine.run("grep -rlFf /tmp/words /dev/shm /dev/.sky-ext", check=False) == ""
    assert not any(MARK.encode() in call.request.body for call in runpod.calls)
    for file in filter(lambda path: path.is_file(), cli.state.rglob("*")):
        assert MARK.encode() not in file.read_bytes(), file


def test_a_printed_secret_is_masked_in_the_local_copy(cli, on_local):
    run = 'printf "a %s" "${TOKEN:0:5}"; sleep 0.2; echo "${TOKEN:5} b"'

    assert on_local("--secret", f"TOKEN={MARK}", run=run).stdout == f"a {MARK} b\n"

    cli.run("logs", "work")
    (copy,) = cli.state.glob("logs/sx-work-*/1.log")
    assert copy.read_text() == "a *** b\n"


def test_start_asks_for_the_secrets_before_it_bills(cli, runpod, on_pod):
    on_pod("--secret", "TOKEN=first", setup="echo setup with $TOKEN")
    cli.run("stop", "-y", "work")

    refused = cli.run("start", "-y", "work", check=False)
    assert refused.exit_code == 2
    assert "--secret TOKEN" in refused.stderr
    assert not runpod.is_billing(runpod.pods[0])

    asking = cli.start("start", "-y", "work", terminal=True)
    asking.wait_for("Secret TOKEN")
    asking.send("second\n")
    assert "setup with second" in asking.wait(check=True).stdout


def test_starting_several_clusters_gives_each_only_its_own_secrets(cli, task_file):
    task = task_file(resources={"infra": "local"}, setup='echo "[$KEY]"')
    cli.run("launch", task, "-y", "-c", "trusted", "--secret", "KEY=first")
    cli.run("launch", task, "-y", "-c", "other")

    result = cli.run("start", "--all", "-y", "--secret", "KEY=second")

    assert sorted(result.stdout.split()) == ["[]", "[second]"]


@pytest.mark.slow
def test_files_that_commands_took_secrets_from_are_not_sent(cli, on_local):
    for name in ("keys", "controller", "supplies", "wandb", "plain"):
        variable = {"wandb": "WANDB_API_KEY"}.get(name, name.upper())
        (cli.cwd / f"{name}.env").write_text(f"{variable}={name}-value\n")
    cli.run("controller", "up", "--keys", "controller.env", check=False)
    flags = ["--secret-file", "keys.env", "--workdir", "."]
    flags += [f"--env-file={name}.env" for name in ("supplies", "wandb", "plain")]

    first = on_local(*flags, secrets={"SUPPLIES": None}, run="ls *.env; echo $KEYS $SUPPLIES")
    later = cli.run("exec", "work", "--workdir", ".", "ls *.env")

    assert first.stdout == "plain.env\nkeys-value supplies-value\n"
    assert later.stdout == "plain.env\n"
    assert "keys.env" in first.stderr and "keys.env" in later.stderr


def test_envs_that_look_like_secrets_are_masked_in_listings(cli, on_local):
    (cli.cwd / "run.env").write_text(f"WANDB_API_KEY={MARK}\nMAX_TOKENS=512\n")
    flags = ("--env-file", "run.env", "--env", f"DB=postgres://me:{MARK}@db/x")

    launched = on_local(*flags, envs={"HF_TOKEN": MARK}, run="echo $WANDB_API_KEY")

    assert launched.stdout == f"{MARK}\n"
    assert "--secret" in launched.stderr and MARK not in launched.stderr
    for command in (["queue"], ["queue", "-o", "json"], ["status"], ["status", "-o", "json"]):
        shown = cli.run(*command)
        assert MARK not in shown.stdout + shown.stderr
    assert cli.run("queue", "-o", "json").json[0]["envs"] == {
        **dict.fromkeys(["HF_TOKEN", "WANDB_API_KEY"], "***"),
        "MAX_TOKENS": "512",
        "DB": "postgres://me:***@db/x",
    }
