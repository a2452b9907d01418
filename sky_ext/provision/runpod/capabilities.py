"""What RunPod cannot do, and why."""

from __future__ import annotations

from sky_ext.provision.offers import Capabilities, Feature

CLUSTER_CANNOT_STOP = "RunPod cannot stop an Instant Cluster, only delete it."
_CPU_POD_LOSES_WORKDIR = (
    "A stop would wipe the workdir of a RunPod CPU pod, unless it mounts a network volume."
)

CAPABILITIES = Capabilities(
    title="RunPod",
    machines="container",
    lacks={
        Feature.SPOT: "RunPod withdrew spot pods in April 2026.",
        Feature.PORTS_LATER: "RunPod resets a pod's container when its ports change.",
        Feature.FUSE: "RunPod's containers are unprivileged, and cannot mount with FUSE.",
        Feature.LABELS: "RunPod's published API has no labels.",
    },
    caveats={
        Feature.MULTI_NODE: "They are an Instant Cluster: 2 to 8 nodes, each with 8 "
        "B200, H200, H100 or A100 GPUs.",
        Feature.STOP: "A stopped pod gives up its GPUs, and cannot start while others hold them. "
        "Instant Clusters, and CPU pods without a volume, cannot stop.",
        Feature.PORTS: "TCP only. The public port is random, and changes at each start.",
        Feature.VOLUMES: "Secure Cloud only, in the volume's data centre.",
        Feature.SELF_STOP: "A single pod can stop itself; an Instant Cluster cannot.",
        Feature.SELF_DELETE: "RunPod may refuse a pod's request to delete itself; the pod then "
        "stops. An Instant Cluster can do neither.",
    },
    stop_loses="installed packages and all other files outside the workdir, ~/.cache and the "
    "pod's mount (/workspace, or its volumes)",
)

CLUSTER_LACKS = {
    Feature.STOP: CLUSTER_CANNOT_STOP,
    Feature.SELF_STOP: CLUSTER_CANNOT_STOP,
    Feature.SELF_DELETE: "A member of a RunPod Instant Cluster cannot be deleted singly, and its "
    "key is not known to be able to delete the cluster.",
}
# Not SELF_STOP: the boot guard can stop such a pod, which has no workdir to lose by then.
DISKLESS_LACKS = {Feature.STOP: _CPU_POD_LOSES_WORKDIR}
