"""What needs no cluster: which contexts are asked, and how labels, patches and pods are read."""

import copy

import pytest

from sky_ext import errors
from sky_ext.config import Config
from sky_ext.provision import boot, registry
from sky_ext.provision.instances import InstanceState, NodeSetup
from sky_ext.provision.kubernetes import hardware, nodes, pods
from sky_ext.provision.kubernetes.api import Place
from tests.fakes import releases

KUBECONFIG = """clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
contexts: [{name: lab, context: {cluster: c}}, {name: production, context: {cluster: c}}]
current-context: production
"""
SHAPE = pods.Shape("image", {"cpu": "2", "memory": "8Gi"}, {}, None, {}, 120, None)
CLUSTER = "sx-a-0123abcd-012345"


@pytest.fixture
def calls(cli):
    """Give the user a kubeconfig, and a kubectl that notes its calls. Return those."""
    (folder := cli.home / ".kube").mkdir()
    (folder / "config").write_text(KUBECONFIG)
    real, noted = releases.kubernetes("client") / "kubectl", folder / "calls"
    (folder / "kubectl").write_text(f'#!/bin/sh\necho "$@" >>{noted}\nexec {real} "$@"\n')
    (folder / "kubectl").chmod(0o755)
    cli.env["PATH"] = f"{folder}:{cli.environment()['PATH']}"
    noted.touch()
    return noted.read_text


def planned(section, of_task=None):
    settings = registry.load("k8s", Config(clouds={"k8s": section}), of_task).settings
    return pods.planned(SHAPE, [each.patch for each in settings.layers("lab")])


def test_a_kubeconfig_that_merely_exists_is_never_read(cli, runpod, calls, task_file):
    task = task_file(run="true", config={"kubernetes": {"autoscaler": "gke"}})
    for command in ("check", "gpus H100", "status --refresh", f"validate {task}"):
        cli.run(*command.split())

    assert "runpod" in cli.run("launch", "--dryrun", task).output
    assert calls() == ""


def test_the_current_context_is_no_default(cli, calls):
    unnamed = cli.run("launch", "--dryrun", "--infra", "kubernetes", "true", check=False)
    mistyped = cli.run("launch", "--dryrun", "--infra", "k8s/lba", "true", check=False)

    assert (unnamed.exit_code, "the contexts lab, production" in unnamed.stdout) == (1, True)
    assert (mistyped.exit_code, "Did you mean 'lab'?" in mistyped.stdout) == (1, True)
    assert "--context" not in calls()


def test_a_context_in_use_first_is_searched_for_orphans_and_no_other_is(cli, calls):
    cli.configure(use_first=["kubernetes/lab"])

    cli.run("status", "--refresh", check=False)

    assert "--context=lab" in calls() and "production" not in calls()


@pytest.mark.parametrize("key", ["kubeconfig", "pinned"])
@pytest.mark.parametrize("section", ["kubernetes", "k8s", "Kubernetes", "K8S"])
def test_a_task_file_cannot_name_a_kubeconfig(cli, calls, task_file, section, key):
    value = "mine" if key == "kubeconfig" else {"lab": {"namespace": "a", "kubeconfig": ["mine"]}}
    task = task_file(resources={"infra": "k8s/lab"}, config={section: {key: value}}, run="true")

    refused = cli.run("launch", "--dryrun", task, check=False)

    assert (refused.exit_code, key in refused.stderr, calls()) == (2, True, "")


@pytest.mark.parametrize(
    ("labels", "models"),
    [
        ({"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}, ["H100-SXM"]),
        ({"nvidia.com/gpu.product": "NVIDIA-L40"}, ["L40"]),
        ({"nvidia.com/gpu.product": "NVIDIA-L40S"}, ["L40S"]),
        ({"nvidia.com/gpu.product": "NVIDIA-A10"}, ["A10"]),
        ({"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}, ["A100-40GB-SXM"]),
        ({"nvidia.com/gpu.product": "NVIDIA-A100-80GB-PCIe"}, ["A100-80GB-PCIe"]),
        ({"nvidia.com/gpu.product": "Tesla-T4"}, ["T4"]),
        ({"nvidia.com/gpu.product": "NVIDIA-GeForce-RTX-4090"}, ["RTX4090", "RTX4090-48GB"]),
        ({"nvidia.com/gpu.product": "Tesla-T4-SHARED"}, []),
        ({"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.replicas": "10"}, []),
        ({"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}, []),
        ({"nvidia.com/gpu.product": "NVIDIA-L400"}, []),
        ({"cloud.google.com/gke-accelerator": "nvidia-l4"}, ["L4"]),
        ({"cloud.google.com/gke-accelerator": "nvidia-tesla-a100"}, ["A100-40GB-SXM"]),
        ({"cloud.google.com/gke-accelerator": "nvidia-h100-mega-80gb"}, ["H100-SXM"]),
        ({"karpenter.k8s.aws/instance-gpu-name": "a10g"}, ["A10G"]),
        (
            {
                "karpenter.k8s.aws/instance-gpu-name": "a100",
                "karpenter.k8s.aws/instance-gpu-memory": "81920",
            },
            ["A100-80GB-SXM", "A100-80GB-PCIe"],
        ),
        ({"gpu.nvidia.com/class": "H100_NVLINK_80GB"}, ["H100-SXM"]),
        ({"gpu.nvidia.com/class": "A100_PCIE_40GB"}, ["A100-40GB-PCIe"]),
        ({"gpu.nvidia.com/class": "RTX_A6000"}, ["RTXA6000"]),
        ({"nebius.com/gpu-name": "H200"}, ["H200-SXM", "H200-NVL"]),
        ({"skypilot.co/accelerator": "l4"}, ["L4"]),
        ({"beta.amd.com/gpu.device-id.74a1": "8"}, ["MI300X"]),
        ({}, []),
    ],
    ids=str,
)
def test_a_model_is_read_by_its_whole_name(labels, models):
    resource = "amd.com/gpu" if "amd" in str(labels) else "nvidia.com/gpu"
    sizes = {resource: "8", "cpu": "95900m", "memory": "1048576Mi"}

    machine = hardware.machine({"metadata": {"labels": labels}, "status": {"allocatable": sizes}})

    assert [each.name for each in machine.kind.models] == models
    assert dict(machine.kind.selector).items() <= labels.items()
    assert (machine.gpus, round(machine.cpus, 1), machine.memory_gb) == (8, 95.9, 1024)


def test_patches_add_up_and_each_value_gets_its_type():
    def patch(container, **spec):
        return {"pod_config": {"spec": {"containers": [container], **spec}}}

    key = {"name": "key", "secret": {"secretName": "123", "defaultMode": "0400"}}
    section = patch({"env": [{"name": "A", "value": "1"}, {"name": "B", "value": "true"}]})
    section["context_configs"] = {"lab": patch({}, hostIPC="true", volumes=[key])}
    section["tolerations"] = [{"key": "team", "value": "7", "tolerationSeconds": "60"}]
    changes = {"name": "ray-node", "env": [{"name": "A", "value": "$(B) {{ x }}"}]}
    changes["resources"] = {"limits": {"memory": "4Gi"}}

    spec = planned(section, patch(changes, nodeSelector={"pool": "1"}))["spec"]

    (container,) = spec["containers"]
    env = {each["name"]: each.get("value") for each in container["env"]}
    assert (container["name"], env["A"], env["B"]) == ("node", "$(B) {{ x }}", "true")
    assert container["resources"] == {"requests": {"cpu": "2"}, "limits": {"memory": "4Gi"}}
    assert spec["volumes"][-1]["secret"] == {"secretName": "123", "defaultMode": 0o400}
    assert spec["tolerations"] == [{"key": "team", "value": "7", "tolerationSeconds": 60}]
    assert (spec["hostIPC"], spec["nodeSelector"]) == (True, {"pool": "1"})
    assert spec["automountServiceAccountToken"] is False


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"pod_config": {"containers": []}}, "`metadata` and `spec`"),
        ({"pod_config": {"spec": "x"}}, "key: value"),
        ({"pod_config": {"metadata": {"name": "x"}}}, "labels and annotations"),
        ({"pod_config": {"spec": {"restartPolicy": "Always"}}}, "restartPolicy"),
        ({"pod_config": {"spec": {"hostPID": "true"}}}, "process 1"),
        ({"pod_config": {"spec": {"containers": [{"command": ["x"]}]}}}, "command"),
        ({"pod_config": {"spec": {"containers": [{"name": "helper"}]}}}, "sidecar"),
        ({"pod_config": {"spec": {"containers": {"env": "x"}}}}, "a list"),
        (
            {
                "pod_config": {
                    "spec": {"containers": [{"resources": {"limits": {"amd.com/gpu": "8"}}}]}
                }
            },
            "accelerators",
        ),
        ({"custom_metadata": {"labels": {"sky-ext/cluster": "x"}}}, "finds its pods"),
        ({"gpus": "H1000"}, "not a GPU"),
        ({"gpus": {"H100": {}, "L4": {}}}, "each needs"),
        ({"namespace": "../other"}, "no name"),
        ({"remote_identity": "SERVICE_ACCOUNT"}, "makes no service account"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_work_is_refused_with_the_cause(section, cause):
    with pytest.raises(errors.WrongSettings, match=cause):
        planned(section)


def test_a_refused_pod_is_adapted_and_keeps_what_the_user_chose():
    pod = planned({"pod_config": {"spec": {"securityContext": {"runAsUser": "4321"}}}})

    strict = pods.adapted(pod, 'violates PodSecurity "restricted:latest"')

    assert strict["spec"]["securityContext"]["runAsUser"] == 4321
    assert strict["spec"]["securityContext"]["runAsNonRoot"] is True
    assert pods.adapted(strict, "violates PodSecurity") is None


OOM = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}
DISK = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi."


@pytest.mark.parametrize(
    ("status", "container", "state", "words"),
    [
        ({}, {"state": {"running": {}}, "lastState": OOM}, "RUNNING", "out of memory (OOMKilled"),
        ({}, {"state": OOM}, "PENDING", "out of memory (OOMKilled, at its limit of 8Gi"),
        ({"phase": "Failed", "reason": "Evicted", "message": DISK}, {}, "FAILED", DISK[:-1]),
        (
            {"phase": "Pending"},
            {"state": {"waiting": {"reason": "ErrImagePull", "message": "i/o timeout"}}},
            "PENDING",
            "ErrImagePull: i/o timeout",
        ),
    ],
)
def test_a_pod_is_reported_in_the_clusters_own_words(status, container, state, words):
    pod = copy.deepcopy(planned({}))
    pod["metadata"]["name"], pod["spec"]["nodeName"] = f"{CLUSTER}-head", "n1"
    pod["spec"]["containers"][0]["resources"]["limits"] = {"memory": "8Gi"}
    pod["status"] = {"phase": "Running", "containerStatuses": [{"name": "node", **container}]}
    pod["status"] |= status

    (node,) = nodes.nodes_of(Place("lab", "team", (), ""), CLUSTER, [pod], None)

    assert node.state is InstanceState[state]
    assert words in f"{node.reason} {node.warning}"
    assert bool(node.failure) == (state == "FAILED")


def test_a_fallback_alone_gives_a_node_no_halt():
    setup = NodeSetup(halt_fallback="echo fallback")

    assert "echo fallback" not in boot.build(setup, "key", 60, container=True).text
