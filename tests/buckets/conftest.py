import contextlib
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def store(private_network):
    from tests.buckets.store import Store

    with contextlib.closing(Store()) as server:
        yield server


@pytest.fixture
def rclone(private_network):
    """The program: this machine's own, or the one that the fakes fetched from apt."""
    from tests.fakes import prepare

    fetched = prepare.HOST_BIN.parent / "usr/bin/rclone"
    return (
        fetched if fetched.exists() and not shutil.which("rclone") else Path(shutil.which("rclone"))
    )


@pytest.fixture
def with_rclone(start_fake, rclone):
    """Starts a fake cloud whose nodes have rclone, since they have no network to fetch it from."""

    def start(name):
        cloud = start_fake(name)
        cloud.boot_delay = 0
        cloud.shared.append(rclone)
        script = f'#!/bin/sh\nexec {rclone} "$@"\n'
        new_machine = cloud.new_machine

        def equipped(*arguments, **keys):
            machine = new_machine(*arguments, **keys)
            machine.files = {**machine.files, "/usr/local/bin/rclone": script}
            return machine

        cloud.new_machine = equipped
        return cloud

    return start


@pytest.fixture
def launch(cli, store, task_file):
    """Launches `train` with the store's credentials, on this machine unless told otherwise."""

    def run(file_mounts, script, *flags, check=True, **keys):
        keys = {"resources": {"infra": "local"}, **store.variables, **keys}
        path = task_file(name="train", file_mounts=file_mounts, run=script, **keys)
        return cli.run("launch", "-y", path, *flags, check=check)

    return run


def mounted(url):
    return {"source": url, "mode": "MOUNT"}
