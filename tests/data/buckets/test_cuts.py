"""An upload is cut after each of its writes, and the next attempt finds a whole checkpoint."""

import itertools
import subprocess
from contextlib import suppress

import pytest

from sky_ext.agent.buckets.rclone import Failure
from tests.data.buckets.conftest import quiet, tree
from tests.fakes.waiting import eventually
from tests.support.buckets import mounted
from tests.support.jobs import Jobs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.sample(1)]

# Each saves step $1. The pointers sort before their data or after it, and one is the largest file.
SHARDS = 'mkdir -p "$to"; for s in a z; do echo $1 >"$to/$s"; done'
STYLES = {
    "pointer": f"to=step-$1; {SHARDS}; echo $to >a.tmp; mv a.tmp a",
    "marker and link": f"to=step-$1; {SHARDS}; seq 9999 >$to/m; ln -sfn $to latest",
    "renamed": f"to=tmp; {SHARDS}; mv tmp step-$1",
    "replaced": f"to=tmp; {SHARDS}; rm -rf last; mv tmp last",
}


@pytest.fixture
def next_attempt(mirror, tmp_path):
    """What a fresh node finds in its copy."""
    numbers = itertools.count()

    def look(location):
        mirror(location, node := f"next-{next(numbers)}").pull(False, quiet)
        return tree(tmp_path / node)

    return look


def save(folder, style, step):
    subprocess.run(["sh", "-ec", STYLES[style], "save", str(step)], cwd=folder, check=True)
    return tree(folder)


@pytest.mark.parametrize("style", ["pointer", "marker and link", "replaced"])
def test_a_copy_shows_the_old_checkpoint_or_the_new(store, mirror, next_attempt, tmp_path, style):
    for count in itertools.count(1):
        location, node = f"runs/{count}", f"node-{count}"
        mirror(location, node)
        old = save(tmp_path / node, style, 1)
        files = {name: text for name, text in old.items() if not text.startswith("->")}
        store.put("runs", {f"{count}/{name}": text for name, text in files.items()})
        new = save(tmp_path / node, style, 2)
        refused = store.cut_after(count)
        with suppress(Failure):
            mirror(location, node).push(quiet)
        store.refuse_writes(False)

        assert next_attempt(location) in (files, new), f"cut at {refused[:1]}"
        if not refused:
            break

    assert count > 3
    assert next_attempt(location) == new


def test_attempts_that_are_lost_in_turn_lose_no_checkpoint(store, mirror, next_attempt, tmp_path):
    whole = {"last/a": "0\n", "last/z": "0\n"}
    store.put("runs", whole)
    for step in (1, 2, 3):
        mirror(node=f"node-{step}").pull(False, quiet)
        assert tree(tmp_path / f"node-{step}") == whole
        save(tmp_path / f"node-{step}", "replaced", step)
        store.refuse = lambda request: (request.method, request.path) == ("PUT", "/runs/last/z")
        with pytest.raises(Failure):
            mirror(node=f"node-{step}").push(quiet)
        assert store.files("runs") == {"last/a": f"{step}\n", "last/z": "0\n"}

    # The last of them was only cut off for a while, and its key may neither delete nor copy.
    store.refuse = lambda ask: ask.method == "DELETE" or "X-Amz-Copy-Source" in ask.headers
    new = save(tmp_path / "node-3", "replaced", 4)
    mirror(node="node-3").push(quiet)
    assert next_attempt("runs") == store.files("runs") == new


def test_a_record_of_a_newer_release_is_not_guessed_at(store, next_attempt):
    store.put("runs", {"a": "a", ".sky-ext/uploads/0.json": '{"version": 2}'})

    with pytest.raises(Failure, match="newer sky-ext"):
        next_attempt("runs")


@pytest.mark.parametrize("mode", ["MOUNT", "MOUNT_CACHED"])
def test_a_mount_shows_the_old_checkpoint_or_the_new(
    with_rclone, store, launch, next_attempt, mode
):
    """The job also deletes the old one at once, and renames a folder that was saved before."""
    vms = with_rclone("nebius")
    store.put("runs", {"step-0/a": "0\n", "step-0/z": "0\n", "a": "step-0\n"})
    launch({"/out": {"source": "s3://runs", "mode": mode}}, "true", resources=vms.one_node)
    machine = vms.nodes[0].machine

    def state(step, folder=None):
        folder = folder or f"step-{step}"
        return {f"{folder}/a": f"{step}\n", f"{folder}/z": f"{step}\n", "a": f"{folder}\n"}

    def cut(count, script, old, new):
        refused = store.cut_after(count)
        machine.run(f"cd /out; {script}")
        eventually(lambda: refused or store.files("runs", records=True) == new, 60)
        assert next_attempt("runs") in (old, new), f"cut at {refused[:1]}"
        store.refuse_writes(False)
        launch({"/out": {"source": "s3://runs", "mode": mode}}, "true", resources=vms.one_node)
        assert store.files("runs", records=True) == new

    # The two modes share the points between them.
    for step, count in enumerate(range(1 + (mode == "MOUNT"), 7, 2), 1):
        script = f"set -- {step}; {STYLES['pointer']}; rm -r step-{step - 1}"
        cut(count, script, state(step - 1), state(step))
    cut(2, "mv step-3 best; echo best >a", state(3), state(3, "best"))


@pytest.mark.parametrize("cloud", ["vast", "nebius"])
def test_a_managed_job_resumes_from_the_last_whole_checkpoint(
    cli, with_rclone, store, task_file, cloud
):
    fake = with_rclone(cloud)
    cli.configure(bucket_sync_interval=1)
    store.put("runs", {"last/a": "1\n", "last/z": "1\n", "step-1/a": "1\n", "step-1/z": "1\n"})
    store.refuse = lambda ask: (ask.method, ask.path) == ("PUT", "/runs/last/z")
    script = f"""cd /out; echo found: $(find . -mindepth 1 | sort) $(cat last/*)
        curl -sf {store.url}/open/again && exit
        set -- 2; {STYLES["renamed"]}; {STYLES["replaced"]}; sleep 1000"""
    keys = {"file_mounts": {"/out": mounted("s3://runs")}, **store.variables}
    task = task_file(name="train", resources=fake.one_node, run=script, **keys)
    cli.run("jobs", "launch", "-y", "-d", task)

    eventually(lambda: store.files("runs")["last/a"] == "2\n", 120)
    assert "step-2/a" in store.files("runs")
    store.put("open", {"again": "\n"})
    store.public.add("open")
    fake.delete_node(fake.nodes[0])

    Jobs(cli).until("SUCCEEDED", timeout=180)
    found = "found: ./last ./last/a ./last/z ./step-1 ./step-1/a ./step-1/z 1 1"
    assert Jobs(cli).log().count(found) == 2
