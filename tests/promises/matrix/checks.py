"""The promises, as functions that list how a row broke them. They know nothing of our code."""

import collections
import re
import shlex

from tests.promises.matrix.outputs import ORIGINAL
from tests.promises.matrix.scene import API_TOKEN
from tests.promises.matrix.witness import author

LOST, CANCELLED = 75, 130


def finished_runs(scene):
    """Return each job's last run that finished, in the order in which they ran."""
    return list({run.job: run for run in scene.witness.runs if run.finished}.values())


def missing(scene, kind, excusable=True):
    """List the files of finished jobs that are not whole where the manual puts them.

    Those that went with their disk are excused, unless the job is of a kind that then runs again.
    """
    files, runs = scene.delivered(), finished_runs(scene)
    beside = sorted({path.partition("/")[0] + "/" for path in files})
    problems = []
    for run in runs:
        if run.wiped and excusable and not kind.recovers:
            continue
        if scene.output.mount:
            roots = [""]
        elif folder := kind.folder(run.job):
            roots = [f"{folder}/"]
        else:
            roots = [""] if run is runs[-1] else beside or [""]
        faults = (
            [
                f"{root}{path} of {run.job} is {describe(files.get(root + path), content)}"
                for path, content in run.files.items()
                if files.get(root + path) != content
            ]
            for root in roots
        )
        problems += min(faults, key=len)
    return problems


def describe(found, content):
    if found is None:
        return "missing"
    return f"{len(found)} of {len(content)} bytes, beginning {found[:24]!r}"


def mixed(scene, together=()):
    """List the folders that hold two jobs' files, and whatever no job wrote or should have read.

    Each set in `together` has the tasks of one pipeline, which may read and add to one result.
    """
    declared = {path for run in scene.witness.runs for path in run.files}
    problems, authors = [], collections.defaultdict(set)
    for path, content in scene.delivered().items():
        tails = [each for each in declared if f"/{path}".endswith(f"/{each}")]
        if not tails or content.startswith(ORIGINAL.encode()):
            problems.append(f"{path} is at the destination, and no job wrote it")
        elif writer := author(content):
            root = path.removesuffix(max(tails, key=len))
            authors[path.partition("/")[0] if scene.output.mount else root].add(writer)
    problems += [
        f"./{root} has files of {' and '.join(sorted(jobs))}"
        for root, jobs in authors.items()
        if len(jobs) > 1 and not any(jobs <= each for each in together)
    ]
    for run in scene.witness.runs:
        partners = {job for each in together if run.job in each for job in each - {run.job}}
        problems += [
            f"{run.job} read {line!r} in its input"
            for line in run.read
            if line != ORIGINAL and author(f"{line}\n".encode()) not in partners
        ]
    return problems


def repeated(scene, kind):
    """List the jobs that ran again without having been lost, or that never ran to their end."""
    problems = []
    for job in (job for work in kind.submissions for job in work.jobs):
        runs = scene.witness.runs_of(job)
        if any(not (run.lost and kind.recovers) for run in runs[:-1]):
            problems.append(f"{job} ran {len(runs)} times")
        excused = job in scene.cancelled or (scene.lost_machines and not kind.recovers)
        if not (excused or any(run.finished for run in runs)):
            problems.append(f"{job} never ran to its end")
    return problems


def leaked(scene):
    """List the secrets that were seen on a disk, and the jobs that were not given theirs."""
    scene.look_for_secrets()
    lacking = [run.job for run in scene.witness.runs if run.secret != API_TOKEN]
    return sorted(scene.leaks) + [f"{job} did not get its secret" for job in lacking]


def wrong_gpus(scene):
    """List the runs on a site that had anything but one GPU which was theirs alone."""
    problems = []
    for run in (run for run in scene.witness.runs if run.secret):
        free = scene.cloud.free_gpus(run.address)
        if len(run.gpus) != 1 or not run.gpus <= free:
            problems.append(f"{run.job} was given the GPUs {sorted(run.gpus)}, of {sorted(free)}")
        sharers = (other.job for other in run.beside if other.gpus & run.gpus)
        problems += [f"{run.job} was given the GPU of {job}" for job in sharers]
    return problems


def false_bills(scene):
    """List the lines in which a command said that the user's own machines bill."""
    lines = scene.cli.printed().splitlines() if scene.is_site else ()
    return [
        f"a command said {line.strip()!r}"
        for line in lines
        if re.search(r"(?i)(?<!nothing is )\bbill(s|ing)?\b", line)
    ]


def misreported_machines(scene):
    """List where `status --refresh` and the cloud disagree."""
    rows = scene.cli.status(refresh=True).values()
    nodes, billing = len(scene.cloud.nodes), len(scene.billing())
    statuses = [row["status"] for row in rows]
    off = [status for status in statuses if status in ("STOPPED", "DEGRADED")]
    if len(rows) != nodes or len(off) != nodes - billing:
        return [f"the cloud has {nodes} machines, {billing} of them on; `status` says {statuses}"]
    return []


def _outcomes(scene, kind, job):
    """Return the statuses that are true of a job, each with its exit code."""
    runs = scene.witness.runs_of(job)
    if not any(run.finished for run in runs):
        return {"CANCELLED": CANCELLED} if job in scene.cancelled else {"FAILED": LOST}
    if runs[-1].unrecorded and not kind.recovers:
        return {"SUCCEEDED": 0, "FAILED": LOST}
    return {"SUCCEEDED": 0}


def misreported_jobs(scene, kind):
    """List the jobs whose status in the queue is not true."""
    problems = []
    for work in kind.submissions:
        rows = kind.rows(work)
        if work.jobs[-1] not in rows:
            problems.append(f"the queue does not list {work.jobs[-1]}")
        for job, row in rows.items():
            true = _outcomes(scene, kind, job)
            if row["status"] not in true and (row["ended"] or not _is_unseen(scene, kind)):
                problems.append(f"the queue says {row['status']} of {job}, and not {min(true)}")
    return problems


def _is_unseen(scene, kind):
    """Tell whether a cluster went off before its job's end was seen, which the manual allows."""
    return scene.ended_unseen and not kind.recovers


def wrong_exit_codes(scene, kind):
    """List the commands whose code is not their job's, or is 0 although results are not home."""
    problems = []
    for work in kind.submissions:
        code, true = work.result.exit_code, set(_outcomes(scene, kind, work.jobs[-1]).values())
        if work is kind.submissions[-1] and 0 in true and missing(scene, kind, excusable=False):
            # `logs` may speak of the job alone, whereas an attached command also fetches.
            if code == 0 and work.attached:
                problems.append("the command exited with 0, and the results were not home")
            continue
        # A sweep has one code for all its trials.
        if _is_unseen(scene, kind) or (0 not in true and kind.folder(work.jobs[-1])):
            true.add(1)
        if code not in true:
            problems.append(f"the command exited with {code}, and not {max(true)}")
    return problems


def named_commands(text):
    """Return the commands in a message that fetch results, as lists of words."""
    found = re.findall(r"`sky-ext ((?:start|download) [^`]+)`", " ".join(text.split()))
    return [shlex.split(command) for command in dict.fromkeys(found)]
