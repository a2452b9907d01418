"""Proves each cloud's credentials with a real read-only call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sky_ext import errors
from sky_ext.config import Config
from sky_ext.planner import asking
from sky_ext.provision import registry
from sky_ext.provision.instances import Account

READY = "ready"
_STATUSES = (
    (errors.CredentialsMissing, "not set up"),
    (errors.ExtraMissing, "extra missing"),
    (errors.CredentialsRejected, "refused"),
    (errors.LowBalance, "low balance"),
    (errors.CloudUnreachable, "unreachable"),
    (errors.PluginError, "broken"),
    (errors.UsageError, "bad setting"),
)


@dataclass(frozen=True)
class Checked:
    cloud: str
    account: Account | None = None
    problem: errors.SkyExtError | None = None
    own: bool = False  # the user's machines, which need no account

    @property
    def status(self) -> str:
        if self.problem is None:
            return READY
        return next((word for kind, word in _STATUSES if isinstance(self.problem, kind)), "failed")


def check(config: Config, named: Sequence[str] = ()) -> list[Checked]:
    def ask(name: str) -> Checked:
        cloud = registry.load(name, config)
        account = cloud.api.check_credentials(cloud.settings)
        if not isinstance(account, Account):
            raise TypeError(f"check_credentials returned {type(account).__name__}")
        return Checked(name, account, own=cloud.capabilities.machines == "own")

    answers = asking.ask_all(asking.enabled(config, named), ask)
    return [
        answer if isinstance(answer, Checked) else Checked(name, problem=answer)
        for name, answer in answers.items()
    ]
