"""A smoke test for a real account: `make live CLOUD=runpod`. It rents one cheap GPU for minutes."""

import json
import os
import subprocess
import sys

import pytest

from sky_ext.provision.offers import Feature
from tests.lifecycle.trial import capabilities

pytestmark = [pytest.mark.live, pytest.mark.timeout(3600)]

# The planner takes the cheapest of these that the cloud has.
CHEAP_GPUS = ["RTX3060", "RTX3090", "RTX4090", "A4000", "A5000", "T4", "L4", "A10", "L40S"]
MAX_HOURLY_COST = 2.5


def sky_ext(*arguments, check=True):
    """The real command in the user's own home, so that `status` shows whatever this leaves."""
    print("$ sky-ext", *arguments, flush=True)
    command = [sys.executable, "-c", "from sky_ext.cli.main import main; main()", *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="", flush=True)
    assert not (check and done.returncode), f"sky-ext {arguments[0]} failed."
    return done.stdout


def statuses(*names):
    rows = json.loads(sky_ext("status", *names, "--refresh", "-o", "json", check=False))
    return {row["name"]: row["status"] for row in rows}


def test_a_real_machine_runs_a_job_stops_starts_and_goes_down(tmp_path):
    cloud = os.environ.get("SKY_EXT_LIVE_CLOUD")
    if not cloud:
        pytest.skip("Name the cloud to spend money on: make live CLOUD=runpod")
    name = f"smoke-{os.urandom(3).hex()}"
    resources = {
        "infra": cloud,
        "accelerators": dict.fromkeys(CHEAP_GPUS, 1),
        "disk_size": 64,
        "max_hourly_cost": MAX_HOURLY_COST,
    }
    task = tmp_path / "smoke.yaml"
    task.write_text(json.dumps({"resources": resources, "run": "nvidia-smi -L | tee gpu.txt"}))

    sky_ext("check", cloud)
    try:
        assert "GPU 0" in sky_ext("launch", str(task), "-c", name, "-y")
        assert statuses(name) == {name: "UP"}
        if Feature.STOP not in capabilities(cloud).lacks:
            sky_ext("stop", name, "-y")
            assert statuses(name) == {name: "STOPPED"}
            sky_ext("start", name, "-y")
        assert "GPU 0" in sky_ext("exec", name, "cat gpu.txt")
    finally:
        sky_ext("down", name, "-y", check=False)
        assert name not in statuses(), f"{name} may still be billing. Run: sky-ext down {name}"
