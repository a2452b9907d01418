"""What a job finds in its folder after it has lost its machine."""

import time

import pytest

from tests.checkpoints.trainer import RUN, Trainer
from tests.fakes import faults
from tests.fakes.waiting import eventually
from tests.support.jobs import WAIT, billing, let_go, rented

pytestmark = pytest.mark.slow

FIRST = """
mkdir -p 1 empty; head -c 9000000 /dev/urandom >1/model; echo 1 >step; touch 1/gone 'a b'
"""
SECOND = """
rm 1/gone; mkdir 2; echo 2 >2/model; chmod 750 2; chmod 400 2/model; ln -s 2 latest
ln -s /etc/hostname outside; ln 1/model twin; echo 2 >step
"""


def finish(trainer, node):
    let_go(node)
    row = trainer.jobs.until("SUCCEEDED")
    trainer.jobs.until_over()
    assert not trainer.stored() and row["checkpoint"] is None
    return row


def test_the_next_machine_has_the_folder_as_it_was(cli, jobs, pods, trainer):
    logs = "mkdir -p ckpt; (while :; do echo line; sleep .1; done >ckpt/progress) & "
    old = trainer.launch("--results", "ckpt", run=f"wc -l ckpt/progress; {logs}{RUN}; kill $!")
    assert "Checkpoints are kept on this computer" in trainer.plan
    trainer.write(old, FIRST)
    trainer.write(old, SECOND)
    eventually(lambda: any("twin" in each["parts"][0] for each in trainer.stored()))
    before = [line for line in trainer.listing(old).splitlines() if "progress" not in line]
    assert "Checkpoints of job 1: 9" in cli.run("status").stdout

    trainer.write(old, "mkdir 3; echo half >3/model; echo 3 >step")
    pods.delete_node(old)
    new = trainer.next_run()

    assert [line for line in trainer.listing(new).splitlines() if "progress" not in line] == before
    assert trainer.write(new, "stat -c %h twin").strip() == "2"
    log = jobs.log()
    assert "found [2]" in log and "of work is lost" in log and "restored the checkpoints" in log
    assert int(log.partition(" ckpt/progress\n")[0].rpartition("\n")[2]) > 10
    finish(trainer, new)
    assert (cli.cwd / "ckpt/1/model").stat().st_size == 9_000_000  # It was made by this job.


def test_only_changed_files_move_and_two_saves_are_kept(jobs, pods, uplink, trainer):
    node = trainer.launch()
    trainer.save(node, FIRST)
    moved = []
    uplink.cut_when(lambda size: moved.append(size))

    trainer.save(node, "mv 1 renamed; echo 2 >step")
    trainer.save(node, "rm -r renamed; echo 3 >step")
    trainer.save(node, "echo 4 >step")

    assert sum(moved) < 1_000_000 and len(trainer.stored()) == 2
    assert jobs.row()["checkpoint"]["size"] == 4
    finish(trainer, node)


def test_a_save_that_is_cut_off_leaves_the_previous_one(jobs, pods, uplink, trainer):
    old = trainer.launch()
    trainer.save(old, "echo 1 >step")
    moved = []

    def dies_half_way(size):
        moved.append(size)
        return sum(moved) > 6_000_000

    uplink.cut_when(dies_half_way)
    trainer.write(old, "head -c 20000000 /dev/urandom >model; echo 2 >step")
    eventually(lambda: sum(moved) > 6_000_000)
    pods.delete_node(old)
    uplink.cut_when(lambda size: False)

    new = trainer.next_run()
    assert trainer.write(new, "ls; cat step").split() == ["step", "1"]
    finish(trainer, new)


def test_a_damaged_save_gives_way_to_the_one_before(cli, jobs, pods, trainer):
    old = trainer.launch()
    trainer.save(old, "echo 1 >step")
    trainer.save(old, "echo 2 >step")
    (chunk,) = trainer.stored()[-1]["parts"][0]["step"][4]
    next(cli.state.glob(f"checkpoints/*/chunks/{chunk}")).write_text("7\n")

    pods.delete_node(old)

    finish(trainer, trainer.next_run())
    assert "found [1]" in jobs.log() and "cannot be restored" in jobs.log()


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["vast", "runpod", "nebius"])
def test_a_preempted_disk_with_newer_work_is_started_again(
    cli, jobs, start_fake, uplink, task_file, name
):
    trainer = Trainer(jobs, cloud := start_fake(name), task_file)
    run = f"[ -e out/first ] || {{ mkdir -p out; touch out/first; }}; {RUN}"
    spot = {"use_spot": name != "runpod"}
    node = trainer.launch("--results", "out", run=run, setup="echo set up", resources=spot)
    trainer.save(node, "echo 1 >step")

    with uplink.asleep():
        trainer.write(node, "echo 2 >step")
        trainer.until_on_node(node, "pending.json")
        trainer.write(node, "echo 3 >step; sync")
        cloud.preempt(node)
        node.gpu_taken = False

    assert trainer.next_run() is node
    assert finish(trainer, node)["recoveries"] == 1
    assert "found [2]" in jobs.log() and rented(cloud) == 1
    assert jobs.log().count("set up") == (2 if name == "runpod" else 1)  # A pod's stop wipes it.
    assert (cli.cwd / "out/first").exists()


def test_what_a_job_writes_as_root_is_saved_and_replaced(jobs, nebius, task_file):
    trainer = Trainer(jobs, nebius, task_file)
    run = f'echo "found [$(sudo cat ckpt/1/model)]"; echo began; {WAIT}'
    node = trainer.launch(run=run, resources={"use_spot": True})
    trainer.save(node, "umask 77; chmod 700 .; mkdir 1; echo whole >1/model; chmod 755 1")

    trainer.write(node, "mkdir 2; echo half >2/model")
    nebius.preempt(node)
    node.gpu_taken = False

    assert trainer.next_run() is node and "found [whole]" in jobs.log()
    assert trainer.write(node, "ls").split() == ["1"]
    finish(trainer, node)


def test_a_disk_that_will_not_start_is_given_up_in_bounded_time(jobs, pods, trainer):
    old = trainer.launch(checkpoints={"path": "ckpt", "every": "1h"})
    trainer.save(old, "echo 1 >step")
    trainer.write(old, "echo 2 >step")
    time.sleep(5)

    pods.inject(faults.status(400), on="start", times=None)
    pods.stop_node(old)

    assert "newer checkpoints" in jobs.until_waiting()
    finish(trainer, trainer.next_run())
    assert "found [1]" in jobs.log() and "of work is lost" in jobs.log()


@pytest.mark.full
def test_a_checkpoint_that_was_not_due_yet_is_taken_from_the_stopped_disk(jobs, pods, trainer):
    node = trainer.launch(checkpoints={"path": "ckpt", "every": "1h"})
    trainer.save(node, "echo 1 >step")
    trainer.write(node, "echo 2 >step")
    trainer.until_on_node(node, "mark.json")

    pods.stop_node(node)

    finish(trainer, trainer.next_run())
    assert "found [2]" in jobs.log() and rented(pods) == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["azure", "nebius"])
def test_what_a_job_writes_on_notice_is_saved(cli, jobs, start_fake, task_file, name):
    trainer = Trainer(jobs, cloud := start_fake(name), task_file)
    cli.configure(plan_timeout=120)
    run = f"trap 'mkdir -p ckpt; echo warned >ckpt/step; exit 0' TERM; {RUN}"
    old = trainer.launch(run=run, resources={"use_spot": True})

    cloud.preempt(old, notice=30)

    finish(trainer, trainer.next_run())
    assert "found [warned]" in jobs.log(), jobs.story()


def test_each_rank_gets_its_own_folder_from_one_common_save(jobs, pods, trainer):
    trainer.launch("--accept-unenforced-limits", num_nodes=2)
    head, worker = pods.nodes
    trainer.write(worker, "echo worker 1 >step")
    trainer.save(head, "echo head 1 >step")
    before = trainer.saved()

    trainer.write(head, "echo head 2 >step")
    time.sleep(6)  # The head has long been quiet, and the worker has not written its part.
    assert trainer.saved() == before
    pods.delete_node(worker)
    eventually(lambda: head not in pods.nodes, 90, jobs.story)
    trainer.next_run(2)

    assert [trainer.write(node, "cat step") for node in pods.nodes] == ["head 1\n", "worker 1\n"]
    let_go(pods.nodes[1])
    finish(trainer, pods.nodes[0])


@pytest.mark.sample(1)
@pytest.mark.parametrize("path", ["ckpt", "/state/ckpt"])
def test_each_trial_has_its_own(jobs, pods, task_file, path):
    run = f"""
    echo "trial $N found [$(cat {path}/step 2>/dev/null)] in $(readlink -f {path}/latest)"
    [ -e {path}/step ] && exec test "$(cat {path}/latest)" = $N
    mkdir -p {path}; echo $N >{path}/step; ln -s $(realpath {path})/step {path}/latest; exit 3
    """
    task = task_file(resources=pods.one_node, run=run, checkpoints=path)
    jobs.launch(task, "-n", "two", "--sweep", "N=1,2", "--max-parallel", 1, check=False)
    assert [row["exit_code"] for row in jobs.rows()] == [3, 3]

    jobs.cli.run("jobs", "rerun", "two", "-y")

    for n in (1, 2):
        assert f"trial {n} found []" in jobs.log(n) and f"trial {n} found [{n}]" in jobs.log(n)
    jobs.until_over()


def test_the_nodes_save_to_a_bucket_with_the_laptop_closed(
    cli, jobs, with_rclone, store, uplink, task_file
):
    trainer = Trainer(jobs, pods := with_rclone("runpod"), task_file)
    store.put("runs", {"mine": "stays"})
    to = {"path": "ckpt", "to": "s3://runs/saves"}
    old = trainer.launch(checkpoints=to, **store.variables)
    assert "also while this computer sleeps" in " ".join(trainer.plan.split())

    with uplink.asleep():
        for step in (1, 2, 3):
            trainer.write(old, f"echo {step} >step")
            eventually(lambda n=step: any(f".{n}.json" in key for key in store.files("runs")))
        eventually(lambda: len(store.files("runs")) == 5)  # Two records, their chunks, and mine.
        pods.delete_node(old)
    new = trainer.next_run()

    assert "found [3]" in jobs.log() and not trainer.stored()
    eventually(trainer.saved)
    cli.run("jobs", "download", 1)
    assert (cli.cwd / "ckpt/step").read_text() == "3\n"
    finish(trainer, new)
    assert store.files("runs") == {"mine": "stays"}


def test_the_restore_overlaps_setup(jobs, pods, trainer):
    setup = f"[ ! -e /tmp/hold ] || {{ touch /tmp/held; {WAIT}; }}"
    old = trainer.launch(setup=setup)
    trainer.save(old, "echo 1 >step")
    make = pods.new_machine

    def holding(*arguments, **keys):
        machine = make(*arguments, **keys)
        machine.files = {**machine.files, "/tmp/hold": ""}
        return machine

    pods.new_machine = holding
    pods.delete_node(old)

    def has_draft():
        found = "cat /root/.sky_ext/checkpoints/*/restore/files/step /tmp/held"
        return any(node.machine.run(found, check=False) == "1\n" for node in billing(pods))

    eventually(has_draft, 60, jobs.story)
    assert jobs.log().count("began") == 1
    finish(trainer, pods.nodes[0])
