"""Downloads and results, through the agent and without one."""

import io
import os
import random
import shutil
import tarfile
from pathlib import Path

import pytest

from sky_ext import events
from sky_ext.errors import NodeError, SkyExtError
from sky_ext.remote import downloads
from tests.data.files.folders import link, tree, write

MB = 1 << 20


@pytest.fixture(params=["agent", "tar"])
def either(request, node):
    if request.param == "tar":
        (node.home / ".sky_ext/memory/python").unlink()
        way = ("head", node.login, Path())
        node.download = lambda *what: downloads.download_with_tar(*way, *what, node.events.append)
    return node


def test_a_second_run_gives_the_same_tree(either, here):
    write(either.workdir, {"out/a b": "a", "out/sub/$(b)": "b"})
    link(either.workdir / "out/latest", "sub")
    os.link(either.workdir / "out/a b", either.workdir / "out/twin")
    (here / "existing").mkdir()

    for _ in range(2):
        assert either.download("out", here / "new") == here / "new"
        assert either.download("~/sky_workdir/out/", here / "existing") == here / "existing/out"
        assert tree(here / "new") == tree(here / "existing/out") == tree(either.workdir / "out")
    assert either.download("out/a b", here / "renamed").read_text() == "a"
    assert either.download("out/a b", f"{here}/made/") == here / "made/a b"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("runs/*/best.pt", ["a/best.pt", "b/best.pt"]),
        ("runs/**/*.pt", ["a/best.pt", "a/old/1.pt", "b/best.pt", "x[1].pt"]),
        ("~/sky_workdir/runs/[a]", ["a/best.pt", "a/log", "a/old/1.pt"]),
        ("runs/x[1].pt", ["x[1].pt"]),
    ],
)
def test_a_pattern_keeps_the_paths_after_its_first_wildcard(either, here, pattern, expected):
    names = ["a/best.pt", "a/log", "a/old/1.pt", "b/best.pt", "x[1].pt", ".hidden/best.pt"]
    write(either.workdir / "runs", dict.fromkeys(names, "x"))

    either.download(pattern, here)

    assert sorted(tree(here)) == expected


def test_matching_nothing_fails_a_download(either, here):
    with pytest.raises(NodeError, match=r"nothing matches \*\.pt"):
        either.download("*.pt", here / "new")

    assert os.listdir(here) == []


def test_only_what_is_new_travels(node, here, tmp_path):
    write(node.workdir, {"out/same": "x" * 100, "out/changed": "1", "out/damaged": "123"})
    node.download("out", here)
    write(node.workdir, {"out/changed": "2"})
    write(here, {"out/damaged": "abc"})

    node.download("out", here)
    assert node.moved == 4
    shutil.rmtree(tmp_path / "home")
    node.download("out", here)
    assert node.moved == 0
    assert tree(here) == tree(node.workdir)


def test_a_download_resumes_after_a_cut_and_in_several_lanes(node, here):
    (node.workdir / "big").write_bytes(data := random.randbytes(40 * MB + 5))

    def cut(event):
        if isinstance(event, events.Transfer) and event.done > 4 * MB:
            raise ConnectionAbortedError

    with pytest.raises(SkyExtError):
        downloads.download(node.connect(), "big", here, cut)
    assert not (here / "big").exists()
    lanes = []
    node.agent.connect_again = lambda: lanes.append(node.connect()) or lanes[-1]
    node.download("big", here)

    assert node.moved <= 36 * MB + 5
    assert len(lanes) == 1
    assert (here / "big").read_bytes() == data
    assert os.listdir(here) == ["big"]


@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_a_file_that_a_job_writes_meanwhile_is_never_a_mix_of_versions(node, here, mode):
    (node.workdir / "big").write_bytes(b"1" * 4 * MB)

    def job(event):
        if event.done > MB and not node.events:
            node.events.append(event)
            with (node.workdir / "big").open(mode) as file:
                file.write(b"2" * 4 * MB)

    downloads.download(node.agent, "big", here, job)

    assert (here / "big").read_bytes() == (b"2" if mode == "wb" else b"1") * 4 * MB


def test_a_link_of_the_users_that_leads_outside_is_not_followed(either, here, tmp_path):
    write(either.workdir, {"out/sub/a": "a"})
    (tmp_path / "outside").mkdir()
    (here / "out").mkdir()
    link(here / "out/sub", tmp_path / "outside")

    with pytest.raises(NodeError, match="outside"):
        either.download("out", here)

    assert os.listdir(tmp_path / "outside") == []


BAD_LISTS = [
    [("../escaped", None)],
    [("a/../../escaped", None)],
    [("{outside}/escaped", None)],
    [("link", "{outside}"), ("link/escaped", None)],
    [("link", ".."), ("link/escaped", None)],
    [(".", "{outside}"), ("escaped", None)],
]


def lie(node, files, is_pattern=False):
    answer = {"root": str(node.workdir), "is_pattern": is_pattern, "files": files}
    call = node.agent.call
    node.agent.call = lambda op, **rest: answer if op == "find" else call(op, **rest)


@pytest.mark.parametrize("members", BAD_LISTS)
def test_a_nodes_list_writes_nothing_outside_the_folder(node, here, members):
    files = {".": ["d:40755", None]}
    for name, target in members:
        entry = ["l:1:1:1:777", target.format(outside=here)] if target else ["f:0:1:1:644", None]
        files[name.format(outside=here)] = entry
    lie(node, files)

    with pytest.raises(NodeError, match="outside"):
        node.download("out", here / "local")

    assert set(os.listdir(here)) <= {"local"}


def test_a_node_cannot_add_files_that_the_pattern_does_not_match(node, here):
    write(node.workdir, {".bashrc": "x"})
    lie(node, {".": ["d:40755", None], ".bashrc": ["f:1:1:1:644", None]}, is_pattern=True)

    with pytest.raises(NodeError, match="does not describe"):
        node.download("*.pt", here)

    assert os.listdir(here) == []


@pytest.mark.parametrize("members", BAD_LISTS)
def test_a_nodes_tar_writes_nothing_outside_the_folder(node, here, monkeypatch, members):
    with tarfile.open(node.home / "made.tar", mode="w") as tar:
        for name, target in members:
            info = tarfile.TarInfo(name.format(outside=here))
            if target:
                info.type, info.linkname = tarfile.SYMTYPE, target.format(outside=here)
            tar.addfile(info, io.BytesIO())
    write(node.home, {"bin/tar": "#!/bin/sh\ncat ~/made.tar"})
    (node.home / "bin/tar").chmod(0o755)
    monkeypatch.setenv("PATH", f"{node.home}/bin:{os.environ['PATH']}")

    try:
        downloads.download_with_tar("head", node.login, Path(), ".", here / "local", events.ignore)
    except NodeError as error:
        assert "outside" in error.message
    else:
        assert tree(here / "local") == {"link/escaped": ""}  # a real folder took the link's place

    assert os.listdir(here) == ["local"]
