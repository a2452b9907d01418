"""Planted faults that show the check of other people's machines failing."""

import pytest

from tests.fakes.waiting import eventually
from tests.promises.matrix import play as playing
from tests.promises.matrix import rows

pytestmark = pytest.mark.timeout(900)

# The faults are planted in this row, once its job has ended.
ROW = rows.Row("exec", "relative", "ssh_plain", "none")


def leave_a_file(scene, host):
    host.as_user("touch /dev/shm/.sky-ext-lock")


def edit_the_users_profile(scene, host):
    host.as_user("echo 'export PATH=$PATH:/ours' >>.bashrc")


def delete_the_users_cache(scene, host):
    host.as_user("rm -r .cache/huggingface/hub")


def open_up_the_users_token(scene, host):
    host.as_user("chmod 644 .netrc")


def leave_a_server(scene, host):
    host.as_user("setsid python3 -m http.server 4000 >/dev/null 2>&1 &")
    eventually(lambda: "port 0.0.0.0:4000" in host.snapshot())


def use_the_other_users_gpu(scene, host):
    scene.witness.runs[0].gpus = frozenset({"0"})


def see_every_gpu(scene, host):
    scene.witness.runs[0].gpus = frozenset({"all"})


def share_a_gpu(scene, host):
    scene.witness.runs[0].beside.append(scene.witness.runs[0])


PLANTED = [
    (leave_a_file, "/dev/shm/.sky-ext-lock was not there"),
    (edit_the_users_profile, "/home/ada/.bashrc was -rw"),
    (delete_the_users_cache, "and is gone"),
    (open_up_the_users_token, "and is -rw-r--r--"),
    (leave_a_server, "and is python3 -m http.server"),
    (use_the_other_users_gpu, "the GPUs ['0']"),
    (see_every_gpu, "the GPUs ['all']"),
    (share_a_gpu, "the GPU of jobA"),
]


@pytest.mark.full
def test_a_claim_that_a_free_machine_bills_is_found(stage_row):
    scene, kind, mishap = stage_row(ROW)

    def spoiled(scene, kind):
        mishap(scene, kind)
        scene.run("ssh", "dev", "echo It bills.", check=True)

    assert playing.play(scene, kind, spoiled) == [("truth", "a command said 'It bills.'")]


@pytest.mark.sample(1)
@pytest.mark.parametrize(("plant", "words"), PLANTED, ids=[plant.__name__ for plant, _ in PLANTED])
def test_a_planted_fault_is_found_and_nothing_else(stage_row, monkeypatch, plant, words):
    scene, kind, mishap = stage_row(ROW)
    monkeypatch.setattr(playing, "TIME_TO_LEAVE", 1)

    def spoiled(scene, kind):
        mishap(scene, kind)
        plant(scene, scene.cloud.workers[0])

    broken = playing.play(scene, kind, spoiled)

    assert {promise for promise, _ in broken} == {"as_found"}, broken
    assert any(words in seen for _, seen in broken), broken
