"""What Nebius charges now. Everything returned is in dollars per hour for one whole VM or disk."""

from __future__ import annotations

import math

from sky_ext.errors import CloudUnreachable
from sky_ext.provision.instances import ProviderConfig
from sky_ext.provision.nebius import kinds
from sky_ext.provision.nebius.api import NebiusApi
from sky_ext.provision.nebius.kinds import Json, dig


def floats(platform: str) -> bool:
    """Whether its spot price follows a market. L40S has a flat rate, with CPU and RAM on top."""
    return not platform.startswith("gpu-l40s")


def spot_ceiling(price: float, gpu_count: int) -> float:
    """A floating price never passes one cent per GPU under the on-demand price."""
    return round(price - 0.01 * gpu_count, 6)


def spot_market(api: NebiusApi) -> dict[tuple[str, str], float]:
    """Dollars per GPU-hour, by region and platform."""
    return {
        (item["region"], dig(item, "compute_instance", "platform")): _dollars(
            item["price"]["value"]
        )
        for item in api.list_all(kinds.SPOT_PRICE)
        if dig(item, "price", "currency") in ("usd", "USD")
    }


def vm(api: NebiusApi, project: str, platform: str, preset: str, spot: bool = False) -> float:
    spec: Json = {"resources": {"platform": platform, "preset": preset}}
    if spot:
        spec["preemptible"] = {"on_preemption": "STOP"}
    return _estimate(api, project, "compute_instance_spec", spec)


def disk(api: NebiusApi, project: str, disk_type: str, size_gb: int) -> float:
    spec = {"type": disk_type, "size_gibibytes": size_gb}
    return _estimate(api, project, "compute_disk_spec", spec)


def rate(api: NebiusApi, provider: ProviderConfig, spec: Json) -> float | None:
    """Today's price for the VM as Nebius describes it, not as we asked for it."""
    project, spot = provider["project_id"], "preemptible" in spec
    platform, preset = spec["resources"]["platform"], spec["resources"]["preset"]
    boot_disk = dig(spec, "boot_disk", "managed_disk", "spec") or {}
    if "size_gibibytes" not in boot_disk:
        return None
    if spot and floats(platform):
        per_gpu = spot_market(api).get((provider["region"], platform))
        compute = per_gpu and per_gpu * provider["gpu_count"]
    else:
        compute = vm(api, project, platform, preset, spot)
    return compute and compute + disk(api, project, boot_disk["type"], boot_disk["size_gibibytes"])


def _estimate(api: NebiusApi, project: str, field: str, spec: Json) -> float:
    resource = {field: {"metadata": {"parent_id": project}, "spec": spec}}
    reply = api.read(kinds.CALCULATOR, "Estimate", resource_spec=resource)
    return _dollars(dig(reply, "hourly_cost", "general", "total", "cost"))


def _dollars(text: str | None) -> float:
    try:
        if 0 < (amount := float(text or "")) < math.inf:
            return amount
    except ValueError:
        pass
    raise CloudUnreachable(f"Nebius gave {text!r} as a price.", "Run the command again.")
