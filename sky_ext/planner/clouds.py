"""The API's questions about clouds: which are ready, and what their GPUs cost."""

from __future__ import annotations

from collections.abc import Sequence

from sky_ext import gpus
from sky_ext.config import reader
from sky_ext.errors import SkyExtError
from sky_ext.events import Notice, Report, ignore
from sky_ext.planner import accounts, prices
from sky_ext.provision import registry
from sky_ext.task.spec import Resources


def check(clouds: Sequence[str] = (), *, report: Report = ignore) -> list[accounts.Checked]:
    """Prove the credentials of these clouds, or of all that are allowed, with a read-only call."""
    results = accounts.check(reader.load(report), clouds)
    left_out = sorted({*registry.installed()} - {each.cloud for each in results})
    if left_out and not clouds:
        report(Notice(f"Not among allowed_clouds in config.yaml: {', '.join(left_out)}."))
    return results


def list_gpus(
    gpu: str | None = None,
    *,
    infra: str | None = None,
    spot: bool = False,
    every_size: bool = False,
    all_regions: bool = False,
    report: Report = ignore,
) -> prices.Listing:
    """Each cloud's cheapest offer of each model. `gpu` and `infra` are written as in a task."""
    query = _query(gpu, infra, spot)
    found = prices.listing(query, reader.load(report))
    by_count = every_size or query.models != gpus.known()
    offers = prices.cheapest(
        found.offers,
        lambda offer: (
            (offer.cloud, offer.gpu, by_count and offer.gpu_count),
            every_size and (offer.cpus, offer.memory_gb),
            all_regions and offer.infra,
        ),
    )
    return prices.Listing(offers, found.not_live)


def gpu_models(gpu: str | None = None) -> tuple[gpus.Gpu, ...]:
    """The models that a name such as H100 or 24GB+ selects, or all. Needs no network."""
    return _query(gpu, None, False).models


def refresh_catalog(
    clouds: Sequence[str] = (), *, report: Report = ignore
) -> dict[str, int | SkyExtError]:
    """For each cloud, the number of prices saved, or why it keeps its old snapshot."""
    return prices.refresh(reader.load(report), clouds)


def _query(gpu: str | None, infra: str | None, spot: bool) -> prices.Query:
    wanted = Resources()
    if given := {key: value for key, value in {"gpus": gpu, "infra": infra}.items() if value}:
        from sky_ext.task.task import read_mapping

        task = read_mapping({}, given, label=lambda key: "GPU" if key == "gpus" else f"--{key}")
        wanted = task.candidates[0]
    accelerator = wanted.accelerator
    counted = gpu and ":" in gpu and gpu.rstrip()[-1].isdigit()
    return prices.Query(
        models=gpus.select(accelerator) if accelerator else gpus.known(),
        count=accelerator.count if accelerator and counted else None,
        cloud=wanted.cloud,
        region=wanted.region,
        zone=wanted.zone,
        spot=spot,
    )
