"""Pods on a real Kubernetes, as a user who is confined to a namespace."""

import json
import os
import re
import shutil
import signal

import pytest
import yaml

from sky_ext import testing
from sky_ext.provision.kubernetes import lifecycle
from sky_ext.provision.offers import OfferRequest
from tests.clusters.lifecycle.trial import assert_explains
from tests.fakes import images
from tests.fakes.sites import KubernetesSite, kubernetes
from tests.fakes.waiting import eventually
from tests.support.manual import ROOT, blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
full = pytest.mark.full

ONE = ("--infra", "k8s/lab", "--gpus", "H100")
NODES = [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}]
TRAINER = """step=$(cat ckpt/step 2>/dev/null || echo 0)
echo "begins at $step"
[ $step = 0 ] || exit 0
trap 'mkdir -p ckpt; echo 7 >ckpt/step; echo told; exit 0' TERM
while :; do sleep 0.1 & wait; done"""


@pytest.fixture
def site(start_site):
    return start_site(KubernetesSite())


def launch(cli, *arguments, **options):
    return cli.run("launch", "-y", "-c", "a", *arguments, **options)


def words(result):
    return " ".join(result.output.split())


def row(cli):
    return cli.status(refresh=True).get("a")


def names(site, namespace=None):
    return [pod["metadata"]["name"] for pod in site.pods(namespace)]


def kill_container(site, pod):
    """End the container from outside, as the kernel does when its memory has run out."""
    found = next(each for each in site.pods() if each["metadata"]["name"] == pod)
    node = next(each for each in site.nodes if each.hostname == found["spec"]["nodeName"])
    node.run(f"kill -{signal.SIGKILL} {site.pod_path(pod, '/').parent.name}")


def fill(site, gpus, node):
    """Have somebody else's pod take GPUs."""
    container = {"name": "main", "image": kubernetes.PYTHON, "command": ["sleep", "infinity"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    spec = {"containers": [container], "nodeName": node, "terminationGracePeriodSeconds": 0}
    metadata = {"name": f"other-{node}", "namespace": "default"}
    site.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    return lambda: site.admin("delete", "pod", metadata["name"], "-n", "default")


def test_two_pods_run_a_job_with_no_token_and_leave_no_object(cli, site):
    script = (
        'echo "$SKYPILOT_NODE_RANK has $(nvidia-smi -L | wc -l) GPUs, peers" $SKYPILOT_NODE_IPS; '
        "ls /var/run/secrets 2>/dev/null; head -c 100M /dev/zero >/dev/shm/large"
    )

    done = launch(cli, "--infra", "kubernetes/lab", "--gpus", "H100:4", "--num-nodes", 2, script)

    ips = " ".join(pod["status"]["podIP"] for pod in site.pods())
    assert f"0 has 4 GPUs, peers {ips}" in done.stdout
    assert f"1 has 4 GPUs, peers {ips}" in done.stdout
    assert "kubernetes.io" not in done.stdout
    assert site.objects() == sorted(f"pod/{name}" for name in names(site))
    assert "PRIVATE KEY" not in json.dumps(site.pods())
    assert (row(cli)["status"], row(cli)["infra"]) == ("UP", "k8s/lab")
    assert "bill" not in done.output + cli.run("down", "-y", "a").output
    assert site.objects() == []


def test_a_managed_job_is_told_of_an_eviction_and_goes_on_from_its_checkpoint(
    cli, site, jobs, task_file
):
    resources = {"infra": "k8s/lab", "accelerators": "H100"}
    jobs.launch("-d", task_file(resources=resources, checkpoints="ckpt", run=TRAINER))
    jobs.until_logged("begins at 0")
    # A later change of the context's namespace must not move the job.
    site.new_namespace("elsewhere")
    config = yaml.safe_load((file := cli.home / ".kube/config").read_text())
    for context in config["contexts"]:
        context["context"]["namespace"] = "elsewhere"
    file.write_text(yaml.safe_dump(config))
    site.admin("delete", "rolebinding", "user", "-n", "elsewhere")

    site.evict(*names(site))

    assert jobs.until("SUCCEEDED")["recoveries"] == 1
    assert re.search(r"(?s)told.*EvictionByEvictionAPI.*begins at 7", jobs.log()), jobs.log()
    eventually(lambda: not site.objects())


@full
@pytest.mark.parametrize("victim", [0, 1])
def test_an_evicted_cluster_tells_its_job_and_the_user_why(cli, site, task_file, victim):
    run = "trap 'echo told $SKYPILOT_NODE_RANK; exit' TERM; echo up; while :; do sleep 0.1; done"
    running = cli.start("launch", "-y", "-c", "a", *ONE, "--num-nodes", 2, run)
    eventually(lambda: running.stdout.count("up") == 2, 90, lambda: running.stderr)

    site.evict(names(site)[victim])

    result = running.wait()
    assert result.exit_code == 75, result
    assert "told 0" in result.stdout and "told 1" in result.stdout
    assert "EvictionByEvictionAPI" in words(result)
    assert "EvictionByEvictionAPI" in row(cli)["reason"]
    cli.run("down", "-y", "a", timeout=30)
    assert site.objects() == []


@full
def test_an_idle_head_ends_without_its_evicted_worker(cli, site):
    launch(cli, *ONE, "--num-nodes", 2, "true")
    cli.run("autostop", "a", "-i", "20s", "--down")

    site.evict(names(site)[1])

    eventually(lambda: [pod["status"]["phase"] for pod in site.pods()] == ["Succeeded"], 180)
    assert (row(cli), site.objects()) == (None, [])


@full
def test_an_idle_pod_that_holds_work_says_why_it_runs_on(cli, site, task_file):
    cli.configure(results_wait=1)
    resources = {"infra": "k8s/lab", "autostop": {"idle_minutes": "3s", "down": True}}
    task = task_file(resources=resources, run="touch other", results={"model": "./runs"})

    assert launch(cli, task, check=False).exit_code == 1

    eventually(
        lambda: "holds work that is not saved" in row(cli)["reason"], explain=lambda: row(cli)
    )
    assert [pod["status"]["phase"] for pod in site.pods()] == ["Running"]


@full
def test_a_lost_node_is_named_and_its_pod_is_not_taken_for_gone(cli, site):
    launch(cli, *ONE, "true")
    node = next(each for each in site.nodes if each.hostname == site.pods()[0]["spec"]["nodeName"])

    node.switch_off()

    eventually(lambda: f"{node.hostname} is not ready" in row(cli)["reason"], 120)
    assert len(row(cli)["reason"]) < 400
    refused = cli.run("down", "-y", "a", check=False, timeout=60)
    assert_explains(refused, rf"(?s){node.hostname}.*not ready.*--force")
    node.switch_on()
    eventually(lambda: not cli.run("down", "-y", "a", check=False).exit_code, 120)
    assert site.objects() == []


@full
def test_a_killed_container_keeps_its_files_and_says_so(cli, site):
    running = cli.start("launch", "-y", "-c", "a", *ONE, "echo kept >file; echo up; sleep 999")
    running.wait_for("up\n")

    kill_container(site, *names(site))

    result = running.wait()
    assert (result.exit_code, "ended with code 137" in words(result)) == (75, True), result
    eventually(lambda: row(cli)["status"] == "UP", explain=lambda: row(cli))
    assert "Kubernetes restarted it" in row(cli)["reason"]
    assert "kept" in cli.run("exec", "a", "cat file").stdout


@full
@pytest.mark.parametrize(
    ("restricted", "image", "user"),
    [(True, None, "1000"), (False, images.OWN_USER, "1000"), (False, images.BARE, "0")],
)
def test_two_pods_work_with_or_without_root(cli, site, restricted, image, user):
    site.new_namespace("other", restricted=restricted)
    site.introduce(cli, namespace="other")
    flags = ("--image-id", f"docker:{image}") if image else ()
    name = 'python3 -c "import getpass; print(getpass.getuser())"'
    script = f'touch ~/mine && echo "$(id -u) is $({name})"'

    done = launch(cli, *ONE, "--num-nodes", 2, *flags, script)

    assert len(re.findall(rf"\) {user} is \w+", done.stdout)) == 2, done
    assert "hello" in cli.run("ssh", "a", "echo hello").stdout
    cli.run("down", "-y", "a")
    assert site.objects("other") == []


@full
def test_an_image_without_python_is_refused_with_the_cause_where_there_is_no_root(cli, site):
    site.new_namespace("other", restricted=True)
    site.introduce(cli, namespace="other")

    failed = launch(cli, *ONE, "--image-id", f"docker:{images.BARE}", "true", check=False)

    assert_explains(failed, "lacks python3")
    assert site.objects("other") == []


@full
def test_a_private_image_is_pulled_with_a_secret_that_goes_with_the_cluster(cli, site, task_file):
    resources = {"infra": "k8s/lab", "image_id": f"docker:{kubernetes.PRIVATE}"}
    refused = launch(cli, task_file(resources=resources, run="true"), check=False)
    assert_explains(refused, "Unauthorized")
    missing = launch(cli, "--infra", "k8s", "--image-id", images.MISSING, "true", check=False)
    assert_explains(missing, "not found")
    assert site.objects() == []

    values = (*images.LOGIN, "registry.example.com")
    keys = (f"SKYPILOT_DOCKER_{name}" for name in ("USERNAME", "PASSWORD", "SERVER"))
    secrets = dict(zip(keys, values, strict=True))
    task = task_file(resources=resources, secrets=secrets, run="cat /etc/private-image")

    assert "private" in launch(cli, task).stdout
    assert sorted(each.partition("/")[0] for each in site.objects()) == ["pod", "secret"]
    cli.run("down", "-y", "a")
    assert site.objects() == []


@full
def test_a_pending_pod_shows_the_schedulers_reason_and_starts_once_there_is_room(cli, site):
    releases = [fill(site, 4, node.hostname) for node in site.nodes]
    running = cli.start("launch", "-y", "-c", "a", *ONE, "echo ran")
    running.wait_for("Insufficient nvidia.com/gpu")
    assert "Insufficient nvidia.com/gpu" in cli.status()["a"]["reason"]

    releases[0]()

    assert "ran" in running.wait(check=True).stdout


@full
def test_a_detached_job_returns_at_once_and_says_why_it_waits(cli, site, jobs):
    releases = [fill(site, 4, node.hostname) for node in site.nodes]

    jobs.launch("-d", *ONE, "true", timeout=30)

    eventually(lambda: "Insufficient nvidia.com/gpu" in jobs.row()["details"], explain=jobs.row)
    releases[0]()
    jobs.until("SUCCEEDED")


@full
@pytest.mark.parametrize("to_bucket", [False, True])
def test_an_evicted_worker_is_started_for_its_part_of_the_last_save(
    cli, site, jobs, task_file, store, served_rclone, to_bucket
):
    site.claim("homes")
    flags = site.claim("flags")
    mount = {"volumeMounts": [{"name": "flags", "mountPath": "/flags"}]}
    volume = {"name": "flags", "persistentVolumeClaim": {"claimName": "flags"}}
    patch = {"spec": {"containers": [mount], "volumes": [volume]}}
    site.introduce(cli, workdir_claim="homes", notice="10s", pod_config=patch)
    run = """echo "begins at $(cat ckpt/step)"; [ ! -e ckpt/step ] || exit 0
        mkdir -p ckpt; until [ -e /flags/asleep ]; do sleep 0.1; done
        trap 'echo late$SKYPILOT_NODE_RANK >ckpt/step; exit' TERM
        touch /flags/$SKYPILOT_NODE_RANK; while :; do sleep 0.1 & wait; done"""
    keys = {"checkpoints": "ckpt"}
    if to_bucket:
        store.put("saves", {})
        keys = {"checkpoints": {"path": "ckpt", "to": "s3://saves/run"}, **store.variables}
    resources = {"infra": "k8s/lab", "accelerators": "H100"}
    jobs.launch("-d", task_file(resources=resources, num_nodes=2, run=run, **keys))
    jobs.until_logged("begins at", times=2)

    with cli.asleep():
        (flags / "asleep").touch()
        eventually(lambda: len(os.listdir(flags)) == 3)
        site.evict(names(site)[1])
        eventually(lambda: len(names(site)) == 1)

    jobs.until("SUCCEEDED", timeout=180)
    assert "begins at late0" in jobs.log() and "begins at late1" in jobs.log(), jobs.log()


@full
def test_a_job_whose_stopped_pod_finds_no_room_can_be_cancelled(cli, site, jobs):
    site.claim("homes")
    site.introduce(cli, workdir_claim="homes", notice="5s")
    jobs.launch("-d", *ONE, "echo up; sleep 999")
    jobs.until_logged("up")
    with cli.asleep():
        site.admin("cordon", *(node.hostname for node in site.nodes))
        site.evict(*names(site))
        eventually(lambda: not names(site))
    eventually(lambda: "unschedulable" in jobs.row()["details"], explain=jobs.row)

    cli.run("jobs", "cancel", "-y", "1", check=False)

    jobs.until("CANCELLED")
    eventually(lambda: not names(site))


@full
def test_pods_that_cannot_all_start_give_their_gpus_back(cli, site):
    fill(site, 4, site.nodes[0].hostname)
    arguments = ("--infra", "k8s/lab", "--gpus", "H100:4", "--num-nodes", 2, "true")

    failed = launch(cli, *arguments, check=False, timeout=3 * lifecycle.GANG_SECONDS)

    assert "only 1 of the 2 pods" in words(failed) and "Insufficient" in words(failed)
    assert (site.objects(), cli.status()) == ([], {})


@full
def test_a_quota_is_given_the_limits_that_it_demands_and_its_refusal_is_quoted(cli, site):
    hard = {"requests.nvidia.com/gpu": "1", "limits.memory": "64Gi", "limits.cpu": "16"}
    metadata = {"name": "share", "namespace": site.namespace}
    site.apply(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}}
    )
    eventually(lambda: site.admin("get", "quota", "share", "-ojsonpath={.status.used}"))

    refused = launch(cli, *ONE, "--num-nodes", 2, "true", check=False)
    assert "exceeded quota: share" in words(refused), refused
    assert names(site) == []

    eventually(lambda: '"limits.cpu":"0"' in site.admin("get", "quota", "-ojsonpath={..used}"))
    launch(cli, *ONE, "true")
    limits = site.pods()[0]["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": "2", "memory": "8Gi", "nvidia.com/gpu": "1"}


@full
def test_a_kueue_queue_holds_the_pods_as_one_group(cli, site):
    site.introduce(cli, kueue={"local_queue_name": "research"})
    running = cli.start("launch", "-y", "-c", "a", *ONE, "--num-nodes", 2, "echo ran")
    running.wait_for("Kueue's queue research")

    metadata = [pod["metadata"] for pod in site.pods()]
    assert len({each["labels"]["kueue.x-k8s.io/pod-group-name"] for each in metadata}) == 1
    assert {each["annotations"]["kueue.x-k8s.io/pod-group-total-count"] for each in metadata} == {
        "2"
    }
    site.admit()

    assert running.wait(check=True).stdout.count(") ran") == 2


@full
def test_labels_tolerations_and_patches_reach_the_pod_and_the_tasks_are_shown(cli, site, task_file):
    for node in site.nodes:
        site.admin("taint", "node", node.hostname, "team=vision:NoSchedule")
    site.admin("create", "serviceaccount", "trainer")
    tolerations = [{"key": "team", "value": "vision", "effect": "NoSchedule"}]
    site.introduce(cli, tolerations=tolerations, custom_metadata={"labels": {"cost": "42"}})
    container = {"env": [{"name": "PORT", "value": "80"}], "securityContext": {"runAsUser": 1234}}
    section = {"service_account": "trainer", "pod_config": {"spec": {"containers": [container]}}}
    task = task_file(
        resources={"infra": "k8s/lab", "labels": {"project": "x"}},
        config={"kubernetes": section},
        run='echo "$(id -u) $PORT"; ls /var/run/secrets/kubernetes.io/serviceaccount',
    )

    done = launch(cli, task)

    assert "1234 80" in done.stdout and "token" in done.stdout
    assert '"runAsUser": 1234' in words(done) and '"serviceAccountName": "trainer"' in words(done)
    assert "vision" not in done.stderr
    assert {"cost": "42", "project": "x"}.items() <= site.pods()[0]["metadata"]["labels"].items()

    site.introduce(cli, pod_config={"spec": {"nodeSelectr": {"a": "b"}}})
    assert_explains(
        cli.run("launch", "-y", *ONE, "true", check=False), "unknown field.*nodeSelectr"
    )


@full
def test_gpus_come_from_the_nodes_or_else_from_the_settings(cli, site):
    site.introduce(cli, gpus={})
    assert_explains(launch(cli, *ONE, "true", check=False), "may not list the nodes")

    site.admin("label", "node", "lab-node1", "nvidia.com/gpu.product=NVIDIA-L40", "--overwrite")
    with site.grant(NODES, cluster_wide=True):
        assert {"L40:4", "H100-SXM:4"} <= set(cli.run("gpus", "--infra", "k8s/lab").stdout.split())
        refused = launch(cli, "--infra", "k8s/lab", "--gpus", "L4", "true", check=False)
        assert "NVIDIA-L40:4" in words(refused) and site.objects() == []
        # That node's label is wrong, which its own nvidia-smi shows.
        lied = launch(cli, "--infra", "k8s/lab", "--gpus", "L40", "true", check=False)
        assert "not L40:1" in words(lied) and site.objects() == []
        launch(cli, *ONE, "true")
    assert site.pods()[0]["spec"]["nodeName"] == "lab-node2"


@full
def test_a_limit_ends_the_pod_with_no_credential_whatever_the_job_kills(cli, site):
    refused = launch(cli, *ONE, "--max-duration", "10s", "true", check=False)
    assert "needs --down" in words(refused)
    cli.configure(grace_period=1, save_timeout=5)
    wrecker = "rm -rf ~/.sky_ext/* /usr/bin/python3* /usr/local/bin/python*; kill -9 -1"

    launch(cli, *ONE, "--max-duration", "15s", "--down", "-d", wrecker)

    assert 15 < site.pods()[0]["spec"]["activeDeadlineSeconds"] < 1300
    eventually(lambda: site.pods()[0]["status"]["phase"] == "Succeeded", 180)
    assert (row(cli), site.objects()) == (None, [])


@full
def test_the_clusters_deadline_ends_a_frozen_pod_and_cannot_be_put_off(cli, site, task_file):
    site.introduce(cli, notice="5s")
    cli.configure(grace_period=1, save_timeout=1, boot_guard=20)
    launch(cli, *ONE, "--max-duration", "45s", "--down", "true")
    longer = cli.run("autostop", "a", "--max-duration", "1h", "--down", check=False)
    assert_explains(longer, "deadline")
    assert_explains(cli.run("autostop", "a", "--cancel", check=False), "deadline")
    with_results = task_file(run="touch out", results={"out": "./runs"})
    assert_explains(cli.run("exec", "a", with_results, check=False), "would delete results")

    site.user("exec", *names(site), "--", "sh", "-c", "kill -STOP -1")

    eventually(lambda: site.pods()[0]["status"].get("reason") == "DeadlineExceeded", 120)
    assert "DeadlineExceeded" in row(cli)["reason"]
    cli.run("down", "-y", "a")
    assert site.objects() == []


@full
def test_a_workdir_on_a_claim_outlasts_an_eviction_and_goes_only_with_down(cli, site, task_file):
    home, data = site.claim("homes"), site.claim("data")
    (data / "input").write_text("from the claim\n")
    (home / "theirs").write_text("kept")
    site.introduce(cli, workdir_claim="homes")
    cli.run("volumes", "create", "sets", "--infra", "kubernetes", "--id", "data")
    resources = {"infra": "k8s/lab", "accelerators": "H100"}
    launch(cli, task_file(resources=resources, volumes={"/data": "sets"}, run="cp /data/input ."))

    site.evict(*names(site))
    eventually(lambda: not names(site))
    assert (row(cli)["status"], "evicted" in row(cli)["reason"]) == ("STOPPED", True)
    cli.run("start", "-y", "a")
    assert "from the claim" in cli.run("exec", "a", "cat input").stdout

    cli.run("stop", "-y", "a")
    site.admin("delete", "pvc", "data", "--wait=false")
    assert "deleted the volume claim data" in words(cli.run("start", "-y", "a", check=False))
    cli.run("down", "-y", "a")
    eventually(lambda: site.objects() == ["persistentvolumeclaim/homes"], explain=site.objects)
    assert (os.listdir(home), os.listdir(data)) == (["theirs"], ["input"])
    cli.run("volumes", "create", "mine", "--infra", "k8s", "--id", "homes")
    assert_explains(cli.run("volumes", "delete", "-y", "mine", check=False), "does not delete")


@full
def test_orphans_are_found_by_label_and_deleted_with_their_files(cli, site):
    home = site.claim("homes")
    site.introduce(cli, workdir_claim="homes")
    launch(cli, *ONE, "true")
    cli.run("launch", "-y", "-c", "b", *ONE, "true")
    site.evict(names(site)[1])
    eventually(lambda: len(names(site)) == 1)
    for file in cli.state.glob("state.db*"):
        file.unlink()

    found = cli.status(refresh=True)

    assert [each["status"] for each in found.values()] == ["ORPHAN", "ORPHAN"]
    cli.run("down", "-y", *found)
    assert (site.objects(), os.listdir(home)) == (["persistentvolumeclaim/homes"], [])


@full
def test_a_cluster_stays_with_its_context_and_is_never_taken_for_gone(cli, site, start_site):
    launch(cli, *ONE, "true")
    file = cli.home / ".kube/config"
    original = shutil.copy(file, cli.home / "original")
    site.new_namespace("elsewhere")
    cli.configure(kubernetes={"namespace": "elsewhere"})
    assert (
        cli.run("status", "--refresh", "-o", "json", env={"KUBECONFIG": "none"}).json[0]["status"]
        == "UP"
    )

    start_site(KubernetesSite())  # Its context has the same name.
    assert "another cluster" in words(cli.run("status", "--refresh", check=False))
    assert_explains(cli.run("down", "-y", "a", check=False), "another cluster")
    shutil.copy(original, file)

    site.control.switch_off()
    assert_explains(cli.run("down", "-y", "a", check=False), "Could not ask k8s/lab")
    assert "a" in cli.status()
    site.control.switch_on()
    eventually(lambda: not cli.run("down", "-y", "a", check=False).exit_code)
    assert site.objects() == []


@full
def test_a_full_cluster_of_ones_own_gives_way_to_a_rented_machine(cli, site, pods):
    cli.configure(use_first=["kubernetes/lab"])
    arguments = ("--gpus", "H100", "--race-after", "5s", "true")
    cli.run("launch", "-y", "-c", "own", *arguments)
    assert (cli.status()["own"]["infra"], pods.nodes) == ("k8s/lab", [])
    cli.run("down", "-y", "own")

    for node in site.nodes:
        fill(site, 4, node.hostname)
    launch(cli, *arguments)

    assert cli.status()["a"]["infra"].startswith("runpod")
    eventually(lambda: not site.objects())


@full
def test_it_keeps_the_contract(cli, site, cloud_env):
    site.claim("homes")
    site.introduce(cli, workdir_claim="homes")
    cloud_env()
    settings = yaml.safe_load((cli.state / "config.yaml").read_text())["kubernetes"]

    testing.check_package("k8s")
    testing.check_lifecycle("k8s", OfferRequest(num_nodes=2, disk_gb=0), settings, timeout=120)


@full
def test_the_pages_role_is_the_one_that_the_tests_have_and_less_is_named(cli, site):
    (role,) = (
        yaml.safe_load(e) for e in blocks(ROOT / "docs/clouds/kubernetes.md", "yaml") if "Role" in e
    )

    def rights(rules):
        return {(what, verb) for e in rules for what in e["resources"] for verb in e["verbs"]}

    assert rights(role["rules"]) == rights(kubernetes.RULES)
    assert "ready" in cli.run("check", "kubernetes").stdout

    role["rules"] = [rule for rule in kubernetes.RULES if rule["resources"] != ["pods/exec"]]
    site.apply(role | {"metadata": {"name": "user", "namespace": site.namespace}})
    eventually(lambda: cli.run("check", "k8s", check=False).exit_code)
    assert_explains(launch(cli, *ONE, "true", check=False), "may not create pods/exec")
    assert site.objects() == []
