import contextlib

import pytest


@pytest.fixture
def store(private_network):
    from tests.buckets.store import Store

    with contextlib.closing(Store()) as server:
        yield server


@pytest.fixture
def rclone():
    from tests.fakes import releases

    return releases.program("rclone")


@pytest.fixture
def with_rclone(start_fake, rclone):
    """Starts a fake cloud whose nodes have a recent rclone, which may claim to be another."""

    def start(name, version=None):
        cloud = start_fake(name)
        cloud.boot_delay = 0
        cloud.shared.append(rclone)
        claim = f'[ "$1" = version ] && exec echo rclone v{version}\n' if version else ""
        script = f'#!/bin/sh\n{claim}exec {rclone} "$@"\n'
        new_machine = cloud.new_machine

        def equipped(*arguments, **keys):
            machine = new_machine(*arguments, **keys)
            machine.files = {**machine.files, "/usr/local/bin/rclone": script}
            return machine

        cloud.new_machine = equipped
        return cloud

    return start


@pytest.fixture
def launch(cli, store, task_file, rclone, served_rclone):
    """Launches `train` with the store's credentials, on this machine unless told otherwise."""
    cli.env["PATH"] = f"{rclone.parent}:{cli.environment()['PATH']}"

    def run(file_mounts, script, *flags, check=True, **keys):
        keys = {"resources": {"infra": "local"}, **store.variables, **keys}
        path = task_file(name="train", file_mounts=file_mounts, run=script, **keys)
        return cli.run("launch", "-y", path, *flags, check=check)

    return run


def mounted(url):
    return {"source": url, "mode": "MOUNT"}
