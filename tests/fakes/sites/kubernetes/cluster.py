"""What a test sees of the Kubernetes site, and does to it."""

import contextlib
import itertools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import yaml

from tests.fakes import network, registry, releases
from tests.fakes.machine import Disk
from tests.fakes.sites import cgroups
from tests.fakes.sites.host import H100, SILENCE, USER
from tests.fakes.sites.kubernetes import machines, pod_images
from tests.fakes.sites.kubernetes.pods import Pod
from tests.fakes.sites.site import Site
from tests.fakes.waiting import eventually

GPUS = replace(H100, count=4)
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
DISK_GB = 4000
QUEUE_LABEL, QUEUE_GATE = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/admission"
# All that the user may do, and only in her namespace.
RULES = [
    {"apiGroups": [""], "resources": [resource], "verbs": verbs.split()}
    for resource, verbs in {
        "pods": "get list watch create delete",
        "pods/exec": "create get",
        "pods/log": "get",
        "events": "list",
        "secrets": "create delete",
        "persistentvolumeclaims": "get list",
        "configmaps": "get list create delete",
    }.items()
]
RBAC = "rbac.authorization.k8s.io"
# The kinds outside namespaces that `reset` clears of what tests have added.
CLUSTER_KINDS = "persistentvolumes,priorityclasses,runtimeclasses,storageclasses"
_numbers = itertools.count(1)


class KubernetesSite(Site):
    provisioner, namespace = "k8s", "team"

    def __init__(self, name="lab", nodes=2, restricted=False, **node_options):
        """`node_options` are for every node. The last node has the taint of GPU nodes.

        If `restricted`, the user's namespace is under that level of Pod Security.
        """
        super().__init__(name=name, **{"gpus": GPUS} | node_options)
        self.nodes = []
        self._count, self._restricted = nodes, restricted
        self._contexts = {name: self.namespace}
        self._laptops = []

    def introduce(self, laptop, **settings):
        """Give a laptop kubectl and the user's kubeconfig, and the context these settings.

        The user may not list nodes, so by default the settings state the GPUs.
        """
        self._laptops.append(laptop)
        laptop.env["KUBECONFIG"] = str(laptop.home / ".kube/config")
        laptop.env["PATH"] = f"{releases.kubernetes('client')}:{laptop.environment()['PATH']}"
        self._write_kubeconfigs()
        written = laptop.state / "config.yaml"
        before = yaml.safe_load(written.read_text()) if written.exists() else {}
        contexts = before.get("kubernetes", {}).get("context_configs", {})
        product = self.nodes[0].gpus.name
        stated = {"gpus": {product: {"nvidia.com/gpu.product": product.replace(" ", "-")}}}
        laptop.configure(kubernetes={"context_configs": contexts | {self.name: stated | settings}})

    def admin(self, *arguments, input="", check=True):
        """Run kubectl with every right, by default in the user's namespace, and return stdout."""
        return self._kubectl("admin", arguments, input, check)

    def user(self, *arguments, input="", check=True):
        return self._kubectl("user", arguments, input, check)

    def apply(self, *objects):
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.admin("apply", "--validate=false", "-f-", input=json.dumps(listing))

    def pods(self, namespace=None):
        return self._get("pods", "-n", namespace or self.namespace)["items"]

    def objects(self, namespace=None):
        """Every object in the namespace as kind/name, but for events and those it came with."""
        return sorted(self._list(self._kinds, namespace) - self._furniture)

    def evict(self, pod, namespace=None):
        """Ask for the pod's eviction, as a drain does. It has its grace period to end."""
        path = f"/api/v1/namespaces/{namespace or self.namespace}/pods/{pod}/eviction"
        eviction = _object("policy/v1", "Eviction", pod)
        self.admin("create", "--raw", path, "-f-", input=json.dumps(eviction))

    def admit(self, namespace=None):
        """Let the pods that wait in a queue be scheduled, as Kueue would. Return their names."""
        names, gate = [], {"name": QUEUE_GATE}
        for pod in self.pods(namespace):
            if gate in (gates := pod["spec"].get("schedulingGates", [])):
                names.append(pod["metadata"]["name"])
                patch = {"spec": {"schedulingGates": [each for each in gates if each != gate]}}
                place = ["-n", pod["metadata"]["namespace"], "--type=merge"]
                self.admin("patch", "pod", names[-1], *place, "-p", json.dumps(patch))
        return names

    @contextlib.contextmanager
    def grant(self, rules, cluster_wide=False):
        """Give the user more rights for a while. The rules are a Role's, as in `RULES`."""
        name, kind = f"grant-{next(_numbers)}", "ClusterRole" if cluster_wide else "Role"
        # The API takes a moment to heed a change, which this right of no use makes visible.
        sign = {"apiGroups": [""], "resources": ["pods"], "verbs": [name]}

        def is_heeded():
            return self.user("auth", "can-i", name, "pods", check=False).strip() == "yes"

        self.apply(*_role(kind, name, [*rules, sign], None if cluster_wide else self.namespace))
        try:
            eventually(is_heeded)
            yield
        finally:
            self.admin("delete", f"{kind},{kind}Binding", name, "--ignore-not-found")
            eventually(lambda: not is_heeded())

    def new_namespace(self, name, restricted=False):
        """Add a namespace in which the user has the same rights, and a context of that name."""
        self._add_namespace(name, restricted)
        self._contexts[name] = name
        self._write_kubeconfigs()

    def claim(self, name, namespace=None):
        """Make a bound claim on a folder that all nodes have, and return that folder."""
        namespace, volume = namespace or self.namespace, f"volume-{next(_numbers)}"
        (folder := self._volumes.path / volume).mkdir()
        folder.chmod(0o777)
        both, size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}, {"storage": "1Ti"}
        offer = both | {"capacity": size, "hostPath": {"path": f"{machines.VOLUMES}/{volume}"}}
        wish = both | {"resources": {"requests": size}, "volumeName": volume}
        self.apply(_object("v1", "PersistentVolume", volume, spec=offer))
        eventually(lambda: self._get("pv", volume)["status"]["phase"] == "Available")
        self.apply(_object("v1", "PersistentVolumeClaim", name, namespace, spec=wish))
        eventually(lambda: self._get("pvc", name, "-n", namespace)["status"]["phase"] == "Bound")
        return folder

    def pod_path(self, pod, inside, namespace=None):
        """A file in a running pod's first container. Absolute symlinks do not follow."""
        found = self._get("pod", pod, "-n", namespace or self.namespace)
        return Pod(self, found).path(inside)

    def reset(self):
        """Remove what tests have made, and mend the machines, so that the site is as new."""
        for machine in self.machines:
            if machine.running:
                machine.run(f"while ip rule delete {SILENCE}; do :; done", check=False)
            else:
                machine.switch_on()
        self._laptops.clear()
        self._contexts = {self.name: self.namespace}
        self._write_kubeconfigs()
        for name in self._list("namespaces") - self._cluster_furniture:
            self._remove_namespace(name.partition("/")[2])
        self._empty(self.namespace, self._furniture)
        # A test may have changed it, or the user's Role.
        self._add_namespace(self.namespace, self._restricted)
        if added := self._list(CLUSTER_KINDS) - self._cluster_furniture:
            self.admin("delete", *added)
        for folder in self._volumes.path.iterdir():
            shutil.rmtree(folder)
        for node in self.nodes:
            node.clear()
        self._describe_nodes()

    def log(self):
        return "\n".join(machine.log() for machine in self.machines)

    def _start(self):
        self.folder = network.scratch("site")
        self._exit.callback(shutil.rmtree, self.folder)
        self._build()
        admin = {"admin": self.namespace}
        config = machines.kubeconfig(self.control, machines.ADMIN_TOKEN, admin)
        (self.folder / "admin").write_text(json.dumps(config))
        self._write_kubeconfigs()
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda machine: machine.switch_on(), self.machines))
        self.apply(*_queueing())
        self._add_namespace(self.namespace, self._restricted)
        kinds = self.admin("api-resources", "--namespaced", "--verbs=list", "-oname").split()
        self._kinds = ",".join(kind for kind in kinds if kind.partition(".")[0] != "events")
        self._furniture = self._list(self._kinds)
        self._cluster_furniture = self._list(f"namespaces,{CLUSTER_KINDS}")
        eventually(lambda: len(self._list("nodes")) == self._count, explain=self.log)
        self._describe_nodes()

    def _build(self):
        self.registry = registry.start_for_containerd(pod_images.manifest)
        self._exit.callback(self.registry.close)
        self._volumes = self._new_disk()
        self.control = self._keep(machines.ControlPlane(hostname=f"{self.name}-control"))
        if self._relayed:
            self.control.publish(machines.API_PORT)
        for number in range(1, self._count + 1):
            cgroup = cgroups.child(cgroups.unified(), "", f"{self._number}-node{number}")
            mounts = {"/run/cgroup": self._exit.enter_context(cgroup)}
            mounts[machines.VOLUMES] = self._volumes
            # Overlays cannot be kept on the overlay that is the node's root.
            mounts |= {f"/var/lib/{name}": self._new_disk() for name in ("containerd", "kubelet")}
            node = machines.Node(
                hostname=f"{self.name}-node{number}",
                mounts=mounts,
                pod_range=f"10.{128 + self._number % 128}.{number}.0/24",
                taints=(GPU_TAINT,) if number == self._count else (),
                **self._host_options,
            )
            self.nodes.append(self._keep(node))
            self._exit.enter_context(network.answering(node.pod_range, node.address))
        for node in self.nodes:
            node.join(self.control, self.nodes, self.registry.url)

    def _new_disk(self):
        disk = Disk(DISK_GB)
        self._exit.callback(disk.destroy)
        return disk

    def _keep(self, machine):
        self._exit.callback(machine.destroy)
        self.machines.append(machine)
        return machine

    def _describe_nodes(self):
        """Do what NVIDIA's operator would, undo what tests did, and wait until pods can come."""
        for node in self.nodes:
            eventually(lambda node=node: self._is_as_new(node), 120, self.log)

    def _is_as_new(self, node):
        found = self._get("node", node.hostname)
        labels, spec, status = found["metadata"]["labels"], found["spec"], found["status"]
        count = {"nvidia.com/gpu": str(node.gpus.count)}
        wanted = {key: value for key, value in labels.items() if key in machines.OWN_LABELS}
        wanted["nvidia.com/gpu.product"] = node.gpus.name.replace(" ", "-")
        taints = spec.get("taints", [])
        # The control plane's own taints go when their cause does.
        own = [taint for taint in taints if taint["key"].startswith("node.kubernetes.io/")]
        given = [taint for taint in taints if taint not in own]
        patch = ["patch", "node", node.hostname, "--type=merge", "-p"]
        if labels != wanted or given != [*node.taints] or spec.get("unschedulable"):
            metadata = {"labels": dict.fromkeys(labels) | wanted}
            metadata["resourceVersion"] = found["metadata"]["resourceVersion"]
            spec = {"unschedulable": None, "taints": [*own, *node.taints]}
            self.admin(*patch, json.dumps({"metadata": metadata, "spec": spec}), check=False)
            return False
        if not count.items() <= status["allocatable"].items():
            sizes = {"status": {"capacity": count, "allocatable": count}}
            self.admin(*patch, json.dumps(sizes), "--subresource=status")
            return False
        conditions = {each["type"]: each["status"] for each in status["conditions"]}
        return conditions["Ready"] == "True" and not own

    def _add_namespace(self, name, restricted=False):
        namespace = _object("v1", "Namespace", name)
        level = "restricted" if restricted else "privileged"  # The second is the default.
        namespace["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": level}
        self.apply(namespace, *_role("Role", "user", RULES, name))
        needed = {"serviceaccount/default", "configmap/kube-root-ca.crt"}  # Every pod mounts them.
        eventually(lambda: needed <= self._list("serviceaccounts,configmaps", name), 120, self.log)

    def _remove_namespace(self, name):
        """Its controller would let five seconds pass before it began."""
        self.admin("delete", "namespace", name, "--wait=false")
        self._empty(name, set())
        finalize = ["replace", "--raw", f"/api/v1/namespaces/{name}/finalize", "-f-"]
        self.admin(*finalize, input=json.dumps(_object("v1", "Namespace", name)), check=False)
        eventually(lambda: f"namespace/{name}" not in self._list("namespaces"))

    def _empty(self, namespace, kept):
        def is_empty():
            if added := self._list(self._kinds, namespace) - kept:
                at_once = ["--force", "--grace-period=0", "--wait=false", "--ignore-not-found"]
                self.admin("delete", "-n", namespace, *at_once, *added)
            return not added

        eventually(is_empty, explain=lambda: self.objects(namespace))
        self.admin("delete", "--raw", f"/api/v1/namespaces/{namespace}/events")

    def _write_kubeconfigs(self):
        config = machines.kubeconfig(self.control, machines.USER_TOKEN, self._contexts, self.name)
        (self.folder / "user").write_text(json.dumps(config))
        for laptop in (each for each in self._laptops if each.home.exists()):
            file, merged = laptop.home / ".kube/config", dict(config)
            before = yaml.safe_load(file.read_text()) if file.exists() else {}
            for part in ("clusters", "users", "contexts"):  # Other sites may be in there.
                entries = {entry["name"]: entry for entry in before.get(part, []) + config[part]}
                merged[part] = list(entries.values())
            file.parent.mkdir(exist_ok=True)
            file.touch(0o600)
            file.write_text(yaml.safe_dump(before | merged))

    def _get(self, *arguments):
        return json.loads(self.admin("get", "-ojson", *arguments))

    def _list(self, kinds, namespace=None):
        return set(self.admin("get", kinds, "-oname", "-n", namespace or self.namespace).split())

    def _kubectl(self, who, arguments, input, check):
        command = [releases.kubernetes("client") / "kubectl", *arguments]
        variables = {"HOME": str(self.folder), "KUBECONFIG": str(self.folder / who)}
        with network.inside():
            done = subprocess.run(
                command, env=variables, input=input, capture_output=True, text=True, timeout=180
            )
        assert not (check and done.returncode), f"kubectl {arguments}: {done.stdout}{done.stderr}"
        return done.stdout


def _object(version, kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def _role(kind, name, rules, namespace):
    """A role, and its binding to the user."""
    role = {"apiGroup": RBAC, "kind": kind, "name": name}
    user = {"apiGroup": RBAC, "kind": "User", "name": USER}
    return [
        _object(f"{RBAC}/v1", kind, name, namespace, rules=rules),
        _object(f"{RBAC}/v1", f"{kind}Binding", name, namespace, roleRef=role, subjects=[user]),
    ]


def _queueing():
    """A policy that holds back the pods that name a queue, as Kueue's webhook does."""
    version = "admissionregistration.k8s.io/v1beta1"
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    gate = f'Object.spec.schedulingGates{{name: "{QUEUE_GATE}"}}'
    change = {"expression": f"Object{{spec: Object.spec{{schedulingGates: [{gate}]}}}}"}
    policy = {
        "matchConstraints": {
            "resourceRules": [pods | {"operations": ["CREATE"]}],
            "objectSelector": {"matchExpressions": [{"key": QUEUE_LABEL, "operator": "Exists"}]},
        },
        "mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": change}],
        "reinvocationPolicy": "Never",
    }
    return [
        _object(version, "MutatingAdmissionPolicy", "queue", spec=policy),
        _object(version, "MutatingAdmissionPolicyBinding", "queue", spec={"policyName": "queue"}),
    ]
