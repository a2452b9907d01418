"""What only a real VM shows: user data, logind, Docker's daemon, power-off and a second boot."""

import time
import zipfile

import pytest

from tests.fakes import network, releases

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

SMALL = {"infra": "nebius/eu-west1", "cpus": "2", "disk_size": 40}
PATIENCE = {"timeout": 1800}


@pytest.fixture
def index(private_network):
    """pip's settings for an index that holds the package `greet`, with a console script."""
    files = {
        "greet.py": "def main(): print('hello')\n",
        "greet-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
        "greet-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "greet-1.dist-info/entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
        "greet-1.dist-info/RECORD": "",
    }
    (folder := network.scratch("index") / "greet").mkdir()
    with zipfile.ZipFile(folder / "greet-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    with releases.serve_folder(folder.parent, network.HUB) as server:
        yield {"PIP_INDEX_URL": server.url, "PIP_TRUSTED_HOST": network.HUB}


def answers(cli, **scripts):
    """The last line of each script, so that one fault does not hide the others."""
    lines = [f'echo "{name}: $( ({text}) 2>&1 | tail -n 1)"' for name, text in scripts.items()]
    said = cli.run("exec", "work", "\n".join(lines), **PATIENCE).stdout
    return dict(line.split(": ", 1) for line in said.splitlines())


def stops_itself(cli, cloud):
    cli.run("autostop", "work", "-i", "1s", **PATIENCE)
    vm, deadline = cloud.nodes[0], time.monotonic() + 600
    while cloud.is_billing(vm):
        assert time.monotonic() < deadline, "It did not stop."
        time.sleep(1)
    assert cli.status(refresh=True)["work"]["status"] == "STOPPED"


def test_a_task_on_the_vm(cli, cloud, task_file, index, registry, store, served_rclone):
    image = f"{registry}/images:tiny"
    store.put("runs", {"seed": "from the bucket\n"})
    task = task_file(
        resources=SMALL,
        envs=index | store.variables["envs"],
        secrets=store.variables["secrets"],
        file_mounts={"/out": {"source": "s3://runs", "mode": "MOUNT"}},
        setup="pip install -q greet",
        run="greet; python3 -c 'import greet; greet.main()' | tee kept >/out/new",
    )

    assert cli.run("launch", task, "-c", "work", "-y", **PATIENCE).stdout.endswith("hello\n")

    assert store.files("runs")["new"] == "hello\n"
    first = answers(
        cli,
        files="[ $(ulimit -Sn) -ge 65536 ] && echo many || ulimit -Sn",
        docker=f"docker run --rm {image} printenv FROM_IMAGE",
        sudo="sudo cat /out/seed",
        volume=f"sudo docker run --rm -v /out:/in {image} cat /in/seed",
    )

    # After the second boot no mount runs, so the user has no process that keeps logind away.
    stops_itself(cli, cloud)
    cli.run("start", "-y", "work", "-i", "-1", "--no-setup", **PATIENCE)
    cli.run("exec", "work", "cp kept /dev/shm/kept", **PATIENCE)
    time.sleep(45)
    second = answers(cli, script="greet", kept="cat kept", memory="cat /dev/shm/kept")
    assert first | second == {
        "files": "many",
        "docker": "yes",
        **dict.fromkeys(("sudo", "volume"), "from the bucket"),
        **dict.fromkeys(("script", "kept", "memory"), "hello"),
    }
    assert cloud.nodes[0].machine.boots == 2
    cli.run("down", "-y", "--force", "work", **PATIENCE)
    assert cloud.holdings() == []


def test_a_task_in_its_own_image(cli, cloud, task_file, registry):
    resources = SMALL | {"image_id": f"docker:{registry}/images:debian"}
    task = task_file(resources=resources, run="echo $FROM_IMAGE $(id -un) | tee kept")

    assert cli.run("launch", task, "-c", "work", "-y", **PATIENCE).stdout == "yes root\n"

    stops_itself(cli, cloud)
    cli.run("start", "-y", "work", "-i", "-1", **PATIENCE)
    assert answers(cli, kept="cat kept", files="ulimit -Sn", locked="ulimit -l") == {
        "kept": "yes root",
        "files": "1048576",
        "locked": "unlimited",
    }
    cli.run("down", "-y", "work", **PATIENCE)
    assert cloud.holdings() == []
