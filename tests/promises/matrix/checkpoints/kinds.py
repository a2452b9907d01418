"""The kinds of work that can have checkpoints, and the places in which those are kept."""

from dataclasses import dataclass

from tests.promises.matrix import kinds
from tests.promises.matrix.checkpoints import checks
from tests.promises.matrix.checkpoints.trainers import TRAIN
from tests.promises.matrix.outputs import BUCKET, FOLDER, Output
from tests.promises.matrix.play import comes_true
from tests.support import rented


@dataclass(frozen=True)
class Saves(Output):
    """A job with ordinary results, which first trains in a folder of checkpoints."""

    writes: str = FOLDER.format("out")
    result: str | None = "out"
    folder: str = "ckpt"
    to: str | None = None

    @property
    def needs_bucket(self):
        return bool(self.to)

    def task_keys(self, places):
        keys, folder = super().task_keys(places), self.folder.format(**places)
        train = TRAIN.format(folder=folder)
        # Only the head begins a run for the witness, and has results.
        begin, read, rest = keys["run"].partition("for file in")
        run = f'[ "$SKYPILOT_NODE_RANK" = 0 ] || {{\n{train}}}\n{begin}{train}{read}{rest}'
        return keys | {"run": run, "checkpoints": {"path": folder, "to": self.to}}


SAVES = [
    Saves("saves"),
    Saves("saves_in_home", folder="~/state/ckpt"),
    Saves("saves_in_bucket", to=f"s3://{BUCKET}/saves"),
]


class Ranks(kinds.Managed):
    name = "ranks"
    num_nodes = 2

    def __init__(self, scene):
        super().__init__(scene)
        scene.resources = dict(scene.cloud.two_nodes)

    def arguments(self, jobs):
        task = self.scene.task(jobs[0]) | {"num_nodes": self.num_nodes}
        return self.launch("--accept-unenforced-limits", *self.scene.write(task))


class Rented(kinds.Managed):
    name = "rented"

    def arguments(self, jobs):
        cli, cloud = self.scene.cli, self.scene.cloud
        _, self.scene.controller = rented.up(cli, cloud, *rented.key_flags(cli, cloud))
        return super().arguments(jobs)

    def close(self):
        scene = self.scene
        comes_true(lambda: scene.cloud.nodes == [scene.controller])
        comes_true(lambda: not checks.stored(scene), 20)
        self.left_behind = checks.stored(scene)
        scene.run("controller", "down", "-y")


KINDS = [kinds.Managed, kinds.Trial, kinds.PoolJob, kinds.Stage, Ranks, Rented]
