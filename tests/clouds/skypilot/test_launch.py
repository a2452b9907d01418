"""Real SkyPilot rents through our RunPod module, and runs Ray and its own runtime on the pod."""

import json

import pytest

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

TASK = {
    "resources": {"infra": "runpod", "accelerators": "L4:1", "disk_size": 40},
    "workdir": ".",
    "envs": {"HF_HOME": "/the-tasks-own"},  # the image sets it too
    "setup": "tr a-z A-Z <greeting.txt >shouted.txt",
    "run": """
        cat shouted.txt
        nvidia-smi -L
        echo "task: $HF_HOME, image: $RP_WORKSPACE, key: ${RUNPOD_API_KEY:-none}"
    """,
}


def test_skypilot_launches_executes_refreshes_and_takes_down(sky, runpod, cli):
    (sky.cwd / "greeting.txt").write_text("hello from the workdir\n")
    (sky.cwd / "task.yaml").write_text(json.dumps(TASK))
    assert "RunPod: enabled" in sky.run("check", "runpod")

    launched = sky.run("launch", "-y", "-c", "train", "task.yaml")

    (pod,) = runpod.pods
    assert "HELLO FROM THE WORKDIR" in launched and "GPU 0: NVIDIA L4" in launched
    assert "task: /the-tasks-own, image: /workspace, key: none" in launched
    # SkyPilot's own provisioner would have asked GraphQL, and sent another start command.
    assert [call.name for call in runpod.calls if call.kind == "create"] == ["POST /v2/pods"]
    assert "sky-ext: ready" in pod.machine.console()
    assert "Renting 1x_L4_SECURE" in next(sky.home.glob("sky_logs/*/provision.log")).read_text()
    assert pod.machine.run("command -v patch")

    assert "HELLO FROM" in sky.run("exec", "train", "cat shouted.txt; exit 3", exit_code=100)
    assert sky.statuses() == {"train": "UP"}
    assert cli.status(refresh=True) == {}  # SkyPilot's pod is no orphan of ours

    runpod.stop_node(pod)
    assert sky.statuses() == {"train": "STOPPED"}

    sky.run("down", "-y", "train")
    assert runpod.holdings() == [] and sky.statuses() == {}

    runpod.sold_out = True
    refused = sky.run("launch", "-y", "-c", "late", "task.yaml", exit_code=1)
    assert runpod.holdings() == [] and sky.statuses() == {}
    assert "no longer any instances" in refused  # RunPod's own words
