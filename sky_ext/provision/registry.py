"""Finds provisioners through the entry-point group `sky_ext.provisioners`."""

from __future__ import annotations

import functools
import itertools
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from importlib import metadata
from typing import Any, cast, get_type_hints

from sky_ext.config import Config
from sky_ext.errors import PluginCrashed, PluginError, SkyExtError, Unsupported, UsageError
from sky_ext.provision import contract
from sky_ext.provision.offers import Capabilities, Feature, Offer

GROUP = "sky_ext.provisioners"
REQUIRED = (
    *contract.Provisioner.__annotations__,
    *(name for name in vars(contract.Provisioner) if not name.startswith("_")),
)


@dataclass(frozen=True)
class Cloud:
    """A provisioner, with the user's settings for it."""

    name: str
    api: contract.Provisioner
    settings: Any

    @property
    def capabilities(self) -> Capabilities:
        return self.api.CAPABILITIES

    @property
    def title(self) -> str:
        return self.capabilities.title

    @property
    def optional(self) -> contract.Optional:
        """The optional functions. Ask `has` or `lacks` first."""
        return cast(contract.Optional, self.api)

    def has(self, function: str) -> bool:
        return hasattr(self.api, function)

    def lacks(self, feature: Feature, offer: Offer | None = None) -> str | None:
        """Why the cloud, or this offer of it, cannot do that; None if it can."""
        return self.capabilities.lacks.get(feature) or (offer.lacks.get(feature) if offer else None)


@dataclass(frozen=True)
class _Guarded:
    """Turns a crash in any of a plugin's functions into an error of that cloud alone."""

    _name: str
    _api: object

    def __getattr__(self, member: str) -> Any:
        found = getattr(self._api, member)
        if not callable(found) or isinstance(found, type):
            return found

        def guarded(*arguments: Any, **named: Any) -> Any:
            try:
                return found(*arguments, **named)
            except SkyExtError:
                raise
            except (Exception, SystemExit) as error:
                logging.getLogger(__name__).debug("%s crashed.", member, exc_info=True)
                message = f"The {self._name} plugin failed in {member}: {error!r}."
                raise PluginCrashed(message, "Report this to its author.") from error

        return guarded


@functools.cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=GROUP)}


def installed() -> list[str]:
    return sorted(_entry_points())


def load(name: str, config: Config, overrides: Mapping[str, Any] | None = None) -> Cloud:
    """`overrides` are a task's own settings for the cloud."""
    if name not in _entry_points():
        raise Unsupported(
            f"No provisioner named {name!r} is installed.", f"Installed: {', '.join(installed())}."
        )
    entry = _entry_points()[name]
    hint = f"Update or uninstall the package that provides {entry.value}."
    try:
        api = entry.load()
    except (Exception, SystemExit) as error:
        raise PluginError(f"The {name} plugin failed to load: {error!r}.", hint) from error
    if missing := [member for member in REQUIRED if not hasattr(api, member)]:
        raise PluginError(f"The {name} plugin lacks {', '.join(missing)}.", hint)
    given = {**config.clouds.get(name, {}), **(overrides or {})}
    settings = (_usable_settings if config.lenient else _settings)(name, api.Settings, given)
    return Cloud(name, cast(contract.Provisioner, _Guarded(name, api)), settings)


def _usable_settings(cloud: str, model: type, given: Mapping[str, Any]) -> Any:
    """Of the largest set of keys that is valid, since one may depend on another."""
    for count in range(len(given), 0, -1):
        for keys in itertools.islice(itertools.combinations(given, count), 100):
            with suppress(UsageError):
                return _settings(cloud, model, {key: given[key] for key in keys})
    return model()


def _settings(cloud: str, model: type, given: Mapping[str, Any]) -> Any:
    if not given:
        return model()
    with suppress(KeyError, NameError, TypeError, ValueError):
        kinds = get_type_hints(model, include_extras=True) if is_dataclass(model) else {}
        return model(**{key: _plain(value, kinds[key]) for key, value in given.items()})
    return _converted(cloud, model, given)


def _plain(value: object, kind: object) -> object:
    """The usual values need no pydantic, whose import would slow down every command."""
    if isinstance(value, list) and kind == tuple[str, ...]:
        return tuple(_plain(each, str) for each in value)
    if isinstance(value, str):
        if kind in (str, str | None):
            return value
        if kind is bool:
            return {"true": True, "false": False}[value]
        if kind in (int, float, float | None) and re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
            return int(value) if kind is int else float(value)
    raise ValueError(value)


def _converted(cloud: str, model: type, given: Mapping[str, Any]) -> Any:
    import pydantic

    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(model)
    known = list(adapter.json_schema().get("properties", ()))
    hint = f"Its settings are: {', '.join(known) or 'none'}."
    if unknown := [key for key in given if key not in known]:
        raise UsageError(f"{cloud}.{unknown[0]} is not a setting.", hint)
    try:
        return adapter.validate_python(given)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, (cloud, *problem["loc"])))
        raise UsageError(
            f"The setting {key} is wrong: {problem['msg']}.",
            "Mend it in config.yaml, or under the task's `config`.",
        ) from error
