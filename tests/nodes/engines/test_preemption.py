"""Real Hugging Face and Lightning scripts, whose machines are taken away ten times."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.fakes import prepare
from tests.fakes.waiting import eventually
from tests.nodes.engines.conftest import ENGINES
from tests.support import tiers
from tests.support.manual import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400), pytest.mark.xdist_group("engines")]

STEPS, SAVE_STEPS = 6400, 400  # Both scripts have these.
WEIGHTS = "model/model.safetensors"
PATIENCE = 300
# The order of a sum would depend on the number of cores.
VARIABLES = {"PATH": f"{ENGINES}/bin:{prepare.SYSTEM_PATH}", "OMP_NUM_THREADS": "1"}
# A preempted machine may be started again, so only a deletion surely ends the stay on a cloud.
WAYS = {
    "runpod": ["preemption"],
    "vast": ["preemption"],
    "azure": ["preemption", "notice"],
    "nebius": ["preemption", "notice"],
}
# The script is writing a checkpoint, sky-ext is fetching one, or it is any time between two.
MOMENTS = 3 * ["writing"] + 3 * ["fetching"] + 4 * ["training"]


@dataclass
class Loss:
    cloud: str
    way: str
    moment: str
    step: int  # The moment comes after the checkpoint of this step has begun.
    delay: float  # While training, it comes after this share of the time between two.


def draw_losses(first_cloud, dice):
    """Return ten losses that are spread over the whole training, and over every cloud."""
    others = [name for name in WAYS if name != first_cloud]
    route = [
        (cloud, way)
        for cloud in (first_cloud, *dice.sample(others, len(others)))
        for way in (*dice.sample(WAYS[cloud], len(WAYS[cloud])), "deletion")
    ]
    moments = dice.sample(MOMENTS, len(MOMENTS))
    return [
        Loss(cloud, way, moment, (number + dice.choice((2, 3))) * SAVE_STEPS, dice.random())
        for number, ((cloud, way), moment) in enumerate(zip(route, moments, strict=True))
    ]


class Training:
    """A managed job, as its log and its machine's folder show it."""

    def __init__(self, jobs, clouds):
        self.jobs, self.clouds = jobs, clouds
        self.written = []  # These are the step and the time of each checkpoint that was begun.
        self._node = self._folder = None
        self._seen = set()

    def log(self):
        file = self.jobs.cli.state / "logs/jobs/1.log"
        return file.read_text() if file.exists() else ""

    def starts(self):
        """Return the step from which each attempt has started."""
        return [int(step) for step in re.findall(r"starting from \D*(\d+)", self.log())]

    def until_attempt(self, number):
        """Wait until this attempt trains, and return the name of its cloud."""
        eventually(lambda: len(self.starts()) >= number, PATIENCE, self.jobs.story)
        ((name, self._node),) = [
            (name, node)
            for name, cloud in self.clouds.items()
            for node in list(cloud.nodes)
            if node.machine.running
        ]
        find = "realpath -e /root/sky_workdir /home/*/sky_workdir 2>/dev/null | head -n 1"
        self._folder = self._node.machine.path(self._node.machine.run(find).strip()) / "ckpt"
        self._seen = self._steps()
        return name

    def until_checkpoint(self):
        """Return its step as soon as the script has begun to write the next."""
        new = self._at_once(lambda: self._steps() - self._seen)
        assert min(new) > self.starts()[-1], "It has begun again."
        self._seen |= new
        self.written.append((max(new), time.time()))
        return max(new)

    def until_moment(self, loss):
        """Wait for it, and return the newest step that the queue had shown as safe before."""
        saved = self._saved()
        while True:
            began = time.time()
            step = self.until_checkpoint()
            if saved and step >= loss.step:
                break
            saved = eventually(self._saved, PATIENCE, self.jobs.story)
            self._seen |= self._steps()
        if loss.moment == "fetching":
            before = self._chunks()
            self._at_once(lambda: self._chunks() - before)
        elif loss.moment == "training":
            time.sleep(loss.delay * (time.time() - began))
        return max((step for step, at in self.written if at < saved - 1), default=0)

    def lose(self, loss, next_cloud):
        for name, cloud in self.clouds.items():
            cloud.sold_out = name != next_cloud
        if loss.way == "deletion":
            self.clouds[loss.cloud].delete_node(self._node)
        else:
            self.clouds[loss.cloud].preempt(self._node, notice=30 * (loss.way == "notice"))
            self._node.gpu_taken = False

    def _saved(self):
        return self.jobs.row()["checkpoint"]["saved"]

    def _steps(self):
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        return set(map(int, re.findall(r"(?:checkpoint-|step=)(\d+)", " ".join(names))))

    def _chunks(self):
        """Return the larger files in this computer's store, which a log's growth does not make."""
        found = set()
        for path in self.jobs.cli.state.glob("checkpoints/*/chunks/*"):
            with contextlib.suppress(FileNotFoundError):
                found |= {path.name} if path.stat().st_size > 100_000 else set()
        return found

    def _at_once(self, condition):
        """Poll faster than `eventually` does, since a tiny model is written in a moment."""
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            assert time.monotonic() < deadline and self._node.machine.running, self.jobs.story()
            time.sleep(0.005)
        return found


@pytest.fixture
def training(cli, jobs, start_fake):
    clouds = {name: start_fake(name) for name in WAYS}
    for cloud in clouds.values():
        cloud.boot_delay = 0
        cloud.shared += {ENGINES, Path(sys.base_prefix)} - {Path("/usr")}
    for name in ("azure", "nebius"):  # Their login user is not root, and Python may be in /root.
        clouds[name]._files["/var/lib/cloud/scripts/per-boot/open"] = "#!/bin/sh\nchmod o+x /root\n"
    cli.configure(plan_timeout=120)
    return Training(jobs, clouds)


def trainer(cli, task_file):
    shutil.copytree(ROOT / "examples", cli.cwd / "examples")
    return "examples/resumable.yaml", ROOT / "examples/resumable/train.py"


def lightning(cli, task_file):
    (cli.cwd / "code").mkdir()
    script = shutil.copy(Path(__file__).with_name("fit.py"), cli.cwd / "code")
    resources = {"accelerators": {"T4": 1, "L4": 1, "L40S": 1}}
    resources["any_of"] = [{"use_spot": True}, {"use_spot": False}]
    keys = {"workdir": "code", "run": "python3 fit.py", "results": {"model": "./runs"}}
    return task_file(resources=resources, checkpoints="ckpt", **keys), script


@pytest.fixture
def undisturbed(cli):
    """Start a script on this computer, and return a function that waits for its weights."""
    with contextlib.ExitStack() as stack:

        def start(script):
            command = [ENGINES / "bin/python", script]
            process = stack.enter_context(subprocess.Popen(command, cwd=cli.home, env=VARIABLES))
            stack.callback(process.kill)
            return lambda: process.wait() or (cli.home / WEIGHTS).read_bytes()

        yield start


@pytest.mark.parametrize("project", [trainer, lightning])
def test_ten_losses_leave_the_same_weights(cli, jobs, task_file, training, undisturbed, project):
    task, script = project(cli, task_file)
    true_weights = undisturbed(script)
    variables = [f"--env={name}={value}" for name, value in VARIABLES.items()]
    jobs.launch("-d", task, "--max-hourly-cost=2", *variables)  # So every cloud is approved.
    losses = draw_losses(training.until_attempt(1), tiers.dice(project.__name__))

    for number, loss in enumerate(losses, 1):
        safe = training.until_moment(loss)
        next_cloud = losses[number % len(losses)].cloud
        training.lose(loss, next_cloud)

        assert training.until_attempt(number + 1) == next_cloud
        *_, before, start = training.starts()
        print(f"{loss}: lost after step {training.written[-1][0]}, and resumed from {start}")
        assert start >= max(safe, before, SAVE_STEPS), jobs.story()

    assert jobs.until("SUCCEEDED", timeout=2 * PATIENCE)["recoveries"] == len(losses) == 10
    jobs.until_over()
    assert training.starts()[-1] > STEPS / 2
    assert "It has been started again" in training.log()
    assert not list(cli.state.glob("checkpoints/*/*"))
    is_same = (cli.cwd / "runs" / WEIGHTS).read_bytes() == true_weights()
    assert is_same
