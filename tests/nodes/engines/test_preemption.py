"""examples/resumable.yaml on real PyTorch, while its machines are taken away."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes import prepare
from tests.fakes.waiting import eventually
from tests.nodes.engines.conftest import ENGINES
from tests.support.manual import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(900), pytest.mark.xdist_group("engines")]

PYTHON = ENGINES / "bin/python"
COMPARE = """
import sys, torch
ours, theirs = map(torch.load, sys.argv[1:])
print(len(ours), all(torch.equal(ours[name], theirs[name]) for name in theirs))
"""


def test_twice_preempted_training_ends_with_the_same_weights(cli, jobs, with_rclone, store):
    azure, runpod = with_rclone("azure"), with_rclone("runpod")
    for cloud in (azure, runpod):
        cloud.shared += {ENGINES, Path(sys.base_prefix)} - {Path("/usr")}
    # Its login user is not root, and this Python may be in /root.
    azure._files["/var/lib/cloud/scripts/per-boot/open"] = "#!/bin/sh\nchmod o+x /root\n"
    cli.configure(plan_timeout=120, bucket_sync_interval=1)
    shutil.copytree(ROOT / "examples", cli.cwd / "examples")
    variables = {"CHECKPOINTS": "runs", "PATH": f"{ENGINES}/bin:{prepare.SYSTEM_PATH}"}
    flags = [f"--env={k}={v}" for k, v in (variables | store.variables["envs"]).items()]
    flags += [f"--secret={key}={value}" for key, value in store.variables["secrets"].items()]

    def log():
        file = cli.state / "logs/jobs/1.log"
        return file.read_text() if file.exists() else ""

    def saved_in_attempt(number):
        return "saved step" in "".join(log().split("starting after")[number:])

    jobs.launch("-d", "examples/resumable.yaml", *flags)
    eventually(lambda: saved_in_attempt(1), 240, jobs.story)
    azure.sold_out = True
    azure.preempt(azure.nodes[0], notice=30)

    eventually(lambda: saved_in_attempt(2), 240, jobs.story)
    (pod,), uploads = runpod.nodes, len(store.uploads)
    eventually(lambda: any(each.endswith("latest.pt") for each in store.uploads[uploads:]))
    azure.sold_out, runpod.sold_out = False, True
    runpod.preempt(pod)

    row = jobs.until("SUCCEEDED", timeout=400)
    jobs.until_over()
    assert row["recoveries"] == 2
    assert re.findall(r"running on .* on (\w+)/", log()) == ["azure", "runpod", "azure"]
    first, second, third = map(int, re.findall(r"starting after step (\d+)", log()))
    assert 0 == first < second < third < 12000
    assert f"saved step {second}\ntold to stop" in log()

    train = [PYTHON, ROOT / "examples/resumable/train.py", "--steps=12000", "--checkpoints=own"]
    subprocess.run(train, cwd=cli.home, check=True, capture_output=True)
    models = (cli.cwd / "runs/model.pt", cli.home / "model.pt")
    assert subprocess.check_output([PYTHON, "-c", COMPARE, *models], text=True) == "4 True\n"
