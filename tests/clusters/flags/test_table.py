"""No flag is accepted and then ignored: table.py shows what each one does."""

import ast
import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest

from sky_ext.cli import flag_rules
from sky_ext.cli.main import cli as root
from tests.clusters.flags.table import ELSEWHERE, FILES, SCENES
from tests.fakes.waiting import eventually


def verbs(path="", command=root):
    if not isinstance(command, click.Group):
        yield path, command
        return
    context = click.Context(command)
    for name in command.list_commands(context):
        yield from verbs(f"{path} {name}".strip(), command.get_command(context, name))


VERBS = dict(verbs())


def options(verb):
    return [each for each in VERBS[verb].params if isinstance(each, click.Option)]


def located(command, keyword):
    """Return the verb of a command, and the flag and option that a keyword of its step names."""
    verb = max((each for each in VERBS if f"{command} ".startswith(f"{each} ")), key=len)
    flag = f"-{keyword}" if len(keyword) == 1 else f"--{keyword.replace('_', '-')}"
    assert flag in shlex.split(command), f"`{command}` does not give {flag}."
    (option,) = (each for each in options(verb) if flag in (*each.opts, *each.secondary_opts))
    return verb, flag, option


def test_every_flag_of_every_verb_has_a_row():
    steps = [each for scene in SCENES.values() for each in scene]
    rows = [located(each.command, keyword) for each in steps for keyword in each.shows]
    covered = {f"{verb} {flag}" for verb, _, option in rows for flag in option.opts} | {*ELSEWHERE}

    flags = [[f"{verb} {flag}" for flag in each.opts] for verb in VERBS for each in options(verb)]

    assert [spellings[-1] for spellings in flags if not covered & {*spellings}] == []


@pytest.mark.parametrize("row", ELSEWHERE)
def test_a_row_that_is_checked_elsewhere_names_a_test_that_gives_its_flag(row):
    file, name = ELSEWHERE[row].split("::")
    tree = ast.parse((Path(__file__).parents[2] / file).read_text())

    (test,) = (each for each in tree.body if getattr(each, "name", "") == name)

    assert repr(row.split()[-1]) in ast.unparse(test)


def test_the_rules_name_only_flags_that_exist():
    for rules in (flag_rules.CONFLICTS, flag_rules.OVERRIDDEN, flag_rules.NEEDLESS):
        for verb, entries in rules.items():
            named = set(re.findall(r"--[-a-z]+", str(list(entries))))

            assert named <= {flag for each in options(verb) for flag in each.opts}, verb


@pytest.fixture
def repo(cli):
    """A repository whose tag `old` has another note than its head."""
    folder = cli.home / "repo"
    script = """
        git init -q; git config user.name A; git config user.email a@example.com
        echo cloned first > note; git add note; git commit -qm One; git tag old
        echo cloned last > note; git commit -qam Two
    """
    folder.mkdir()
    subprocess.run(["bash", "-ec", script], cwd=folder, env=cli.environment(), check=True)
    return folder.as_uri()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("scene", SCENES)
def test_each_flag_has_an_effect_a_notice_or_a_refusal(cli, runpod, repo, scene, request):
    runpod.boot_delay = 0
    for name, text in FILES.items():
        (cli.cwd / name).parent.mkdir(exist_ok=True)
        (cli.cwd / name).write_text(text)
    if scene == "services":
        from tests.services.driver import install_caddy

        install_caddy(cli)
    if scene.startswith("gateways"):
        request.getfixturevalue("azure")

    faults = [fault for each in SCENES[scene] for fault in faults_of(cli, each, repo)]

    assert not faults, "\n\n".join(faults)


def faults_of(cli, step, repo):
    words = shlex.split(step.command.replace("{repo}", repo))
    for keyword, pattern in step.shows.items():
        if pattern.startswith("!"):
            _, flag, option = located(step.command, keyword)
            at = words.index(flag)
            plain = cli.run(*words[:at], *words[at + (1 if option.is_flag else 2) :], check=False)
            if not re.search(pattern[1:], plain.output):
                yield f"{pattern[1:]!r} is absent even without {flag}: {plain}"
    result = run(cli, words, step)
    output = result.output + (settled(cli, step.then).output if step.then else "")
    if step.code not in (None, result.exit_code):
        yield f"The exit code is not {step.code}: {result}"
    for keyword, pattern in step.shows.items():
        if bool(re.search(pattern.removeprefix("!"), output)) == pattern.startswith("!"):
            yield f"{keyword} does not show {pattern!r}: {step.command}\n{output}"


def run(cli, words, step):
    running = cli.start(*words)
    if step.code is None:
        for text in step.shows.values():
            running.wait_for(text)
        running.interrupt()
    return running.wait()


def settled(cli, command):
    """A new pool has no worker, and so no log, for a moment."""

    def answer():
        result = cli.run(*command.split(), check=False)
        return "no worker yet" not in result.stderr and result

    return eventually(answer, 60)
