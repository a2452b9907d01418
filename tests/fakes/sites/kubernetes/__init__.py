"""A real Kubernetes cluster: a control plane, two nodes with GPUs, and a user with few rights."""

from tests.fakes.sites.kubernetes.cluster import QUEUE_GATE, QUEUE_LABEL, RULES, KubernetesSite
from tests.fakes.sites.kubernetes.pod_images import PRIVATE, PYTHON

__all__ = ["PRIVATE", "PYTHON", "QUEUE_GATE", "QUEUE_LABEL", "RULES", "KubernetesSite"]
