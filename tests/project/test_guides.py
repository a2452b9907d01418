"""The README and the guides, followed as written, in a real shell."""

import re
import subprocess

import pytest

from tests.fakes import releases
from tests.support.manual import ROOT, blocks

pytestmark = pytest.mark.slow

# The reader's own project.
TRAIN = """
import pathlib, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
for folder in filter(None, map(flags.get, ("--out", "--checkpoints"))):
    pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
    pathlib.Path(folder, "flags").write_text(" ".join(flags.values()))
if "--batch" in flags:
    loss = float(flags["--lr"]) * int(flags["--batch"])
    pathlib.Path(flags["--out"], "metrics.json").write_text('{"loss": %s}' % loss)
"""
TEST = "import unittest\nclass T(unittest.TestCase):\n    def test(self): print('tested there')"


@pytest.fixture
def follow(cli, runpod):
    runpod.boot_delay = 0
    (cli.cwd / "examples").symlink_to(ROOT / "examples")
    (cli.cwd / "tests").mkdir()
    files = {"train.py": TRAIN, "requirements.txt": "", "tests/test_it.py": TEST}
    for name, text in files.items():
        (cli.cwd / name).write_text(text)

    def run(page):
        for text in blocks(ROOT / page, "yaml"):
            (cli.cwd / re.match(r"# (\S+)", text)[1]).write_text(text)
        steps = [text for text in blocks(ROOT / page, "sh") if not text.startswith("make ")]
        # The reader answers yes to every question.
        script = 'sky-ext() { command sky-ext "$@" <<<y; }\n' + "".join(f"(\n{s})\n" for s in steps)
        said = cli.folder / "said"
        place = {"cwd": cli.cwd, "env": cli.environment(), "stderr": subprocess.STDOUT}
        try:
            with said.open("w") as file:
                subprocess.run(["bash", "-ec", script], stdout=file, check=True, **place)
            assert cli.status() == {} and not runpod.holdings()
        finally:
            print(said.read_text())
            for verb in (["serve", "down"], ["jobs", "cancel"], ["down"]):
                cli.run(*verb, "--all", "-y", check=False)
        return said.read_text()

    return run


@pytest.fixture
def caddy(cli):
    with releases.served("caddy") as server:
        cli.configure(**server.settings)
        yield


def test_the_readme(cli, follow, caddy):
    said = follow("README.md")

    assert "Hello from rank 1 of 2" in said and "Hello from replica 1" in said
    assert (cli.cwd / "runs/steps.txt").read_text().endswith("step 3\n")


def test_fine_tuning(cli, follow):
    said = follow("docs/guides/finetune.md")

    assert "Checkpoints are kept on this computer" in said
    assert (cli.cwd / "runs/model/flags").read_text() == "ckpt model"


def test_sweeping(cli, follow):
    said = follow("docs/guides/sweep.md")

    assert said.splitlines()[-1].startswith("Best: job 5 (LR=1e-4 BATCH=32)")
    assert len({file.read_text() for file in cli.cwd.glob("runs/job-*/scores/flags")}) == 6


def test_serving(follow, caddy, vast):
    assert "Hello from replica 1" in follow("docs/guides/serve.md")


def test_the_dev_box(cli, follow):
    assert "NVIDIA L4" in follow("docs/guides/dev-box.md")
    assert (cli.cwd / "model/flags").exists()


def test_ci(follow):
    assert "tested there" in follow("docs/guides/ci.md")
