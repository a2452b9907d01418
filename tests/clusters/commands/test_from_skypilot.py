"""What people type from habit of `sky`."""

import pytest


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("jobs launch task.yaml --job-group g", "no job groups"),
        ("serve logs web --sync-down", "--no-follow"),
        ("launch --async true", "Use -d"),
        ("exec train true --async", "Use -d"),
        ("launch -y --clone-disk-from=old true", "sky-ext download"),
        ("launch -w team true", "SKY_EXT_HOME"),
        ("logs train -w 1", "prefixed by rank"),
        ("logs train --sync-down", "--no-follow"),
        ("down -yu", "Leave it out"),
    ],
)
def test_a_verb_or_flag_that_we_lack_gets_advice(cli, words, advice):
    result = cli.run(*words.split(), check=False)

    assert result.exit_code == 2
    assert "is not supported" in result.stderr
    assert advice in result.stderr


def test_another_unknown_flag_gets_no_such_advice(cli):
    result = cli.run("status", "--resize", check=False)

    assert result.exit_code == 2
    assert "No such option" in result.stderr
