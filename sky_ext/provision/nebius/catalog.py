"""What Nebius rents: each preset in each region, from the snapshot or from the API."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sky_ext import gpus, parallel
from sky_ext.errors import CloudError
from sky_ext.provision import snapshots
from sky_ext.provision.nebius import account, kinds, prices
from sky_ext.provision.nebius.api import NebiusApi
from sky_ext.provision.nebius.kinds import Json, dig, name_of
from sky_ext.provision.nebius.settings import Settings

# Nebius's RTX 6000 is the RTX PRO 6000, not the older card of that name.
_GPU_NAMES = {"rtx6000": "RTXPRO6000"}


@dataclass(frozen=True)
class Preset:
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
    def instance_type(self) -> str:
        return f"{self.platform}_{self.name}"

    @property
    def gpu(self) -> gpus.Gpu | None:
        """From a platform's name, such as gpu-h100-sxm."""
        model = self.platform.removeprefix("gpu-").split("-")[0]
        return gpus.identify(_GPU_NAMES.get(model, model)) if self.gpu_count else None


# A preset's capacity reports by fabric, under its region, platform and name.
Advice = Mapping[tuple[str, str, str], Mapping[str, Json]]


def snapshot() -> list[Preset]:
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
            float(row["spot_price"]) if row["spot_price"] else None,
            row["date"],
        )
        for row in snapshots.read("nebius")
    ]


def advice(api: NebiusApi, tenant_id: str) -> Advice:
    """Only a hint, so a failure is no error: an account with project rights alone is refused."""
    try:
        listed = api.list_all(kinds.ADVICE, parent_id=tenant_id)
    except CloudError:
        return {}
    reports: dict[tuple[str, str, str], dict[str, Json]] = {}
    for item in listed:
        vm = dig(item, "spec", "compute_instance") or {}
        key = dig(item, "spec", "region"), dig(vm, "platform"), dig(vm, "preset", "name")
        reports.setdefault(key, {})[dig(item, "spec", "fabric") or ""] = item.get("status", {})
    return reports


def live(api: NebiusApi, region: str, project: str, reports: Advice) -> list[Preset]:
    """Without prices, which take a call each. Only the capacity reports name fabrics."""
    known = {(p.region, p.platform, p.name): p.fabrics for p in snapshot()}
    found = []
    for platform in api.list_all(kinds.PLATFORM, parent_id=project):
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


def priced(
    api: NebiusApi, project: str, preset: Preset, market: Mapping[tuple[str, str], float] | None
) -> Preset:
    """With its spot price too, if `market` is given."""
    spot_price = None
    if market is not None and preset.spot_allowed:
        if not prices.floats(preset.platform):
            spot_price = prices.vm(api, project, preset.platform, preset.name, spot=True)
        elif per_gpu := market.get((preset.region, preset.platform)):
            spot_price = round(per_gpu * preset.gpu_count, 6)
    price = prices.vm(api, project, preset.platform, preset.name)
    return replace(preset, price=price, spot_price=spot_price)


def fetch_catalog(settings: Settings) -> list[dict[str, str]]:
    api = NebiusApi.of(vars(settings))
    tenant = account.tenant(api, settings)
    reports, market = advice(api, tenant.id), prices.spot_market(api)
    by_region = parallel.map_all(lambda item: live(api, *item, reports), tenant.projects.items())
    presets = parallel.map_all(
        lambda preset: priced(api, tenant.projects[preset.region], preset, market),
        [preset for listed in by_region for preset in listed],
    )
    today = datetime.date.today().isoformat()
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
            "date": today,
            "source": "Nebius API",
        }
        for preset in presets
    ]
    # A region can be asked only through a project in it. The others keep their dated rows.
    return fresh + [row for row in snapshots.read("nebius") if row["region"] not in tenant.projects]
