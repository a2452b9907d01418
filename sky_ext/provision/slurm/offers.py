"""What a site's partitions can give a request, and whether they could start it now."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from sky_ext import errors
from sky_ext.gpus import MEMORY_SLACK, Gpu
from sky_ext.provision import kit
from sky_ext.provision.offers import Feature, Offer, OfferRequest
from sky_ext.provision.slurm import hardware
from sky_ext.provision.slurm.api import Place
from sky_ext.provision.slurm.hardware import GpuKind, Machine, Partition
from sky_ext.provision.slurm.host import login
from sky_ext.provision.slurm.limits import Allowance, Shape
from sky_ext.provision.slurm.settings import Settings, Site

# Slurm's own default is often one CPU, which starves a GPU. So a task that names no size gets its
# GPUs' share of the node, up to these, and a task without GPUs gets little.
_CPUS_PER_GPU, _MB_PER_GPU = 8, 64 * 1024
_CPUS_ALONE, _MB_PER_CPU = 2, 4 * 1024
_USABLE_MEMORY = 0.9  # A site may keep the rest for the system.
_NO_RUNTIME = (
    "{site} has neither Apptainer nor Pyxis, so it cannot run an image. If Apptainer is a module "
    "there, load it in your profile."
)


def list_offers(request: OfferRequest, settings: Settings) -> list[Offer]:
    """Offer the partitions that fit. A site that cannot be asked holds up no other."""
    sites = settings.sites()
    named = [name for name in sites if name.lower() == (request.region or "").lower()]

    def offers_of(name: str) -> list[Offer]:
        place = Place.of_site(name, sites[name])
        survey = place.ask(login.survey, folder=place.folder)
        # What is no site's name may be a partition's.
        partition = request.zone or (None if named else request.region)
        return _Search(place.pinned(survey), sites[name], survey, request).offers(partition)

    return kit.offers_of_places(offers_of, named or sites)


@dataclass(frozen=True)
class _Size:
    """What one node of the job takes. None leaves it to the site or to `sbatch_options`."""

    gpus: int
    cpus: int | None
    memory_mb: int | None

    def is_within(self, gpus: int, cpus: int, memory_mb: int) -> bool:
        return self.gpus <= gpus and (self.cpus or 1) <= cpus and (self.memory_mb or 0) <= memory_mb


@dataclass(frozen=True)
class _Search:
    """One request, put to one site."""

    place: Place
    site: Site
    survey: Mapping[str, Any]
    request: OfferRequest

    def offers(self, named: str | None) -> list[Offer]:
        """Return an offer for each kind of GPU, in each named partition or else in the best one."""
        self._check()
        chosen = self._chosen(named)
        offers, kinds = [], set()
        for partition in chosen or self._ranked():
            for kind, machines in self._groups(partition).items():
                is_listed = chosen or self.request.prices_only or kind not in kinds
                if is_listed and (offer := self._offer(partition, kind, machines)):
                    offers.append(offer)
                    kinds.add(kind)
            # Going on would offer a GPU that only some other group's partition has.
            if offers and partition.is_default and not (chosen or self.request.prices_only):
                break
        if not offers and not self.request.prices_only:
            raise self._misfit(chosen or self._partitions)
        return offers

    @cached_property
    def _partitions(self) -> list[Partition]:
        return hardware.partitions(self.survey)

    def _check(self) -> None:
        if self.request.prices_only:
            return
        if not self.survey["is_writable"]:
            raise errors.Unsupported(
                f"{self.place.folder} cannot be written on {self.place.host}.",
                f"Set slurm.clusters.{self.place.site}.folder to a shared folder of yours.",
            )
        if (self.request.gpu_count or 0) % 1:
            raise errors.Unsupported("Slurm gives whole GPUs, not a share of one.")

    def _chosen(self, named: str | None) -> list[Partition]:
        """Return the partitions that the task or the settings name."""
        is_cpu_only = self.request.gpu_count == 0 and not self.request.prices_only
        listed = named or (is_cpu_only and self.site.cpu_partition) or self.site.partition
        known = {each.name.lower(): each for each in self._partitions}
        wanted = listed.split(",") if listed else []
        for name in wanted:
            if name.lower() not in known:
                raise errors.Unsupported(
                    f"slurm/{self.place.site} shows you no partition named {name!r}; it has "
                    f"{', '.join(each.name for each in self._partitions) or 'none'}."
                )
        return [known[name.lower()] for name in wanted]

    def _ranked(self) -> list[Partition]:
        """Order the partitions for a task that names none. Spot prefers what can be preempted."""
        limit, gpus = self.site.seconds(None) or 0, int(self.request.gpu_count or 0)
        shape = Shape(self.request.num_nodes, f"gpu:{gpus}")

        def rank(each: Partition) -> tuple[object, ...]:
            allowance = self._allowance(each)
            longest = allowance.longest(shape) or math.inf
            unfit = (not allowance.is_open, bool(allowance.excess(shape)), longest < limit)
            unwanted = self.request.spot and not each.is_preemptible
            return (*unfit, unwanted, not each.is_default, each.is_preemptible, -longest)

        return sorted((each for each in self._partitions if each.is_up), key=rank)

    def _allowance(self, partition: Partition) -> Allowance:
        return Allowance(self.survey, partition, self.site.sbatch_flags())

    def _groups(self, partition: Partition) -> dict[GpuKind | None, list[Machine]]:
        """Group a partition's nodes by their GPUs, or not at all for a task that wants none."""
        machines = hardware.machines(self.survey, partition.name, self.site.gpus)
        if self.request.gpu_count == 0:
            return {None: list({each.name: each for each in machines}.values())}
        groups: dict[GpuKind | None, list[Machine]] = {}
        for each in machines:
            groups.setdefault(each.kind, []).append(each)
        return groups

    def _offer(
        self, partition: Partition, kind: GpuKind | None, machines: Sequence[Machine]
    ) -> Offer | None:
        request, model = self.request, self._model(kind) if kind else None
        if request.gpus and not model:
            return None
        count = int(request.gpu_count or max(each.gpus for each in machines)) if kind else 0
        if not (size := self._size(partition, machines, count)):
            return None
        free = [m for m in machines if size.is_within(m.free_gpus, m.free_cpus, m.free_memory_mb)]
        gres = kind.gres(count) if kind else None
        shape = Shape(request.num_nodes, gres, size.cpus, size.memory_mb)
        allowance = self._allowance(partition)
        longest, excess = allowance.longest(shape), allowance.excess(shape)
        return Offer(
            cloud="slurm",
            instance_type=gres or "cpu",
            region=self.place.site,
            zone=partition.name,
            price=0.0,
            gpu=model.name if model else (kind.gres_type or "GPU") if kind else None,
            gpu_count=count,
            gpu_memory_gb=model.memory_gb if kind and model and not kind.models[1:] else None,
            cpus=size.cpus,
            memory_gb=size.memory_mb and math.ceil(size.memory_mb / 102.4) / 10,
            disk_gb=self.survey["free_bytes"] >> 30,
            spot=request.spot,
            stock="high" if len(free) >= request.num_nodes and partition.is_up else "none",
            lacks=self._lacks(),
            notes=self._notes(partition, kind, longest, excess),
            time_limit=longest if request.prices_only else self.site.seconds(longest),
            free_gpus=sum(each.free_gpus for each in machines) if kind else None,
            details={
                "place": asdict(self.place),
                "gres": gres,
                "feature": kind and kind.feature,
                "cpus": size.cpus,
                "memory_mb": size.memory_mb,
                "total_gpus": sum(each.gpus for each in machines),
                "grace_seconds": partition.grace_seconds,
                "kill_wait": int(re.findall(r"\d+", f"{self.survey['config']['KillWait']} 30")[0]),
                "image": self._image(model),
                "excess": excess,
                "unread_limits": self.survey["accounting"].get("failure", ""),
            },
        )

    def _model(self, kind: GpuKind) -> Gpu | None:
        """Return the model to offer. The request must be content with the kind's least memory."""
        wanted = [
            each for each in kind.models if each in self.request.gpus or not self.request.gpus
        ]
        least = min((each.memory_gb for each in kind.models), default=0)
        return wanted[0] if any(each.memory_gb == least for each in wanted) else None

    def _size(self, partition: Partition, machines: Sequence[Machine], gpus: int) -> _Size | None:
        """Return the job's size for each node, or None if too few nodes are that large."""
        request, options = self.request, self.site.sbatch_flags()
        config = self.survey["config"]
        has_memory = "MEMORY" in config["SelectTypeParameters"].upper()
        least_mb = math.ceil(request.memory_gb.value * 1024) if request.memory_gb else None
        least = _Size(gpus, math.ceil(request.cpus.value) if request.cpus else None, least_mb)
        # A site that does not hand out memory may list each node with 1 MB.
        fitting = [
            each
            for each in machines
            if least.is_within(
                each.gpus, each.cpus, each.memory_mb if each.memory_mb > 1 else 2**40
            )
        ]
        if len(fitting) < request.num_nodes:
            return None
        cpus, memory = _usual_size(fitting, gpus)
        allowance = self._allowance(partition)
        most_cpus = min(partition.max_cpus, allowance.most("cpu", request.num_nodes))
        most_mb = min(partition.max_memory_mb, allowance.most("mem", request.num_nodes))
        is_cpus_set = {"cpus-per-task", "cpus-per-gpu"} & options.keys() or (
            gpus and "DefCpuPerGPU" in partition.job_defaults
        )
        is_memory_set = {"mem", "mem-per-cpu", "mem-per-gpu"} & options.keys() or (
            gpus and "DefMemPerGPU" in partition.job_defaults
        )
        usual_cpus = None if is_cpus_set else max(int(min(cpus, most_cpus)), 1)
        usual_mb = None if is_memory_set else int(min(memory, most_mb))
        return _Size(gpus, least.cpus or usual_cpus, least_mb or usual_mb if has_memory else None)

    @property
    def _runtime(self) -> str | None:
        """Return what is to run an image. A setting is believed, as a login node may lack it."""
        return self.site.container or next(iter(self.survey["containers"]), None)

    def _image(self, model: Gpu | None) -> dict[str, Any] | None:
        if not (name := self.request.docker_image):
            return None
        vendor = model.vendor if model else None
        return {"name": name, "runtime": self._runtime, "gpu_vendor": vendor}

    def _lacks(self) -> dict[Feature, str]:
        if not self._runtime:
            reason = _NO_RUNTIME.format(site=f"slurm/{self.place.site}")
            return dict.fromkeys((Feature.DOCKER_IMAGE, Feature.PRIVATE_IMAGE), reason)
        if self._runtime == "pyxis":
            reason = "Pyxis takes a registry login only from ~/.config/enroot/.credentials."
            return {Feature.PRIVATE_IMAGE: f"{reason} Put it there, and remove it from the task."}
        return {}

    def _notes(
        self, partition: Partition, kind: GpuKind | None, longest: float | None, excess: str
    ) -> tuple[str, ...]:
        notes = []
        if partition.is_preemptible:
            grace = partition.grace_seconds
            warning = f"{grace} s to save" if grace else "no set time to save"
            notes.append(f"Slurm may preempt a job in {partition.name}, with {warning}.")
        if longest and (self.site.seconds(longest) or math.inf) > longest:
            notes.append(
                f"You may have {longest / 60:g}m in {partition.name}, so Slurm is likely to "
                f"refuse `time: {self.site.time}`."
            )
        if excess:
            notes.append(f"Slurm is likely to refuse a job this large, since {excess}.")
        sizes = [each.memory_gb for each in kind.models] if kind else []
        if kind and sizes and min(sizes) < max(sizes) * MEMORY_SLACK:
            word = kind.gres_type or kind.feature or partition.name
            notes.append(f"Slurm calls these GPUs {word}, which does not say how large they are.")
        return tuple(notes)

    def _misfit(self, partitions: Sequence[Partition]) -> errors.Unsupported:
        """Return the error that says what the partitions have instead."""
        has: dict[str, list[str]] = {}
        is_vague = False
        for partition in partitions:
            machines = hardware.machines(self.survey, partition.name, self.site.gpus)
            is_vague |= any(each.kind and len(each.kind.models) != 1 for each in machines)
            shapes = [_shape(each) for each in machines]
            counted = [f"{shapes.count(each)} x ({each})" for each in dict.fromkeys(shapes)]
            has.setdefault(", ".join(counted[:4]), []).append(partition.name)
        listed = "; ".join(f"{', '.join(names)}: {shapes}" for shapes, names in has.items())
        nodes = f"{self.request.num_nodes} nodes" if self.request.num_nodes > 1 else "a node"
        hint = (
            f"If a GPU there is the model that you want, say so in slurm.clusters.{self.place.site}"
            ".gpus, as in {a100: A100-80GB}."
        )
        return errors.Unsupported(
            f"slurm/{self.place.site} does not have {nodes} with what the task asks for. Its nodes "
            f"are {listed or 'hidden from you'}.",
            hint if is_vague and self.request.gpus else "",
        )


def _usual_size(machines: Sequence[Machine], gpus: int) -> tuple[int, int]:
    """Return the CPUs and the memory of a task that names none, which every node can give."""
    if not gpus:
        cpus = min(_CPUS_ALONE, *(each.cpus for each in machines))
        shares = [each.memory_mb * cpus / max(each.cpus, 1) for each in machines]
        return cpus, int(min(cpus * _MB_PER_CPU, min(shares) * _USABLE_MEMORY))
    cpus = min(_CPUS_PER_GPU * gpus, *(each.cpus * gpus // each.all_gpus for each in machines))
    shares = [each.memory_mb * gpus / each.all_gpus for each in machines]
    return max(cpus, 1), int(min(gpus * _MB_PER_GPU, min(shares) * _USABLE_MEMORY))


def _shape(machine: Machine) -> str:
    gpus = f"{machine.kind.gres(machine.gpus)}, " if machine.kind else ""
    return f"{gpus}{machine.cpus} CPUs, {machine.memory_mb / 1024:.0f} GB"
