"""The computers of a Kubernetes site: one for the control plane, and the nodes."""

import base64
import json
import resource
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.fakes import prepare, registry, releases, tls
from tests.fakes.sites.host import USER, Host
from tests.fakes.sites.kubernetes import pod_images

ADMIN_TOKEN, USER_TOKEN = "token-of-the-admin", "token-of-the-user"
VOLUMES = "/srv/volumes"
API_PORT = 6443
TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
OWN_LABELS = [  # These are the ones that a kubelet gives its node.
    "kubernetes.io/hostname",
    *(f"{beta}kubernetes.io/{fact}" for beta in ("", "beta.") for fact in ("arch", "os")),
]

CONTROL_PLANE = """cd /etc/kubernetes
etcd --data-dir /var/lib/etcd --heartbeat-interval 10 --election-timeout 100 \\
  >>/var/log/etcd.log 2>&1 &
until ss -Hltn 'sport = 2379' | grep -q .; do kill -0 $!; sleep 0.02; done
/opt/kubernetes/kube-apiserver --etcd-servers http://127.0.0.1:2379 \\
  --advertise-address {address} --tls-cert-file ca.pem --tls-private-key-file key.pem \\
  --token-auth-file tokens --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \\
  --service-account-key-file ca.pem --service-account-signing-key-file key.pem \\
  --service-account-issuer https://kubernetes.default.svc \\
  --kubelet-preferred-address-types InternalIP --enable-priority-and-fairness=false \\
  --feature-gates MutatingAdmissionPolicy=true \\
  --runtime-config admissionregistration.k8s.io/v1beta1=true >>/var/log/kube-apiserver.log 2>&1 &
until curl -sf --cacert ca.pem -H 'Authorization: Bearer {token}' -o /dev/null \\
  https://127.0.0.1:6443/readyz; do kill -0 $!; sleep 0.1; done
alone='--kubeconfig admin --leader-elect=false --secure-port 0'
/opt/kubernetes/kube-scheduler $alone >>/var/log/kube-scheduler.log 2>&1 &
/opt/kubernetes/kube-controller-manager $alone --root-ca-file ca.pem \\
  --service-account-private-key-file key.pem --kube-api-qps 200 --kube-api-burst 400 \\
  --node-monitor-period 1s --node-monitor-grace-period 20s \\
  >>/var/log/kube-controller-manager.log 2>&1 &
"""

# The kubelet wants these values, and would set them for the whole of the real machine. It is shown
# files that have them, in a /proc/sys that is read-only apart from the node's own network.
KERNEL_SETTINGS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
# A node sees only the cgroup that was made for it, as if that were the whole hierarchy.
ENTER_CGROUP = """echo $$ >/run/cgroup/cgroup.procs
unshare --cgroup sh -e /etc/site/node
"""
NODE = """umount -l /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
for file in $(cd /etc/site/kernel; find . -type f); do
  mount --bind -o ro /etc/site/kernel/$file /proc/sys/$file
done
mkdir /run/proc
mount -t proc proc /run/proc
mount --bind /run/proc/sys/net /proc/sys/net
umount /run/proc
echo 1 >/proc/sys/net/ipv4/ip_forward
mount --bind /etc/site/processors /sys/devices/system
mount --make-rshared /
mkfifo /dev/kmsg
exec 3<>/dev/kmsg
ulimit -n "$(ulimit -Hn)"
{routes}
containerd >>/var/log/containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 0.02; done
if [ ! -e /etc/site/seeded ]; then
  for image in {seeds}; do
    ctr -n k8s.io images pull --hosts-dir /etc/containerd/hosts $image >/dev/null
  done
  for marker in /var/lib/containerd/*.overlayfs/snapshots/*/fs/{marker}; do
    folder=$(cat $marker)
    rm -r ${{marker%/*}}
    ln -s $folder ${{marker%/*}}
  done
  # A kubelet that finds no file here takes the node for a new one, and forgets its GPUs.
  install -D /dev/null /var/lib/kubelet/device-plugins/gpus
  : >/etc/site/seeded
fi
/opt/kubernetes/kubelet --config /etc/kubernetes/kubelet --kubeconfig /etc/kubernetes/admin \\
  --node-ip {address} >>/var/log/kubelet.log 2>&1 &
"""
CLEAR = f"""export CONTAINERD_NAMESPACE=k8s.io
while tasks=$(ctr tasks list -q) && [ "$tasks" ]; do
  for task in $tasks; do ctr tasks kill -s KILL $task 2>/dev/null; done
  sleep 0.05
done
private=$(ctr images list | awk '$1 == "{pod_images.PRIVATE}" {{print $3}}')
[ -z "$private" ] || ctr images remove $(ctr images list -q "target.digest==$private")
"""
RUNC = """#!/bin/sh
previous=
for word; do
  [ "$previous" != --bundle ] || python3 -IS /etc/site/equip.py "$word" || exit
  previous=$word
done
exec /usr/sbin/runc "$@"
"""
CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pod_images.SANDBOX}"
disable_apparmor = true
disable_cgroup = true
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
registry.config_path = "/etc/containerd/hosts"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "protectKernelDefaults": True,
    # Only the tests' private network can reach it.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "readOnlyPort": 10255,
    # The node's cgroup has no controllers, and its root may not raise a limit.
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "oomScoreAdj": 0,
    "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    # What the real machine has of memory, disk and swap is not the node's concern.
    "failSwapOn": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "clusterDNS": ["127.0.0.1"],  # Nothing listens there, so a look-up fails at once.
    "nodeLeaseDurationSeconds": 8,
    "registryPullQPS": 0,
}


def kubeconfig(control, token, contexts, name="lab"):
    """`contexts` gives each context's namespace, and the first is the current one."""
    cluster = {"server": control.url, "certificate-authority-data": control.authority}
    if token == USER_TOKEN and (relay := control.published.get(API_PORT)):
        cluster |= {"server": "https://{}:{}".format(*relay), "tls-server-name": control.address}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": next(iter(contexts)),
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [
            {"name": context, "context": {"cluster": name, "user": name, "namespace": namespace}}
            for context, namespace in contexts.items()
        ],
    }


@dataclass(eq=False)
class _Member(Host):
    def log(self):
        """The end of each daemon's log, to explain a failure."""
        lines = [self.console()]
        for file in sorted(self._disk.path.glob("upper/var/log/*.log")):
            lines.append(f"{file.stem} on {self.hostname}:")
            lines += [line[:400] for line in file.read_text(errors="replace").splitlines()[-15:]]
        return "\n".join(lines)

    def switch_on(self):
        try:
            super().switch_on()
        except AssertionError as error:
            raise AssertionError(f"{self.hostname} did not boot:\n{self.log()}") from error

    def _equipped(self, part, files, binds=()):
        image = super()._image()
        binds = {"/opt/kubernetes": releases.kubernetes(part), **dict(binds)}
        return replace(image, extras=(prepare.CONTAINERS,), files=image.files | files, binds=binds)


@dataclass(eq=False)
class ControlPlane(_Member):
    """It runs no pods, so the API outlasts any node."""

    def __post_init__(self):
        super().__post_init__()
        self.url = f"https://{self.address}:{API_PORT}"
        self.certificate = tls.ca_file("kubernetes", self.address)
        self.authority = base64.b64encode(self.certificate.read_bytes()).decode()
        self.daemons = CONTROL_PLANE.format(address=self.address, token=ADMIN_TOKEN)
        self.admin_config = json.dumps(kubeconfig(self, ADMIN_TOKEN, {"admin": "default"}))

    def _image(self):
        files = {
            "ca.pem": self.certificate.read_text(),
            "key.pem": self.certificate.with_name("key.pem").read_text(),
            "tokens": f"{ADMIN_TOKEN},admin,1,system:masters\n{USER_TOKEN},{USER},2\n",
            "admin": self.admin_config,
        }
        return self._equipped("server", {f"/etc/kubernetes/{k}": v for k, v in files.items()})


@dataclass(eq=False)
class Node(_Member):
    cpus: int = 64
    memory_gb: float = 256
    pod_range: str = ""
    taints: tuple[dict, ...] = ()
    pod_files: dict[str, str] = field(default_factory=dict)  # Every container has these.

    def join(self, control, nodes, registry_url):
        """Write the node's settings, which need the addresses of the whole site."""
        others = [node for node in nodes if node is not self]
        routes = [f"ip route replace {node.pod_range} via {node.address}" for node in others]
        self.daemons = ENTER_CGROUP
        script = NODE.format(
            address=self.address,
            routes="\n".join(routes),
            seeds=" ".join(pod_images.SEEDS),
            marker=pod_images.MARKER,
        )
        lent = {path: f"/etc/site/pod-files{path}" for path in self.pod_files}
        self.files = {
            "/etc/site/node": script,
            "/etc/site/equip.py": Path(__file__).with_name("equip.py").read_text(),
            "/etc/site/lent": json.dumps({str(path): str(path) for path in self.shared} | lent),
            **{lent[path]: text for path, text in self.pod_files.items()},
            "/usr/local/sbin/runc": RUNC,
            "/etc/kubernetes/admin": control.admin_config,
            "/etc/kubernetes/kubelet": json.dumps(KUBELET | {"registerWithTaints": self.taints}),
            "/etc/containerd/config.toml": CONTAINERD,
            "/etc/cni/net.d/pods.conflist": json.dumps(self._pod_network()),
        }
        mirror = f'server = "{registry_url}"\n[host]\n'
        for host in ("_default", *registry.HOSTS):
            self.files[f"/etc/containerd/hosts/{host}/hosts.toml"] = mirror
        for path, value in KERNEL_SETTINGS.items():
            self.files[f"/etc/site/kernel/{path}"] = f"{value}\n"
        for count in range(1, self.gpus.count + 1):
            (program,) = replace(self.gpus, count=count).programs(self._serial).values()
            self.files[f"/etc/site/nvidia-smi/{count}"] = program

    def clear(self):
        """Kill the containers of deleted pods at once, and forget the image that needs a login."""
        self.run(CLEAR)

    def _pod_network(self):
        addresses = {"type": "host-local", "subnet": self.pod_range, "dataDir": "/run/addresses"}
        addresses["routes"] = [{"dst": "0.0.0.0/0"}]  # It ends at the hub, which has no way out.
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
        return {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}

    def _image(self):
        layers = {pod_images.on_node(folder): folder for folder in pod_images.FOLDERS}
        return self._equipped("node", {}, layers)

    def _sizes(self):
        """The kubelet counts processors in sysfs, and wants to be told of swap."""
        files = super()._sizes()
        files["/run/meminfo"] += "SwapTotal: 0 kB\nSwapFree: 0 kB\n"
        folder = "/etc/site/processors/cpu"
        files[f"{folder}/online"] = f"0-{self.cpus - 1}\n"
        for number in range(self.cpus):
            files[f"{folder}/cpu{number}/topology/core_id"] = f"{number}\n"
            files[f"{folder}/cpu{number}/topology/physical_package_id"] = "0\n"
        return files
