"""How busy a cluster's GPUs are now."""

from __future__ import annotations

from sky_ext.cluster import lookup
from sky_ext.cluster.reach import reach
from sky_ext.events import Report, ignore

_GPU_USE = (
    "nvidia-smi --query-gpu=name,utilization.gpu,memory.used,memory.total "
    "--format=csv,noheader,nounits"
)


def gpu_use(name: str, *, report: Report = ignore) -> dict[str, list[list[str]]]:
    """By node, for each GPU: its name, percent busy, and MiB used and in all."""
    use = {}
    with reach(lookup.find(name), None, report) as nodes:
        answers = nodes.call_all("run", script=_GPU_USE, env={}, timeout=20)
        for agent, done in zip(nodes.agents, answers, strict=True):
            rows = [line.split(", ") for line in done["output"].splitlines()]
            use[agent.label] = [row for row in rows if len(row) == 4 and done["code"] == 0]
    return use
