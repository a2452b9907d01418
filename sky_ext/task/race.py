"""The keys for racing hosts, which task files and config.yaml share."""

from __future__ import annotations

from sky_ext.task import values
from sky_ext.task.forms import Key, Scalar
from sky_ext.task.problems import Invalid

MAX_ENTRANTS = 8


def _size(text: str) -> int:
    if values.as_boolean(text) is False:
        return 1
    if (count := values.whole(text)) > MAX_ENTRANTS:
        raise Invalid(f"is past the limit of {MAX_ENTRANTS} at once", "Three are usually enough.")
    return count


_SIZE = Scalar(
    _size,
    "a number of machines to race",
    "Write a whole number, such as 3, or 1 for no race.",
    {"type": ["string", "number", "boolean"]},
)
KEYS = {
    "race": Key(_SIZE, "Rent up to this many offers at once, and keep the first that works."),
    "race_after": Key(values.duration(), "Rent one more only when the last is this late: 3m."),
}
