"""The copy of `.git` has no credentials, and git works in it."""

import shutil

import pytest

from sky_ext import Task, events
from sky_ext.controller import snapshot
from sky_ext.remote import git_files
from tests.data.files.folders import git, repository, write

MARK = "zq8secret4711"
URL = f"https://user:{MARK}@example.invalid/a.git"
SETTINGS = {
    "remote.origin.url": URL,
    "remote.origin.pushurl": f"https://{MARK}@example.invalid/a.git",
    "remote.origin.proxy": f"user:{MARK}@example.invalid",
    "branch.main.remote": f"https://example.invalid/a.git?private_token={MARK}",
    "http.https://example.invalid/.extraheader": f"AUTHORIZATION: basic {MARK}",
    f"url.{URL}.insteadOf": "https://example.invalid/",
    "credential.helper": f'!f() {{ echo "password={MARK}"; }}; f\n[user]\nname={MARK}',
    "core.sshCommand": f"sshpass -p {MARK} ssh",
    "github.token": MARK,
    "include.path": "more.config",
}


def spoil(folder):
    for key, value in SETTINGS.items():
        git(folder, "config", key, value)
    own = folder / git(folder, "rev-parse", "--git-dir").decode().strip()
    write(own, dict.fromkeys(["FETCH_HEAD", "logs/extra", "hooks/post", "lfs/logs/1"], URL))
    write(own, {"more.config": f"[http]\nextraheader = {MARK}"})


def leaks(folder):
    return [
        path for path in folder.rglob("*") if path.is_file() and MARK.encode() in path.read_bytes()
    ]


@pytest.fixture
def project(tmp_path):
    """With a submodule, a clone and a linked worktree inside it, and one beside it."""
    top = repository(tmp_path / "project")
    repository(tmp_path / "library")
    git(top, "submodule", "add", "-q", "../library", "module")
    git(top, "commit", "-qm", "second")
    git(top, "clone", "-q", "../library", "clone")
    git(top, "worktree", "add", "-q", "inner")
    git(top, "worktree", "add", "-q", "../linked")
    git(tmp_path / "linked", "submodule", "update", "-q", "--init")
    git(tmp_path / "linked", "commit", "-q", "--allow-empty", "-m", "third")
    for folder in (top, top / "module", top / "clone", tmp_path / "linked/module"):
        spoil(folder)
    return top


@pytest.mark.parametrize(
    ("source", "inside"),
    [(".", [".", "module", "clone", "inner"]), ("../linked", [".", "module"]), ("module", ["."])],
)
def test_git_works_on_the_node_and_knows_no_credential(node, project, tmp_path, source, inside):
    def answers(root):
        questions = (["log", "--oneline"], ["status", "-sb", "-uno"])
        return [git(root / each, *question) for each in inside for question in questions]

    source = (project / source).resolve()
    expected = answers(source)
    copy = snapshot.take(Task(workdir=source), "handle", events.ignore).workdir
    node.sync(source)
    assert (node.sync(source), node.moved) == (False, 0)
    node.sync(copy, "~/from-snapshot")
    for folder in (project, tmp_path / "linked"):
        shutil.rmtree(folder)

    for there in (node.workdir, node.home / "from-snapshot"):
        assert answers(there) == expected
        assert git(there, "remote", "get-url", "origin") == b"https://example.invalid/a.git\n"
    assert leaks(node.home) + leaks(tmp_path / "home") == []


def test_what_an_earlier_release_sent_is_replaced(node, here, monkeypatch):
    spoil(repository(here))
    with monkeypatch.context() as patch:
        patch.setattr(git_files.GitFolder, "sends", lambda *_: True)
        patch.setattr(git_files.GitFolder, "config", lambda _, path: path)
        node.sync(here)
    assert node.workdir / ".git/config" in leaks(node.workdir)
    git(node.workdir, "config", "user.name", "a job")

    node.sync(here)

    assert leaks(node.workdir) == []


def test_files_with_credentials_beside_git_are_left_out_or_cleaned(node, here):
    repository(here)
    git(here, "config", "include.path", "../my.config")
    git(here, "config", "credential.helper", "store --file=.store")
    write(
        here, {".store": URL, ".git-credentials": URL, "my.config": f"[http]\nextraheader={MARK}"}
    )
    write(here, {".gitmodules": f'[submodule "a"]\n\tpath = a\n\turl = {URL}\n'})

    node.sync(here)

    assert leaks(node.workdir) == []
    assert "example.invalid/a.git" in (node.workdir / ".gitmodules").read_text()


def test_a_pointer_that_came_from_a_node_fetches_no_other_repository(node, here, tmp_path):
    write(here, {"out/.git": f"gitdir: {repository(tmp_path / 'private')}/.git\n"})

    node.sync(here)

    assert (node.workdir / "out/.git").is_file()


@pytest.mark.parametrize(
    ("url", "plain"),
    [
        ("git@host:a/b.git", "git@host:a/b.git"),
        ("ssh://git:pw@host:22/a", "ssh://git@host:22/a"),
        ("https://me@mail.com:p/w@host/a", "https://host/a"),
        ("https://me:p@w@host:8443/a", "https://host:8443/a"),
        ("https://host:8443/@scope/a", "https://host:8443/@scope/a"),
    ],
)
def test_a_url_keeps_its_place(url, plain):
    assert git_files.without_logins(url) == plain
