"""A sync from another folder than last time deletes nothing."""

import json
import os

import pytest

from sky_ext import events
from sky_ext.remote import transfer
from tests.data.files.folders import git, repository, tree, write


@pytest.mark.parametrize("destination", ["sky_workdir", "mounted"])
def test_each_folder_deletes_only_its_own_files(node, here, destination):
    def sync(folder):
        node.sync(here / folder, f"~/{destination}")
        return tree(node.home / destination)

    write(here / "a", {"src/train.py": "a", "old.py": "a", "same": "a"})
    write(here / "b", {"src/data": "b", "gone": "b", "same": "b"})
    sync("a")

    both = {"src/train.py": "a", "old.py": "a", "src/data": "b", "gone": "b"}
    assert sync("b") == both | {"same": "b"}
    assert "none is deleted" in node.said and "place of same" in node.said
    assert (sync("b"), node.said) == (both | {"same": "b"}, "")

    for name in ("b/gone", "b/same", "a/old.py"):
        (here / name).unlink()
    assert sync("b").keys() == {"src/train.py", "old.py", "src/data", "same"}
    assert sync("a") == {"src/train.py": "a", "src/data": "b", "same": "a"}


def test_another_spelling_is_the_same_folder_and_a_moved_one_goes_on(node, here):
    write(here / "a", dict.fromkeys("123", ""))
    (here / "link").symlink_to("a")
    node.sync(here / "a")
    (here / "a/1").unlink()
    node.sync(here / "link")
    assert tree(node.workdir).keys() == {"2", "3"}

    node.sync((here / "a").rename(here / "moved"))
    (here / "moved/2").unlink()
    node.sync(here / "moved")
    assert tree(node.workdir).keys() == {"3"}


def test_a_folder_makes_way_for_another_folders_file_and_comes_back(node, here):
    write(here, {"a/data/set": "a", "b/data": "b"})
    node.sync(here / "a")

    node.sync(here / "b")
    assert tree(node.workdir) == {"data": "b", "data.from-node/set": "a"}
    assert ".from-node" in node.said

    node.sync(here / "a")
    assert tree(node.workdir) == {"data/set": "a", "data.from-node/set": "a"}


def test_two_repositories_do_not_mix(node, here):
    first, second = repository(here / "a"), repository(here / "b")
    git(second, "pack-refs", "--all")

    for folder in (first, second, first):
        node.sync(folder)
        assert git(node.workdir, "log", "--all") == git(folder, "log", "--all")


@pytest.mark.parametrize("is_recalled", [True, False])
def test_what_an_earlier_release_sent_is_kept_too(node, here, is_recalled):
    write(here, {"a/train.py": "", "b/data": ""})
    node.sync(here / "a")
    (manifest,) = node.home.glob(".sky_ext/synced/*")
    stored = json.loads(manifest.read_text())
    del stored["sources"]
    manifest.write_text(json.dumps(stored))

    upload = transfer.Upload.of(here / "b", "~/sky_workdir", here / "a" if is_recalled else None)
    transfer.sync([node.agent], upload, events.ignore)

    assert sorted(os.listdir(node.workdir)) == ["data", "train.py"]
