"""Checks the arguments of the public functions against their annotations, before anything is done.

A text would otherwise pass for a list of its letters, True for the id 1, and "no" for a yes.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import os
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from sky_ext.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")

_WORDS = {
    str: "a text",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    types.NoneType: "None",
    os.PathLike: "a path",
    abc.Callable: "a function",
}
_LISTS = (abc.Sequence, tuple, list)
_SELECTIONS = ("patterns", "clouds")  # These select all when they are left out.
_VERBATIM = ("arguments",)  # These are words for another program, and may be empty.
_hints = functools.cache(typing.get_type_hints)


class _Mismatch(Exception):
    """A value does not fit its annotation. The exception's argument is the value's type."""


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function so that an argument of a wrong type, or an empty name, is a `UsageError`."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*given: P.args, **named: P.kwargs) -> T:
        bound = signature.bind(*given, **named)
        for name, value in bound.arguments.items():
            kind, form = _hints(function)[name], signature.parameters[name].kind
            if form is inspect.Parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(_argument(name, each, kind) for each in value)
            elif form is not inspect.Parameter.VAR_KEYWORD:
                bound.arguments[name] = _argument(name, value, kind)
                if name in _SELECTIONS and not bound.arguments[name] and value != ():
                    raise UsageError(f"`{name}` is an empty list.", "Leave it out to select all.")
        return function(*bound.args, **bound.kwargs)

    return call


def _argument(name: str, value: Any, kind: Any) -> Any:
    value = _fitted_or_refused(name, value, kind)
    texts = value if isinstance(value, tuple) else (value,)
    if name not in _VERBATIM and any(isinstance(each, str) and not each.strip() for each in texts):
        raise UsageError(f"`{name}` has an empty text.", "Check where its value comes from.")
    return value


def _fitted_or_refused(name: str, value: Any, kind: Any) -> Any:
    """Fit a value, or raise an error that names only types, since the value may be a secret."""
    try:
        return _fitted(value, kind)
    except _Mismatch as mismatch:
        found, outer = mismatch.args[0].__name__, type(value).__name__
        what = found if found == outer else f"{outer} that holds {found}"
        raise UsageError(
            f"`{name}` has the wrong type: {what.replace('NoneType', 'None')}.",
            f"Give {_described(kind)}. Nothing was done.",
        ) from None


def _fitted(value: Any, kind: Any) -> Any:
    """Return the value in its plain form: any iterable as a tuple, and NumPy's numbers as ours."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind in (Any, object):
        return value
    if origin in (typing.Union, types.UnionType):
        return _first_fit(value, parts)
    if origin is typing.Literal:
        if isinstance(value, str) and value not in parts:
            raise UsageError(f"{value[:80]!r} is not a known choice.", f"Give {_described(kind)}.")
        return _fitted(value, str)
    if origin in _LISTS:
        if isinstance(value, abc.Iterable) and not isinstance(value, str | bytes | Mapping):
            return tuple(_fitted(each, parts[0]) for each in value)
    elif origin in (abc.Mapping, dict):
        if isinstance(value, Mapping):
            return {_fitted(key, parts[0]): _fitted(item, parts[1]) for key, item in value.items()}
    elif kind in (int, float):
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            if isinstance(value, numbers.Integral):
                return int(value)
            if kind is float:
                return float(value)
    elif isinstance(value, origin):
        _check_fields(value)
        return value
    raise _Mismatch(type(value))


def _first_fit(value: Any, kinds: tuple[Any, ...]) -> Any:
    found = type(value)
    for kind in kinds:
        try:
            return _fitted(value, kind)
        except _Mismatch as mismatch:
            found = mismatch.args[0] if found is type(value) else found
    raise _Mismatch(found)


def _check_fields(value: object) -> None:
    """Check the fields of a task and its parts, which a program may build without the reader."""
    kind = type(value)
    if dataclasses.is_dataclass(kind) and kind.__module__.startswith("sky_ext.task."):
        for name, wanted in _hints(kind).items():
            _fitted_or_refused(f"{kind.__name__}.{name}", getattr(value, name), wanted)


def _described(kind: Any) -> str:
    """Describe an annotation in words, for a message."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_described, parts))
    if origin is typing.Literal:
        return " or ".join(map(repr, parts))
    if origin in _LISTS:
        return "a list" if parts[0] is object else f"a list whose items are {_described(parts[0])}"
    if origin in (abc.Mapping, dict):
        if parts[1] is object:
            return "a mapping"
        return f"a mapping whose values are {_described(parts[1])}"
    return _WORDS.get(origin) or f"a {origin.__name__}"
