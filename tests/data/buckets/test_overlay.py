"""A mount behaves as a folder does, and the bucket ends up the same as that folder."""

import json

import pytest

from tests.fakes.waiting import eventually
from tests.support.buckets import mounted

pytestmark = pytest.mark.slow

SEED = {f"{folder}/{name}": folder + name for folder in ("a", "b", "a/c") for name in "xyz"}
# Does the same things to the mount and to a plain folder, and compares each outcome.
TWINS = """
import json, os, random, shutil, sys, time

def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)

def tree(root):
    return {
        os.path.relpath(f"{parent}/{name}", root): open(f"{parent}/{name}").read()
        for parent, _, names in os.walk(root) for name in names
    }

steps = [
    lambda one, two, text: write(one, "w", text),
    lambda one, two, text: write(one, "a", text),
    lambda one, two, text: write(one, "r+", text[:1]),
    lambda one, two, text: write(one, "x", text),
    lambda one, two, text: open(one).read(),
    lambda one, two, text: os.truncate(one, 1),
    lambda one, two, text: sorted(os.listdir(os.path.dirname(one))),
    lambda one, two, text: os.unlink(one),
    lambda one, two, text: os.rename(one, two),
    lambda one, two, text: os.rename(os.path.dirname(one), os.path.dirname(two)),
    lambda one, two, text: shutil.copy2(one, two) and None,
    lambda one, two, text: os.makedirs(os.path.dirname(one)),
    lambda one, two, text: os.rmdir(os.path.dirname(one)),
]
dice = random.Random(1)
for number in range(600):
    step = dice.choice(steps)
    names = [dice.choice(["a", "b", "d", "a/c", "b/c"]) + "/" + dice.choice("xyz") for _ in "12"]
    outcomes = []
    for root in ("/out", "/tmp/twin"):
        try:
            outcomes.append(step(*(f"{root}/{name}" for name in names), str(number)))
        except OSError as error:
            outcomes.append(error.errno)
    assert outcomes[0] == outcomes[1], (number, steps.index(step), names, outcomes)
    time.sleep(0.005)  # so that the write-back meets the job at work
assert tree("/out") == tree("/tmp/twin")
print(json.dumps(tree("/out")))
"""
USES = """cd /out; mkdir uses; cd uses
    printf '#!/bin/sh\\necho ran' >run.sh; chmod +x run.sh; ln -s run.sh link; ./link
    head -c 5000000 /dev/zero | tr '\\0' x >/tmp/large; cp /tmp/large .; cmp /tmp/large large
    mkdir many; (cd many; touch $(seq 500); ls | wc -l)
    python3 -c 'import sqlite3, tempfile
db = sqlite3.connect("db"); db.execute("pragma journal_mode=wal"); db.execute("create table t(a)")
with tempfile.TemporaryFile(dir=".") as file:
    file.write(b"abc"); file.truncate(2); file.seek(0); print(file.read().decode())'
    rm -r many db* large"""


def test_a_mount_is_a_folder_whose_saved_files_leave_the_disk(cli, with_rclone, store, launch):
    vms = with_rclone("nebius")
    store.put("runs", SEED)
    (cli.cwd / "twins.py").write_text(TWINS)
    mounts = {"/out": mounted("s3://runs"), "/tmp/twin": "s3://runs"}

    ran = launch(mounts, "python3 twins.py", resources=vms.one_node, workdir=".")
    assert store.files("runs", records=False) == (files := json.loads(ran.stdout))
    assert cli.run("exec", "train", f"set -e; {USES}").stdout == "ran\n500\nab\n"

    machine = vms.nodes[0].machine
    on_disk = "find /home/*/.sky_ext/buckets/*/layer/files -type f"
    eventually(lambda: not machine.run(on_disk), 90, lambda: machine.run(on_disk))
    shown = machine.run("cd /out; grep -r '' . --exclude-dir=uses; uses/link")
    assert sorted(shown.split()) == sorted([*(f"./{k}:{v}" for k, v in files.items()), "ran"])

    # Another mount has the link too, and a copy has the execute bit.
    again = {"/again": mounted("s3://runs/uses"), "/copy": "s3://runs"}
    assert launch(again, "/again/link; /copy/uses/link", resources={}).stdout == "ran\nran\n"
    machine.run("umount /out /again")
    eventually(lambda: not machine.run("pgrep -f 'rclone .* moun[t]'", check=False))


@pytest.mark.parametrize("cloud", ["runpod", "nebius"])
def test_a_log_is_saved_as_it_grows_and_a_cancel_leaves_the_checkpoint_whole(
    cli, with_rclone, store, launch, cloud
):
    fake = with_rclone(cloud)
    cli.configure(bucket_sync_interval=1)
    store.put("runs", {"metrics.csv": "0\n", "last.pt": "whole\n"})
    script = """cd /out; exec 3>>metrics.csv 4>last.pt; echo half >&4; echo 1 >&3
        until [ -e /tmp/go ]; do sleep .1; done; echo 2 >&3; sleep 1000"""

    launch({"/out": mounted("s3://runs")}, script, "-d", resources=fake.one_node)

    eventually(lambda: store.files("runs")["metrics.csv"] == "0\n1\n", 60)
    fake.nodes[0].machine.run("touch /tmp/go")
    saved = {"metrics.csv": "0\n1\n2\n", "last.pt": "whole\n"}
    eventually(lambda: store.files("runs") == saved, 60)
    cli.run("down", "-y", "train")
    assert store.files("runs") == {**saved, "last.pt.partial": "half\n"}


def test_a_renamed_folder_is_gone_and_a_restart_lets_no_job_replace_unseen_objects(
    cli, with_rclone, store, launch
):
    vms = with_rclone("nebius")
    store.put("runs", {"ck/w": "old\n", "ck/sub/x": "old\n", "log": "history\n"})
    rotate = "cd /out; mkdir tmp; echo new >tmp/w; mv ck old; mv tmp ck; rm -r old; mkdir tmp; ls"

    assert (
        launch({"/out": mounted("s3://runs")}, rotate, resources=vms.one_node).stdout
        == "ck\nlog\ntmp\n"
    )
    cli.run("stop", "-y", "train")
    cli.run("start", "-y", "train", "--no-setup")
    cli.run("exec", "train", "echo late >>/out/log", check=False)
    again = launch({"/out": mounted("s3://runs")}, "true", resources=vms.one_node)

    saved = {"ck/w": "new\n", "log": "history\n", "log.from-node": "late\n"}
    assert store.files("runs", records=False) == saved and "log.from-node" in again.stderr


def test_a_folder_that_the_head_renames_has_every_ranks_shard(with_rclone, store, launch):
    vms = with_rclone("nebius")
    store.put("runs", {})
    script = """cd /out; mkdir -p tmp; echo $SKYPILOT_NODE_RANK >tmp/shard$SKYPILOT_NODE_RANK
        if [ $SKYPILOT_NODE_RANK = 1 ]; then ssh head touch /tmp/barrier; sleep 15; exit; fi
        until [ -e /tmp/barrier ]; do ls tmp >/dev/null; sleep .05; done
        mv tmp step1; echo step1 >latest"""

    launch({"/out": mounted("s3://runs")}, script, resources=vms.two_nodes, num_nodes=2)

    saved = {"step1/shard0": "0\n", "step1/shard1": "1\n", "latest": "step1\n"}
    assert store.files("runs", records=False) == saved
