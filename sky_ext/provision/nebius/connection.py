"""Opens the Nebius SDK: one connection per credential, shared by all threads."""

from __future__ import annotations

import atexit
import logging
import os
import re
import threading
from typing import Any
from urllib.parse import urlsplit

from sky_ext import __version__
from sky_ext.errors import CloudUnreachable, CredentialsRejected
from sky_ext.provision import sdks
from sky_ext.provision.nebius import settings
from sky_ext.provision.nebius.credentials import SET_UP, Credential

_lock = threading.Lock()
_connections: dict[tuple[Credential, str | None], Any] = {}


def connect(credential: Credential) -> Any:
    key = credential, settings.endpoint()
    with _lock:
        if key not in _connections:
            _connections[key] = _open(*key)
        return _connections[key]


def close_all() -> None:
    """Ends the SDK's threads, which otherwise go on renewing tokens."""
    with _lock:
        while _connections:
            _connections.popitem()[1].sync_close()


def _open(credential: Credential, url: str | None) -> Any:
    # gRPC and the SDK would write to the user's terminal, at every fork and every failed call.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    for library in ("nebius", "deprecation", "grpc"):
        logging.getLogger(library).addHandler(logging.NullHandler())
    module = sdks.load("nebius.sdk", "nebius")
    route = _route(url) if url else {}
    try:
        sdk = module.SDK(
            user_agent_prefix=f"sky-ext/{__version__}",
            max_free_channels_per_address=16,  # or most parallel calls pay for a new handshake
            **_login(credential),
            **route,
        )
    except Exception as error:  # the SDK lets its JSON, YAML and key parsers' errors through
        raise CredentialsRejected(
            f"The Nebius credential in {credential.source} is unusable: {_flaw(error)}.", SET_UP
        ) from None
    atexit.register(close_all)  # now, so that it runs before gRPC's own clean-up
    return sdk


def _login(credential: Credential) -> dict[str, Any]:
    if credential.kind == "key":
        return {"credentials_file_name": credential.source}
    if credential.kind == "token":
        token = credential.content.decode("utf-8-sig").strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise ValueError("a token is one word of printable ASCII")
        return {"credentials": token}
    from nebius.aio.cli_config import Config

    profile = Config(config_file=credential.source, profile=credential.profile, no_env=True)
    return {"config_reader": profile}


def _flaw(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it has no field {error}"
    if "federation" in str(error):
        return "the profile logs in through a browser, which only the Nebius CLI can do"
    # Later lines of a YAML error quote the file, which holds the key.
    return str(error).partition("\n")[0].rstrip(".")


def _route(url: str) -> dict[str, Any]:
    """Send every service to one address. The SDK's own `domain` keeps a host per service."""
    from nebius.base.options import INSECURE
    from nebius.base.resolver import Constant

    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise CloudUnreachable(
            f"{settings.URL_VARIABLE} is not a URL: {url!r}.", "Give it as https://HOST:PORT."
        )
    return {"resolver": Constant(parts.netloc), "options": [(INSECURE, parts.scheme == "http")]}
