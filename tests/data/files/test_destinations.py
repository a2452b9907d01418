"""Several jobs bring results to one folder of this computer."""

import contextlib
import os
import shutil

import pytest

from sky_ext.agent.sync import blocks
from sky_ext.errors import NodeError
from sky_ext.remote import destinations
from sky_ext.remote.download_index import Owner
from tests.data.files.folders import link, tree, write


@pytest.fixture
def bring(node, here):
    """Brings a job's results, given as the files of each declared path."""

    def bring(number, results, succeeded=True, label=None, folder=here):
        shutil.rmtree(node.workdir / "staged", ignore_errors=True)
        trees = {path: f"staged/{at}" for at, path in enumerate(results)}
        for path, files in results.items():
            write(node.workdir / trees[path], files)
        node.events.clear()
        owner = Owner(f"key{number}", label or f"job-{number}", succeeded, number)
        return destinations.bring(node.agent, trees, folder, owner, node.events.append)

    return bring


def test_the_earlier_job_moves_aside_whole(bring, node, here):
    bring(1, {"model": {"model/a": "1", "model/b": "1"}, "log": {"log": "1"}})

    bring(2, {"model": {"model/a": "2"}})

    assert tree(here) == {"model/a": "2"} | {
        f"job-1/{n}": "1" for n in ("model/a", "model/b", "log")
    }
    assert f"job-1 have moved to {here}/job-1" in node.said


def test_matches_of_one_pattern_do_not_mix_although_their_names_differ(bring, here):
    bring(1, {"*.pt": {"step-1.pt": "1"}})
    bring(2, {"*.csv": {"a.csv": "2"}})

    bring(3, {"*.pt": {"step-3.pt": "3"}})

    assert tree(here) == {"job-1/step-1.pt": "1", "a.csv": "2", "step-3.pt": "3"}


@pytest.mark.parametrize(
    ("arrivals", "winner"),
    [
        ([(1, True), (2, False)], 1),
        ([(2, True), (1, True)], 2),
        ([(2, False), (1, True)], 1),
        ([(1, False), (2, False)], 2),
    ],
)
def test_the_usual_place_goes_to_success_and_then_to_the_newer(bring, here, arrivals, winner):
    for number, succeeded in arrivals:
        bring(number, {"model": {"model": str(number)}}, succeeded)

    assert tree(here) == {"model": str(winner), f"job-{3 - winner}/model": str(3 - winner)}


def test_jobs_with_one_label_get_a_folder_each(bring, here):
    for number in (1, 2, 3):
        bring(number, {"model": {"model": str(number)}}, label="same")

    assert tree(here) == {"same/model": "1", "same-2/model": "2", "model": "3"}


def test_a_file_and_a_folder_can_take_each_others_place(bring, here):
    bring(1, {"out": {"out": "1"}})
    bring(2, {"out": {"out/deep/a": "2"}})
    bring(3, {"out": {"out": "3"}})

    assert tree(here) == {"job-1/out": "1", "job-2/out/deep/a": "2", "out": "3"}


def test_the_users_files_stay_and_the_result_stays_whole(bring, node, here, tmp_path):
    write(here, {"out/notes": "mine", "same": "x"})
    bring(1, {"out": {"out/a": "1", "out/b": "1"}, "same": {"same": "x"}})
    write(here, {"out/a": "edited"})
    link(here / "linked", tmp_path)

    found = bring(2, {"out": {"out/a": "2", "out/c": "2"}, "linked": {"linked/a": "2"}})

    assert found == dict.fromkeys(["out", "linked"], here / "job-2")
    assert tree(here) == {
        "out/notes": "mine",
        "same": "x",
        "out/a": "edited",
        "out/b": "1",
        "job-2/out/a": "2",
        "job-2/out/c": "2",
        "job-2/linked/a": "2",
        "linked": f"-> {tmp_path}",
    }
    assert f"Kept your own {here}/out/a" in node.said


def test_without_the_record_nothing_is_replaced(bring, here, tmp_path):
    bring(1, {"model": {"model/a": "1"}})
    shutil.rmtree(tmp_path / "home")

    bring(2, {"model": {"model/a": "2", "model/b": "2"}})

    assert tree(here) == {"model/a": "1", "job-2/model/a": "2", "job-2/model/b": "2"}


def test_a_download_is_moved_aside_unless_it_is_this_very_result(bring, node, here):
    write(node.workdir, {"out/a": "1", "log": "2"})
    node.download("out", here)
    node.download("log", here)

    bring(1, {"out": {"out/b": "2"}})
    bring(2, {"log": {"log": "2"}})

    assert tree(here) == {"earlier/out/a": "1", "out/b": "2", "log": "2"}


@pytest.mark.parametrize("moves", range(7))
def test_a_kill_at_any_move_is_mended_by_the_next_try(bring, here, monkeypatch, moves):
    bring(1, {"m": {"m/a": "1", "m/b": "1"}})
    move, left = blocks.move, iter(range(moves))

    def mortal(source, target):
        if next(left, None) is None:
            raise RuntimeError("killed")
        move(source, target)

    with monkeypatch.context() as patch, contextlib.suppress(RuntimeError):
        patch.setattr(blocks, "move", mortal)
        bring(2, {"m": {"m/a": "2", "m/c": "2"}})
    bring(2, {"m": {"m/a": "2", "m/c": "2"}})

    assert tree(here) == {"job-1/m/a": "1", "job-1/m/b": "1", "m/a": "2", "m/c": "2"}


@pytest.mark.parametrize("declared", ["model", "*.pt"])
def test_a_node_cannot_bring_names_that_were_not_declared(bring, here, declared):
    with pytest.raises(NodeError, match="does not describe"):
        bring(1, {declared: {".bashrc": "x"}})

    assert os.listdir(here) == []
