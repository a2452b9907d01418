"""What Nebius rents and charges: each preset in each region, from the snapshot or the API.

Prices are in dollars an hour for a whole VM or disk, unless they are said to be per GPU.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sky_ext import gpus, parallel
from sky_ext.errors import CloudError, CloudUnreachable
from sky_ext.provision import kit
from sky_ext.provision.instances import ProviderConfig
from sky_ext.provision.nebius.account import Settings, find_tenant
from sky_ext.provision.nebius.api import (
    ADVICE,
    CALCULATOR,
    PLATFORM,
    SPOT_PRICE,
    Api,
    Json,
    dig,
    name_of,
)

# Nebius's RTX 6000 is the RTX PRO 6000, not the older card of that name.
_GPU_NAMES = {"rtx6000": "RTXPRO6000"}


# A preset's capacity reports by fabric, under its region, platform and name.
Advice = Mapping[tuple[str, str, str], Mapping[str, Json]]


@dataclass(frozen=True)
class Preset:
    """One size of VM in one region."""

    platform: str
    name: str
    region: str
    gpu_count: int
    cpus: int
    memory_gb: int
    spot_allowed: bool
    fabrics: tuple[str, ...]  # empty when it cannot join a GPU cluster
    price: float = 0.0  # for the whole VM; 0 until it is priced
    spot_price: float | None = None  # None where it floats and today's is not known
    date: str | None = None

    @property
    def machine(self) -> kit.MachineType:
        """Describe the hardware. The GPU's model is in the platform's name: gpu-h100-sxm."""
        model = self.platform.removeprefix("gpu-").split("-")[0]
        gpu = gpus.identify(_GPU_NAMES.get(model, model)) if self.gpu_count else None
        name = f"{self.platform}_{self.name}"
        return kit.MachineType(name, gpu, self.gpu_count, self.cpus, self.memory_gb)


def snapshot_presets() -> list[Preset]:
    return [
        Preset(
            row["platform"],
            row["preset"],
            row["region"],
            int(row["gpu_count"]),
            int(row["cpus"]),
            int(row["memory_gb"]),
            row["spot"] == "yes",
            tuple(row["fabrics"].split()),
            float(row["price"]),
            kit.row_price(row, spot=True),
            row["date"],
        )
        for row in kit.read_snapshot("nebius")
    ]


def capacity_reports(api: Api, tenant_id: str) -> Advice:
    """Fetch the reports on stock, or none if that fails, since they are only a hint.

    An account with rights on projects alone is refused.
    """
    try:
        listed = api.list_all(ADVICE, parent_id=tenant_id)
    except CloudError:
        return {}
    reports: dict[tuple[str, str, str], dict[str, Json]] = {}
    for item in listed:
        vm = dig(item, "spec", "compute_instance") or {}
        key = dig(item, "spec", "region"), dig(vm, "platform"), dig(vm, "preset", "name")
        reports.setdefault(key, {})[dig(item, "spec", "fabric") or ""] = item.get("status", {})
    return reports


def live_presets(api: Api, region: str, project: str, reports: Advice) -> list[Preset]:
    """List a region's presets without prices, which take a call each.

    Only the capacity reports and the snapshot name fabrics.
    """
    known = {(p.region, p.platform, p.name): p.fabrics for p in snapshot_presets()}
    found = []
    for platform in api.list_all(PLATFORM, parent_id=project):
        for preset in dig(platform, "spec", "presets") or ():
            key = region, name_of(platform), preset["name"]
            fabrics = tuple(filter(None, reports.get(key, ()))) or known.get(key, ())
            sizes = preset.get("resources", {})
            found.append(
                Preset(
                    name_of(platform),
                    preset["name"],
                    region,
                    sizes.get("gpu_count", 0),
                    sizes.get("vcpu_count", 0),
                    sizes.get("memory_gibibytes", 0),
                    bool(dig(platform, "status", "allowed_for_preemptibles")),
                    fabrics if preset.get("allow_gpu_clustering") else (),
                )
            )
    return found


def with_prices(
    api: Api, project: str, preset: Preset, market: Mapping[tuple[str, str], float] | None
) -> Preset:
    """Add a preset's price, and its spot price too if `market` is given."""
    spot_price = None
    if market is not None and preset.spot_allowed:
        if not spot_floats(preset.platform):
            spot_price = vm_price(api, project, preset.platform, preset.name, spot=True)
        elif per_gpu := market.get((preset.region, preset.platform)):
            spot_price = round(per_gpu * preset.gpu_count, 6)
    price = vm_price(api, project, preset.platform, preset.name)
    return replace(preset, price=price, spot_price=spot_price)


def fetch_catalog(settings: Settings) -> list[dict[str, str]]:
    """Fetch today's presets and prices in every region where the account has a project."""
    api = Api.of(vars(settings))
    tenant = find_tenant(api, settings)
    reports, market = capacity_reports(api, tenant.id), spot_market(api)
    by_region = parallel.map_all(
        lambda item: live_presets(api, *item, reports), tenant.projects.items()
    )
    presets = parallel.map_all(
        lambda preset: with_prices(api, tenant.projects[preset.region], preset, market),
        [preset for listed in by_region for preset in listed],
    )
    fresh = [
        {
            "platform": preset.platform,
            "preset": preset.name,
            "region": preset.region,
            "gpu_count": str(preset.gpu_count),
            "cpus": str(preset.cpus),
            "memory_gb": str(preset.memory_gb),
            "price": str(preset.price),
            "spot": "yes" if preset.spot_allowed else "no",
            "spot_price": str(preset.spot_price or ""),
            "fabrics": " ".join(preset.fabrics),
        }
        for preset in presets
    ]
    # A region can be asked only through a project in it. The others keep their dated rows.
    kept = [row for row in kit.read_snapshot("nebius") if row["region"] not in tenant.projects]
    return kit.dated(fresh, "Nebius API") + kept


def spot_floats(platform: str) -> bool:
    """Say whether a platform's spot price follows a market. L40S has a flat rate."""
    return not platform.startswith("gpu-l40s")


def spot_ceiling(price: float, gpu_count: int) -> float:
    """Return the highest spot price, which is a cent per GPU under the on-demand price."""
    return round(price - 0.01 * gpu_count, 6)


def spot_market(api: Api) -> dict[tuple[str, str], float]:
    """Fetch the floating spot prices in dollars per GPU-hour, by region and platform."""
    return {
        (item["region"], dig(item, "compute_instance", "platform")): _dollars(
            item["price"]["value"]
        )
        for item in api.list_all(SPOT_PRICE)
        if dig(item, "price", "currency") in ("usd", "USD")
    }


def vm_price(api: Api, project: str, platform: str, preset: str, spot: bool = False) -> float:
    spec: Json = {"resources": {"platform": platform, "preset": preset}}
    if spot:
        spec["preemptible"] = {"on_preemption": "STOP"}
    return _estimate(api, project, "compute_instance_spec", spec)


def fetch_disk_price(api: Api, project: str, disk_type: str, size_gb: int) -> float:
    spec = {"type": disk_type, "size_gibibytes": size_gb}
    return _estimate(api, project, "compute_disk_spec", spec)


def current_rate(api: Api, provider: ProviderConfig, spec: Json) -> float | None:
    """Fetch today's price for the VM as Nebius describes it, and not as we asked for it."""
    project, spot = provider["project_id"], "preemptible" in spec
    platform, preset = spec["resources"]["platform"], spec["resources"]["preset"]
    boot_disk = dig(spec, "boot_disk", "managed_disk", "spec") or {}
    if "size_gibibytes" not in boot_disk:
        return None
    if spot and spot_floats(platform):
        per_gpu = spot_market(api).get((provider["region"], platform))
        compute = per_gpu and per_gpu * provider["gpu_count"]
    else:
        compute = vm_price(api, project, platform, preset, spot)
    return compute and compute + fetch_disk_price(
        api, project, boot_disk["type"], boot_disk["size_gibibytes"]
    )


def _estimate(api: Api, project: str, field: str, spec: Json) -> float:
    resource = {field: {"metadata": {"parent_id": project}, "spec": spec}}
    reply = api.read(CALCULATOR, "Estimate", resource_spec=resource)
    return _dollars(dig(reply, "hourly_cost", "general", "total", "cost"))


def _dollars(text: str | None) -> float:
    """Read a price. Raise unless it is above zero, so that a fault is never a bargain."""
    try:
        if 0 < (amount := float(text or "")) < math.inf:
            return amount
    except ValueError:
        pass
    raise CloudUnreachable(f"Nebius gave {text!r} as a price.", "Run the command again.")
