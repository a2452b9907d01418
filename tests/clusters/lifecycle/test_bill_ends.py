"""`down` and `stop` need only a credential, and nothing cuts a clean-up short."""

import contextlib
import os
import shutil
import signal
import sqlite3
import time

import pytest

from sky_ext.provision.offers import Feature
from tests.clusters.lifecycle.trial import NAME, every_cloud, every_cloud_and_pod, everywhere
from tests.fakes import faults
from tests.fakes.waiting import eventually
from tests.support.laptop import unwritable

SIGNALS = (signal.SIGHUP, signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGINT)
# Each spoils a good config.yaml.
CONFIGS = {
    "a cloud's typo": "{good}\n{cloud}: {{typo: 1}}\n",
    "a cloud's section is a number": "{cloud}: 5\n",
    "not YAML": "{good}\n\t[unclosed: 'quote\n",
    "a wrong value": "{good}\nprovision_timeout: soon\nautostpo: 5\nallowed_clouds: [nowhere]\n",
    "a list": "- 1\n",
    "not text": "\0\udcff\udcfe",
    "very deep": "a: " + "[" * 5000,
    "a folder": os.mkdir,
    "a link to itself": lambda path: path.symlink_to(path),
    "a pipe": os.mkfifo,
}


@contextlib.contextmanager
def spoiled_config(trial, how):
    path = trial.cli.state / "config.yaml"
    good = path.read_text()
    path.unlink()
    if callable(how):
        how(path)
    else:
        path.write_bytes(os.fsencode(how.format(good=good, cloud=trial.cloud.name)))
    yield
    (path.rmdir if path.is_dir() else path.unlink)()
    path.write_text(good)


@every_cloud(having=Feature.STOP, rented=True)
def test_no_state_of_config_yaml_blocks_a_stop_or_a_down(trial, quick):
    trial.launch()
    # The first three differ by cloud. The rest never reach one.
    configs = list(CONFIGS.values())[: None if trial.cloud.name == "runpod" else 3]
    refusal = trial.cloud.inject(faults.status(400), on="delete", times=None)

    for how in configs:
        with spoiled_config(trial, how):
            trial.run("stop")
            assert trial.billing() == []
    for how in configs:
        with spoiled_config(trial, how):
            asked = refusal.hits
            assert trial.run("down", check=False).exit_code == 1
            assert refusal.hits > asked

    refusal.cancel()
    with spoiled_config(trial, configs[0]):
        trial.run("down")
    trial.assert_nothing_is_left()


@every_cloud_and_pod(having=Feature.STOP, rented=True)
def test_the_bill_ends_with_a_home_that_cannot_be_written_or_no_stderr(trial, quick):
    trial.launch(resources={"autostop": "60m"})
    shutil.rmtree(trial.cli.state / "locks")

    for how in ("read-only", "full"):
        with unwritable(trial.cli.state, how):
            assert "could not be recorded" in trial.run("stop").stderr
        assert trial.billing() == []
    trial.run("stop", prelude="import os, sys; os.close(2); sys.stderr = None")
    assert trial.status(refresh=False) == "STOPPED"

    with unwritable(trial.cli.state, "read-only"):
        assert "could not be recorded" in trial.run("down").stderr
    assert trial.cloud.holdings() == []
    assert trial.status() is None


@everywhere(having=Feature.STOP)
def test_with_a_corrupt_state_file_a_cluster_is_stopped_and_deleted_as_an_orphan(trial, quick):
    trial.launch()
    (trial.cli.state / "state.db").write_text("not a database" * 100)

    stopped = trial.run("stop")
    assert "is corrupt" in stopped.stderr
    assert "sky-ext start" not in stopped.stderr
    assert (len(trial.node_ids()), trial.billing()) == (1, [])

    assert "is an orphan" in trial.cli.run("down", NAME, input="y\n").stderr
    assert trial.cloud.holdings() == []
    trial.assert_site_is_as_it_was()


@pytest.mark.parametrize("trial", ["local"], indirect=True)
def test_damage_to_the_other_tables_blocks_nothing(trial):
    trial.launch()
    with contextlib.closing(sqlite3.connect(trial.cli.state / "state.db")) as state:
        others = "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'rentals'"
        for (table,) in state.execute(others).fetchall():
            state.execute(f"DROP TABLE {table}")

    assert "is corrupt" in trial.run("stop").stderr
    assert trial.billing() == []
    trial.cli.run("down", NAME, input="y\n")
    assert trial.cloud.holdings() == []


def signalled_during(trial, kind, arguments, signals):
    """Starts a command that gets these signals while its first call of that kind is on its way."""
    started = []

    def send():
        for number in signals:
            eventually(lambda: started)[0].kill(number)
            time.sleep(0.02)  # or the kernel would merge them

    # The call fails, so that only a command that carries on can finish the work.
    rule = trial.cloud.inject(faults.Fault("status", status=429, before=send), on=kind)
    started.append(trial.cli.start(*arguments))
    return started[0], rule


@every_cloud(rented=True)
@pytest.mark.parametrize("cause", ["a signal", "a bad machine"])
def test_no_signal_interrupts_the_clean_up_of_a_launch(trial, quick, cause):
    trial.cloud.spoil_next(never_starts=True)
    if cause == "a bad machine":
        trial.cli.configure(provision_timeout=1, pull_timeout=1)
    launching, rule = signalled_during(trial, "delete", trial.task(), SIGNALS)
    if cause == "a signal":
        eventually(lambda: trial.cloud.nodes, explain=lambda: launching.stderr)
        for number in SIGNALS:
            launching.kill(number)

    assert (launching.wait().exit_code, rule.hits, len(trial.creates())) == (130, 1, 1)
    trial.assert_nothing_is_left()


@every_cloud(having=Feature.STOP, rented=True)
def test_a_closed_terminal_cuts_neither_a_stop_nor_a_down_short(trial, quick):
    trial.launch()
    for verb, kind in (("stop", "stop"), ("down", "delete")):
        running, rule = signalled_during(trial, kind, (verb, NAME, "-y"), [signal.SIGHUP] * 2)
        assert (running.wait().exit_code, rule.hits, trial.billing()) == (0, 1, [])
    trial.assert_nothing_is_left()


@every_cloud_and_pod(having=Feature.STOP, rented=True)
def test_down_names_running_jobs_and_a_node_without_python_blocks_nothing(trial, quick):
    trial.launch(run="echo kept >file", resources={"autostop": "60m"})
    trial.run("exec", "-d", "-n", "tuning", "sleep 3600")

    def prompt():
        return trial.cli.run("down", NAME, input="n\n", check=False).stderr

    # On a busy machine, the head may take longer than the prompt waits for it.
    eventually(lambda: "Deleting train ends job 2 (tuning, RUNNING).\nDelete train" in prompt())

    trial.cloud.nodes[0].machine.run(
        "rm -f /usr/bin/python3* /dev/shm/.sky*/python /run/sky*/python"
    )
    assert "may be running jobs" in prompt()
    assert trial.run("ssh", "echo let in").stdout == "let in\n"
    assert "with tar" in trial.run("download", "file").stderr
    assert (trial.cli.cwd / "file").read_text() == "kept\n"
    trial.run("stop")
    assert trial.billing() == []
    trial.down()
