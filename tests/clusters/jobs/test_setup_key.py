"""A setup runs again when a file that it reads has changed, and only then."""

import pytest

from sky_ext.cluster.prepare import setup_key
from sky_ext.task.task import Task

FILES = {
    "pyproject.toml": "",
    "uv.lock": "",
    "environment.yml": "",
    "requirements.txt": "-r more/base.txt",
    "more/base.txt": "-c pins.txt",
    "more/pins.txt": "",
    "scripts/install.sh": "uv sync",
    "api/pyproject.toml": "",
    "train.py": "",
    "../mounted/extra.txt": "",
}


@pytest.mark.parametrize(
    ("setup", "edited", "reruns"),
    [
        ("uv sync", "pyproject.toml", True),
        ("~/.local/bin/uv sync --frozen", "uv.lock", True),
        ("conda env update", "environment.yml", True),
        ("pip install -e .", "pyproject.toml", True),
        ("pip install -r requirements.txt", "more/pins.txt", True),
        ("pip3 install -r $HOME/sky_workdir/more/base.txt", "more/base.txt", True),
        ("bash scripts/install.sh", "uv.lock", True),
        ("cd api && uv sync", "api/pyproject.toml", True),
        ("pip install -r /data/extra.txt", "../mounted/extra.txt", True),
        ("pip install '.[gpu]'", "train.py", True),
        ("pip install -e .", "train.py", False),
        ("uv sync", "train.py", False),
        ("apt-get install -y git", "pyproject.toml", False),
    ],
)
def test_the_key_follows_what_the_setup_reads(tmp_path, setup, edited, reruns):
    workdir = tmp_path / "project"
    for name, text in FILES.items():
        (workdir / name).parent.mkdir(parents=True, exist_ok=True)
        (workdir / name).write_text(text)
    task = Task(setup=setup, workdir=workdir, file_mounts={"/data": tmp_path / "mounted"})
    before = setup_key(task, "")

    (workdir / edited).write_text(f"{FILES[edited]}\n# edited")

    assert (setup_key(task, "") != before) == reruns


def test_a_new_commit_of_a_git_workdir_changes_the_key():
    assert setup_key(Task(setup="uv sync"), "a1") != setup_key(Task(setup="uv sync"), "b2")
