"""Planted faults that show each check of the checkpoints failing."""

import json
import shutil

import pytest

from tests.promises.matrix import rows
from tests.promises.matrix.checkpoints import checks, mishaps

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# The faults are planted in the store, between the job's failure and its rerun.
ROW = rows.Row("managed", "saves", "local", "failure")


def records(store):
    return sorted(store.glob("*.json"))


def lose_the_last_save(scene, store):
    records(store)[-1].unlink()


def leave_a_file_out(scene, store):
    save = json.loads(records(store)[-1].read_text())
    del save["parts"][0]["step-2/optimizer"]
    records(store)[-1].write_text(json.dumps(save))


def restore_another_jobs_save(scene, store):
    scene.witness.checkpoints[2].job = "jobB"


def keep_a_copy(scene, store):
    shutil.copytree(store, store.with_name("copy"))


PLANTED = [
    (lose_the_last_save, "fresh", "found step 1, although 2 was safe"),
    (leave_a_file_out, "had", "a folder that no job had"),
    (restore_another_jobs_save, "apart", "step 2 of jobB"),
    (keep_a_copy, "cleared", "this computer's checkpoints/copy"),
]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("plant", "promise", "words"), PLANTED, ids=[plant.__name__ for plant, *_ in PLANTED]
)
def test_a_planted_fault_is_found(stage_row, monkeypatch, plant, promise, words):
    scene, kind, mishap = stage_row(ROW)
    rerun = mishaps.rerun

    def spoiled(scene, kind, job):
        scene.wait(lambda: not scene.cli.controller(), "the last save")
        (store,) = scene.cli.state.glob("checkpoints/1-*")
        plant(scene, store)
        rerun(scene, kind, job)

    monkeypatch.setattr(mishaps, "rerun", spoiled)

    broken = checks.play(scene, kind, mishap)

    assert {name for name, _ in broken} == {promise}, broken
    assert any(words in seen for _, seen in broken), broken
