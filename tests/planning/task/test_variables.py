from pathlib import Path

import pytest

from sky_ext.task.spec import RegistryLogin

LOGIN = """
    envs:
      SKYPILOT_DOCKER_USERNAME: me
      SKYPILOT_DOCKER_PASSWORD: hunter2
"""


@pytest.mark.parametrize(
    "text", ["3.10", "010", "no", "1e-4", "true", "0x1F", "1:30", "2026-01-02", "1_000", "$B", "="]
)
def test_a_value_stays_the_text_that_was_typed(read, text):
    task = read(f"envs:\n  A: {text}\n  B: ''\nsecrets:\n  ON: {text}")
    assert (task.envs, task.secrets) == ({"A": text, "B": ""}, {"ON": text})


def test_every_null_that_was_not_supplied_is_named(refusal, monkeypatch):
    monkeypatch.setenv("A", "the shell is not consulted")
    message = refusal("envs:\n  A:\n  B:\nsecrets:\n  C: null", "--env", "B=")
    assert "line 2: The env A has no value.\n  Pass --env A=VALUE" in message
    assert "line 5: The secret C has no value.\n  Pass --secret C=VALUE" in message
    assert "has 2 problems" in message


@pytest.mark.parametrize(
    "text",
    [
        "secrets: {T: }",
        "secrets: ['secrets:T']",
        "secrets: {'secrets:T': }",
        "managed_secrets: [T]",
        "managed_secrets: [T: {}]",
    ],
)
def test_each_way_to_declare_a_secret_asks_for_it(read, refusal, text):
    assert "The secret T has no value" in refusal(text)
    assert read(text, "--secret", "T=x").secrets == {"T": "x"}


def test_a_secret_stays_one_whichever_flag_supplies_it(read):
    task = read("{envs: {A: }, secrets: {B: }}", "--secret", "A=first", "--env", "B=second")
    assert (task.envs, task.secrets) == ({}, {"A": "first", "B": "second"})
    assert "first" not in repr(task)


def test_flags_win_over_env_files_and_those_over_the_task(read, monkeypatch):
    monkeypatch.setenv("D", "a'b\"\n$c")
    Path("e").write_text("B=file\nC=file\nD")
    task = read("envs: {A: task, B: task, C: task}", "--env", "C=x=y ", "--env-file", "e")
    assert task.envs == {"A": "task", "B": "file", "C": "x=y ", "D": "a'b\"\n$c"}
    assert read(None, "--secret", "D").secrets == {"D": "a'b\"\n$c"}


def test_a_name_given_twice_in_an_env_file_draws_a_warning(read):
    Path("e").write_text("A=1\n\n\nA=2\n")
    task = read(None, "--env-file", "e")
    assert task.envs == {"A": "2"}
    assert "lines 1 and 4" in task.notices[0]


@pytest.mark.parametrize("line", ['B="hunter2', "B: hunter2", "hunter2", "hunter2+/x=="])
def test_a_bad_line_of_a_secret_file_is_named_but_not_shown(refusal, line):
    Path("e").write_text(f"A=1\n\n{line}\n")
    message = refusal(None, "--secret-file", "e")
    assert message.startswith("e, line 3: ")
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "text",
    [
        "secrets: [A=hunter2]",
        "secrets: {A:hunter2}",
        "secrets:\n  A=hunter2",
        "secrets:\n  A: *hunter2",
        "secrets:\n  A: !hunter2",
        "secrets:\n  A: [hunter2]",
        "secrets:\n  A: 'hunter2",
        'secrets:\n  A: "hunter2\\0"',
        'secrets: ["hunter2\\0"]',
        "secrets: {A: hunter2}\nworkdir: $A",
        "secrets: {A: hunter2}\nfile_mounts: {/a: {name: b, store: $A}}",
        "workdir: https://me:hunter2@example.com/a.git",
        "file_mounts: {/a: 'https://a.blob.core.windows.net/c?sig=hunter2'}",
    ],
)
def test_no_message_shows_a_secret(refusal, text):
    assert "hunter2" not in refusal(text)


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("envs: {MY-VAR: 1}", [], "'MY-VAR' is not a variable's name"),
        ("envs:\n  - A=1", [], "with no '-' or '='"),
        ("run: x", ["--env", "NOT_EXPORTED"], "your shell exports no such variable"),
        ("run: x", ["--env", "A=\udcff"], "not UTF-8"),
        ("run: x", ["--env-file", "gone"], "Cannot read gone"),
        (LOGIN, [], "lacks SKYPILOT_DOCKER_SERVER"),
    ],
)
def test_a_wrong_variable_is_refused(refusal, text, flags, words):
    assert words in refusal(text, *flags)


@pytest.mark.parametrize(
    ("server", "image", "pulled"),
    [
        ("ghcr.io", "docker:me/app", "docker:ghcr.io/me/app"),
        ("ghcr.io", "docker:ghcr.io/me/app", "docker:ghcr.io/me/app"),
        ("docker.io", "docker:me/app", "docker:me/app"),
    ],
)
def test_the_docker_variables_give_the_registry_login(read, server, image, pulled):
    task = read(LOGIN, "--env", f"SKYPILOT_DOCKER_SERVER={server}", "--image-id", image)
    assert task.registry_login == RegistryLogin(server, "me", "hunter2")
    assert task.candidates[0].image_id == pulled
    assert "hunter2" not in repr(task)


def test_the_runpod_login_user_is_ignored_with_a_notice(read):
    (notice,) = read("envs: {SKYPILOT_RUNPOD_DOCKER_USERNAME: me}").notices
    assert "SKYPILOT_RUNPOD_DOCKER_USERNAME is ignored" in notice
