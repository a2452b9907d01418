"""Checks a task's buckets, puts them on the nodes, and saves them before a stop or a down.

A store is reached with the task's own secrets and envs, and with nothing else.
"""

from __future__ import annotations

import hashlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

from sky_ext import errors, names, network, parallel
from sky_ext.cluster import cloud_state, files, refresh
from sky_ext.cluster.fleet import Fleet
from sky_ext.config import Config
from sky_ext.errors import TaskError
from sky_ext.events import Notice, Report, Step, Transfer
from sky_ext.offers import Feature
from sky_ext.provision.instances import InstanceState
from sky_ext.remote import listing, transfer
from sky_ext.remote.connection import Agent
from sky_ext.state import rentals
from sky_ext.state.machines import Keep, KeepCause
from sky_ext.state.records import Phase
from sky_ext.task.spec import Bucket
from sky_ext.task.task import Task

_PROBE_SECONDS = 3

_SCHEMES = {"gcs": "gs", "ibm": "cos", "coreweave": "cw"}
_GCS_KEY = "GCP_SERVICE_ACCOUNT_JSON"
_AZURE_KEY, _AZURE_SAS = "AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN"
# These stores' endpoints follow from a region.
_ENDPOINTS = {
    "nebius": "https://storage.{}.nebius.cloud",
    "ibm": "https://s3.{}.cloud-object-storage.appdomain.cloud",
}
# rclone reads each key. The first of the task's variables that is set gives its value.
_NETWORK = {
    "https_proxy": ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"),
    "http_proxy": ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"),
    "no_proxy": ("no_proxy", "NO_PROXY"),
    "SSL_CERT_FILE": ("AWS_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    "SSL_CERT_DIR": ("SSL_CERT_DIR",),
}


def check_places(task: Task, uploads: Sequence[transfer.Upload]) -> None:
    """Raise if a mounted bucket would hide something else that the task puts on its nodes."""
    for bucket in task.buckets:
        if bucket.mode != "COPY" and (other := next(_occupants(bucket, task, uploads), None)):
            raise errors.TaskError(
                f"A bucket cannot be mounted at {bucket.path}, since the task also puts {other}.",
                "Give the bucket an empty folder of its own, or list those files in .skyignore.",
            )


def _occupants(bucket: Bucket, task: Task, uploads: Sequence[transfer.Upload]) -> Iterator[str]:
    """Yield what else the task puts at a mount's path, below it, or around it."""
    here = PurePosixPath(bucket.path)
    if PurePosixPath(files.WORKDIR).is_relative_to(here):
        yield "its workdir there"
    for other in task.buckets:
        if other is not bucket and PurePosixPath(other.path).is_relative_to(here):
            yield f"a bucket at {other.path}"
    for upload in uploads:
        for name in upload.files:
            path = posixpath.normpath(f"{upload.destination}/{name}")
            if path.startswith(f"{bucket.path}/"):
                yield f"{path} there"


def check_keys(task: Task) -> None:
    """Raise if it can be known, before anything is rented, that a bucket cannot be reached."""
    accesses = [access_to(bucket, task) for bucket in task.buckets]
    answers = parallel.map_all(
        lambda pair: _is_public(*pair), zip(task.buckets, accesses, strict=True)
    )
    for access, is_public in zip(accesses, answers, strict=True):
        if is_public is False:
            cause = f"{access.url} is not public, and the task has no credentials for it."
            raise errors.TaskError(cause, access.hint)


def key_warnings(task: Task) -> list[str]:
    """Say which buckets lack keys, and what follows. Those that lack the same share a warning."""
    uses = [(bucket, bucket.create) for bucket in task.buckets]
    uses += [(place, True) for place in task.results.values() if isinstance(place, Bucket)]
    found = parallel.map_all(lambda use: _lack(*use, {**task.envs, **task.secrets}), uses)
    by_fix: dict[str, list[_Lack]] = {}
    for lack in filter(None, found):
        by_fix.setdefault(lack.fix, []).append(lack)
    warnings = []
    for fix, lacks in by_fix.items():
        worst = max(lacks, key=lambda lack: lack.refuses)
        urls = [*dict.fromkeys(lack.url for lack in (worst, *lacks))]
        warnings.append(f"{worst.text.replace(worst.url, names.first_few(urls, 1), 1)} {fix}")
    return warnings


class _Lack(NamedTuple):
    """What a task lacks for a bucket."""

    url: str
    text: str
    fix: str
    refuses: bool  # A launch would not start.


def _lack(bucket: Bucket, is_written: bool, variables: Mapping[str, str]) -> _Lack | None:
    whole = replace(bucket, prefix="", create=False)  # Keys are for buckets, and a URL may be long.
    try:
        access = resolve_access(whole, variables)
    except TaskError as error:
        return _Lack(url(whole), error.message, error.hint, True)
    if not access.public_url:
        return None
    is_public = False if is_written else _is_public(bucket, access)
    if is_public is None:
        outcome = "so it works only if it is public"
    elif not is_public:
        outcome = "so a launch is refused"
    elif bucket.mode == "COPY":
        return None
    else:
        outcome = "so it can only be read"
    text = f"The task has no keys for {access.url}, {outcome}."
    return _Lack(access.url, text, f"Add {access.flags}.", is_public is False)


def _is_public(bucket: Bucket, access: Access) -> bool | None:
    """Ask the store whether a bucket without credentials can be read. None means no clear answer.

    Only a clear refusal counts, since the nodes may reach what this computer cannot.
    """
    if not access.public_url:
        return None
    import requests

    query = {"prefix": bucket.prefix, "max-keys": "1"}
    refusals = [401, 403]
    if bucket.store == "azure":  # Azure answers for a private container as for a missing one.
        query = {"restype": "container", "comp": "list", "maxresults": "1"}
        refusals += [404, 409]
    with suppress(requests.RequestException):
        answer = network.session().get(access.public_url, params=query, timeout=_PROBE_SECONDS)
        if answer.status_code not in refusals:
            return answer.status_code == 200 or None
        one = f"{access.public_url}/{quote(bucket.prefix)}"
        return bool(bucket.prefix) and network.session().head(one, timeout=_PROBE_SECONDS).ok
    return None


def attach(nodes: Fleet, task: Task, config: Config, report: Report) -> None:
    """Copy or mount each of the task's buckets on every node."""
    if not task.buckets:
        return
    rental = nodes.rental
    if any(bucket.mode != "COPY" for bucket in task.buckets):
        nodes.rental = rentals.writing_back(rental)
    lacks = cloud_state.cloud_of(rental, config).lacks(Feature.FUSE, rental.offer)
    how = {
        "may_mount": not lacks and not rental.nodes[0].login.folder,
        "busy": any(job["ended"] is None for job in nodes.head.call("queue")),
        "interval": config.bucket_sync_interval,
        "rclone_url": config.rclone_url,
        "rclone_sha256": config.rclone_sha256,
    }
    used = {name for bucket in task.buckets for name in access_to(bucket, task).credentials}
    if exposed := sorted(name for name in used if task.envs.get(name) and "KEY_ID" not in name):
        text = f"Move {', '.join(exposed)} from envs to secrets: envs are stored on disk."
        report(Notice(text, warning=True))
    # One bucket may be at several paths, so those that make or fill it come first.
    for bucket in sorted(task.buckets, key=lambda each: (not each.uploads, not each.create)):
        _attach_one(nodes, bucket, access_to(bucket, task), how, report)


def _attach_one(
    nodes: Fleet, bucket: Bucket, access: Access, how: dict[str, Any], report: Report
) -> None:
    """Attach one bucket. The head goes first if it has to create and fill it."""
    spec = {
        "path": bucket.path,
        "url": access.url,
        "location": location(bucket),
        "mode": bucket.mode,
        "create": bucket.create,
        "public": bool(access.public_url),
        "access_hint": access.hint if access.public_url else "",
        "inputs": list(map(asdict, bucket.inputs)),
    }
    label, moved = f"Copying {access.url}", {}

    def place(agent: Agent) -> None:
        source = _staging(bucket) if bucket.uploads and agent is nodes.head else None
        for count in agent.stream(
            "attach", spec=spec, options=access.options, source=source, **how
        ):
            moved[agent.label] = int(count)
            report(Transfer(label, sum(list(moved.values())), None))
        for warning in agent.reply():
            report(Notice(f"On {agent.label}: {warning.rstrip('.')}.", warning=True))
        agent.unsaving = [mount for mount in agent.unsaving if mount.path != bucket.path]

    for upload in sources(bucket):
        transfer.sync([nodes.head], upload, report)
    report(Step(f"Attaching {access.url} at {bucket.path}"))
    first = nodes.agents[: 1 if bucket.create else 0]  # The head creates and fills it.
    parallel.map_all(place, first)
    parallel.map_all(place, nodes.agents[len(first) :])
    if any(moved.values()):
        report(Transfer(label, sum(moved.values()), sum(moved.values())))


def sources(bucket: Bucket, only_looking: bool = False) -> list[transfer.Upload]:
    """Return the uploads that fill a bucket.

    One folder gives its content. A file, or each of several paths, goes in under its name.
    """
    folder = _staging(bucket)

    def destination(path: Path) -> str:
        return folder if len(bucket.uploads) == 1 and path.is_dir() else f"{folder}/{path.name}"

    found = [
        transfer.Upload.to(destination(path), listing.read(path, only_looking))
        for path in bucket.uploads
    ]
    if len({upload.destination for upload in found}) < len(found):
        cause = f"Two sources of the bucket {bucket.name!r} have the same name."
        raise errors.TaskError(cause, "Rename one, or put both in one folder.")
    return found


def _staging(bucket: Bucket) -> str:
    """Return the folder on the head in which a bucket's uploads wait."""
    key = hashlib.sha256(repr((bucket.store, bucket.name, bucket.uploads)).encode()).hexdigest()
    return f"~/.sky_ext/bucket_sources/{key[:16]}"


def resume(nodes: Fleet, job: Task, config: Config, report: Report) -> None:
    """Resume the write-back on nodes that restarted, and so lost their credentials.

    It attaches again those buckets of the latest launch whose secrets this job brings.
    """
    if not (kept := nodes.rental.preparation):
        return
    nodes.connect()  # The job may have needed only the head.
    waiting = {
        mount.path for agent in nodes.agents for mount in agent.unsaving if not mount.problem
    }
    task = kept.restored({**job.envs, **job.secrets})
    lacking = [name for name in kept.secret_names if name not in task.secrets]
    for bucket in task.buckets:
        if bucket.path in waiting and not any(reads_variable(bucket, name) for name in lacking):
            try:
                attach(nodes, replace(task, buckets=(bucket,)), config, report)
            except errors.NodeUnreachable:
                raise
            except (errors.NodeError, errors.TaskError) as error:  # The job may be the remedy.
                report(Notice(error.message, warning=True))


class AtRisk(errors.ClusterError):
    """A cluster may hold the only copy of some files, so it must not be deleted."""

    keep = Keep(KeepCause.UNSAVED_FILES, "it may hold files that are not in its buckets")
    may_stop = True  # A stop would not wipe them.


def save(nodes: Fleet, config: Config, force: bool, report: Report) -> None:
    """Connect to the nodes, end their jobs, and write their buckets back.

    It raises `AtRisk` if a file may be unsaved, or with `force` only warns.
    """
    name = nodes.rental.name
    report(Step(f"Saving {name}'s files to its buckets"))
    try:
        problems = _connect_running(nodes, config, report)
    except (errors.NodeError, errors.StateError) as error:  # The SSH key may be lost, for example.
        problems = [error.message.rstrip(".")]
    if not force:  # Jobs are ended only once it looks as if the save will work.
        problems += _flush(nodes, final=False)
    if force or not problems:
        with suppress(errors.NodeError, KeyError):  # A lost head has no jobs.
            reason = "the cluster is being shut off"
            nodes.head.call("cancel", job_ids=None, reason=reason, cause="stopped")
        problems += _flush(nodes, final=True)
    if problems or nodes.by_rank:  # Nodes that are gone have saved nothing more.
        nodes.rental = rentals.flushed(nodes.rental, not problems)
    lines = "".join(f"\n  {problem}." for problem in problems)
    message = f"Cluster {name!r} may hold files that are not in its buckets:{lines}"
    if problems and force:
        report(Notice(message, warning=True))
    elif problems:
        secrets = "".join(f" --secret {secret}" for secret in nodes.rental.secrets_needed)
        still = "" if nodes.rental.is_free else ", and still bills"
        raise AtRisk(
            message,
            f"It is kept{still}. `sky-ext start {name}{secrets}`, or a launch "
            "with those buckets, saves them, and `sky-ext download` fetches them. To go ahead "
            "without them, add --force.",
        )


def _connect_running(nodes: Fleet, config: Config, report: Report) -> list[str]:
    """Connect to the nodes that run, and return what is wrong with those that cannot be asked."""
    rental = nodes.rental
    if rental.phase is not Phase.STOPPED and not rental.is_offline and not nodes.connect():
        return []
    cloud = cloud_state.cloud_of(rental, config)
    instances = cloud.api.query_instances(rental.name_on_cloud, rental.provider_config)
    if all(each.state is InstanceState.DELETING for each in instances.values()):
        return []
    # This learns new addresses, or whether a node that stopped itself had saved.
    rental = nodes.rental = refresh.one(rental, config, report).rental
    if rental.phase is Phase.STOPPED or rental.is_offline:
        stopped = "it is stopped, and its last write-back failed or is not known"
        return [] if rental.saved else [stopped]
    return [
        f"{names.label(rank)} does not answer ({error.message.rstrip('.')})"
        for rank, error in nodes.connect().items()
        if rental.nodes[rank].instance_id in instances and not rental.saved
    ]


def _flush(nodes: Fleet, final: bool) -> list[str]:
    """Have each node write its buckets back, and return the problems."""
    agents, problems = nodes.agents, []
    outcomes = parallel.attempt_all(lambda agent: agent.call("flush", final=final), agents)
    for agent, outcome in zip(agents, outcomes, strict=True):
        if isinstance(outcome, errors.NodeError):
            problems.append(outcome.message.rstrip("."))
        elif isinstance(outcome, Exception):
            raise outcome
        else:
            problems += [f"{agent.label}: {sentence}" for sentence in outcome]
    return problems


@dataclass(frozen=True)
class Access:
    """How to reach one bucket."""

    url: str  # Messages show this.
    options: dict[str, str] = field(repr=False)  # These are rclone's, credentials included.
    credentials: tuple[str, ...]  # These variables grant access, whether given or not.
    public_url: str | None  # Without credentials, this is where anybody could ask for the bucket.

    @property
    def flags(self) -> str:
        return " ".join(f"--secret {name}" for name in self.credentials)

    @property
    def hint(self) -> str:
        return f"Add {self.flags}. sky-ext sends no credentials from this computer by itself."


def access_to(bucket: Bucket, task: Task) -> Access:
    """Work out how to reach a bucket with the task's envs and secrets."""
    return resolve_access(bucket, {**task.envs, **task.secrets})


def resolve_access(bucket: Bucket, variables: Mapping[str, str]) -> Access:
    """Work out how to reach a bucket. Raise if a variable is missing or malformed."""
    reader = _Variables(bucket, variables)
    found = {"gcs": _gcs, "azure": _azure}.get(bucket.store, _s3)(bucket, reader)
    if found.public_url and bucket.create:
        cause = f"The bucket {bucket.name!r} is given by name, which needs credentials."
        raise TaskError(cause, found.hint)
    return replace(found, options={**found.options, **_network(variables)})


def reads_variable(bucket: Bucket, variable: str) -> bool:
    """Return whether this variable may affect how the bucket is reached."""
    prefixes = {"s3": ("AWS",), "gcs": ("GCP", "GCS")}.get(bucket.store, (bucket.store.upper(),))
    return variable.partition("_")[0] in prefixes or any(variable in it for it in _NETWORK.values())


def location(bucket: Bucket) -> str:
    """Return the bucket's name and prefix, as one path."""
    return f"{bucket.name}/{bucket.prefix}".rstrip("/")


def url(bucket: Bucket) -> str:
    """Return what messages call a bucket whose account need not be known."""
    return f"{_SCHEMES.get(bucket.store, bucket.store)}://{location(bucket)}"


class _Variables:
    """Reads the variables for one bucket, and names that bucket in errors."""

    def __init__(self, bucket: Bucket, values: Mapping[str, str]) -> None:
        self.values = values
        self.url = url(bucket)

    def get(self, *names: str, form: str = r"\S+", example: str = "") -> str:
        """Return the first variable that is set, without the spaces that pasting brings along."""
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
    """Work out the access to S3, or to a store that speaks its protocol."""
    own = "AWS" if bucket.store == "s3" else bucket.store.upper()
    names = (f"{own}_ACCESS_KEY_ID", f"{own}_SECRET_ACCESS_KEY")
    key, secret = map(given.get, names)
    absent = [name for name in names if not given.get(name)]
    if len(absent) == 1 or (absent and bucket.store == "r2"):  # R2's endpoint is never public.
        raise given.missing(" and ".join(absent), " ".join(f"--secret {name}" for name in absent))
    region = bucket.region or given.word(f"{own}_REGION", f"{own}_DEFAULT_REGION")
    endpoint = _s3_endpoint(bucket, own, region, given)
    # These stores create no bucket unless they are told where.
    placed = not endpoint or bucket.store == "coreweave"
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
        "no_check_bucket": "true",  # Otherwise each upload would try to create the bucket.
    }
    public = f"{endpoint}/{bucket.name}" if endpoint else f"https://{bucket.name}.s3.amazonaws.com"
    return Access(given.url, _without_empty(options), names, None if key else public)


def _s3_endpoint(bucket: Bucket, own: str, region: str, given: _Variables) -> str:
    """Return the given endpoint, or else derive one. AWS itself needs none."""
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
    """Work out the access to Google Cloud Storage."""
    endpoint = given.endpoint("GCS_ENDPOINT_URL")
    options = {
        "type": "google cloud storage",
        "endpoint": endpoint and f"{endpoint}/storage/v1/",
        "bucket_policy_only": "true",  # Buckets with uniform access refuse per-object rights.
        "no_check_bucket": "true",
    }
    if not (text := given.values.get(_GCS_KEY, "").strip().lstrip("\ufeff")):
        public = f"{endpoint or 'https://storage.googleapis.com'}/{bucket.name}"
        return Access(
            given.url, _without_empty({**options, "anonymous": "true"}), (_GCS_KEY,), public
        )
    try:
        key = json.loads(text)
        options["project_number"] = re.sub(r"[^-\w.:]", "", key.get("project_id", ""))
    except (ValueError, AttributeError, TypeError):
        hint = f'It holds the key itself, and not a path: export {_GCS_KEY}="$(cat key.json)".'
        raise TaskError(f"{_GCS_KEY} is not a service account's JSON key.", hint) from None
    options["service_account_credentials"] = json.dumps(key)
    return Access(given.url, _without_empty(options), (_GCS_KEY,), None)


def _azure(bucket: Bucket, given: _Variables) -> Access:
    """Work out the access to an Azure container, by key or by SAS token."""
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
    return Access(f"{usual}/{location(bucket)}", _without_empty(options), names, public)


def _network(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the options that become rclone's environment. An empty proxy unsets the image's."""
    options = {}
    for name, sources in _NETWORK.items():
        given = [variables[source].strip() for source in sources if source in variables]
        value = next(filter(None, given), "")
        if value or (given and name.islower()):
            options[f"env.{name}"] = options[f"env.{name.upper()}"] = value
    return options


def _without_empty(options: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in options.items() if value}
