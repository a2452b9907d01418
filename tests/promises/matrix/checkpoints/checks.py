"""The promises about checkpoints, beside those about any job. They know nothing of our code."""

from tests.promises.matrix import play as playing
from tests.promises.matrix.checkpoints.trainers import MARK
from tests.promises.matrix.outputs import BUCKET
from tests.promises.matrix.scene import read_folder


def play(scene, kind, mishap):
    """Return each broken promise, as its name and what was seen."""
    broken = playing.play(scene, kind, mishap)
    witness = scene.witness
    broken += [each for trainer in witness.trainers for each in wrong_folder(witness, trainer)]
    broken += [("had", each) for each in ranks_out_of_step(witness)]
    left = [*kind.left_behind, *stored(scene)]
    return broken + [("cleared", f"{each} is left after a success") for each in left]


def source(witness, trainer):
    """Return the checkpoint after which some job had the folder that this one found, or None."""
    every = witness.checkpoints.values()
    return next((each for each in every if trainer.found in each.fingerprints.values()), None)


def wrong_folder(witness, trainer):
    """List how the folder that a rank found was not its own, or was too old."""
    who, found = f"rank {trainer.rank} of {trainer.job}", source(witness, trainer)
    if not found and trainer.found != "nothing":
        return [("had", f"{who} found a folder that no job had between two checkpoints")]
    if found and (found.job, found.fingerprints.get(trainer.rank)) != (trainer.job, trainer.found):
        return [("apart", f"{who} found another's folder, from step {found.step} of {found.job}")]
    if (step := found.step if found else 0) < trainer.safe_step:
        return [("fresh", f"{who} found step {step}, although {trainer.safe_step} was safe")]
    return []


def ranks_out_of_step(witness):
    """List the jobs whose ranks did not always start from the same checkpoint."""
    steps = {}
    for trainer in witness.trainers:
        found = source(witness, trainer)
        steps.setdefault(trainer.job, {}).setdefault(trainer.rank, []).append(found and found.step)
    return [
        f"the ranks of {job} found the steps {by_rank}"
        for job, by_rank in steps.items()
        if len({tuple(each) for each in by_rank.values()}) > 1
    ]


def stored(scene):
    """List the files of checkpoints on this computer or a rented controller, or in the bucket."""
    places = {"this computer's": read_folder(scene.cli.state)}
    if scene.controller in scene.cloud.nodes:
        for disk in filter(None, scene.controller.machine.disks):
            places.setdefault("the controller's", {}).update(read_folder(disk.path))
    found = [
        f"{whose} {path}"
        for whose, files in places.items()
        for path, content in files.items()
        if content.startswith(MARK)
    ]
    return found + [f"the bucket's {key}" for key in scene.store.files(BUCKET, True) or ()]
