"""On every cloud, what an unwatched job leaves behind comes home."""

import os
import signal

import pytest

from sky_ext.provision.offers import Feature
from tests.clusters.lifecycle.trial import every_cloud_and_pod, everywhere
from tests.fakes.waiting import eventually

pytestmark = pytest.mark.usefixtures("quick")

CRASH = "mkdir ckpt; echo weights >ckpt/last.pt; echo 'Traceback: boom'; exit 7"
AUTODOWN = {"autostop": {"idle_minutes": "1s", "down": True}}


@everywhere(in_ci=["ssh"])
def test_a_detached_crash_under_autodown_leaves_its_log_code_and_results(trial):
    task = trial.task(CRASH, resources=AUTODOWN, results={"ckpt": "./runs"})

    trial.cli.run(*task, "-d")

    eventually(lambda: not trial.billing(), timeout=120)
    eventually(lambda: not trial.cloud.nodes, timeout=120)
    assert (trial.cli.cwd / "runs/ckpt/last.pt").read_text() == "weights\n"
    logs = trial.run("logs", check=False)
    assert (logs.stdout, logs.exit_code) == ("Traceback: boom\n", 7)
    (job,) = trial.run("queue", "-o", "json").json
    assert (job["status"], job["exit_code"], job["cause"]) == ("FAILED", 7, "exit")
    eventually(lambda: trial.cli.controller() is None)
    trial.assert_site_is_as_it_was()


@every_cloud_and_pod(having=Feature.STOP, rented=True)
def test_with_the_controller_killed_the_bill_ends_and_start_fetches_the_results(trial):
    trial.cli.configure(results_wait="1s")
    script = f"until [ -e /tmp/go ]; do sleep .1; done; {CRASH}; "
    outside = "echo far >/tmp/metrics.json; "  # on a disk that some clouds wipe at a stop
    results = {"ckpt": "./runs", "/tmp/metrics.json": "./runs"}
    launched = trial.cli.run(
        *trial.task(outside + script, resources=AUTODOWN, results=results), "-d"
    )
    assert "stops in place of deleting" in " ".join(launched.stderr.split())
    os.kill(eventually(trial.cli.controller), signal.SIGKILL)

    trial.cloud.nodes[0].machine.run("touch /tmp/go")

    eventually(lambda: not trial.billing(), timeout=120)
    assert len(trial.cloud.nodes) == 1
    eventually(lambda: trial.status() == "STOPPED")
    assert "sky-ext start train" in trial.cli.run("status").stderr
    trial.run("start")
    assert (trial.cli.cwd / "runs/ckpt/last.pt").read_text() == "weights\n"
    assert (trial.cli.cwd / "runs/metrics.json").read_text() == "far\n"
    trial.run("down")
    logs = trial.run("logs", "1", check=False)
    assert (logs.stdout, logs.exit_code) == ("Traceback: boom\n", 7)
