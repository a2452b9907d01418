import pytest

from sky_ext.agent import node
from sky_ext.agent.buckets.mirror import Mirror
from sky_ext.agent.buckets.rclone import Remote
from sky_ext.cluster import buckets
from sky_ext.task.spec import Bucket


@pytest.fixture
def launch(cli, store, task_file, rclone, served_rclone):
    """Launches `train` with the store's credentials, on this machine unless told otherwise."""
    cli.env["PATH"] = f"{rclone.parent}:{cli.environment()['PATH']}"

    def run(file_mounts, script, *flags, check=True, **keys):
        keys = {"resources": {"infra": "local"}, **store.variables, **keys}
        path = task_file(name="train", file_mounts=file_mounts, run=script, **keys)
        return cli.run("launch", "-y", path, *flags, check=check)

    return run


@pytest.fixture
def options(store, rclone, tmp_path, monkeypatch):
    """Lets the agent's code run in this process. Returns rclone's options for the store."""
    (memory := tmp_path / "memory").mkdir()
    monkeypatch.setattr(node, "MEMORY", str(memory))
    monkeypatch.setattr(
        "sky_ext.agent.buckets.rclone.chosen_program", lambda: (str(rclone), (1, 73))
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    store.put("runs", {})
    variables = store.variables["envs"] | store.variables["secrets"]
    return buckets.resolve_access(Bucket("/out", "s3", "runs"), variables).options


@pytest.fixture
def mirror(options, tmp_path):
    """A node's copy, in a folder of that name. Each call reads the manifest anew, as agents do."""

    def make(location="runs", node="copy"):
        (tmp_path / node).mkdir(exist_ok=True)
        remote = Remote("key", location)
        remote.configure(options)
        return Mirror(str(tmp_path / node), remote, str(tmp_path / f"{node}.json"))

    return make


def quiet(done):
    pass


def tree(folder):
    """Each file's text, and where each link leads."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {
        str(path.relative_to(folder)): f"-> {path.readlink()}"
        if path.is_symlink()
        else path.read_text()
        for path in paths
    }
