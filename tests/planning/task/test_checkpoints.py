"""The keys `checkpoints` and `metrics`."""

import pytest

import sky_ext
from sky_ext.errors import TaskError

MOUNT = {"/data": {"source": "s3://runs", "mode": "MOUNT"}}


@pytest.mark.parametrize(
    "path", ["ckpt", "./ckpt/", "~/sky_workdir/ckpt", "$HOME/sky_workdir/ckpt"]
)
def test_every_spelling_of_the_folder_means_the_same(path):
    short, long = ({"checkpoints": each} for each in (path, {"path": path}))

    found = {sky_ext.Task.from_dict(each).checkpoints for each in (short, long)}

    assert [(each.path, each.to, each.every) for each in found] == [("~/sky_workdir/ckpt", None, 0)]


def test_the_bucket_and_the_pace_are_read_with_variables():
    keys = {"path": "$OUT/ckpt", "to": "s3://runs/$OUT", "every": "30m"}

    found = sky_ext.Task.from_dict({"checkpoints": keys, "envs": {"OUT": "one"}}).checkpoints

    assert (found.path, found.to.prefix, found.every) == ("~/sky_workdir/one/ckpt", "one", 1800)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"checkpoints": "."}, "a restore replaces the whole folder"),
        ({"checkpoints": "/tmp"}, "other programs' files"),
        ({"checkpoints": "~/.sky_ext/jobs"}, "other programs' files"),
        ({"checkpoints": "$OUT/ckpt"}, "has a variable"),
        ({"checkpoints": "~"}, "a folder on the node"),
        ({"checkpoints": "s3://runs"}, "is a URL"),
        ({"checkpoints": "ckpt/*.pt"}, "is a pattern"),
        ({"checkpoints": ["a", "b"]}, "checkpoints"),
        ({"checkpoints": {"to": "s3://runs"}}, "names no folder"),
        ({"checkpoints": {"path": "ckpt", "to": "./here"}}, "a bucket's URL"),
        ({"checkpoints": {"path": "ckpt", "every": "soon"}}, "a length of time"),
        ({"checkpoints": "/data/ckpt", "file_mounts": MOUNT}, "overlaps the mount at /data"),
        ({"checkpoints": "/vol/ckpt", "volumes": {"/vol": "v"}}, "overlaps the mount at /vol"),
        ({"metrics": "logs/*.csv"}, "is a pattern"),
    ],
)
def test_a_place_that_cannot_work_is_refused(keys, cause):
    with pytest.raises(TaskError, match=cause):
        sky_ext.Task.from_dict(keys)
