"""The real `sky` command and its API server, with the bridge, in the tests' private network."""

import contextlib
import dataclasses
import json
import subprocess
import urllib.request
from pathlib import PurePosixPath

import pytest

from tests.clouds.skypilot import prepare
from tests.fakes import images
from tests.fakes.waiting import eventually

SKY = prepare.ENVIRONMENT / "bin/sky"
SERVER = "http://127.0.0.1:46580"
DEFAULT_IMAGE = "runpod/base:1.0.2-ubuntu2204"  # SkyPilot's, which is not ours
NO_REPORTS = {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1", "RAY_USAGE_STATS_ENABLED": "0"}
GPU_INFO = "{'Gpus': [{'Name': 'L4', 'Count': 1, 'MemoryInfo': {'SizeInMiB': 24576}}]}"
# SkyPilot fetches a catalog only when it has none. The price is a sample.
CATALOGS = {
    "common/accelerators.csv": "AcceleratorName,Clouds\nL4,['RunPod']\n",
    "common/metadata.csv": "GPU,MemoryGB,Manufacturer\nL4,24,NVIDIA\n",
    "runpod/vms.csv": "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Region,"
    f'SpotPrice,Price,AvailabilityZone,GpuInfo\n1x_L4_SECURE,L4,1,4,24,RO,,1,EU-RO-1,"{GPU_INFO}"\n',
}
# SkyPilot leaves SSH masters and workers running, and sockets in /tmp. These end with the command.
APART = ["unshare", "--pid", "--kill-child", "--mount-proc"]
OWN_TMP = ["sh", "-ec", 'mount --bind "$0" /tmp; exec "$@"']


class Sky:
    def __init__(self, laptop, runpod):
        self.home, self.cwd, self.tmp = laptop.home, laptop.cwd, laptop.folder / "tmp"
        self.tmp.mkdir()
        files = {
            ".runpod/config.toml": f'[default]\napi_key = "{runpod.key}"\n',
            # Or its credential check would try every cloud that it knows.
            ".sky/config.yaml": "allowed_clouds: [runpod]\n",
            ".sky/plugins.yaml": "plugins:\n  - class: sky_ext.skypilot_bridge.Plugin\n",
            **{f".sky/catalogs/v8/{name}": text for name, text in CATALOGS.items()},
        }
        for name, text in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)
        self.env = laptop.environment() | NO_REPORTS
        del self.env["RUNPOD_API_KEY"]  # the bridge must do with SkyPilot's credential file
        self.env |= {
            "PATH": f"{SKY.parent}:{self.env['PATH']}:{prepare.TOOLS}",
            "RUNPOD_API_BASE_URL": runpod.url,
            "PIP_NO_INDEX": "1",  # it builds its own wheel for the node
            "PIP_FIND_LINKS": str(prepare.WHEELS),
            "SKYPILOT_POD_CPU_CORE_LIMIT": "1",  # these two keep its workers few
            "SKYPILOT_POD_MEMORY_GB_LIMIT": "2.5",
        }

    def start(self, *words, output=subprocess.PIPE):
        return subprocess.Popen(
            [*APART, *OWN_TMP, self.tmp, *words],
            env=self.env,
            cwd=self.cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, exit_code=0):
        print("$ sky", *arguments, flush=True)
        with ended(self.start(SKY, *arguments)) as process:
            output = process.communicate(timeout=1200)[0]
        print(output, flush=True)
        assert process.returncode == exit_code, self.logs()
        return output

    def statuses(self):
        output = self.run("status", "--refresh", "-o", "json")
        rows = json.loads(output[output.rindex("\n[") if "\n[" in output else 0 :])
        return {row["name"]: row["status"] for row in rows}

    def logs(self):
        files = [self.home / "server.log", *sorted(self.home.glob("sky_logs/*/provision.log"))]
        return "\n".join(f"{file}:\n{file.read_text()[-6000:]}" for file in files)


@contextlib.contextmanager
def ended(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def _is_up():
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{SERVER}/api/health", timeout=10):
        return True
    return False


@pytest.fixture(scope="session")
def skypilot():
    prepare.install()
    prepare.fetch_downloads()


@pytest.fixture
def node_image(skypilot, monkeypatch):
    """RunPod's look-alike, with all that SkyPilot's set-up would download."""
    usual = images.IMAGES[images.RUNPOD]
    offline = 'no-index = true\nfind-links = ["/srv/wheels"]\npython-downloads = "never"\n'
    image = dataclasses.replace(
        usual,
        env=usual.env | NO_REPORTS,
        files={"/etc/uv/uv.toml": offline},
        binds={
            "/root/.local/bin/uv": usual.binds["/usr/bin/uv"],
            "/opt/python": prepare.PYTHON,
            "/srv/wheels": prepare.WHEELS,
            "/srv/repository": prepare.REPOSITORY,
        },
        shipped=usual.shipped
        | {"/usr/local/bin/python3.10": PurePosixPath("/opt/python/bin/python3.10")},
    )
    monkeypatch.setitem(images.IMAGES, DEFAULT_IMAGE, image)


@pytest.fixture
def sky(runpod, cli, node_image):
    sky = Sky(cli, runpod)
    with (
        (sky.home / "server.log").open("w") as log,
        ended(sky.start(SKY, "api", "start", "--foreground", output=log)) as server,
    ):
        eventually(lambda: server.poll() is not None or _is_up(), 600, sky.logs)
        assert server.poll() is None, sky.logs()
        yield sky
