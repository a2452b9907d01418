"""Turns dataclasses into JSON and back, by their annotations. Enums are stored by name."""

from __future__ import annotations

import enum
import functools
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Decoder = Callable[[Any], Any]


class TooNew(Exception):
    """The data has a field or a choice that this release does not know."""


def encode(value: Any) -> Any:
    """Return the value as data that `json` can write."""
    if is_dataclass(value):
        return {item.name: encode(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Mapping):
        return {encode(key): encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, frozenset):
        return sorted(map(encode, value))
    return str(value) if isinstance(value, Path) else value


def decode(kind: type[T], data: Any) -> T:
    """Return the data as a `kind`. A missing field gets its default, so a new one needs one."""
    return typing.cast(T, _decoder(typing.cast(type, kind))(data))


@functools.cache
def _decoder(kind: Any) -> Decoder:
    """Return the decoder for an annotation, once, since a listing may have thousands of records."""
    if kind in (Any, str, float, bool, types.NoneType):
        return lambda data: data
    read = _reader(kind)
    return lambda data: None if data is None else read(data)


def _reader(kind: Any) -> Decoder:
    """Return the function that decodes a value of this annotation that is not None."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        by_shape = {
            _is_object(part): part for part in reversed(parts) if part is not types.NoneType
        }
        return lambda data: _decoder(by_shape[isinstance(data, dict)])(data)
    if origin is typing.Literal:
        return lambda data: _known(data, parts)
    if origin in (dict, Mapping):
        key, item = map(_decoder, parts)
        return lambda data: {key(name): item(value) for name, value in data.items()}
    if origin is tuple and parts[-1] is not ...:
        return lambda data: tuple(_decoder(a)(b) for a, b in zip(parts, data, strict=True))
    if origin:
        return lambda data: origin(map(_decoder(parts[0]), data))
    if kind is bytes:
        return lambda data: data.encode("latin-1")
    if issubclass(kind, enum.Enum):
        return lambda data: kind[_known(data, kind.__members__)]
    if _is_object(kind):
        hints = typing.get_type_hints(kind)
        return lambda data: kind(
            **{key: _decoder(hints[_known(key, hints)])(item) for key, item in data.items()}
        )
    return typing.cast(Decoder, kind)


def _is_object(kind: Any) -> bool:
    return is_dataclass(kind) or typing.get_origin(kind) in (dict, Mapping)


def _known(word: Any, known: typing.Container[Any]) -> Any:
    """Return the word, or raise `TooNew` if it is not among those that we know."""
    if word not in known:
        raise TooNew(word)
    return word
