"""The user's own machines, with the real software: OpenSSH hosts, Slurm and Kubernetes."""

from tests.fakes.gpu import Gpus
from tests.fakes.sites.host import A100, H100, HOME, OTHER_USER, USER, Host
from tests.fakes.sites.kubernetes import KubernetesSite
from tests.fakes.sites.site import KINDS
from tests.fakes.sites.slurm import SlurmSite, trackers
from tests.fakes.sites.ssh import SshSite

__all__ = [
    "A100",
    "H100",
    "HOME",
    "KINDS",
    "OTHER_USER",
    "SITES",
    "USER",
    "Gpus",
    "Host",
    "KubernetesSite",
    "SlurmSite",
    "SshSite",
    "trackers",
]

SITES = {site.provisioner: site for site in (SshSite, SlurmSite, KubernetesSite)}
