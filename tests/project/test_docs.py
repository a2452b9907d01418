"""The manual's commands and code run, and its tables and links are true."""

import re
import shlex
import subprocess
import sys
from itertools import takewhile

import click
import pytest

import sky_ext
from sky_ext.cli.main import VERBS
from sky_ext.cli.main import cli as root
from sky_ext.config import Config
from sky_ext.provision import registry
from sky_ext.provision.offers import Feature
from tests.support.manual import ROOT, blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def commands(text):
    lines = re.findall(r"(?m)^[#$ ]*sky-ext (.*)$", text.replace("\\\n", " "))
    return [
        list(takewhile(lambda word: word not in ("|", ">"), shlex.split(line, True)))
        for line in lines
    ]


def parse(words, command=root):
    """Raises if the command would not take these arguments."""
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command, words = command.get_command(click.Context(command), words[0]), words[1:]
    command.make_context("sky-ext", list(words))


def python(cli, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=cli.environment(),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert cli.status() == {}
    return done.stdout


def test_the_quickstart_works_as_written(cli, runpod):
    runpod.boot_delay = 0
    (cli.cwd / "examples").symlink_to(ROOT / "examples")

    for words in commands("".join(blocks(ROOT / "docs/quickstart.md", "sh"))):
        cli.run(*words, input="y\n")

    assert "cluster.yaml" in (cli.cwd / "listing.txt").read_text()
    assert runpod.holdings() == []


@pytest.mark.parametrize("code", blocks(ROOT / "docs/python.md", "python"), ids=lambda _: "example")
def test_the_python_examples_run_and_print_nothing(cli, code):
    assert python(cli, "-c", code) == ""


@pytest.mark.parametrize("where", [(), ("runpod", "L4")])
def test_the_sweep_finds_the_best_rate(cli, runpod, where):
    assert python(cli, "examples/sweep.py", *where).endswith("best rate: 0.4\n")


def test_every_example_task_is_valid(cli):
    files = sorted(ROOT.glob("examples/*.yaml"))

    cli.run("validate", *files)

    for words in commands("".join(file.read_text() for file in files)):
        parse(words)


def test_every_documented_command_parses():
    found = [words for page in PAGES for block in blocks(page, "sh") for words in commands(block)]

    assert len(found) > 20
    for words in found:
        parse(words)


@pytest.mark.parametrize("verb", VERBS)
def test_each_verbs_help_has_an_example_that_parses(verb):
    examples = commands(root.get_command(click.Context(root), verb).help.partition("Example:")[2])

    assert examples
    for words in examples:
        parse(words)


@every_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text())

    for target, anchor in targets:
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text().partition("## On the laptop")[0]
    named = re.findall(r"`(\w[\w/]*(?:/|\.py|\.sh))`", text)

    assert "cluster/launch.py" in named
    assert [n for n in named if not ((ROOT / "sky_ext" / n).exists() or (ROOT / n).exists())] == []


def test_every_public_name_is_documented():
    words = re.findall(r"`(\w+)", (ROOT / "docs/python.md").read_text().replace("`sky_ext.", "`"))

    assert set(sky_ext.__all__) - set(words) == set()


def test_the_support_table_is_what_the_clouds_declare():
    table = re.search(r"(?s)\| \| RunPod.*?(?=\n\n)", (ROOT / "README.md").read_text())[0]
    titles, _, *rows = (
        [cell.strip() for cell in row.split("|")[1:-1]] for row in table.split("\n")
    )
    clouds = [registry.load(name, Config()).capabilities for name in registry.installed()]
    by_title = {cloud.title: cloud for cloud in clouds}
    features = {feature.value.lower(): feature for feature in Feature}

    for name, *cells in rows:
        feature = features[name.lower()]
        declared = [
            "no" if feature in cloud.lacks else "some" if feature in cloud.caveats else "yes"
            for cloud in map(by_title.get, titles[1:])
        ]
        assert cells == declared, name
