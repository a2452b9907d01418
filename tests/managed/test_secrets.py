"""Managed work gets the secrets that it was submitted with, and no file or listing has them."""

import os
from dataclasses import replace

import pytest

from sky_ext import Task, codec, events
from sky_ext.controller import inbox, snapshot
from sky_ext.state import migrations
from tests.data.files.folders import tree, write
from tests.fakes.waiting import eventually
from tests.support.jobs import L4

NARROW = "read-only-zq8"


@pytest.fixture
def hold(tmp_path, monkeypatch):
    monkeypatch.setenv("SKY_EXT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(inbox, "values", {})

    def held(*files, **secrets):
        return snapshot.hold(Task(secrets=secrets, sources=files), events.ignore)[0]

    return held


def test_only_the_submitted_value_is_taken_wherever_it_is(hold, tmp_path, monkeypatch):
    (file := tmp_path / "keys.env").write_text(f"TOKEN={NARROW}")
    held = hold(file, TOKEN=NARROW)
    monkeypatch.setenv("TOKEN", "another")
    assert snapshot.find_secrets(held, {}) == {"TOKEN": NARROW}

    file.write_text("TOKEN=rotated")
    with pytest.raises(snapshot.SecretsMissing, match=r"keys\.env no longer(.|\n)*SECRET_TOKEN"):
        snapshot.find_secrets(held, {})

    monkeypatch.setenv("SKY_EXT_SECRET_TOKEN", NARROW)
    assert snapshot.find_secrets(held, {}) == {"TOKEN": NARROW}
    assert held.fingerprints != hold(TOKEN=NARROW).fingerprints


def test_with_no_fingerprint_an_accounts_key_is_never_guessed(hold, monkeypatch):
    held = replace(hold(TOKEN="a", RUNPOD_API_KEY=NARROW), fingerprints={})
    monkeypatch.setenv("TOKEN", "a")
    monkeypatch.setenv("RUNPOD_API_KEY", "the-accounts")
    with pytest.raises(snapshot.SecretsMissing, match="SKY_EXT_SECRET_RUNPOD_API_KEY"):
        snapshot.find_secrets(held, {})

    monkeypatch.setenv("SKY_EXT_SECRET_RUNPOD_API_KEY", NARROW)
    assert snapshot.find_secrets(held, {}) == {"TOKEN": "a", "RUNPOD_API_KEY": NARROW}


def test_an_earlier_releases_snapshot_loses_its_copy_of_the_file(hold, tmp_path):
    (file := tmp_path / "keys.env").write_text(f"TOKEN={NARROW}")
    held = replace(hold(file, TOKEN=NARROW), fingerprints={})
    kept = {"0/project/sub/keys.env": "OTHER=1", "1/keys.env": "TOKEN=named in file_mounts"}
    write(snapshot.folder(held.handle), kept | {"0/project/keys.env": "TOKEN=since rotated"})

    migrations._remove_secret_files(codec.encode(held))

    assert snapshot.find_secrets(held, {}) == {"TOKEN": NARROW}
    assert tree(snapshot.folder(held.handle)) == kept


@pytest.mark.slow
def test_a_restarted_controller_never_gives_a_job_the_accounts_key(cli, jobs, pods):
    run = 'echo "has ${#RUNPOD_API_KEY}."; sleep 300'
    jobs.launch("-d", *L4, "--secret", f"RUNPOD_API_KEY={NARROW}", run)
    jobs.until_logged(f"has {len(NARROW)}.")
    cli.kill_controller()
    pods.delete_node(pods.nodes[0])

    eventually(lambda: "SKY_EXT_SECRET_RUNPOD_API_KEY" in jobs.rows()[0]["details"], 60, jobs.story)
    assert not pods.nodes
    cli.run("jobs", "queue", env={"SKY_EXT_SECRET_RUNPOD_API_KEY": NARROW})

    jobs.until_logged(f"has {len(NARROW)}.", times=2)
    cli.run("jobs", "cancel", 1)


@pytest.mark.slow
def test_a_pool_waits_for_its_secret_and_a_listing_supplies_it(cli, jobs, pods, task_file):
    def workers(**env):
        return cli.run("jobs", "pool", "status", "-o", "json", env=env).json[0]["workers"]

    task = task_file(resources=pods.one_node, pool={"workers": 1}, setup="test $TOKEN = right")
    cli.run("jobs", "pool", "apply", "-y", "-p", "p", task, "--secret", "TOKEN=right")
    eventually(lambda: "READY" in [each["status"] for each in workers()], 60, jobs.story)
    cli.kill_controller()
    cli.run("jobs", "pool", "apply", "-y", "-p", "p", "--workers", 2, env={"TOKEN": "wrong"})
    eventually(lambda: "jobs pool status" in str(workers(TOKEN="wrong")), 60, jobs.story)

    workers(TOKEN="right")

    eventually(
        lambda: [each["status"] for each in workers(TOKEN="wrong")] == ["READY"] * 2, 90, jobs.story
    )
    cli.run("jobs", "pool", "down", "-y", "p")


@pytest.mark.slow
def test_a_rerun_with_a_new_value_keeps_to_that_one(cli, jobs):
    flags = ("--infra", "local", "--secret", "TOKEN=old")
    assert jobs.launch(*flags, 'echo "${#TOKEN} long"; false', check=False).exit_code == 1

    again = cli.run("jobs", "rerun", "-y", 1, "--secret", "TOKEN=newer", check=False)
    refused = cli.run("jobs", "rerun", "-y", 1, env={"TOKEN": "old"}, check=False)

    assert "5 long" in again.stdout
    assert "is not the one that was submitted" in " ".join(refused.stderr.split())


@pytest.mark.slow
def test_a_sweep_shows_no_key_and_sends_no_file_of_secrets(cli, jobs):
    (cli.cwd / "keys.env").write_text(f"TOKEN={NARROW}\n")
    flags = ("--infra", "local", "--workdir", ".", "--secret-file", "keys.env")
    swept = ("--sweep", "DB=x://a:zq8one@h,x://a:zq8two@h", "--max-parallel", 1)

    done = jobs.launch(*flags, *swept, "test ! -e keys.env -a ${#DB} = 14")

    assert "keys.env" in done.stderr and "--secret DB" in " ".join(done.stderr.split())
    listings = [cli.run("jobs", "queue", *more) for more in ([], ["job"], ["-o", "json"])]
    assert not any("zq8" in each.stdout + each.stderr for each in (done, *listings))
    for folder, _, names in os.walk(cli.state):
        assert "keys.env" not in names, folder


@pytest.mark.slow
def test_a_rerun_changes_no_secret_under_the_other_trials(cli, jobs):
    flags = ("--infra", "local", "--secret", "TOKEN=old", "--sweep", "A=1,2", "--max-parallel", 1)
    jobs.launch("-d", *flags, "test $A = 2 && sleep 300")
    jobs.until("FAILED")

    refused = cli.run("jobs", "rerun", "-y", 1, "--secret", "TOKEN=new", check=False)

    assert refused.exit_code == 2 and "still need the TOKEN" in refused.stderr
    assert jobs.rows()[0]["status"] == "FAILED"
    cli.run("jobs", "cancel", 2)
