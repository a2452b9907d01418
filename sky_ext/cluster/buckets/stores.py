"""How to reach each kind of store, from a task's own secrets and envs and from nothing else."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from sky_ext.errors import TaskError
from sky_ext.task.spec import Bucket

_SCHEMES = {"gcs": "gs", "ibm": "cos", "coreweave": "cw"}
_GCS_KEY = "GCP_SERVICE_ACCOUNT_JSON"
_AZURE_KEY, _AZURE_SAS = "AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN"
# Where an endpoint follows from a region.
_ENDPOINTS = {
    "nebius": "https://storage.{}.nebius.cloud",
    "ibm": "https://s3.{}.cloud-object-storage.appdomain.cloud",
}
# What rclone reads, and the task's variables that may say it, of which the first counts.
_NETWORK = {
    "https_proxy": ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"),
    "http_proxy": ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"),
    "no_proxy": ("no_proxy", "NO_PROXY"),
    "SSL_CERT_FILE": ("AWS_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    "SSL_CERT_DIR": ("SSL_CERT_DIR",),
}


@dataclass(frozen=True)
class Access:
    url: str  # for messages
    options: dict[str, str] = field(repr=False)  # rclone's, credentials included
    credentials: tuple[str, ...]  # the variables that grant access, whether given or not
    public_url: str | None  # with no credentials: where anybody could ask for the bucket

    @property
    def hint(self) -> str:
        flags = " ".join(f"--secret {name}" for name in self.credentials)
        return f"Add {flags}. sky-ext sends no credentials from this computer by itself."


def access(bucket: Bucket, variables: Mapping[str, str]) -> Access:
    """Raises `TaskError` if a variable that is needed is missing or malformed."""
    reader = _Variables(bucket, variables)
    found = {"gcs": _gcs, "azure": _azure}.get(bucket.store, _s3)(bucket, reader)
    if found.public_url and bucket.create:
        cause = f"The bucket {bucket.name!r} is given by name, which needs credentials."
        raise TaskError(cause, found.hint)
    return replace(found, options={**found.options, **_network(variables)})


def reads(bucket: Bucket, variable: str) -> bool:
    """Whether this variable may have a say in how the bucket is reached."""
    words = {"s3": ("AWS",), "gcs": ("GCP", "GCS")}.get(bucket.store, (bucket.store.upper(),))
    return variable.partition("_")[0] in words or any(variable in it for it in _NETWORK.values())


def location(bucket: Bucket) -> str:
    return f"{bucket.name}/{bucket.prefix}".rstrip("/")


def _network(variables: Mapping[str, str]) -> dict[str, str]:
    """The options that become rclone's environment. An empty proxy turns the image's off."""
    options = {}
    for name, sources in _NETWORK.items():
        given = [variables[source].strip() for source in sources if source in variables]
        value = next(filter(None, given), "")
        if value or (given and name.islower()):
            options[f"env.{name}"] = options[f"env.{name.upper()}"] = value
    return options


class _Variables:
    def __init__(self, bucket: Bucket, values: Mapping[str, str]) -> None:
        self.values = values
        self.url = f"{_SCHEMES.get(bucket.store, bucket.store)}://{location(bucket)}"

    def get(self, *names: str, form: str = r"\S+", example: str = "") -> str:
        """The first that is set. Pasting often brings a space or a line end along."""
        for name in names:
            if value := self.values.get(name, "").strip():
                if not (re.fullmatch(form, value) and value.isprintable()):
                    hint = (
                        f"Write it like {example}." if example else "Copy it again, in one piece."
                    )
                    raise TaskError(f"{name}, for {self.url}, is malformed.", hint)
                return value
        return ""

    def word(self, *names: str) -> str:
        return self.get(*names, form=r"[-\w]+", example="a-plain-name")

    def endpoint(self, *names: str) -> str:
        form, example = r"https?://[^\s?#@/]+(/[^\s?#]*)?", "https://storage.example.com"
        return self.get(*names, form=form, example=example).rstrip("/")

    def missing(self, name: str, flag: str) -> TaskError:
        return TaskError(f"{self.url} needs {name}, which the task lacks.", f"Add {flag}.")


def _s3(bucket: Bucket, given: _Variables) -> Access:
    own = "AWS" if bucket.store == "s3" else bucket.store.upper()
    names = (f"{own}_ACCESS_KEY_ID", f"{own}_SECRET_ACCESS_KEY")
    key, secret = map(given.get, names)
    absent = [name for name in names if not given.get(name)]
    if len(absent) == 1 or (absent and bucket.store == "r2"):  # R2's endpoint is never public
        raise given.missing(" and ".join(absent), " ".join(f"--secret {name}" for name in absent))
    region = bucket.region or given.word(f"{own}_REGION", f"{own}_DEFAULT_REGION")
    endpoint = _s3_endpoint(bucket, own, region, given)
    placed = not endpoint or bucket.store == "coreweave"  # makes no bucket unless told where
    options = {
        "type": "s3",
        "provider": "Other" if endpoint else "AWS",
        "endpoint": endpoint,
        "region": region or ("auto" if bucket.store == "r2" else ""),
        "location_constraint": region if placed and region != "us-east-1" else "",
        "force_path_style": "false" if bucket.store == "coreweave" else "",
        "access_key_id": key,
        "secret_access_key": secret,
        "session_token": given.get(f"{own}_SESSION_TOKEN") if key else "",
        "no_check_bucket": "true",  # or each upload would try to create the bucket
    }
    public = f"{endpoint}/{bucket.name}" if endpoint else f"https://{bucket.name}.s3.amazonaws.com"
    return Access(given.url, _set(options), names, None if key else public)


def _s3_endpoint(bucket: Bucket, own: str, region: str, given: _Variables) -> str:
    endpoint = given.endpoint(f"{own}_ENDPOINT_URL_S3", f"{own}_ENDPOINT_URL")
    if endpoint or bucket.store == "s3":
        return endpoint
    if bucket.store == "r2":
        if not (account := given.word("R2_ACCOUNT_ID")):
            raise given.missing("R2_ACCOUNT_ID", "--env R2_ACCOUNT_ID=ID")
        return f"https://{account}.r2.cloudflarestorage.com"
    if bucket.store == "oci" and region:
        if not (namespace := given.word("OCI_NAMESPACE")):
            raise given.missing("OCI_NAMESPACE or OCI_ENDPOINT_URL", "--env OCI_NAMESPACE=NAME")
        return f"https://{namespace}.compat.objectstorage.{region}.oraclecloud.com"
    if re.fullmatch(r"[-\w]+", region) and bucket.store in _ENDPOINTS:
        return _ENDPOINTS[bucket.store].format(region)
    raise given.missing(f"{own}_ENDPOINT_URL", f"--env {own}_ENDPOINT_URL=https://HOST")


def _gcs(bucket: Bucket, given: _Variables) -> Access:
    endpoint = given.endpoint("GCS_ENDPOINT_URL")
    options = {
        "type": "google cloud storage",
        "endpoint": endpoint and f"{endpoint}/storage/v1/",
        "bucket_policy_only": "true",  # buckets with uniform access refuse per-object rights
        "no_check_bucket": "true",
    }
    if not (text := given.values.get(_GCS_KEY, "").strip().lstrip("\ufeff")):
        public = f"{endpoint or 'https://storage.googleapis.com'}/{bucket.name}"
        return Access(given.url, _set({**options, "anonymous": "true"}), (_GCS_KEY,), public)
    try:
        key = json.loads(text)
        options["project_number"] = re.sub(r"[^-\w.:]", "", key.get("project_id", ""))
    except (ValueError, AttributeError, TypeError):
        hint = f'It holds the key itself, and not a path: export {_GCS_KEY}="$(cat key.json)".'
        raise TaskError(f"{_GCS_KEY} is not a service account's JSON key.", hint) from None
    options["service_account_credentials"] = json.dumps(key)
    return Access(given.url, _set(options), (_GCS_KEY,), None)


def _azure(bucket: Bucket, given: _Variables) -> Access:
    if not (account := bucket.account or given.word("AZURE_STORAGE_ACCOUNT")):
        raise given.missing("AZURE_STORAGE_ACCOUNT", "--env AZURE_STORAGE_ACCOUNT=NAME")
    endpoint = given.endpoint("AZURE_STORAGE_ENDPOINT_URL")
    usual = f"https://{account}.blob.core.windows.net"
    container = f"{endpoint or usual}/{quote(bucket.name)}"
    key, token = given.get(_AZURE_KEY), given.get(_AZURE_SAS).lstrip("?")
    options = {"type": "azureblob"}
    if key:
        options.update(account=account, key=key, endpoint=endpoint)
    else:
        options["sas_url"] = f"{container}?{token}" if token else container
    names = (_AZURE_SAS if token and not key else _AZURE_KEY,)
    public = None if key or token else container
    return Access(f"{usual}/{location(bucket)}", _set(options), names, public)


def _set(options: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if value}
