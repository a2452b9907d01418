"""`check`, `gpus`, `catalog refresh` and `launch --dryrun`, against the fake clouds."""

import datetime

import pytest

from tests.fakes import faults

CLOUDS = {"azure", "nebius", "runpod", "vast"}


@pytest.fixture
def clouds(cli, azure, nebius, runpod, vast):
    cli.configure(plan_timeout=60)  # so that a busy machine drops no cloud
    return azure, nebius, runpod, vast


@pytest.fixture
def broken_plugin(cli, tmp_path):
    listing = tmp_path / "rusty-1.0.dist-info"
    listing.mkdir()
    (listing / "METADATA").write_text("Name: rusty\nVersion: 1.0\n")
    (listing / "entry_points.txt").write_text("[sky_ext.provisioners]\nrusty = rusty\n")
    (tmp_path / "rusty.py").write_text("import a_library_that_is_missing\n")
    cli.env["PYTHONPATH"] = str(tmp_path)


def by_cloud(rows):
    return {row["cloud"]: row for row in rows}


def test_check_proves_every_key_by_reading_and_shows_none_of_them(cli, clouds, vast):
    result = cli.run("check", "-v")

    for cloud in clouds:
        assert f"{cloud.name}: ready" in result.stdout
        assert cloud.calls
        assert cloud.holdings() == []
        assert cloud.env[cloud.credential_variables[-1]] not in result.output
    assert "Credentials: VAST_API_KEY" in result.stdout
    assert f"Balance: ${vast.credit:.2f}" in result.stdout


def test_check_tells_each_clouds_trouble_apart(cli, clouds, azure, nebius, runpod, broken_plugin):
    runpod.use_wrong_key()
    nebius.remove_key()
    azure.unregistered.add("Microsoft.Compute")

    found = by_cloud(cli.run("check", "-o", "json").json)

    assert {name for name, row in found.items() if row["ready"]} == {"local", "vast"}
    assert found["runpod"]["status"] == "refused"
    assert found["nebius"]["status"] == "not set up"
    assert "NEBIUS_IAM_TOKEN" in found["nebius"]["hint"]
    assert "az provider register" in found["azure"]["hint"]
    assert found["rusty"]["status"] == "broken"
    assert "a_library_that_is_missing" in found["rusty"]["problem"]
    assert cli.run("check", "RunPod", "vast", check=False).exit_code == 1


def test_check_fails_with_no_cloud_to_rent_from_and_refuses_an_unknown_one(cli):
    nothing = cli.run("check", check=False)
    unknown = cli.run("check", "aws", check=False)

    assert nothing.exit_code == 1
    assert nothing.stdout.count("not set up") == len({*CLOUDS, "ssh", "slurm", "k8s"})
    assert unknown.exit_code == 2
    assert "The clouds are: azure, k8s, local" in unknown.stderr


def test_gpus_is_useful_before_any_sign_up(cli):
    rows = cli.run("gpus", "list", "h100", "-o", "json").json
    table = cli.run("gpus")

    assert {row["cloud"] for row in rows} == CLOUDS
    assert all(row["gpu"].startswith("H100-") and row["price_date"] for row in rows)
    assert [row["price"] for row in rows] == sorted(row["price"] for row in rows)
    assert "days old" in table.stdout
    assert "live" not in table.stdout
    assert "sky-ext check" in table.stderr


def test_gpus_is_live_where_a_cloud_answers_and_dated_where_it_fails(cli, clouds, runpod, vast):
    vast.market.only({"gpu_name": "H100 SXM", "num_gpus": 8, "dph_base": 12.0})
    runpod.use_wrong_key()

    result = cli.run("gpus", "H100-SXM:8", "-o", "json")
    table = cli.run("show-gpus", "H100-SXM:8", "--infra", "vast").stdout

    found = by_cloud(result.json)
    assert {name for name, row in found.items() if row["live"]} == CLOUDS - {"runpod"}
    assert found["runpod"]["price_date"]
    assert "No live prices for runpod" in result.stderr
    assert table.splitlines()[1].split() == [
        *("H100-SXM:8", "80", "GB", "$12.00", "$1.50", "vast/US", "-", "live")
    ]


def test_gpus_selects_by_memory_and_suggests_names(cli):
    rows = cli.run("gpus", "140GB+:8", "-o", "json").json
    typo = cli.run("gpus", "H10", check=False)

    assert {(row["gpu_count"], row["gpu_memory_gb"] >= 140) for row in rows} == {(8, True)}
    assert typo.exit_code == 2
    assert "Did you mean H100" in typo.stderr
    assert "H100-NVL" in cli.run("gpus", "--names").stdout


def test_catalog_refresh_gives_todays_prices_to_later_offline_listings(cli, clouds, vast):
    vast.market.only({"gpu_name": "H100 SXM", "dph_base": 1.23})

    result = cli.run("catalog", "refresh")
    for cloud in clouds:
        cloud.remove_key()
    found = by_cloud(cli.run("gpus", "H100:1", "-o", "json").json)

    assert result.stdout.count("saved") == len(CLOUDS)
    assert found["vast"]["price"] == 1.23
    yesterday = datetime.date.today() - datetime.timedelta(days=1)
    assert all(datetime.date.fromisoformat(found[c]["price_date"]) >= yesterday for c in CLOUDS)


def test_a_failed_refresh_keeps_that_clouds_snapshot_and_stops_no_other(cli, runpod, vast):
    cli.run("catalog", "refresh", "runpod")
    saved = (cli.state / "catalogs" / "runpod.csv").read_text()
    runpod.use_wrong_key()

    result = cli.run("catalog", "refresh", "runpod", "vast", check=False)

    assert result.exit_code == 1
    assert "runpod: not refreshed" in result.stderr
    assert "vast: saved" in result.stdout
    assert (cli.state / "catalogs" / "runpod.csv").read_text() == saved


def test_a_dry_run_ranks_all_clouds_by_whole_machine_prices_and_rents_nothing(cli, clouds):
    def first_offers(gpus):
        plan = cli.run("launch", "--dryrun", "--gpus", gpus, "-o", "json", "true").json
        in_stock = [choice for choice in plan["choices"] if choice["stock"] != "none"]
        for old_driver in (False, True):
            alike = [each for each in in_stock if (float(each["cuda"] or 13) < 13) == old_driver]
            assert alike == sorted(alike, key=lambda each: each["hourly_cost"])
        assert all(each["hourly_cost"] > each["price"] for each in plan["choices"]), "disks count"
        return by_cloud(reversed(plan["choices"]))

    one, eight = first_offers("H100-SXM:1"), first_offers("H100-SXM:8")

    assert set(eight) == CLOUDS
    assert set(one) == CLOUDS - {"azure"}
    for name, choice in one.items():
        assert eight[name]["price"] == pytest.approx(8 * choice["price"], rel=0.01)
    assert [cloud.holdings() for cloud in clouds] == [[]] * len(clouds)
    assert cli.status() == {}


def test_a_dry_run_says_why_each_other_cloud_is_out(cli, runpod, vast, broken_plugin, task_file):
    resources = {"accelerators": "L4", "use_spot": True, "any_of": [{"cloud": "aws"}, {}]}

    text = cli.run("launch", "--dryrun", "-v", task_file(resources=resources, run="true")).stdout

    assert "(spot)" in text
    assert "Skipped the candidates on aws" in text
    lines = text.split("Ruled out:\n")[1].split("Notes:")[0].splitlines()
    reasons = dict(line[2:].split(": ", 1) for line in lines)
    assert "spot" in reasons["runpod"]
    assert "only when named" in reasons["local"]
    assert "failed to load" in reasons["rusty"]
    assert {"azure", "nebius"} < set(reasons)
    assert runpod.calls == []


@pytest.mark.parametrize("slow", sorted(CLOUDS))
def test_a_hanging_cloud_holds_up_neither_the_plan_nor_the_exit(cli, start_fake, slow):
    start_fake(slow).inject(faults.hang(), times=None)
    start_fake("runpod" if slow == "vast" else "vast")
    cli.configure(plan_timeout=1)

    # Waiting for the hanging call would take its own timeout, of 30 s or more.
    plan = cli.run("launch", "--dryrun", "--gpus", "H100", "-o", "json", "true", timeout=25).json

    assert plan["choices"]
    assert "did not answer within" in by_cloud(plan["ruled_out"])[slow]["reason"]
