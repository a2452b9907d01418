"""Dataclasses to JSON and back, by their annotations. Enums are stored by name."""

from __future__ import annotations

import enum
import functools
import types
import typing
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class TooNew(Exception):
    """The data has a field or a choice that this release does not know."""


def encode(value: Any) -> Any:
    if is_dataclass(value):
        return {item.name: encode(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {encode(key): encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(map(encode, value))
    return str(value) if isinstance(value, Path) else value


def decode(kind: type[T], data: Any) -> T:
    """A field that the data lacks gets its default, so a new field needs one."""
    return typing.cast(T, _decode(kind, data))


def _decode(kind: Any, data: Any) -> Any:
    if data is None or kind in (Any, str, float, bool):
        return data
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        shaped = (part for part in parts if _is_object(part) == isinstance(data, dict))
        return _decode(next(shaped), data)
    if origin is typing.Literal:
        return _known(data, parts)
    if origin in (dict, Mapping):
        return {_decode(parts[0], key): _decode(parts[1], item) for key, item in data.items()}
    if origin is tuple and parts[-1] is not ...:
        return tuple(_decode(*pair) for pair in zip(parts, data, strict=True))
    if origin:
        return origin(_decode(parts[0], item) for item in data)
    if issubclass(kind, enum.Enum):
        return kind[_known(data, kind.__members__)]
    if _is_object(kind):
        hints = _hints(kind)
        return kind(**{key: _decode(hints[_known(key, hints)], item) for key, item in data.items()})
    return kind(data)


def _is_object(kind: Any) -> bool:
    return is_dataclass(kind) or typing.get_origin(kind) in (dict, Mapping)


def _known(word: Any, known: typing.Container[Any]) -> Any:
    if word not in known:
        raise TooNew(word)
    return word


_hints = functools.cache(typing.get_type_hints)
