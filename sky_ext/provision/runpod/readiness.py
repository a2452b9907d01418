"""Waiting for pods, and reading their addresses and logs."""

from __future__ import annotations

import re
import time
from dataclasses import replace

from sky_ext import parallel, waiting
from sky_ext.errors import BadHost, CloudError, InvalidRequest, WaitTimeout
from sky_ext.provision.contract import Progress
from sky_ext.provision.instances import (
    ClusterInfo,
    Endpoint,
    InstanceInfo,
    InstanceState,
    InstanceStatus,
    ProviderConfig,
)
from sky_ext.provision.runpod import inventory
from sky_ext.provision.runpod.api import Api
from sky_ext.provision.runpod.replies import Pod

LAG = 2.0  # seconds for which a listing may not yet show a create or a start
LOG_INTERVAL = 20.0
SSH_PORT = 22
# eth0 does not connect the members of an Instant Cluster.
_FABRIC = {"NCCL_SOCKET_IFNAME": "ens1", "GLOO_SOCKET_IFNAME": "ens1"}
_PULL_REFUSED = re.compile(r"pull access denied|manifest unknown|unauthorized: ", re.I)


def wait_instances(
    region: str,
    cluster_name_on_cloud: str,
    state: InstanceState,
    provider_config: ProviderConfig,
    timeout: float,
    progress: Progress,
) -> None:
    watch = _Watch(Api(), cluster_name_on_cloud, provider_config, state)
    for _ in waiting.poll(timeout):
        watch.refresh()
        progress(watch.statuses())
        if watch.done():
            return
        watch.check()
    raise watch.timed_out(timeout)


def get_cluster_info(
    region: str, cluster_name_on_cloud: str, provider_config: ProviderConfig
) -> ClusterInfo:
    api = Api()
    listed = inventory.machines(api, cluster_name_on_cloud, provider_config).pods
    if not provider_config["instant_cluster"]:
        listed = listed[:1]
    pods = parallel.map_all(api.pod, [pod.id for pod in listed])
    envs = _FABRIC if provider_config["instant_cluster"] else {}
    return ClusterInfo(tuple(_addresses(pod) for pod in pods if pod), envs)


def read_console(instance_id: str, provider_config: ProviderConfig) -> str:
    return "\n".join(Api().log(instance_id, "container"))


def _addresses(pod: Pod) -> InstanceInfo:
    # A stopped pod's port may belong to another tenant by now.
    ports = dict(pod.ports) if pod.state is InstanceState.RUNNING else {}
    ssh = ports.pop(SSH_PORT, None)
    return InstanceInfo(
        pod.id,
        # A lone pod's public address leads only to its published ports.
        internal_ip=pod.cluster_ip or "127.0.0.1",
        ssh=(ssh,) if ssh else (),
        peer_ssh=Endpoint(pod.cluster_ip, SSH_PORT) if pod.cluster_ip else None,
        ports=ports,
        hourly_cost=pod.hourly_cost,
        started=f"{pod.started_at} {ssh.port}" if ssh else None,  # each restart moves the port
    )


class _Watch:
    """Follows one cluster with few calls a poll: the quota may be as low as 60 a minute."""

    def __init__(
        self, api: Api, name_on_cloud: str, provider_config: ProviderConfig, goal: InstanceState
    ) -> None:
        self.api = api
        self.name_on_cloud = name_on_cloud
        self.provider_config = provider_config
        self.goal = goal
        self.pods: list[Pod] = []
        self.exists = False
        self.vanished: list[str] = []
        self.addressed: set[str] = set()
        self.log_lines: dict[str, str] = {}
        self.began = self.log_read = time.monotonic()

    def refresh(self) -> None:
        known = [pod.id for pod in self.pods]
        if known and not self.provider_config["instant_cluster"]:
            self.pods = [pod for pod in [self._read(known[0])] if pod]
        else:
            self._list()
        self.vanished = sorted(set(known) - {pod.id for pod in self.pods})

    def statuses(self) -> dict[str, InstanceStatus]:
        return {pod.id: replace(pod.report, reason=self._reason(pod)) for pod in self.pods}

    def done(self) -> bool:
        return len(self.pods) >= self.provider_config["num_nodes"] and not self._awaited()

    def check(self) -> None:
        """Fail early where waiting is of no use."""
        lagging = time.monotonic() - self.began < LAG
        if self.vanished or not (self.exists or lagging):
            raise BadHost(
                f"Pod {', '.join(self.vanished) or self.name_on_cloud} vanished from RunPod.",
                "RunPod deletes pods when the balance runs out. Check it, then launch again.",
            )
        for pod in self._awaited():
            exited = pod.state is InstanceState.STOPPED and not lagging
            if exited or pod.state is InstanceState.FAILED:
                self._read_log(pod)
                raise BadHost(
                    f"RunPod reports pod {pod.id} as {self._reason(pod)}.",
                    "Its logs are in the RunPod console.",
                )
        if self._awaited() and time.monotonic() - self.log_read > LOG_INTERVAL:
            self._read_log(self._awaited()[0])

    def timed_out(self, timeout: float) -> WaitTimeout:
        if awaited := self._awaited():
            self._read_log(awaited[0])
        reasons = [f"pod {pod.id} is {self._reason(pod)}" for pod in awaited]
        if len(self.pods) < self.provider_config["num_nodes"]:
            reasons.append(f"{len(self.pods)} of {self.provider_config['num_nodes']} pods exist")
        if self.goal is InstanceState.STOPPED:
            verb, hint = "stop", "It may still be billing. Run the command again."
        else:
            verb, hint = (
                "start",
                "A large image may need a longer provision_timeout in config.yaml.",
            )
        return WaitTimeout(
            f"RunPod did not {verb} it in {timeout:.0f} s: {'; '.join(reasons)}.", hint
        )

    def _list(self) -> None:
        held = inventory.machines(self.api, self.name_on_cloud, self.provider_config)
        self.exists = bool(held.pods or held.others)
        self.pods = held.pods if self.provider_config["instant_cluster"] else held.pods[:1]
        if self.goal is not InstanceState.RUNNING:
            return
        # A listing has no addresses. Ask pod by pod, up to the first that has none yet.
        for pod in self.pods:
            if pod.state is InstanceState.RUNNING and pod.id not in self.addressed:
                self._read(pod.id)
                if pod.id not in self.addressed:
                    return

    def _read(self, pod_id: str) -> Pod | None:
        pod = self.api.pod(pod_id)
        if pod and pod.state is InstanceState.RUNNING and SSH_PORT in pod.ports:
            self.addressed.add(pod_id)
        return pod

    def _awaited(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.state is not self.goal or self._missing(pod)]

    def _missing(self, pod: Pod) -> str | None:
        """RUNNING comes before the image is pulled, and long before a pod can be reached."""
        if not (self.goal is pod.state is InstanceState.RUNNING):
            return None
        if pod.id not in self.addressed:
            return "no public SSH port yet"
        if pod.cluster_id and (pod.rank is None or not pod.cluster_ip):
            return "no rank or cluster address yet"
        return None

    def _reason(self, pod: Pod) -> str:
        line = self.log_lines.get(pod.id) if pod in self._awaited() else None
        return ", ".join(filter(None, (pod.status, self._missing(pod), line)))

    def _read_log(self, pod: Pod) -> None:
        """The status is a bare word. The system log says why."""
        if self.goal is not InstanceState.RUNNING:
            return
        self.log_read = time.monotonic()
        try:
            last = self.api.log(pod.id, "system")[-1].strip()[:300]
        except (CloudError, IndexError):
            return
        self.log_lines[pod.id] = last
        if _PULL_REFUSED.search(last):
            raise InvalidRequest(
                f"RunPod cannot pull the image: {last}",
                "Check image_id and, for a private image, the registry login.",
            )
