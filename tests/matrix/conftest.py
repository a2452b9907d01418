import contextlib

import pytest

from tests.buckets.conftest import rclone, store, with_rclone  # noqa: F401


@pytest.fixture
def stage_row(cli, store, with_rclone, rclone):  # noqa: F811
    """Sets up a row's scene, and returns the arguments of `play`."""
    from tests.lifecycle.trial import LocalMachines
    from tests.matrix.rows import VALUES
    from tests.matrix.scene import Scene
    from tests.matrix.witness import Witness

    with contextlib.ExitStack() as stack:

        def stage(row):
            cloud = LocalMachines(cli) if row.cloud == "local" else with_rclone(row.cloud)
            cli.env["PATH"] = f"{rclone.parent}:{cli.environment()['PATH']}"
            witness = stack.enter_context(contextlib.closing(Witness()))
            scene = Scene(cli, cloud, store, witness, VALUES["output"][row.output])
            stack.enter_context(scene.cleanup)
            stack.callback(_print_logs, cli)
            return scene, VALUES["kind"][row.kind](scene), VALUES["mishap"][row.mishap]

        yield stage


def _print_logs(cli):
    """Pytest shows these if the row failed."""
    for log in [*cli.state.glob("logs/controller.log"), *cli.state.glob("logs/jobs/*.log")]:
        print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")
