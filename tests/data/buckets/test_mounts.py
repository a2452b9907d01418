"""Real mounts, on a VM that has FUSE."""

import time

import pytest

from tests.fakes import images
from tests.fakes.waiting import eventually
from tests.support.buckets import SECRETS, mounted

pytestmark = pytest.mark.slow

CHECKPOINT = "cd /out && mkdir new && echo new >new/model.pt && rm -r latest && mv new latest"


@pytest.fixture
def vms(with_rclone):
    return with_rclone("nebius")


def test_a_vm_mounts_the_bucket_and_its_cache_is_flushed(cli, vms, store, launch):
    store.put("data", {"set/read.txt": "read\n", "set/unread.txt": "never\n"})
    mounts = {
        "/data": {"source": "s3://data/set", "mode": "MOUNT_CACHED"},
        "/my out": {"name": "runs", "store": "s3"},
    }
    script = "grep -c fuse.rclone /proc/mounts; cat /data/read.txt | tee '/my out/last.pt'"

    launched = launch(mounts, script, resources=vms.one_node)

    assert launched.stdout == "2\nread\n"
    assert store.files("runs") == {"last.pt": "read\n"}
    assert store.downloads == ["data/set/read.txt"]

    # A mount whose rclone has died is put back, and what was written meanwhile is saved.
    vms.nodes[0].machine.run("umount '/my out'; echo stray >'/my out/stray.pt'")
    cli.run("exec", "train", "true")
    assert store.files("runs") == {"last.pt": "read\n", "stray.pt": "stray\n"}

    # A daemon never closes its file, which is no log, so it waits for the last chance.
    cli.run("exec", "train", "exec 3>'/my out/daemon.bin'; echo open >&3; sleep 600 &")
    assert "daemon.bin" not in store.files("runs")
    cli.run("down", "-y", "train")
    assert store.files("runs")["daemon.bin"] == "open\n"


def test_writes_that_a_mount_could_not_send_outlast_a_restart(cli, vms, store, launch):
    store.put("runs", {"old.pt": "old\n"})
    store.refuse_writes()
    script = "echo cached >/out/cached.pt"

    launched = launch({"/out": mounted("s3://runs")}, script, resources=vms.one_node, check=False)
    assert launched.exit_code == 1
    assert "/out/cached.pt is not saved to s3://runs" in launched.output
    assert "AccessDenied" in launched.output

    machine = vms.nodes[0].machine
    vms.restart_node(vms.nodes[0])
    eventually(lambda: machine.boots == 2 and machine.path("/run/sky-ext/ready").exists())
    cli.run("exec", "train", "echo stray >/out/stray.pt", check=False)
    refused = cli.run("stop", "-y", "train", check=False)
    assert refused.exit_code == 1
    assert "/out/cached.pt and 1 more are not saved" in refused.stderr
    assert vms.is_billing(vms.nodes[0])

    store.refuse_writes(False)
    store.key_id = "ROTATEDKEYID"
    cli.run("start", "-y", "train", "--secret=AWS_ACCESS_KEY_ID=ROTATEDKEYID", SECRETS[1])
    assert cli.run("exec", "train", "cat /out/*").stdout == "cached\nold\nstray\n"
    assert store.files("runs") == {
        "cached.pt": "cached\n",
        "old.pt": "old\n",
        "stray.pt": "stray\n",
    }


def test_a_mount_that_rclone_itself_writes_to_is_saved_and_then_replaced(cli, vms, store, launch):
    """That is how earlier releases mounted."""
    store.put("runs", {})
    mounts = {"/out": mounted("s3://runs")}
    launch(mounts, "true", resources=vms.one_node)
    script = """fusermount3 -u /out; cd ~/.sky_ext; cache=$(echo $PWD/buckets/*/cache)
        rclone mount --daemon --config memory/bucket-*.conf --cache-dir $cache bucket:runs /out \\
            --vfs-cache-mode=writes --vfs-write-back=1s --log-file $PWD/memory/bucket-*.conf.log
        echo one >/out/one"""
    cli.run("exec", "train", script)
    assert store.files("runs") == {"one": "one\n"}
    store.refuse_writes()
    assert cli.run("exec", "train", "echo two >/out/two", check=False).exit_code == 1
    store.refuse_writes(False)

    again = launch(mounts, "grep -o '^[^ ]* /out' /proc/mounts; cat /out/*", resources={})

    assert again.stdout == "sky-ext /out\none\ntwo\n"
    assert store.files("runs") == {"one": "one\n", "two": "two\n"}


def test_an_old_rclone_is_passed_over_and_a_renamed_checkpoint_arrives(
    cli, with_rclone, served_rclone, store, launch
):
    vms = with_rclone("nebius", "1.61.1")
    store.put("runs", {"latest/model.pt": "old\n"})
    # An upload under the old name is still under way at the rename, and never arrives.
    store.refuse = lambda ask: ask.method == "PUT" and "/new/" in ask.path and not time.sleep(3)
    mounts = {"/out": mounted("s3://runs"), "/again": "s3://runs"}
    script = f"""{CHECKPOINT.replace("rm -r", "sleep 1.5 && rm -r")}
        sudo cat /out/latest/model.pt
        sudo docker run --rm -v /out:/in {images.WITH_ENV} cat /in/latest/model.pt 2>/dev/null
        pgrep -af 'rclone .* moun[t]' >&2"""

    launched = launch(mounts, script, resources=vms.one_node)

    assert launched.stdout.startswith("new\nnew\n")
    assert "/.sky_ext/programs/rclone-" in launched.output
    assert store.files("runs") == {"latest/model.pt": "new\n"}
    assert len(served_rclone.requests) == 1


def test_with_no_release_to_be_had_an_rclone_that_loses_writes_only_copies(
    cli, with_rclone, served_rclone, store, launch
):
    vms = with_rclone("nebius", "1.61.1")
    store.put("runs", {"latest/model.pt": "old\n"})
    cli.configure(rclone_url=f"{served_rclone.url}/gone.zip")
    script = f"! grep fuse.rclone /proc/mounts && {CHECKPOINT}"

    launched = launch({"/out": mounted("s3://runs")}, script, resources=vms.one_node)

    assert "rclone could not be fetched" in launched.stderr
    assert "a mount by rclone 1.61.1 can lose writes" in launched.stderr
    assert store.files("runs") == {"latest/model.pt": "new\n"}

    cli.configure(**served_rclone.settings | {"rclone_sha256": "0" * 64})
    refused = launch({"/out": mounted("s3://runs")}, "echo ran", check=False, resources={})
    assert (refused.exit_code, refused.stdout) == (1, "")
    assert "so it was not used" in refused.stderr


def test_a_vm_that_cannot_mount_says_so_and_copies(cli, vms, store, launch):
    store.put("runs", {"old.pt": "old\n"})
    launch({}, "sudo rm /dev/fuse", resources=vms.one_node)

    script = "cp /out/old.pt /out/new.pt"
    launched = launch({"/out": mounted("s3://runs")}, script, resources=vms.one_node)

    assert "cannot be mounted (there is no /dev/fuse)" in launched.stderr
    assert store.files("runs") == {"old.pt": "old\n", "new.pt": "old\n"}
