"""The variables by which a cloud's credentials are found.

A command has one set, its shell's. The controller may hold machines on several accounts of one
cloud, so each of its threads names the set that it works with.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

Keys = Mapping[str, str]  # These are one shell's variables for one cloud.
_chosen: ContextVar[Mapping[str, Keys] | None] = ContextVar("keys", default=None)


def variable(name: str) -> str:
    """Return a credential's variable, or an empty text if it is not set."""
    for cloud, keys in (_chosen.get() or {}).items():
        if _is_of(cloud, name):
            return keys.get(name, "")
    return os.environ.get(name, "")


def keys_in(environment: Mapping[str, str], cloud: str) -> dict[str, str]:
    """Return a cloud's variables, which are those that start with its name."""
    return {name: value for name, value in environment.items() if _is_of(cloud, name)}


def in_use(cloud: str) -> Keys | None:
    return (_chosen.get() or {}).get(cloud)


@contextmanager
def using(by_cloud: Mapping[str, Keys]) -> Iterator[None]:
    """Make `variable` read these clouds' variables from here, inside the block."""
    token = _chosen.set(by_cloud)
    try:
        yield
    finally:
        _chosen.reset(token)


def _is_of(cloud: str, name: str) -> bool:
    return name.startswith(f"{cloud.upper().replace('-', '_')}_")
