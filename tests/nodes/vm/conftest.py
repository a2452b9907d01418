import contextlib
import hashlib
import json

import pytest

OCI = "application/vnd.oci.image"


@pytest.fixture(scope="session", autouse=True)
def qemu():
    from tests.nodes.vm import prepare

    prepare.ensure()


@pytest.fixture
def cloud(cli, start_fake, monkeypatch):
    """The fake Nebius, whose VMs are real."""
    from tests.fakes import cloud
    from tests.nodes.vm import machine

    print("qemu uses", "KVM" if machine.has_kvm() else "software emulation")
    monkeypatch.setattr(cloud, "Machine", machine.QemuMachine)
    nebius = start_fake("nebius")
    nebius.boot_delay = 0
    cli.configure(provision_timeout="30m", ssh_timeout="30m", plan_timeout=120)
    yield nebius
    for node in nebius.nodes:
        print(node.machine.console()[-3000:])


@pytest.fixture
def registry(private_network):
    """A registry's address, from which Docker can pull `images:tiny` and `images:debian`."""
    from tests.fakes import prepare, web
    from tests.nodes.vm.prepare import IMAGES

    blobs = {}

    def keep(kind, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        blobs[digest] = (f"{OCI}.{kind}", data)
        return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(data)}

    def respond(request):
        kind, data = blobs.get(request.path.rpartition("/")[2], ("application/json", b"{}"))
        return web.Response(200, data, {"Content-Type": kind})

    for tar in IMAGES.glob("*.tar"):
        layer = keep("layer.v1.tar", tar.read_bytes())
        config = {
            "os": "linux",
            "architecture": "amd64",
            "config": {"Env": [f"PATH={prepare.SYSTEM_PATH}", "FROM_IMAGE=yes"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        }
        manifest = {
            "schemaVersion": 2,
            "config": keep("config.v1+json", json.dumps(config).encode()),
            "layers": [layer],
        }
        blobs[tar.stem] = blobs[keep("manifest.v1+json", json.dumps(manifest).encode())["digest"]]
    with contextlib.closing(web.Server(respond, crashes=[])) as server:
        yield server.url.removeprefix("http://")
