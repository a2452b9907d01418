"""Results that go to a bucket need no laptop."""

import pytest

from tests.fakes.waiting import eventually
from tests.support.buckets import SECRETS

pytestmark = pytest.mark.slow

AUTODOWN = {"autostop": {"idle_minutes": "1s", "down": True}}
SCRIPT = "mkdir ckpt; echo w >ckpt/last.pt; echo 1 >a.csv; exit 3"
RESULTS = {"ckpt": "s3://runs/one", "*.csv": "s3://runs/tables", "absent": "s3://runs"}
SAVED = {"one/ckpt/last.pt": "w\n", "tables/a.csv": "1\n"}


def test_the_head_uploads_them_before_its_autodown(cli, with_rclone, store, launch):
    pods = with_rclone("runpod")

    launch({}, SCRIPT, "-d", resources={**pods.one_node, **AUTODOWN}, results=RESULTS)

    eventually(lambda: not pods.nodes)
    assert store.files("runs") == SAVED
    assert "the result absent was not found" in cli.run("logs", "train", check=False).output


def test_while_the_bucket_refuses_autodown_only_stops(cli, with_rclone, store, launch):
    pods = with_rclone("runpod")
    cli.configure(results_wait="1s")
    store.put("runs", {})
    store.refuse_writes()

    done = launch({}, SCRIPT, resources={**pods.one_node, **AUTODOWN}, results=RESULTS, check=False)

    assert "is not saved to s3://runs/one" in done.output
    eventually(lambda: not pods.is_billing(pods.nodes[0]), timeout=120)
    assert pods.nodes


def test_a_failed_upload_is_tried_again_at_the_limit(cli, with_rclone, store, launch):
    pods = with_rclone("runpod")
    store.put("runs", {})
    store.refuse_writes()
    launch({}, SCRIPT, resources=pods.one_node, results=RESULTS, check=False)
    store.refuse_writes(False)

    cli.run("autostop", "train", "-i", "1s", "--down")

    eventually(lambda: not pods.nodes)
    assert store.files("runs") == SAVED


def test_results_that_were_refused_fail_the_command_and_start_sends_them(cli, store, launch):
    store.put("runs", {})
    store.refuse_writes()
    done = launch({}, "echo w >last.pt", results={"last.pt": "s3://runs"}, check=False)
    assert (done.exit_code, cli.run("down", "-y", "train", check=False).exit_code) == (1, 1)
    cli.run("stop", "-y", "train")
    store.refuse_writes(False)

    cli.run("start", "-y", "train", "--no-setup", *SECRETS)

    assert store.files("runs") == {"last.pt": "w\n"}


def test_a_second_job_moves_the_results_of_the_first_aside(store, launch):
    for number in "12":
        done = launch(
            {}, f"mkdir -p out; echo {number} >out/{number}", results={"out": "s3://runs"}
        )

    (earlier,) = store.files("runs").keys() - {"out/2"}
    assert earlier.endswith("/out/1")
    assert f"moved to s3://runs/{earlier.partition('/')[0]}" in done.output
