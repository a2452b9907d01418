"""Every error raised on purpose. Cloud errors are typed by the launcher's next move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

# This is what a caller that tries again later is waiting for.
Obstacle = Literal["capacity", "credentials", "network", "secret", "settings", "other"]


class SkyExtError(Exception):
    """An error that says what failed, and in `hint` what to do next. It carries no secret."""

    exit_code = 1
    obstacle: Obstacle = "other"

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message

    def framed(self, outcome: str, next_step: str) -> SkyExtError:
        """Return an error of this kind that also says what came of it, and what to do after."""
        hint = "\n".join(filter(None, (self.hint, next_step)))
        error = type(self)(f"{outcome} {self.message}", hint)
        error.obstacle = self.obstacle
        return error


class UsageError(SkyExtError):
    """A bad argument, name or settings file."""

    exit_code = 2


class WrongSettings(UsageError):
    """config.yaml or a cloud's section cannot be used until the user mends it."""

    obstacle: Obstacle = "settings"


class TaskError(UsageError):
    """A task that cannot be run as written."""


class StateError(SkyExtError):
    """The local state cannot be read or written."""


class PluginError(SkyExtError):
    """A provisioner cannot be loaded, or breaks the contract."""


class ClusterError(SkyExtError):
    """The cluster's state does not allow what was asked."""


class ClusterNotFound(ClusterError):
    """No cluster has that name."""


class NodeError(SkyExtError):
    """A node answered, but could not do what was asked."""


class NodeUnreachable(NodeError):
    """We could not log in to the node, or the connection was lost."""


class LaunchFailed(SkyExtError):
    """No offer fits, or every one that was tried failed."""

    reasons: tuple[str, ...] = ()  # These are the message's causes, each a line, without its title.
    needs_waiver: bool = False  # Every cloud that could serve has answered with `LimitsRefused`.


class Cancelled(SkyExtError):
    """The user declined, or `down` interrupted the command."""


class LostRace(Cancelled):
    """Another attempt of the race was ready first."""


class CloudError(SkyExtError):
    """The base of what provisioners raise. Raised as itself, it rules out the cloud."""


# After these, the launcher tries the next offer.


class OfferUnavailable(CloudError):
    """This offer cannot be had: sold out, no quota for its family, or not allowed."""

    obstacle: Obstacle = "capacity"


class QueueTimeout(OfferUnavailable):
    """The request had not started by its deadline. No machine has run, so none is at fault."""


class BadHost(OfferUnavailable):
    """The machine was rented but is broken, vanished or falls short. Its host is skipped."""

    obstacle: Obstacle = "other"


class FallsShort(BadHost):
    """The machine answers, and is not what was offered."""


class WaitTimeout(OfferUnavailable):
    """A wait reached its deadline."""

    obstacle: Obstacle = "other"


class NoLogin(WaitTimeout):
    """The machine runs, and could never be logged in to. The user's network may be the cause."""


# After this one, it skips the region.


class RegionUnavailable(CloudError):
    """Nothing can be rented in this region."""

    obstacle: Obstacle = "capacity"


# After these, it skips the cloud.


class CloudUnreachable(CloudError):
    """The cloud gave no usable answer, which never means that a machine is gone.

    The cause is a network failure, a 5xx, a lasting 429 or a malformed reply.
    """

    obstacle: Obstacle = "network"


class PluginCrashed(PluginError, CloudError):
    """A provisioner raised an error that is not ours. What it had done by then is unknown."""


class CredentialsMissing(CloudError):
    """The user has not set this cloud up."""

    obstacle: Obstacle = "credentials"


class CredentialsRejected(CloudError):
    """The cloud refuses the key, or the key lacks a permission."""

    obstacle: Obstacle = "credentials"


class ExtraMissing(CloudError):
    """The cloud's SDK is not installed."""

    @classmethod
    def named(cls, extra: str) -> ExtraMissing:
        """Return the error for this extra, with the command that installs it."""
        return cls(
            f"The '{extra}' extra is not installed.",
            f"In the sky-ext checkout, run: pip install '.[{extra}]'",
        )


class LowBalance(CloudError):
    """The account cannot pay."""


class Unsupported(CloudError):
    """The cloud cannot do what the task asks. The message is the true reason."""


class LimitsRefused(Unsupported):
    """The cloud has refused the nodes a right that their limits need, and would do so again."""


class AccountMismatch(CloudError):
    """The present credentials belong to another account than the one that launched."""

    obstacle: Obstacle = "credentials"


# After these, it stops.


class InvalidRequest(CloudError):
    """The request itself is wrong, such as a bad image name. Another offer would not help."""


class LoginNeeded(InvalidRequest, CredentialsRejected):
    """The cloud allows no change until the user logs in anew, with the command in the hint.

    That takes a minute, so no dearer cloud is rented instead.
    """


class TeardownIncomplete(CloudError):
    """The cloud has not confirmed that everything is gone. The message names the survivors."""

    def for_lack_of(self, login: SkyExtError) -> TeardownIncomplete:
        """Return this error with the login that must come before its own next step."""
        error = TeardownIncomplete(self.message, f"{login.hint}\n{self.hint}")
        error.obstacle = login.obstacle
        return error


def cloud_failures(outcomes: Sequence[object], one_must_work: bool = False) -> list[CloudError]:
    """Return the failures of places that were asked side by side, and raise any other error.

    With `one_must_work`, the first failure is raised if no place has answered.
    """
    failures = [each for each in outcomes if isinstance(each, Exception)]
    is_hopeless = one_must_work and len(failures) == len(outcomes)
    for failure in failures:
        if is_hopeless or not isinstance(failure, CloudError):
            raise failure
    return [each for each in failures if isinstance(each, CloudError)]
