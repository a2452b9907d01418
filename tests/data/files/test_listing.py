"""Which local files a sync covers."""

import os

import pytest

from sky_ext.errors import TaskError
from sky_ext.remote import listing
from tests.data.files.folders import git, sent, write
from tests.support import tiers


@pytest.fixture
def repository(tmp_path):
    git(tmp_path, "init", "-q", "project")
    return tmp_path / "project"


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({".gitignore": "*.log\nbuild/\n"}, ["a.py", "sub/b.py"]),
        (
            {".gitignore": "*.log\nbuild\n", "sub/.gitignore": "!*.log\n/b.py"},
            ["a.py", "sub/c.log"],
        ),
        ({".gitignore": "*.py", ".skyignore": "*.log\n/build"}, ["a.py", "sub/b.py"]),
        ({".skyignore": "\ufeff*.log \r\n# note\r\nbuild/\r\n"}, ["a.py", "sub/b.py"]),
        ({".git/info/exclude": "*.log\nbuild"}, ["a.py", "sub/b.py"]),
    ],
)
def test_ignore_files_are_read_as_git_reads_them(tmp_path, rules, kept):
    write(
        tmp_path, dict.fromkeys(["a.py", "a.log", "build/x", "sub/b.py", "sub/c.log"], "") | rules
    )

    found = listing.read(tmp_path).files

    files = [name for name, signature in found.items() if signature[0] == "f" and name not in rules]
    assert files == kept


def test_an_ignore_file_in_utf16_is_named(tmp_path):
    (tmp_path / ".skyignore").write_text("secret.txt\n", encoding="utf-16")

    with pytest.raises(TaskError, match=r"\.skyignore(.|\n)*UTF-8"):
        listing.read(tmp_path)


def test_our_own_keys_are_never_synced(tmp_path, monkeypatch):
    write(tmp_path, {"state/clusters/key": "", "code.py": ""})
    monkeypatch.setenv("SKY_EXT_HOME", str(tmp_path / "state"))

    assert list(listing.read(tmp_path).files) == [".", "code.py"]


@pytest.mark.parametrize("seed", range(25))
def test_what_is_sent_is_what_git_lists(repository, seed):
    draw = tiers.dice(seed)
    folders = ["", "src/", "src/build/", "build/", "data/", "data/raw/", "é x/", ":odd[1]/"]
    names = ["a.py", "b.log", ".env", "build", "keep.log", "*", "-rf", os.fsdecode(b"\xe9.pt")]
    patterns = [
        *(b"*.log", b"!keep.log", b"build", b"build/", b"/data", b"data/*", b"!data/raw", b".env"),
        *(
            b"**/raw/*.py",
            b"build\\",
            b"# caf\xe9",
            b"*.pt ",
            b"[ab].*",
            b"!*.py",
            b"\\*",
            b"src/**",
        ),
    ]
    for folder in folders:
        (repository / folder).mkdir(exist_ok=True)
    for folder in folders:
        for path in (repository / folder / name for name in draw.sample(names, 4)):
            if not path.exists():
                path.symlink_to("a.py") if draw.random() < 0.15 else path.write_text("x")
    for file in [*(f"{each}.gitignore" for each in draw.sample(folders, 3)), ".git/info/exclude"]:
        (repository / file).write_bytes(b"\n".join(draw.sample(patterns, 3)))
    everything = git(repository, "ls-files", "-zo").split(b"\0")[:-1]
    git(repository, "--literal-pathspecs", "add", "-f", "--", *draw.sample(everything, 6))
    write(repository, {"src/main.c": ""})
    git(repository, "add", "-f", "src/main.c")

    for source in (repository, repository / "src"):
        listed = git(source, "ls-files", "-zco", "--exclude-standard")
        assert sent(source) == set(os.fsdecode(listed).split("\0")[:-1])


@pytest.mark.parametrize("has_git", [True, False])
def test_the_roots_rules_keep_secrets_out_of_a_subfolder(repository, monkeypatch, has_git):
    write(repository, dict.fromkeys(["train/.env", "train/.venv/x", "train/a.py", "train/out"], ""))
    (repository / ".gitignore").write_bytes(b"# caf\xe9\nbuild\\\n.env\n.venv/\n/train/out\n")
    if not has_git:
        monkeypatch.setenv("PATH", "/nowhere")

    assert sent(repository / "train") == {"a.py"}


@pytest.mark.parametrize("rule", ["data/", "data/*\n!data/.gitkeep"])
def test_a_folder_that_is_ignored_as_a_whole_is_sent_when_it_is_named(repository, rule):
    write(repository, {".gitignore": rule, "data/.gitkeep": "", "data/set/a.csv": ""})

    assert sent(repository / "data") == {".gitkeep", "set/a.csv"}


def test_submodules_and_clones_follow_their_own_rules_and_history_goes_along(repository, tmp_path):
    write(tmp_path, {"library/lib.py": "", "library/kept.o": "", "library/.gitignore": "*.o"})
    for step in (["init", "-q"], ["add", "-f", "."], ["commit", "-qm", "first"]):
        git(tmp_path / "library", *step)
    git(repository, "submodule", "add", "-q", "../library", "module")
    git(repository, "clone", "-q", "../library", "clone")
    write(repository, {"module/built.o": "", "clone/built.o": "", ".gitignore": "HEAD\n*.log"})
    write(repository, {"logs/old.log": ""})

    inside = {f"{top}/{name}" for top in ("module", "clone") for name in sent(tmp_path / "library")}
    assert sent(repository) == {".gitignore", ".gitmodules", *inside}
    assert "module/kept.o" in inside
    assert {".git/HEAD", "module/.git", "logs"} <= listing.read(repository).files.keys()


def test_a_skyignore_below_adds_to_gits_rules_and_one_on_top_replaces_them(repository):
    write(repository, {".gitignore": "*.pt", "sub/.skyignore": "big"})
    write(repository, dict.fromkeys(["big", "sub/big", "sub/model.pt"], ""))
    assert sent(repository) == {".gitignore", "big", "sub/.skyignore"}

    write(repository, {".skyignore": ".*"})
    assert list(listing.read(repository).files) == [".", "big", "sub", "sub/model.pt"]


@pytest.mark.parametrize(("name", "message"), [("d", "levels deep"), ("d" * 200, "Shorten")])
def test_a_very_deep_folder_gets_a_plain_message(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    for _ in range(510 if name == "d" else 25):
        os.mkdir(name)
        os.chdir(name)

    with pytest.raises(TaskError, match=message) as raised:
        listing.read(tmp_path)

    assert len(str(raised.value)) < 400
