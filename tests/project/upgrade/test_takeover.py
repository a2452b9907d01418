"""Today's code takes over a cluster that a release launched, with its job and guard running."""

import pytest

from sky_ext.provision.offers import Feature
from tests.clusters.lifecycle.trial import NAME, every_cloud
from tests.fakes.waiting import eventually
from tests.project.upgrade.comparing import schema
from tests.project.upgrade.conftest import each_of
from tests.support.history import RELEASES, WITH_CONTROLLER
from tests.support.laptop import unwritable

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.usefixtures("quick"),
]


@pytest.mark.sample(2)
@each_of(RELEASES)
@every_cloud(having=Feature.SELF_STOP)
def test_every_verb_works_on_a_released_cluster(trial, release, released):
    task = trial.task(setup="echo ran >>setups", run="echo kept >file; echo began; sleep 3600")
    released.run(*task, "-d", "-i", "60", "--max-duration", "10h")
    released.run("exec", NAME, "-d", "until [ -e go ]; do sleep .1; done; exit 3")
    assert schema(trial.cli) == release.schema

    for refresh in (False, True):
        row = trial.row(refresh)
        assert (row["status"], row["reason"]) == ("UP", "")
        assert (row["limits"]["idle_seconds"], row["limits"]["max_duration"]) == (3600, 36000)
    eventually(lambda: [job["status"] for job in trial.jobs()] == ["RUNNING"] * 2)
    eventually(lambda: "began" in trial.run("logs", "1", "--no-follow").stdout)

    assert trial.run("exec", "cat file; touch go").stdout == "kept\n"
    assert trial.run("logs", "2", check=False).exit_code == 3
    trial.run("cancel", "1")
    assert [job["cause"] for job in trial.jobs()] == ["cancelled", "exit", "exit"]

    trial.run("autostop", "-i", "90")
    limits = trial.row()["limits"]
    assert (limits["idle_seconds"], limits["max_duration"]) == (5400, 36000)
    trial.run("autostop", "-i", "2s")
    eventually(lambda: not trial.billing() and trial.status() == "STOPPED", explain=trial.row)
    assert "idle" in trial.row()["reason"]

    trial.run("start", "-i", "60")
    trial.run("stop")
    assert trial.billing() == []
    trial.run("start")
    assert trial.run("exec", "cat file setups").stdout.split() == ["kept", *["ran"] * 3]
    assert "began" in trial.run("logs", "1", "--no-follow").stdout
    trial.down()


@pytest.mark.sample(2)
@each_of(RELEASES)
@pytest.mark.parametrize("trial", ["runpod"], indirect=True)
@pytest.mark.parametrize("how", ["read-only", "full"])
def test_the_bill_ends_although_the_state_file_cannot_be_migrated(trial, release, released, how):
    released.run(*trial.task())

    with unwritable(trial.cli.state, how):
        assert "could not be recorded" in trial.run("stop").stderr
        assert trial.billing() == []
        assert "could not be recorded" in trial.run("down").stderr
        assert trial.cloud.holdings() == []
        assert schema(trial.cli) == release.schema or how == "full"  # a small change may still fit


@each_of(WITH_CONTROLLER)
@pytest.mark.parametrize("trial", ["runpod"], indirect=True)
def test_its_export_is_imported_and_the_node_then_refuses_it(trial, released):
    released.run(*trial.task(run="echo kept >file"))
    released.run("export", NAME, "exported")
    elsewhere = {"env": {"SKY_EXT_HOME": trial.cli.home / "second-computer"}}

    trial.cli.run("import", "exported", **elsewhere)

    assert trial.run("exec", "cat file", **elsewhere).stdout == "kept\n"
    assert "Upgrade sky-ext" in released.run("exec", NAME, "rm file", check=False).stderr
    released.run("down", "-y", NAME)
    assert trial.cloud.holdings() == []
