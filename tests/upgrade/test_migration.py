"""Every field that the release wrote is in the rental that it becomes."""

import contextlib
import json
import sqlite3

import pytest

from sky_ext import codec
from sky_ext.cluster.status.model import describe
from sky_ext.state import rentals
from sky_ext.state.records import BY_USER, Cause, Phase, Stop
from sky_ext.task.model import Limits
from tests.buckets.conftest import mounted, store  # noqa: F401
from tests.buckets.test_pods import SECRETS
from tests.fakes import faults, images
from tests.fakes.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def old_records(cli):
    with contextlib.closing(sqlite3.connect(cli.state / "state.db")) as state:
        rows = state.execute("SELECT data FROM clusters UNION ALL SELECT data FROM history")
        return {record["name"]: record for (text,) in rows for record in [json.loads(text)]}


def assert_holds(new, old, where):
    """`new` may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_holds(new_item, old_item, f"{where}[]")
    else:
        assert new == old, where


def in_old_words(rental):
    new, kept = json.loads(json.dumps(codec.encode(rental))), rental.preparation
    return new | {
        "cloud": rental.offer.cloud,
        "infra": rental.offer.infra,
        "machine": rental.offer.machine,
        "num_nodes": rental.num_nodes,
        "stopped_cost": rental.stopped_cost,
        "status": rental.status,
        "reason": describe(rental).reason,
        "setup_begun": rental.claimed,
        "stop_cause": rental.stop.causes[0].value if rental.stop else "",
        "saved_for": rental.up_since if rental.saved else None,
        "armed": new["armed"] and new["armed"] | {"grace": rental.grace},
        "preparation": kept
        and new["preparation"]["task"] | {"key": rental.setup_key, "secrets": kept.secret_names},
    }


def test_stopped_half_launched_and_bucket_holding_clusters_keep_every_field(
    cli,
    runpod,
    released,
    store,  # noqa: F811
    task_file,
    cloud_env,
    request,
    monkeypatch,
):
    runpod.boot_delay = 0
    store.put("runs", {"seed": "1\n"})
    (cli.cwd / "notes").write_text("notes\n")
    mounts = {"/out": mounted("s3://runs"), "/notes": str(cli.cwd / "notes")}
    # The release installs rclone with apt, whose repository here has none.
    monkeypatch.setitem(images.IMAGES, "with/rclone:1", images.Image(extras=("rclone",)))
    resources = runpod.one_node | {"image_id": "docker:with/rclone:1", "ports": [8080]}
    resources["labels"] = {"team": "a"}
    plain = task_file(resources=runpod.one_node)
    holding = task_file(resources=resources, file_mounts=mounts, setup="true", **store.variables)
    released("launch", "-y", "-c", "idle", plain, "-i", "1s")
    released("launch", "-y", "-c", "saved", holding, "--max-cost", "20")
    released("stop", "-y", "saved")
    released("launch", "-y", "-c", "holding", holding)
    eventually(lambda: not runpod.is_billing(runpod.nodes[0]))
    released("status", "--refresh")
    runpod.inject(faults.after(lambda: dying.kill()), on="create")
    dying = released.start("launch", "-y", "-c", "half", plain, "--max-duration", "1h")
    assert dying.wait() == -9
    before = old_records(cli)

    now = {rental.name: rental for rental in rentals.present()}

    assert now.keys() == before.keys() == {"idle", "saved", "holding", "half"}
    for name, old in before.items():
        # What the node was told besides its limits. The launcher never read these back.
        for unused in ("hourly_cost", "stopped_cost", "restart_allowance", "armed"):
            (old["armed"] or {}).pop(unused, None)
        assert_holds(in_old_words(now[name]), old, name)
    facts = {name: (each.phase, each.stop, each.saved) for name, each in now.items()}
    assert facts == {
        "idle": (Phase.STOPPED, Stop((Cause.IDLE,)), False),
        "saved": (Phase.STOPPED, BY_USER, True),
        "holding": (Phase.UP, None, False),
        "half": (Phase.RENTING, None, False),
    }
    assert now["half"].limits == Limits(max_duration=3600)

    request.getfixturevalue("served_rclone")  # with settings that the release does not know
    cli.run("launch", "-y", "-c", "half", plain)
    assert len(runpod.nodes) == 4
    cli.run("start", "-y", "saved", *SECRETS)
    cli.run("exec", "saved", "cat /out/seed /notes >/out/first")
    cli.run("exec", "holding", "echo 2 >/out/second")
    cli.run("down", "-y", "--all")
    assert store.files("runs") == {"seed": "1\n", "first": "1\nnotes\n", "second": "2\n"}
    assert runpod.holdings() == []
