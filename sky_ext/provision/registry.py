"""Finds provisioners through the entry-point group `sky_ext.provisioners`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from sky_ext.config import Config, cloud_settings
from sky_ext.errors import PluginCrashed, PluginError, SkyExtError, Unsupported
from sky_ext.provision import contract
from sky_ext.provision.offers import Capabilities, Feature, Offer, Traits
from sky_ext.task.forms import suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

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
    def traits(self) -> Traits:
        return self.capabilities.traits

    @property
    def title(self) -> str:
        return self.capabilities.title

    @property
    def optional(self) -> contract.Optional:
        """Return the optional functions. Ask `has` or `lacks` first."""
        return cast(contract.Optional, self.api)

    def has(self, function: str) -> bool:
        return hasattr(self.api, function)

    def lacks(self, feature: Feature, offer: Offer | None = None) -> str | None:
        """Say why the cloud, or this offer of it, cannot do that. Return None if it can."""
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
def _entry_points() -> dict[str, EntryPoint]:
    from importlib import metadata  # It is slow to import, and `status` needs no provisioner.

    # A built-in wins over a plugin of its name, such as the `ssh` example that it took over from.
    found = metadata.entry_points(group=GROUP)
    ours_last = sorted(found, key=lambda entry: entry.module.startswith(f"{__package__}."))
    return {entry.name: entry for entry in ours_last}


def installed() -> list[str]:
    return sorted(_entry_points())


def load(name: str, config: Config, overrides: Mapping[str, Any] | None = None) -> Cloud:
    """Load a provisioner with its settings. `overrides` are a task's own settings for the cloud."""
    if name not in _entry_points():
        hint = f"{suggest(name, installed(), '')} Installed: {', '.join(installed())}."
        raise Unsupported(f"No provisioner named {name!r} is installed.", hint.strip())
    entry = _entry_points()[name]
    hint = f"Update or uninstall the package that provides {entry.value}."
    try:
        api = entry.load()
    except (Exception, SystemExit) as error:
        raise PluginError(f"The {name} plugin failed to load: {error!r}.", hint) from error
    if missing := [member for member in REQUIRED if not hasattr(api, member)]:
        raise PluginError(f"The {name} plugin lacks {', '.join(missing)}.", hint)
    read = cloud_settings.read_usable if config.lenient else cloud_settings.read
    configured = config.clouds.get(name, {})
    # A `Settings` with nested sections may say how a task's own settings lie over them.
    if overrides and hasattr(api.Settings, "under_task"):
        of_task = read(name, api.Settings, overrides)
        settings = read(name, api.Settings, configured).under_task(of_task, overrides.keys())
    else:
        settings = read(name, api.Settings, {**configured, **(overrides or {})})
    regions = [each.region for each in config.use_first if each.cloud == name and each.region]
    if regions and hasattr(settings, "naming"):  # It asks only the places that the user names.
        settings = settings.naming(regions)
    return Cloud(name, cast(contract.Provisioner, _Guarded(name, api)), settings)
