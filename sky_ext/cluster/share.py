"""`export` and `import`: using a cluster from a second computer."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from sky_ext import codec, errors, home, names
from sky_ext.cluster import lookup
from sky_ext.cluster.status.model import Cluster, describe
from sky_ext.remote import keys, ssh_config
from sky_ext.state import jobs, rentals
from sky_ext.state.records import Rental
from sky_ext.task import secrets

_FORMAT = 1
_LARGEST = 4 << 20


@dataclass(frozen=True)
class _Export:
    sky_ext_cluster: int  # the format
    rental: Rental
    private_key: str
    public_key: str


def export_cluster(name: str, file: str | os.PathLike[str]) -> None:
    """Write the cluster's record and SSH key to a file that only its owner can read."""
    rental, path = lookup.find(name), Path(file)
    if not rental.claimed or any(node.login.folder for node in rental.nodes):
        why = "runs on this computer" if rental.claimed else "has not finished launching"
        raise errors.ClusterError(f"Cluster {name!r} {why}.", "Export a rented one that is up.")
    if os.path.lexists(path) and not (path.is_file() and _is_export(path)):
        raise errors.UsageError(f"{path} exists, and is no exported cluster.", "Name a new file.")
    key = keys.private_path(rental.name_on_cloud).read_text("ascii")
    export = _Export(_FORMAT, _portable(rental), key, keys.public(rental.name_on_cloud))
    home.write(path, json.dumps(codec.encode(export), indent=1) + "\n")
    secrets.remember_files([path])
    jobs.await_job(jobs.Awaited("", rental.name_on_cloud))


def import_cluster(file: str | os.PathLike[str]) -> Cluster:
    """Record an exported cluster here. Importing the same one again changes nothing."""
    export = _read(Path(file))
    secrets.remember_files([file])
    rental = _portable(export.rental)
    if known := rentals.named(rental.name):
        if known.name_on_cloud == rental.name_on_cloud:
            return describe(known)
        raise errors.ClusterError(
            f"Another cluster named {rental.name!r} is recorded here.",
            f"If it is gone, `sky-ext status --refresh {rental.name}` removes it. Else import "
            "under another SKY_EXT_HOME.",
        )
    folder = home.folder("clusters", rental.name_on_cloud)
    home.write(keys.private_path(rental.name_on_cloud), export.private_key)
    home.write(folder / "key.pub", export.public_key)
    ssh_config.write(rentals.adopt(rental))
    jobs.await_job(jobs.Awaited("", rental.name_on_cloud))
    return describe(rental)


def _portable(rental: Rental) -> Rental:
    """Without local paths: on another computer they would name other files."""
    if kept := rental.preparation:
        buckets = tuple(replace(bucket, uploads=()) for bucket in kept.task.buckets)
        task = replace(kept.task, file_mounts={}, workdir=None, results={}, buckets=buckets)
        kept = replace(kept, task=task)
    return replace(rental, preparation=kept, workdir=None, pending=None, volumes=(), ended=None)


def _is_export(path: Path) -> bool:
    try:
        return bool(_read(path))
    except errors.SkyExtError:
        return False


def _read(path: Path) -> _Export:
    hint = "Make one with `sky-ext export CLUSTER FILE`, and copy it whole."
    try:
        with path.open("rb") as file:
            data = json.loads(file.read(_LARGEST))
        if data["sky_ext_cluster"] > _FORMAT:
            raise codec.TooNew
        export = codec.decode(_Export, data)
        rental = export.rental
        named = names.parse(rental.name_on_cloud)
        if not named or named.name_on_cloud != rental.name_on_cloud or not rental.nodes:
            raise ValueError
        if any(login and login.folder for node in rental.nodes for login in (node.login, node.vm)):
            raise ValueError
        names.check(rental.name)
    except OSError as error:
        raise errors.UsageError(f"Cannot read {path}: {error.strerror}.", hint) from error
    except codec.TooNew:
        raise errors.UsageError(
            f"{path} was made by a newer release.", "Upgrade sky-ext."
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError, StopIteration, RecursionError):
        raise errors.UsageError(f"{path} is not an exported cluster.", hint) from None
    return export
