"""What `controller` says before it rents anything."""

import pytest


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("up --infra runpod", "never takes this computer's unasked"),
        ("up --infra vast --key A=b", "Vast.ai cannot hold a controller"),
        ("up --infra local --key A=b", "cannot hold a controller"),
        ("up --key A=b", "name its cloud"),
        ("up --infra runpod --identity me", "takes no identity"),
        ("up --infra runpod --key NOT_SET", "NOT_SET"),
        ("up --infra runpod --key-file key.json", "both where and what"),
        ("up --infra runpod --key-file ../key=key.json", "not a place"),
        ("up --infra runpod --key-file key=missing.json", "Cannot read missing.json"),
        ("down", "There is no rented controller"),
    ],
)
def test_a_bad_request_names_its_cause(cli, runpod, arguments, said):
    result = cli.run("controller", *arguments.split(), "-y", check=False)

    assert result.exit_code and said in " ".join(result.stderr.split())
    assert runpod.holdings() == []


def test_a_declined_plan_makes_no_volume(cli, runpod):
    arguments = ("controller", "up", "--infra", "runpod", "--key", "RUNPOD_API_KEY")

    result = cli.run(*arguments, input="n\n", terminal=True, check=False)

    assert result.exit_code and "cpu3c-2-4" in result.stdout and "on its disk" in result.stdout
    assert runpod.holdings() == []
