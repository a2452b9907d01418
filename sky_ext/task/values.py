"""How numbers, sizes, times, prices and the like are spelled, in files and flags alike."""

from __future__ import annotations

import math
import re

from sky_ext.task.forms import Scalar, Schema, Text
from sky_ext.task.parsing import Invalid
from sky_ext.task.spec import Amount

MAX_NODES = 256
_MAX_WORD = 1000
_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(
    ("false", "no", "off"), False
)
# As in SkyPilot, GB and Gi are the same.
_GB = {"k": 2.0**-20, "m": 2.0**-10, "g": 1.0, "t": 2.0**10, "p": 2.0**20}
_SECONDS = {
    unit: seconds
    for seconds, units in (
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    )
    for unit in units.split()
}


def match(pattern: str, text: str) -> re.Match[str]:
    """Match the whole text in any letter case, or raise `ValueError`."""
    found = len(text) <= _MAX_WORD and re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII)
    if not found:
        raise ValueError
    return found


def word(text: str) -> str:
    """Return the text if it is one short line, or raise `ValueError`."""
    if not text or len(text) > _MAX_WORD or re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError
    return text


def number(text: str) -> float:
    if re.search(r"[0-9],[0-9]", text):
        fix = "Use a point for decimals and nothing between thousands, as in 1500.5."
        raise Invalid("has a comma, which could mean decimals or thousands", fix)
    value = float(match(rf"[-+]?{_NUMBER}", text)[0])
    if abs(value) > 1e12:
        raise ValueError
    return value


def positive(text: str) -> float:
    if (value := number(text)) <= 0:
        raise ValueError
    return value


def whole(text: str) -> int:
    if not (value := positive(text)).is_integer():
        raise ValueError
    return int(value)


def as_boolean(text: str) -> bool | None:
    return _BOOLEANS.get(text.lower())


def gigabytes(text: str) -> Amount:
    digits, unit, plus = match(r"(.*?) ?(?:([kmgtp])i?b?)? ?(\+?)", text).groups()
    return Amount(positive(digits) * _GB[(unit or "g").lower()], bool(plus))


def seconds(text: str, bare: float | None) -> float:
    """Parse a time such as 1h30m. A bare number has the unit `bare`, and is refused with None."""
    if not match(r".*", text)[0][-1:].isalpha():
        if bare is None:
            positive(text)
            raise Invalid("has no unit", "Add one, as in 90s, 30m, 12h or 2d.")
        return number(text) * bare
    parts = re.split(r"([a-z]+)", text.lower())
    if not all(unit in _SECONDS for unit in parts[1::2]):
        raise ValueError
    pairs = zip(parts[::2], parts[1::2], strict=False)
    amounts = [number(digits.strip()) * _SECONDS[unit] for digits, unit in pairs]
    if min(amounts, default=-1) < 0:
        raise ValueError
    return sum(amounts)


def duration(bare: float | None = None, *, zero: bool = False) -> Scalar:
    """Return the form of a length of time, which may be zero only if `zero` is set."""

    def parse(text: str) -> float:
        value = seconds(text, bare)
        if value < 0 or (value == 0 and not zero):
            raise ValueError
        return value

    kind = "a length of time" if zero else "a length of time above zero"
    return Scalar(parse, kind, "Write it as 90s, 30m, 12h, 2d or 1h30m.")


def choice(*names: str) -> Scalar:
    """Return the form of one of these names, in any letter case."""

    def parse(text: str) -> str:
        return names[[name.lower() for name in names].index(text.lower().replace("-", "_"))]

    return Scalar(parse, "a known choice", f"Use one of: {', '.join(names)}.", _any_case(names))


def _any_case(names: tuple[str, ...]) -> Schema:
    """Return a schema whose list lets editors complete, and whose pattern admits the rest."""
    words = ("".join(f"[{c.lower()}{c.upper()}]" for c in name) for name in names)
    pattern = f"^({'|'.join(words)})$|[$]"
    return {"anyOf": [{"enum": list(names)}, {"type": "string", "pattern": pattern}]}


def _boolean(text: str) -> bool:
    if (value := as_boolean(text)) is None:
        raise ValueError
    return value


def _cpus(text: str) -> Amount:
    return Amount(positive(text.removesuffix("+").strip()), text.endswith("+"))


def _memory(text: str) -> Amount:
    if re.fullmatch(r"[0-9.]+[xX]", text):
        raise Invalid("is memory per vCPU, which is not supported", "Give it in GB, as in 32+.")
    return gigabytes(text)


def _nodes(text: str) -> int:
    if (count := whole(text)) > MAX_NODES:
        raise Invalid(f"is past the limit of {MAX_NODES} nodes", "Ask for fewer.")
    return count


def _cuda(text: str) -> tuple[int, int]:
    major, minor = match(r"([1-9][0-9]?)(?:\.([0-9]{1,2})(?:\.[0-9]+)?)?\+?", text).groups()
    return int(major), int(minor or 0)


TEXT = Text()
WORD = Scalar(word, "a name", "Write a name on one line, or leave the key out.")
BOOLEAN = Scalar(
    _boolean,
    "true or false",
    "Write true or false.",
    {"anyOf": [{"type": "boolean"}, _any_case(tuple(_BOOLEANS))["anyOf"][1]]},
)
NODES = Scalar(_nodes, "a number of nodes", "Write a whole number, 1 or more.")
CPUS = Scalar(_cpus, "a number of vCPUs", "Write 8 for exactly 8, or 8+ for 8 or more.")
MEMORY = Scalar(_memory, "an amount of memory", "Write 32 or 32GB, or 32+ for 32 GB or more.")
DISK = Scalar(
    lambda text: math.ceil(gigabytes(text).value), "a disk size", "Write 200, 200GB or 1TB."
)
DOLLARS = Scalar(
    lambda text: positive(text.removeprefix("$")),
    "an amount of dollars above zero",
    "Write a number, such as 20 or 2.50.",
)
WAIT = duration(bare=1)
DELAY = duration(bare=1, zero=True)
CUDA = Scalar(_cuda, "a CUDA version", "Write it as 12.4.")
URL = Scalar(
    lambda text: match(r"(?:https?://[^/\s]|file:///)[!-~]*", text)[0],
    "an address",
    "Write it like https://example.com/file.zip, with %20 for a space.",
)
SHA256 = Scalar(
    lambda text: match(r"(?:sha256:)?([0-9a-f]{64})", text)[1].lower(),
    "a SHA-256 checksum",
    "Give only the 64 hex digits that `sha256sum FILE` prints.",
)
