"""Renders a cloud's node template into the config that its provisioner takes."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from sky_ext import parallel
from sky_ext.errors import PluginError
from sky_ext.provision.boot import BootScript
from sky_ext.provision.instances import ProvisionConfig
from sky_ext.provision.offers import Offer, OfferRequest


@dataclass(frozen=True)
class TemplateContext:
    """The variables of a node template."""

    cluster_name: str
    cluster_name_on_cloud: str
    owner: str
    account: str  # from `get_account`
    offer: Offer
    request: OfferRequest
    settings: Any
    boot: BootScript
    labels: Mapping[str, str] = field(default_factory=dict)
    guard_seconds: float = 0.0  # A node that no launcher has claimed ends itself after this.
    queue_timeout: float = 0.0  # A request gives up its place in a queue after this.
    deadline: float | None = None  # The nodes' own limits should have ended them after so long.


def bundled_template(cloud: str) -> Path:
    """Return the path of a built-in cloud's node template."""
    return Path(str(resources.files("sky_ext.templates") / f"{cloud}.yml.j2"))


def load_ahead() -> None:
    """Import Jinja in the background, while a launch waits for its offers."""
    parallel.Started(lambda: importlib.import_module("jinja2"))


def render(template: Path, context: TemplateContext) -> ProvisionConfig:
    """Render a node template into the provider's and the node's config.

    Each `{{ expression }}` stands for one whole YAML value, or key, of any type.

    The value never passes through YAML as text, so no input can change the structure. Join strings
    inside the braces: `{{ port ~ "/tcp" }}`.
    """
    import jinja2
    import yaml

    values: list[Any] = []

    def hold(value: Any) -> str:
        if isinstance(value, jinja2.Undefined):
            str(value)  # This raises, and names the variable.
        values.append(value)
        return f'!value "{len(values) - 1}"'

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor("!value", lambda _, node: values[int(node.value)])
    # Taking the context keeps Jinja from applying `hold` to constants at compile time.
    finalize = jinja2.pass_context(lambda _, value: hold(value))
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, finalize=finalize)
    try:
        text = environment.from_string(template.read_text(encoding="utf-8")).render(vars(context))
        sections = yaml.load(text, Loader)
        return ProvisionConfig(sections["provider"], sections["node"], context.request.num_nodes)
    except (OSError, jinja2.TemplateError, yaml.YAMLError, KeyError) as error:
        raise PluginError(
            f"The node template {template} is broken: {error}", "Report this to its author."
        ) from error
