"""The node's copy of a bucket, with real rclone against the S3 server."""

import os

import pytest

from sky_ext.agent import node, rclone_version
from sky_ext.agent.mirror import Mirror
from sky_ext.agent.rclone import Failure, Remote, last_reason
from sky_ext.cluster.buckets import stores
from sky_ext.task.model import Bucket


def quiet(done):
    pass


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "copy").mkdir()
    return path


@pytest.fixture
def mirror(store, rclone, folder, tmp_path, monkeypatch):
    """Each call reads the manifest anew, as each run of the agent does."""
    monkeypatch.setattr(node, "MEMORY", str(tmp_path))
    monkeypatch.setattr(rclone_version, "chosen", lambda: (str(rclone), (1, 73)))
    monkeypatch.setenv("HOME", str(tmp_path))
    store.put("runs", {})

    def make(location="runs"):
        remote, variables = Remote("key", location), store.variables
        access = stores.access(
            Bucket("/out", "s3", "runs"), variables["envs"] | variables["secrets"]
        )
        remote.configure(access.options)
        return Mirror(str(folder), remote, str(tmp_path / "manifest.json"))

    return make


def push(mirror):
    mirror.push(mirror.changed(), False, quiet)


def test_a_second_pull_fetches_only_what_is_new_and_keeps_unsaved_work(store, mirror, folder):
    store.put("runs", {"same": "same", "theirs": "old", "both": "old"})
    mirror().pull(False, quiet)
    (folder / "saved").write_text("saved")
    push(mirror())
    (folder / "both").write_text("mine")
    (folder / "fresh").write_text("mine")
    store.put("runs", {"theirs": "newer", "both": "newer", "fresh": "newer"})
    store.downloads.clear()

    mirror().pull(False, quiet)

    held = {path.name: path.read_text() for path in folder.iterdir()}
    assert held == {
        "same": "same",
        "saved": "saved",
        "theirs": "newer",
        "both": "mine",
        "fresh": "mine",
    }
    assert sorted(mirror().changed()) == ["both", "fresh"]
    assert not {"runs/same", "runs/saved"} & set(store.downloads)


def test_a_download_that_fails_midway_leaves_nothing_to_upload(store, mirror, folder):
    store.put("runs", {"good": "good", "bad": "bad"})
    store.refuse = lambda request: request.path == "/runs/bad"

    with pytest.raises(Failure):
        mirror().pull(False, quiet)
    assert mirror().changed() == {}

    store.refuse_writes()
    mirror().pull(False, quiet)
    assert sorted(os.listdir(folder)) == ["bad", "good"]
    assert store.downloads.count("runs/good") == 1


def test_one_refused_file_does_not_hold_back_the_others(store, mirror, folder):
    for name in ("good", "bad"):
        (folder / name).write_text(name)
    store.refuse = lambda request: request.path == "/runs/bad"

    with pytest.raises(Failure, match=r"AccessDenied|Forbidden|403"):
        push(mirror())

    assert (store.files("runs"), list(mirror().changed())) == ({"good": "good"}, ["bad"])


def test_every_name_is_saved_as_it_is_and_a_link_as_its_file(store, mirror, folder):
    names = [
        "#hash",
        " space ",
        "a*[b]{c}",
        "-flag",
        "é 日本",
        "wide\uff0fslash",
        "a\ttab",
        "d/e",
    ]
    (folder / "d").mkdir()
    for name in names:
        (folder / name).write_text(name)
    (folder / "latest").symlink_to("d/e")
    (folder / "dangling").symlink_to("nowhere")
    (folder / "loop").symlink_to(".")
    os.mkfifo(folder / "pipe")

    push(mirror())

    assert sorted(store.files("runs").values()) == sorted([*names, "d/e"])
    assert all(store.files("runs")[name] == name for name in names if name.isascii())
    assert mirror().changed() == {}


def test_one_object_is_fetched_again_only_when_it_has_changed(store, mirror, folder):
    for text in ("first", None, "the second"):
        store.put("runs", {"deep/model": text} if text else {})
        one = mirror("runs/deep/model")
        one.pull_object("renamed", one.remote.object_version(), quiet)

    assert [path.read_text() for path in folder.iterdir()] == ["the second"]
    assert store.downloads == ["runs/deep/model"] * 2


def test_a_signature_in_an_error_is_hidden():
    line = b'{"level": "error", "msg": "Get \\"https://a.example/c?sv=1&sig=abc%2B\\": refused"}'
    assert last_reason(line) == 'Get "https://a.example/c?sv=1&sig=***": refused'
