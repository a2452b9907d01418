"""The Kubernetes site behaves as a real cluster does, and leaves this machine as it was."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.fakes import images, network, orphans, releases
from tests.fakes.sites import KubernetesSite, cgroups, kubernetes
from tests.fakes.sites.kubernetes.machines import KERNEL_SETTINGS
from tests.fakes.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOLERANT = [{"key": "nvidia.com/gpu", "operator": "Exists"}]


@pytest.fixture
def site(start_site):
    return start_site(KubernetesSite())


def pod(name, image=kubernetes.PYTHON, gpus=0, labels=(), container=(), **spec):
    main = {"name": "main", "image": image, "command": ["sleep", "infinity"], **dict(container)}
    main["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    spec = {"containers": [main], "restartPolicy": "Never", **spec}
    metadata = {"name": name, "labels": dict(labels)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def status(site, name):
    return json.loads(site.user("get", "pod", name, "-ojson"))["status"]


def start(site, *pods):
    for each in pods:
        site.user("create", "-f-", input=json.dumps(each))
    for name in (each["metadata"]["name"] for each in pods):
        eventually(lambda name=name: status(site, name)["phase"] == "Running", explain=site.log)


def inside(site, name, script):
    return site.user("exec", name, "--", "sh", "-ec", script).strip()


def pull_error(site, name):
    def messages():
        failed = f"--field-selector=involvedObject.name={name},reason=Failed"
        return site.user("get", "events", failed, "-ojsonpath={.items[*].message}")

    return eventually(messages, explain=site.log)


def kubectl(cli, *arguments, input=""):
    command = ["kubectl", *arguments]
    options = {"capture_output": True, "text": True, "input": input}
    return subprocess.run(command, env=cli.environment(), **options)


def this_machine():
    settings = [*KERNEL_SETTINGS, "kernel/pid_max", "fs/inotify/max_user_watches"]
    return {
        "settings": {name: Path("/proc/sys", name).read_text() for name in settings},
        "cgroups": list(cgroups.unified().rglob(f"sky-ext-test-{os.getpid()}-*")),
        "mounts": Path("/proc/thread-self/mounts").read_text(),
        "processes": set(orphans.descendants(os.getpid())),
    }


def test_pods_get_their_gpus_and_a_network_and_nothing_is_left(private_network, tmp_path):
    (tmp_path / "lent").write_text("lent")
    before = this_machine()

    with KubernetesSite(shared=[tmp_path]) as site:
        serving = {"command": ["python", "-m", "http.server", "-d", str(tmp_path), "80"]}
        start(site, pod("a", gpus=3, container=serving))
        start(site, pod("b", gpus=2, tolerations=TOLERANT), pod("none"))
        address = status(site, "a")["podIP"]
        fetch = "curl -s --retry 20 --retry-connrefused --retry-delay 1"

        assert [each["spec"]["nodeName"] for each in site.pods()[:2]] == ["lab-node1", "lab-node2"]
        assert [inside(site, name, "nvidia-smi -L | wc -l") for name in "ab"] == ["3", "2"]
        assert inside(site, "none", "command -v nvidia-smi || command -v sshd || :") == ""
        assert inside(site, "b", f"{fetch} {address}/lent") == "lent"
        with releases.serve_folder(tmp_path, network.HUB) as server:
            assert inside(site, "b", f"{fetch} {server.url}/lent") == "lent"
        with pytest.raises(OSError, match="unreachable"):
            socket.create_connection((address, 80))
        assert this_machine()["settings"] == before["settings"]

    assert this_machine() == before


def test_images_are_pulled_as_they_would_be(site):
    user, password = images.LOGIN
    login = [f"--docker-username={user}", f"--docker-password={password}"]
    server = "--docker-server=registry.example.com"
    site.user("create", "secret", "docker-registry", "login", server, *login)
    names = {"env": images.WITH_ENV, "user": images.OWN_USER, "home": images.OWN_HOME}
    names |= {"bare": images.BARE, "empty": images.NO_PACKAGES, "python": kubernetes.PYTHON}
    start(site, *(pod(name, image) for name, image in names.items()))
    start(site, pod("private", kubernetes.PRIVATE, imagePullSecrets=[{"name": "login"}]))
    install = "{ apt-get update; apt-get install -y --no-install-recommends python3; } >/dev/null"

    assert inside(site, "env", 'image-tool; echo "$IMAGE_GREETING"').splitlines() == [
        "image tool",
        images.ENV["IMAGE_GREETING"],
    ]
    for name in ("user", "home"):
        assert inside(site, name, "touch ~/.cache/new; echo $(id -u) ~") == "1000 /home/user"
    assert inside(site, "bare", f"command -v python3 || {install}; python3 -c 'print(1)'") == "1"
    assert inside(site, "empty", "command -v python3 || command -v apt-get || :") == ""
    inside(site, "python", "pip install cowsay; python -m venv /env; /env/bin/pip install six")
    assert site.pod_path("private", "/etc/private-image").read_text() == "private\n"

    site.reset()
    site.apply(pod("private", kubernetes.PRIVATE), pod("missing", images.MISSING))

    assert "authoriz" in pull_error(site, "private").lower()
    assert "not found" in pull_error(site, "missing")


def test_the_user_is_confined_and_a_reset_undoes_what_a_test_did(cli, site):
    site.introduce(cli, gpus="H100")
    site.new_namespace("strict", restricted=True)
    site.claim("data", "strict")
    folder = site.claim("data")
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    mounts = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    start(site, pod("writer", images.OWN_USER, container=mounts, volumes=volumes))
    inside(site, "writer", "echo kept >/data/file")
    site.apply(pod("queued", labels={kubernetes.QUEUE_LABEL: "team"}))
    refusal = kubectl(cli, "--context=strict", "create", "-f-", input=json.dumps(pod("root")))

    assert yaml.safe_load((cli.state / "config.yaml").read_text()) == {
        "kubernetes": {"context_configs": {"lab": {"gpus": "H100"}}}
    }
    assert "violates PodSecurity" in refusal.stderr
    assert (folder / "file").read_text() == "kept\n"
    assert site.objects() == ["persistentvolumeclaim/data", "pod/queued", "pod/writer"]
    with site.grant([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}], True):
        assert "lab-node2" in kubectl(cli, "get", "nodes").stdout
    assert "Forbidden" in kubectl(cli, "get", "nodes").stderr
    assert status(site, "queued")["conditions"][0]["reason"] == "SchedulingGated"
    assert site.admit() == ["queued"]
    eventually(lambda: status(site, "queued")["phase"] == "Running", explain=site.log)
    site.evict("writer")
    assert "EvictionByEvictionAPI" in json.dumps(status(site, "writer")["conditions"])

    site.admin("taint", "node", "lab-node1", "mine=yes:NoSchedule")
    site.admin("delete", "role", "user")
    site.admin("cordon", "lab-node1")
    site.nodes[1].disconnect()
    site.reset()

    assert site.objects() == []
    assert site.admin("get", "pv", "-oname") == ""
    assert "strict" not in site.admin("get", "namespaces")
    assert [node.run("pgrep -fx 'sleep infinity'", check=False) for node in site.nodes] == ["", ""]
    start(site, pod("a", gpus=4), pod("b", gpus=4, tolerations=TOLERANT))


def test_a_node_can_lose_power_and_come_back(site):
    start(site, pod("lost", gpus=4))

    site.nodes[0].switch_off()
    eventually(lambda: "NotReady" in site.admin("get", "node", "lab-node1"), explain=site.log)
    site.nodes[0].switch_on()

    eventually(lambda: status(site, "lost")["phase"] == "Failed", explain=site.log)
    start(site, pod("next", gpus=4))
    assert inside(site, "next", "nvidia-smi -L | wc -l") == "4"
    site.control.switch_off()
    site.reset()
    start(site, pod("last", gpus=4))
