"""What the race tests share."""

from tests.fakes.waiting import eventually

LAUNCH = ("launch", "-y", "-c", "train", "--gpus", "L4")


def hosts(vast, *prices, **row):
    return vast.market.only(*({"dph_base": price, **row} for price in prices))


def creates(*clouds):
    return [call for cloud in clouds for call in cloud.calls if call.kind == "create"]


def nodes(*clouds):
    return [node for cloud in clouds for node in cloud.nodes]


def rows(cli, *options):
    """`cli.status` goes by name, which the entrants of a race share."""
    return cli.run("status", "-o", "json", *options, check=False).json


def spares(cli):
    return [row for row in cli.run("cost-report", "-o", "json").json if row["spare"]]


def stuck_race(cli, cloud, *options):
    """A launch whose three entrants exist, and will never be ready."""
    cloud.spoil_next(3, never_starts=True)
    launch = cli.start(*LAUNCH, "--race", "3", *options, "echo ran")
    eventually(lambda: len(cloud.nodes) == 3, explain=lambda: launch.stderr)
    return launch


def assert_one_winner(cli, *clouds):
    eventually(lambda: len(rows(cli)) == 1, explain=lambda: rows(cli))
    assert [(row["status"], row["spare"]) for row in rows(cli, "--refresh")] == [("UP", False)]
    assert len(nodes(*clouds)) == 1
