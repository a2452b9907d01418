"""Who calls Azure: a service principal from the environment, else the Azure CLI's user.

`DefaultAzureCredential` is avoided. It probes the metadata address, and on an Azure VM prefers
that VM's identity to the user's own login.
"""

from __future__ import annotations

import json
import shutil
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sky_ext import shell_keys
from sky_ext.errors import CredentialsMissing, CredentialsRejected
from sky_ext.provision.azure import halt
from sky_ext.provision.retry import Transient

LOGIN_HINT = "Run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET."
PROOFS = ("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE")
CLI = "the Azure CLI"
IDENTITY = "SKY_EXT_AZURE_IDENTITY"  # on a rented controller: where its VM gets a token


@dataclass(frozen=True)
class Login:
    """How this process proves who it is."""

    source: str  # one of PROOFS, CLI or IDENTITY
    tenant: str = ""
    client: str = ""
    proof: str = field(default="", repr=False)


def variable(name: str) -> str:
    return shell_keys.variable(name).strip()


def find_login() -> Login:
    """Find the login without importing an SDK, so that people without Azure never wait for one."""
    ids = {name: variable(name) for name in ("AZURE_TENANT_ID", "AZURE_CLIENT_ID")}
    if source := next(filter(variable, PROOFS), None):
        if unset := [name for name, value in ids.items() if not value]:
            raise CredentialsRejected(f"{source} is set, but not {' or '.join(unset)}.", LOGIN_HINT)
        return Login(source, ids["AZURE_TENANT_ID"], ids["AZURE_CLIENT_ID"], variable(source))
    if url := variable(IDENTITY):
        return Login(IDENTITY, proof=url)
    if cli_subscription() and shutil.which("az"):
        return Login(CLI)
    if ids["AZURE_CLIENT_ID"]:
        raise CredentialsMissing("AZURE_CLIENT_ID is set, but not AZURE_CLIENT_SECRET.", LOGIN_HINT)
    raise CredentialsMissing("No Azure credentials were found.", LOGIN_HINT)


def cli_subscription() -> str | None:
    """Return the subscription that `az account show` would, without its slow start."""
    profile = Path(variable("AZURE_CONFIG_DIR") or "~/.azure").expanduser() / "azureProfile.json"
    try:
        entries = json.loads(profile.read_text(encoding="utf-8-sig")).get("subscriptions", [])
        return next((str(entry["id"]) for entry in entries if entry["isDefault"]), None)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CredentialsRejected(f"Cannot read {profile}: {error}.", LOGIN_HINT) from error


class Tokens:
    """A credential for all SDK clients to share. Left alone, each would run `az` by itself."""

    def __init__(self, login: Login, subscription: str) -> None:
        self._login = login
        self._subscription = subscription
        self._lock = threading.Lock()
        self._token: Any = None

    def get_token(self, *scopes: str, **_: Any) -> Any:
        with self._lock:
            if self._token is None or self._token.expires_on < time.time() + 300:
                self._token = self._fetch(scopes)
            return self._token

    def _fetch(self, scopes: tuple[str, ...]) -> Any:
        from azure.core.exceptions import ClientAuthenticationError

        source = self._login.source
        if source == IDENTITY:
            return self._of_machine()
        statuses: list[int] = []
        try:
            return self._credential(statuses).get_token(*scopes)
        except (ClientAuthenticationError, OSError, ValueError) as error:
            said = " ".join(str(getattr(error, "message", error)).split())
            # The SDK raises one type both for a refusal and for a service that is down.
            asked = isinstance(error, ClientAuthenticationError) and source != CLI
            refused = {400, 401, 403}.intersection(statuses)
            if asked and not refused and not isinstance(error.__cause__, FileNotFoundError):
                answer = f"answered HTTP {statuses[-1]}" if statuses else "did not answer"
                raise Transient(f"Azure's login service {answer}: {said}") from error
            raise CredentialsRejected(
                f"Logging in to Azure with {source} failed: {said}", LOGIN_HINT
            ) from error

    def _of_machine(self) -> Any:
        """Get a token for the identity of the VM that this runs on."""
        from azure.core.credentials import AccessToken

        try:
            said = halt.ask_metadata(self._login.proof)
            return AccessToken(said["access_token"], int(time.time()) + int(said["expires_in"]))
        except (OSError, ValueError, KeyError) as error:
            if getattr(error, "code", None) == 400:
                hint = "Run `sky-ext controller down`, and `controller up` with another identity."
                raise CredentialsRejected("The VM has lost its managed identity.", hint) from error
            raise Transient(f"Azure's metadata service gave no token: {error}") from error

    def _credential(self, statuses: list[int]) -> Any:
        """Make the SDK's credential, which notes each call's HTTP status in `statuses`."""
        from azure import identity

        login = self._login
        if login.source == CLI:
            # Naming the subscription gets a token of its tenant, whichever is the CLI's default.
            return identity.AzureCliCredential(subscription=self._subscription, process_timeout=30)
        options: dict[str, Any] = {
            "tenant_id": login.tenant,
            "client_id": login.client,
            # Otherwise MSAL asks the public login service about any other AZURE_AUTHORITY_HOST.
            "disable_instance_discovery": True,
            "retry_total": 0,
            "connection_timeout": 10,
            "read_timeout": 30,
            "raw_response_hook": lambda reply: statuses.append(reply.http_response.status_code),
        }
        if login.source == "AZURE_CLIENT_SECRET":
            return identity.ClientSecretCredential(client_secret=login.proof, **options)
        if login.source == "AZURE_FEDERATED_TOKEN_FILE":
            return identity.WorkloadIdentityCredential(token_file_path=login.proof, **options)
        password = shell_keys.variable("AZURE_CLIENT_CERTIFICATE_PASSWORD") or None
        return identity.CertificateCredential(
            certificate_path=login.proof, password=password, **options
        )
