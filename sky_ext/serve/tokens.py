"""The handlers for a service's tokens. Each teammate has one, so that it can be revoked alone."""

from __future__ import annotations

from sky_ext import errors
from sky_ext.serve import files, proxy
from sky_ext.state import services
from sky_ext.state.services import ServiceRecord


def get(name: str, token_name: str, rotate: bool) -> str:
    """Return the token, which is made if it is new, once the gateway takes it and no older one."""
    service = _with_tokens(name)
    if not rotate and (found := files.tokens(service).get(token_name)):
        return found
    with proxy.lock(service):
        if rotate:
            _check_has_token(service, token_name)
        if rotate or token_name not in files.tokens(service):
            _check_is_distinct(service, token_name)
            files.make_token(service, token_name)
            files.say(service, f"The token {token_name} is {'rotated' if rotate else 'made'}.")
        made = files.tokens(service)[token_name]
    _settle_tokens(service)
    return made


def names(name: str) -> list[str]:
    """Return the names of the tokens that the service accepts."""
    return sorted(files.tokens(_with_tokens(name)))


def revoke(name: str, token_name: str) -> None:
    """Remove a token, and return once the gateway refuses it."""
    if token_name not in files.tokens(service := services.find(name)):
        _settle_tokens(service)  # An earlier revocation may not have reached the gateway.
    _check_has_token(service, token_name)
    files.remove_token(service, token_name)
    files.say(service, f"The token {token_name} is revoked.")
    _settle_tokens(service)


def _with_tokens(name: str) -> ServiceRecord:
    service = services.find(name)
    if (auth := service.in_force.spec.routing.auth) != "token":
        hint = "Remove service.auth and run `sky-ext serve update` to require one."
        raise errors.UsageError(f"The service {name!r} has no token: its auth is {auth}.", hint)
    return service


def _check_has_token(service: ServiceRecord, token_name: str) -> None:
    if token_name not in (known := files.tokens(service)):
        raise errors.UsageError(
            f"The service {service.name!r} has no token named {token_name!r}.",
            f"Its tokens are: {', '.join(known) or 'none'}.",
        )


def _check_is_distinct(service: ServiceRecord, token_name: str) -> None:
    """Refuse a name that differs from another only in case, which some file systems ignore."""
    for other in files.tokens(service):
        if other != token_name and other.lower() == token_name.lower():
            cause = f"The service {service.name!r} has a token named {other!r}."
            raise errors.UsageError(cause, "Use that spelling, or another name.")


def _settle_tokens(service: ServiceRecord) -> None:
    """Return once the gateway has the tokens as they are now."""
    try:
        if not (service.dormant or service.ending):
            proxy.settle(service)
    except errors.SkyExtError as error:
        raise errors.NodeError(
            f"The change is recorded, but the gateway may still accept the old tokens. "
            f"{error.message}",
            "It gets the new ones as soon as the controller reaches it.",
        ) from error
