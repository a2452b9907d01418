"""GPUs as Vast spells them. Its search matches names exactly, spaces included."""

from __future__ import annotations

import re
from collections.abc import Iterable

from sky_ext import gpus
from sky_ext.gpus import Gpu

# From the constants in `vastai` 1.9.1, and from recorded offers.
_LISTED = """
B300, B300 PC, B200, GH200 SXM, H200, H200 NVL, H100 SXM, H100 PCIE, H100 NVL, A100 SXM4,
A100 SXM, A100 PCIE, A100X, A800 PCIE, L40S, L40, L4, A40, A30, A16, A10, A10g, Tesla T4,
Tesla V100, Tesla P100, Tesla P40, Tesla P4,
RTX PRO 6000, RTX PRO 6000 S, RTX PRO 6000 WS, RTX PRO 6000 Max-Q,
RTX PRO 5000, RTX PRO 4500, RTX PRO 4000, RTX 6000Ada, RTX 5880Ada, RTX 5000Ada, RTX 4500Ada,
RTX 4000Ada, RTX 2000Ada, RTX A6000, RTX A5000, RTX A4500, RTX A4000, RTX A2000, RTX 5090, RTX 5080,
RTX 5070 Ti, RTX 5070, RTX 5060 Ti, RTX 5060, RTX 4090, RTX 4090D, RTX 4080S, RTX 4080,
RTX 4070S Ti, RTX 4070 Ti, RTX 4070S, RTX 4070, RTX 4060 Ti, RTX 4060, RTX 3090 Ti, RTX 3090,
RTX 3080 Ti, RTX 3080, RTX 3070 Ti, RTX 3070, RTX 3060 Ti, RTX 3060, RTX 2080 Ti, Q RTX 8000,
Q RTX 6000, Quadro P2000
"""
NAMES = tuple(name.strip() for name in _LISTED.split(","))


def model(name: str, memory_mib: float) -> Gpu | None:
    """Memory decides, since `A100 SXM4` is 40 or 80 GB. A cut-down card is no model of ours."""
    gpu = gpus.identify(name, memory_mib / 1024)
    return gpu if gpu and memory_mib >= least_mib(gpu) else None


def least_mib(gpu: Gpu) -> int:
    return int(gpu.memory_gb * 1024 * gpus.MEMORY_SLACK)


def spellings(models: Iterable[Gpu]) -> list[str]:
    wanted = set(models)
    sizes = {gpu.memory_gb for gpu in wanted}
    return [name for name in NAMES if any(gpus.identify(name, size) in wanted for size in sizes)]


def instance_type(name: str, count: int) -> str:
    """Vast has no instance types, so this stands in: `2x-RTX_4090`."""
    return f"{count}x-{name.replace(' ', '_')}"


def parse_instance_type(text: str) -> tuple[str, int] | None:
    count = re.match(r"[0-9]{1,3}", text)
    kinds = [(name, int(count[0])) for name in NAMES] if count else []
    return next((kind for kind in kinds if instance_type(*kind).lower() == text.lower()), None)
