"""`gpus`: prices and stock across the clouds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import click

import sky_ext
from sky_ext import Offer
from sky_ext.cli import plan, terminal
from sky_ext.cli.progress import Progress
from sky_ext.errors import CredentialsMissing, SkyExtError, Unsupported, UsageError

HEADERS = ("GPUS", "VRAM", "$/HOUR", "$/GPU", "INFRA", "STOCK", "PRICE")
MORE_HEADERS = ("INSTANCE", "VCPUS", "MEMORY", "DRIVER")


@click.command()
@click.argument("words", nargs=-1, metavar="[list] [GPU[:COUNT]]")
@click.option("--infra", metavar="CLOUD[/REGION[/ZONE]]", help="Only this place.")
@click.option("--cloud", hidden=True)
@click.option("--region", hidden=True)
@click.option("--use-spot", is_flag=True, help="Prices of preemptible machines.")
@click.option("-a", "--all", "every_size", is_flag=True, help="Every machine size.")
@click.option("--all-regions", is_flag=True, help="Every place, not only the cheapest.")
@click.option("--names", is_flag=True, help="List the GPU names that tasks can use. Offline.")
@click.option("-v", "--verbose", is_flag=True, help="Also show instance types and their sizes.")
@terminal.output_option
def gpus(
    words: tuple[str, ...],
    use_spot: bool,
    every_size: bool,
    all_regions: bool,
    names: bool,
    verbose: bool,
    output: str,
    infra: str | None,
    cloud: str | None,
    region: str | None,
) -> None:
    """Show GPU prices and stock, cheapest first.

    Prices are live where you have credentials, and from a dated snapshot elsewhere. They are for
    one machine, without its disk.

    \b
    Example:
      sky-ext gpus
      sky-ext gpus H100:8
      sky-ext gpus 24GB+ --infra runpod --all-regions
    """
    gpu, *more = (words[1:] if words[:1] == ("list",) else words) or [None]
    if more:
        raise UsageError("`gpus` takes one GPU name.", "Write it as one word, as in RTX4090:2.")
    if names:
        _show_names(sky_ext.gpu_models(gpu), output)
        return
    if infra and (cloud or region):
        raise UsageError("--infra already names the cloud and region.", "Give --infra alone.")
    if cloud or region:
        infra = f"{cloud or '*'}/{region or '*'}"
    sizes = {"every_size": every_size, "all_regions": all_regions}
    found = sky_ext.list_gpus(gpu, infra=infra, spot=use_spot, **sizes, report=Progress())
    if output == "json":
        terminal.print_json([plan.offer_json(offer) for offer in found.offers])
    elif found.offers:
        _show(found.offers, verbose or every_size)
    else:
        terminal.say("No cloud has such an offer.")
    _explain(found.not_live)


def _show(offers: Sequence[Offer], verbose: bool) -> None:
    """Notes on a price that cannot be had as listed are always shown; the rest when verbose."""
    headers = (*HEADERS, *MORE_HEADERS) if verbose else HEADERS
    numbers: dict[str, int] = {}
    rows = []
    for offer in offers:
        notes = offer.notes if verbose or offer.price_date or offer.stock == "none" else ()
        marks = "".join(f"[{numbers.setdefault(note, len(numbers) + 1)}]" for note in notes)
        rows.append((*_row(offer)[: len(headers)], marks))
    terminal.table((*headers, ""), rows)
    for note, number in numbers.items():
        terminal.result(f"[{number}] {note}", dim=True)


def _row(offer: Offer) -> tuple[str, ...]:
    model = next((gpu for gpu in sky_ext.gpu_models() if gpu.name == offer.gpu), None)
    return (
        plan.gpu_cell(offer),
        plan.size_cell(model.memory_gb * min(offer.gpu_count, 1) if model else None, " GB"),
        terminal.money(offer.price),
        terminal.money(offer.price / (offer.gpu_count or 1)),
        offer.infra,
        offer.stock or "-",
        plan.price_age(offer),
        offer.instance_type,
        plan.size_cell(offer.cpus),
        plan.size_cell(offer.memory_gb, " GB"),
        f"CUDA {plan.version(offer.cuda)}" if offer.cuda else "-",
    )


def _explain(not_live: Mapping[str, SkyExtError]) -> None:
    keyless = [name for name, error in not_live.items() if isinstance(error, CredentialsMissing)]
    if keyless:
        terminal.say(f"No live prices for {', '.join(keyless)} until set up: see `sky-ext check`.")
    for name, error in not_live.items():
        if isinstance(error, Unsupported):
            terminal.say(f"{name}: {error.message}")
        elif name not in keyless:
            terminal.warn(f"No live prices for {name}. {error.message} {error.hint}".rstrip())


def _show_names(models: Sequence[sky_ext.Gpu], output: str) -> None:
    if output == "json":
        terminal.print_json([vars(gpu) for gpu in models])
        return
    rows = [
        (gpu.name, gpu.vendor, f"{gpu.memory_gb:g} GB", ", ".join(gpu.groups)) for gpu in models
    ]
    terminal.table(("NAME", "VENDOR", "VRAM", "ALSO SELECTED BY"), rows)
