"""Makes SkyPilot provision RunPod and Vast.ai through our modules. See docs/skypilot-bridge.md.

Only SkyPilot's API server imports this package, and nothing else of ours imports SkyPilot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sky import provision
from sky.server import plugins

from sky_ext.config import Config
from sky_ext.errors import UsageError
from sky_ext.provision import registry
from sky_ext.skypilot_bridge.provisioner import Provisioner
from sky_ext.skypilot_bridge.translation import TRANSLATORS


class Plugin(plugins.BasePlugin):  # type: ignore[misc]
    """The SkyPilot plugin. Its arguments are the entry's `parameters` in plugins.yaml."""

    def __init__(
        self,
        clouds: Sequence[str] = tuple(TRANSLATORS),
        provision_timeout: float = Config.provision_timeout,
        vast: Mapping[str, Any] | None = None,
    ) -> None:
        if not set(clouds) <= set(TRANSLATORS):
            raise UsageError(
                f"The sky-ext bridge cannot take clouds: {clouds!r}.",
                f"In plugins.yaml, give a list of: {', '.join(TRANSLATORS)}.",
            )
        if not (isinstance(provision_timeout, int | float) and provision_timeout > 0):
            raise UsageError(
                f"The sky-ext bridge cannot take provision_timeout: {provision_timeout!r}.",
                "In plugins.yaml, give a number of seconds.",
            )
        config = Config(clouds={"vast": vast or {}})
        self._provisioners = {
            name: Provisioner(registry.load(name, config), provision_timeout) for name in clouds
        }

    @property
    def name(self) -> str:
        return "sky-ext"

    def install(self, extension_context: plugins.ExtensionContext) -> None:
        for name, provisioner in self._provisioners.items():
            provision.register_provisioner(name, provisioner)
