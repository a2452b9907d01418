"""Plays one row as a user would, from the submission to an empty account, and judges it."""

import contextlib

from tests.fakes.waiting import eventually
from tests.promises.matrix import checks
from tests.promises.matrix.mishaps import NeverBegan

TIME_TO_REST = 90
TIME_TO_LEAVE = 15  # A node's last process may outlast the `down` that ended it by a moment.


def play(scene, kind, mishap):
    """Return each broken promise, as its name and what was seen."""
    with contextlib.suppress(NeverBegan):
        mishap(scene, kind)
    broken = []

    def note(promise, problems):
        broken.extend((promise, each) for each in problems if (promise, each) not in broken)

    note("truth", checks.wrong_exit_codes(scene, kind))
    kind.close()
    note("whole", save_from_running_machines(scene, lambda: checks.missing(scene, kind)))
    note("bill", endless_bills(scene))
    note("truth", checks.misreported_machines(scene))
    if not scene.disturbed:
        note("bill", [f"{thing} is kept for no reason" for thing in scene.cloud.holdings()])
    note("whole", fetch_from_kept_disks(scene, lambda: checks.missing(scene, kind)))
    note("truth", checks.misreported_jobs(scene, kind))
    note("bill", delete_kept_disks(scene))
    note("whole", checks.missing(scene, kind))
    note("apart", checks.mixed(scene, kind.pipelines()))
    note("once", checks.repeated(scene, kind))
    note("secrets", checks.leaked(scene))
    note("truth", checks.false_bills(scene))
    note("as_found", disturbances(scene))
    note("matrix", ["the moment for the mishap never came"] * scene.missed)
    return broken


def comes_true(condition, patience=None):
    with contextlib.suppress(AssertionError):
        return eventually(condition, patience or TIME_TO_REST)
    return False


def endless_bills(scene):
    """Wait until nothing bills and the controller has nothing left to do, or list what does."""
    if comes_true(lambda: not scene.billing() and not scene.cli.controller()):
        return []
    return [f"{node} still bills" for node in scene.billing()] or ["it never rests"]


def disturbances(scene):
    """List what is not as it was on a site's hosts, and the GPUs that were not ours to use."""
    if not scene.is_site:
        return []
    own = f"{scene.places['root']}/out"  # The job's own script writes there.
    comes_true(lambda: not scene.cloud.traces(own), TIME_TO_LEAVE)
    return scene.cloud.traces(own) + checks.wrong_gpus(scene)


def save_from_running_machines(scene, missing):
    """A machine that cannot stop must run on with its files, and send them home once it can."""
    if scene.can_stop or not scene.unwritable:
        return []
    if missing() and not scene.billing():
        return ["a machine that could not stop was deleted with its files"]
    scene.mend_destination()
    comes_true(lambda: not missing())
    return missing()


def fetch_from_kept_disks(scene, missing, disks=1):
    """Mend the destination, and run the first command that is named for each of so many disks."""
    commands = []
    if missing() and scene.cloud.nodes:
        commands = checks.named_commands(scene.run("status").output)
        if scene.unwritable or not commands:  # then `down` must refuse, and say what to do
            for name in scene.cli.status():
                commands += checks.named_commands(scene.run("down", "-y", name).output)
            if missing() and not (commands and scene.cloud.nodes):
                return ["`down` deleted the kept disk, or nothing says how to fetch from it"]
    scene.mend_destination()
    scene.return_capacity()
    for cluster in list(dict.fromkeys(words[1] for words in commands))[:disks]:
        scene.run_as_told(next(words for words in commands if words[1] == cluster))
    return missing()


def delete_kept_disks(scene):
    """Take down what is left. Only a disk that was taken away under its job may need `--force`."""
    for name in scene.cli.status(refresh=True):
        if scene.run("down", "-y", name).exit_code and scene.lost_machines:
            scene.run("down", "-y", "--force", name)
    return [f"{thing} is left after `down`" for thing in scene.cloud.holdings()]
