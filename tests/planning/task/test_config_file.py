from pathlib import Path

import pytest

from sky_ext.config import Config, reader
from sky_ext.errors import UsageError
from sky_ext.provision import registry
from sky_ext.task.spec import Limits

ROOT = Path(__file__).parents[3]


def read(text):
    Path("config.yaml").write_text(text)
    return reader.read(Path("config.yaml"))


def test_the_sample_gives_its_values():
    config = reader.read(Path(__file__).parent / "samples" / "config.yaml")
    assert (config.owner_id, config.allowed_clouds) == ("00123450", ("runpod", "vast"))
    assert config.limits == Limits(1800, "jobs", 1250.5, 2 * 86400, down=False)
    assert config.provision_timeout == 1200
    vast = registry.load("vast", config).settings
    assert (vast.datacenter_only, vast.min_reliability) == (True, 0.99)
    assert vast.countries == ("NO", "SE")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# nothing yet\nrunpod:\nmax_cost:", {}),
        ("allowed_clouds: Vast", {"allowed_clouds": ("vast",)}),
        ("{boot_guard: 20m, plan_timeout: 0.5}", {"boot_guard": 1200, "plan_timeout": 0.5}),
        ("grace_period: 0", {"grace_period": 0}),
        ("bucket_sync_interval: 2m", {"bucket_sync_interval": 120}),
        ("Azure: {a: [1], b: {c: 2}, d: }", {"clouds": {"azure": {"a": ["1"], "b": {"c": "2"}}}}),
    ],
)
def test_each_setting_gives_its_value(text, expected):
    assert read(text) == Config(**expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_cots: 5", "Did you mean 'max_cost'?"),
        ("runpdo: {a: 1}", "Did you mean 'runpod'?"),
        ("allowed_clouds: [vats]", "Did you mean 'vast'?"),
        ("allowed_clouds: []", "allows no cloud"),
        ("vast: {ssh_proxy_command: nc %h %x}", "has %x"),
        ('ssh_proxy_command: "nc %h %p\\nUser me"', "is not one line"),
        ("vast: true", "Write its settings under it"),
        ("resources: {autostop: 5}", "at the top level"),
        ("provision_timeout: 0", "above zero"),
        ("- a", "cannot be a list"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_line_and_fix(text, words):
    with pytest.raises(UsageError, match=r"^config\.yaml, line 2: ") as caught:
        read(f"# mine\n{text}")
    assert words in str(caught.value)


def test_a_clouds_proxy_command_wins_and_is_none_of_its_settings():
    config = read(
        "ssh_proxy_command: all\nvast: {ssh_proxy_command: own}\n"
        "Azure: {ssh_proxy_command: {EastUS: east, westus: null}}"
    )

    places = [("runpod", "RO"), ("vast", "NO"), ("azure", "eastus"), ("azure", "westus")]
    assert [config.proxy(*place) for place in places] == ["all", "own", "east", None]
    assert config.proxied_regions("azure") == ["eastus", "westus"]
    assert config.clouds == {"vast": {}, "azure": {}}


def test_a_setting_given_twice_draws_a_warning_from_any_command(cli):
    cli.state.mkdir(parents=True, exist_ok=True)
    (cli.state / "config.yaml").write_text("max_cost: 5\nmax_cost: 500\n")
    assert "given twice, on lines 1 and 2" in cli.run("gpus", "L4").stderr


def test_the_docs_name_every_setting():
    page = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    assert [key for key in reader.KEYS if f"| `{key}` |" not in page] == []
    read(page.split("```yaml\n")[1].split("```")[0])
