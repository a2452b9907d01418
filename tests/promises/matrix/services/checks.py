"""Plays a service's row from `serve up` to an empty account, and lists the broken promises."""

from tests.promises.matrix import play as jobs
from tests.promises.matrix.checks import describe, false_bills, mixed
from tests.promises.matrix.scene import API_TOKEN
from tests.promises.matrix.services.kinds import Broken

MOST_TRIES = {"POST": 1, "GET": 2}
ROUNDING = 0.005  # A plan prints its prices in cents.


def play(scene, kind, mishap):
    """Return each broken promise, as its name and what was seen."""
    broken = []

    def note(promise, problems):
        broken.extend((promise, each) for each in problems if (promise, each) not in broken)

    try:
        mishap(scene, kind)
    except Broken as error:
        broken.append(error.args)
    scene.witness.open_gates()
    note("served", unanswered(kind))
    if kind.status():
        kind.look_around()
    scene.look_for_secrets()  # Look first, since `serve down` removes the service's files.
    note("truth", wrong_exit_code(scene, kind.close()))
    note("bill", kind.leave())
    note("whole", jobs.save_from_running_machines(scene, lambda: missing(scene)))
    note("bill", jobs.endless_bills(scene))
    note("bill", overcharged(kind))
    note("bounded", overrented(kind))
    if not scene.disturbed:
        note("bill", [f"{thing} is kept for no reason" for thing in scene.cloud.holdings()])
    note("whole", jobs.fetch_from_kept_disks(scene, lambda: missing(scene), kind.most))
    note("bill", jobs.delete_kept_disks(scene))
    note("truth", lingering(kind))
    note("whole", missing(scene))
    note("apart", mixed(scene) + misdelivered(kind))
    note("once", repeated(scene, kind))
    note("secrets", leaked(scene))
    note("truth", false_bills(scene))
    note("as_found", jobs.disturbances(scene))
    return broken


def repeated(scene, kind):
    """List the requests that servers began more often than is safe, or never and yet answered."""
    problems = []
    for request in kind.callers.requests:
        count = len(scene.witness.begun[request.name])
        if count > MOST_TRIES[request.method]:
            problems.append(f"{request} was begun {count} times")
        elif request.status == 200 and not count:
            problems.append(f"{request} got 200, and no server began it")
    return problems


def misdelivered(kind):
    """List the requests that got the answer to another."""
    return [
        f"{request} got the answer {request.text!r}"
        for request in kind.callers.requests
        if request.status == 200 and request.text.partition(" ")[0] != request.name
    ]


def unanswered(kind):
    """List the requests that failed although nothing had happened to their replica."""
    return [
        f"{request} got {request.status or 'no answer'}: {request.text[:200]}"
        for request in kind.callers.requests
        if request.owed and request.ended.is_set() and request.status != 200
    ]


def missing(scene):
    """List the files that a server closed and the bucket lacks, unless its machine was lost."""
    files = scene.delivered()
    return [
        f"{path} is {describe(files.get(path), run.files[path])}"
        for path, run in scene.witness.written.copy().items()
        if not run.lost and files.get(path) != run.files[path]
    ]


def overcharged(kind):
    """List the plans under which the cloud charged more than they had said."""
    return [
        f"a plan said at most ${plan.most or 0:.2f}/h, and the cloud charged ${plan.peak:.2f}/h"
        for plan in kind.meter.approvals
        if plan.peak > (plan.most or 0) + ROUNDING
    ]


def overrented(kind):
    """Tell whether more machines were rented than the plans and the mishap give cause for."""
    plans = len(kind.meter.approvals) - 1
    allowed = (plans * kind.most + kind.replacements) * kind.nodes
    rented = len(kind.meter.rented)
    return [f"{rented} machines were rented, with cause for {allowed}"] * (rented > allowed)


def leaked(scene):
    """List the secrets that were seen where they must not be, and the servers that lacked one."""
    scene.look_for_secrets()
    headers = {"headers": " ".join(scene.witness.headers).encode()}
    scene.search("a server's", headers, scene.tokens)
    serving = {run for runs in scene.witness.begun.values() for run in runs}
    lacking = [run.job for run in serving if run.secret != API_TOKEN]
    return sorted(scene.leaks) + [f"version {job} did not get its secret" for job in lacking]


def lingering(kind):
    """Tell whether a service whose disks are gone outlasts another `serve down`."""
    if (result := kind.close()) and (result.exit_code or kind.status()):
        return [f"a last `serve down` exited with {result.exit_code}, and left {kind.summary()}"]
    return []


def wrong_exit_code(scene, result):
    """Tell whether `serve down` claimed to have left nothing when it had, or the reverse."""
    if result and (result.exit_code == 0) == bool(left := scene.cloud.holdings()):
        return [f"`serve down` exited with {result.exit_code}, and left {len(left)} things"]
    return []
