"""A job's own copy of the workdir, as a node makes, takes back and reuses it."""

import errno
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sky_ext.agent import node
from sky_ext.agent.buckets import attachments
from sky_ext.agent.jobs import isolation
from sky_ext.agent.wire import Refusal
from tests.fakes.waiting import eventually


class Copies:
    def __init__(self, home):
        self.home, self.original = home, home / "sky_workdir"

    def make(self, name):
        newest = max(each.lstat().st_ctime_ns for each in self.original.rglob("*"))
        eventually(lambda: isolation._clock(self.home) > newest)
        isolation.isolate(str(folder := self.home / ".sky_ext/workdirs" / name))
        return folder

    def release(self, folder):
        isolation.release(str(folder))


@pytest.fixture
def home(request, tmp_path):
    with tempfile.TemporaryDirectory(dir=getattr(request, "param", None) or tmp_path) as folder:
        yield Path(folder)


@pytest.fixture
def copies(home, monkeypatch):
    for folder in (".sky_ext/memory", "sky_workdir/conf", "sky_workdir/node_modules", "data"):
        (home / folder).mkdir(parents=True)
    work = home / "sky_workdir"
    for name in ("best.pt", "conf/a.json", "node_modules/b.js", "untouched"):
        (work / name).write_text("original")
    (home / "data/set").write_text("outside")
    (home / "back").symlink_to(work / "conf")
    links = {
        "relative": "conf/a.json",
        "absolute": work / "best.pt",
        "round": "../sky_workdir/conf",
        "roundabout": home / "back",
        "dangling": work / "later",
        "escaping": "../data",
    }
    for name, text in links.items():
        (work / name).symlink_to(text)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(node, "HOME", str(home))
    monkeypatch.setattr(isolation, "_HOOK", f"{home}/.sky_ext/editable")
    monkeypatch.setattr(node, "WORKDIR", str(work))
    monkeypatch.setattr(node, "PERSISTENT_DIR", f"{home}/.sky_ext")
    monkeypatch.setattr(node, "MEMORY", f"{home}/.sky_ext/memory")
    monkeypatch.setattr(isolation, "_REUSABLE", f"{home}/.sky_ext/spare_workdirs")
    monkeypatch.setattr(attachments, "WRITTEN_BACK", f"{home}/.sky_ext/buckets.json")
    return Copies(home)


def contents(folder):
    """The mode and content of all that can be reached in it."""
    paths = [
        os.path.join(parent, name)
        for parent, folders, files in os.walk(folder, followlinks=True)
        for name in (*folders, *files)
    ]
    return {
        os.path.relpath(path, folder): os.path.exists(path)
        and (os.stat(path).st_mode, os.path.isfile(path) and (folder / path).read_bytes())
        for path in paths
    }


@pytest.mark.parametrize(
    "write",
    [
        "printf tampered 1<>best.pt",
        "echo more >>node_modules/b.js",
        "cp -p best.pt t; printf tampered 1<>best.pt; touch -r t best.pt",
        "chmod 0 best.pt; chmod 500 conf .",
        "echo x >relative; echo x >absolute; echo x >round/b; echo x >roundabout/c",
        "echo x >dangling",
        "rm -r conf best.pt; mkdir -p best.pt/deep; ln -s $ORIGINAL/conf conf",
        "ln -sfn conf relative; printf tampered >t; touch -r best.pt t; mv t best.pt",
    ],
)
def test_a_write_reaches_neither_the_original_nor_another_job(copies, write):
    before = contents(copies.original)
    writer, beside = copies.make("writer"), copies.make("beside")

    subprocess.run(["sh", "-ec", write], cwd=writer, env={"ORIGINAL": copies.original}, check=True)
    assert contents(writer) != before
    copies.release(writer)
    later = copies.make("later")

    assert contents(copies.original) == contents(beside) == contents(later) == before


def test_only_what_differs_is_copied_again(copies):
    first = copies.make("first")
    before = (first / "untouched").stat()
    (first / "best.pt").write_text("trained")
    copies.release(first)

    assert (copies.make("second") / "untouched").stat().st_ctime_ns == before.st_ctime_ns


@pytest.mark.parametrize("home", [None, "/dev/shm"], indirect=True)
def test_a_write_through_a_memory_mapping_is_undone(copies):
    first = copies.make("first")
    with open(first / "best.pt", "r+b") as file, mmap.mmap(file.fileno(), 0) as weights:
        weights[0] += 1
    copies.release(first)

    assert contents(copies.make("second")) == contents(copies.original)


def test_a_sync_reaches_later_jobs_only(copies):
    earlier = copies.make("earlier")
    copies.release(copies.make("spare"))
    before = contents(earlier)

    (copies.original / "best.pt").write_text("replaced")
    (copies.original / "untouched").unlink()
    (copies.original / "conf/new").write_text("new")

    assert contents(copies.make("later")) == contents(copies.original)
    assert contents(copies.make("earlier")) == before


def test_results_that_were_linked_out_of_a_copy_stay_as_they_are(copies):
    first = copies.make("first")
    (first / "best.pt").write_text("trained")
    for name in ("best.pt", "untouched"):
        os.link(first / name, copies.home / name)
    copies.release(first)

    second = copies.make("second")
    for name in ("best.pt", "untouched"):
        (second / name).write_text("another's")

    kept = [(copies.home / name).read_text() for name in ("best.pt", "untouched")]
    assert kept == ["trained", "original"]


@pytest.mark.parametrize(
    "script",
    [
        "echo; read _; echo late >best.pt",
        "exec 3>>best.pt; cd /; echo; read _; echo late >&3",
    ],
)
def test_a_copy_with_a_leftover_process_is_not_reused(copies, script):
    first = copies.make("first")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], cwd=first, **pipes) as leftover:
        leftover.stdout.readline()
        copies.release(first)
        second = copies.make("second")
        leftover.communicate(b"\n")

    assert "late" in (first / "best.pt").read_text()
    assert contents(second) == contents(copies.original)
    copies.release(first)
    assert not first.exists()


def test_calls_may_be_repeated_and_may_overlap(copies):
    def trial(number):
        folder = copies.make(f"job-{number}")
        seen = (folder / "best.pt").read_text()
        (folder / "best.pt").write_text(str(number))
        kept = (copies.make(f"job-{number}") / "best.pt").read_text()
        list(releasers.map(copies.release, [folder] * 2))
        return seen, kept

    with ThreadPoolExecutor(4) as trials, ThreadPoolExecutor(4) as releasers:
        found = list(trials.map(trial, range(12)))

    assert found == [("original", str(number)) for number in range(12)]
    assert not list(copies.home.glob(".sky_ext/workdirs/job-*"))


def test_a_python_environment_is_shared(copies):
    (copies.original / ".venv").mkdir()
    (copies.original / ".venv/pyvenv.cfg").touch()

    copies.release(copies.make("first"))

    assert (copies.make("second") / ".venv/pyvenv.cfg").samefile(
        copies.original / ".venv/pyvenv.cfg"
    )


def test_a_disk_without_room_is_named_and_leaves_no_part_of_a_copy(copies, monkeypatch):
    def no_reflinks(*_):
        raise OSError(errno.EOPNOTSUPP, "no reflinks")

    (copies.original / "large").write_bytes(b"x" * (2 << 20))
    nearly_full = shutil.disk_usage("/")._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    monkeypatch.setattr("fcntl.ioctl", no_reflinks)

    with pytest.raises(Refusal, match=r"no room .* disk_size"):
        copies.make("first")

    assert not list(copies.home.glob(".sky_ext/workdirs/first*"))


def run_in(copy, script, **env):
    env = isolation.redirect_variables(
        str(copy), {"HOME": node.HOME, "PYTHON": sys.executable, **env}
    )
    command = ["sh", "-ec", isolation.redirect_text(str(copy), script)]
    return subprocess.check_output(command, cwd=copy, env=env, text=True)


def test_the_workdirs_own_path_leads_into_the_copy(copies):
    copy, before = copies.make("job"), contents(copies.original)
    script = f"""
        cat ../data/set; echo s3://bucket/root/sky_workdir ~/sky_workdir2
        touch ~/sky_workdir/a "$HOME"/sky_workdir/b "${{HOME}}/sky_workdir/c" '{copies.original}/d'
        cd ~/sky_workdir; touch e "$OUT"
    """

    said = run_in(copy, script, OUT=f"{copies.original}/f")

    assert said == f"outsides3://bucket/root/sky_workdir {copies.original}2\n"
    assert contents(copy).keys() - before.keys() == set("abcdef")
    assert contents(copies.original) == before


@pytest.mark.parametrize("installed", ["sky_workdir", ".sky_ext/workdirs/gone"])
def test_an_editable_install_imports_from_the_copy(copies, installed):
    (copies.original / "pyproject.toml").touch()
    (copies.original / "conf/model.py").touch()
    environment = copies.original / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "model.pth").write_text(f"{copies.home}/{installed}/conf\nimport __editable__m")
    (packages / "__editable__m.py").write_text(f"MAPPING = {{'m': '{copies.home}/{installed}/m'}}")
    (copies.home / "data/sitecustomize.py").write_text("print('the image has its own')")
    code = "import model, __editable__m as m; print(model.__file__); print(m.MAPPING['m'])"

    copy = copies.make("job")
    said = run_in(copy, f'.venv/bin/python -c "{code}"', PYTHONPATH=f"{copies.home}/data")

    assert said.splitlines() == ["the image has its own", f"{copy}/conf/model.py", f"{copy}/m"]
