"""Holds a task for the controller: its files in a snapshot, and its secrets only in memory.

The snapshot is a copy of the task's local files, so that every attempt runs what was submitted.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sky_ext import home, on_controller, waiting
from sky_ext.agent.sync import signatures
from sky_ext.cluster import files
from sky_ext.config import reader
from sky_ext.controller import inbox
from sky_ext.errors import Obstacle, SkyExtError, TaskError
from sky_ext.events import Report, Step
from sky_ext.planner.candidates import runs_anywhere
from sky_ext.provision import registry
from sky_ext.remote import listing
from sky_ext.task import secrets
from sky_ext.task.spec import NOTIFY_SECRET
from sky_ext.task.task import HeldTask, StoredTask, Task

_ARRIVAL_SECONDS = 3  # A command sends the secrets just after it has stored the work.
_ALIAS = "SKY_EXT_SECRET_"  # This prefix serves a shell whose variable of the plain name must stay.

_NOTICEABLE_BYTES = 100 << 20


class SecretsMissing(SkyExtError):
    """A revived controller cannot find a task's secrets. Its work waits for them."""

    obstacle: Obstacle = "secret"


def hold(task: Task, report: Report) -> tuple[HeldTask, dict[str, str]]:
    """Return what to store, and the secrets to send to the controller under its handle."""
    handle = os.urandom(8).hex()
    stored = StoredTask.of(take(_pinned(task), handle, report))
    values = secrets.of(task)
    return with_fingerprints(HeldTask(stored, handle, sources(task)), values), values


def _pinned(task: Task) -> Task:
    """Add the settings that keep each later attempt where a launch from this shell would go."""
    config, settings = reader.load(lenient=True), dict(task.cloud_settings)
    first = config.use_first if any(map(runs_anywhere, task.candidates)) else ()
    places = (*task.candidates, *first)
    for name in {each.cloud for each in places if each.cloud} & {*registry.installed()}:
        with suppress(SkyExtError):  # The plan has said what is wrong with that cloud.
            cloud = registry.load(name, config, settings.get(name))
            regions = {each.region for each in places if each.cloud == name}
            can_pin = cloud.has("pinned_settings")
            if can_pin and (pins := cloud.optional.pinned_settings(regions, cloud.settings)):
                settings[name] = {**settings.get(name, {}), **pins}
    return replace(task, cloud_settings=settings)


def take(task: Task, handle: str, report: Report) -> Task:
    """Copy the files that a sync would send, and return the task with the copies' paths."""
    files.remember_secrets(task)
    listed = {path: listing.read(path) for path in local_paths(task)}
    size = sum(signatures.size(each) for found in listed.values() for each in found.files.values())
    _check_room(size)
    if size > _NOTICEABLE_BYTES:
        report(Step(f"Copying {size / 1e9:.1f} GB of files, so that later edits change nothing"))
    copies = {
        path: folder(handle) / str(number) / (path.name or "folder")
        for number, path in enumerate(listed)
    }
    try:
        for path, found in listed.items():
            _copy(found, copies[path])
    except BaseException as error:
        remove(handle)
        if isinstance(error, OSError):
            cause = f"Cannot copy {error.filename}: {error.strerror}."
            raise TaskError(cause, "Mend that, or list the path in .skyignore.") from error
        raise
    return with_paths(task, copies)


def adopt(held: HeldTask) -> HeldTask:
    """Return a task that reads only its own snapshot, into which any other's files are linked."""
    own, copies = folder(held.handle), {path: path for path in local_paths(held.task)}
    try:
        for number, path in enumerate(each for each in copies if not each.is_relative_to(own)):
            copies[path] = target = own / f"kept-{number}" / path.name
            target.parent.mkdir(parents=True)
            if path.is_dir():
                shutil.copytree(path, target, symlinks=True, copy_function=_link)
            else:
                _link(path, target)
    except OSError as error:
        cause = f"Cannot copy the job's files to {own}: {error.strerror or 'some are unreadable'}."
        raise TaskError(cause, "Check its free space, or launch the job again.") from error
    return replace(held, stored=replace(held.stored, task=with_paths(held.task, copies)))


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(source, target)


def local_paths(task: Task) -> list[Path]:
    """Return the task's files and folders that a snapshot holds."""
    workdir = [task.workdir] if isinstance(task.workdir, Path) else []
    uploads = [path for bucket in task.buckets for path in bucket.uploads]
    return [*workdir, *task.file_mounts.values(), *uploads]


def with_paths(task: Task, copies: Mapping[Path, Path]) -> Task:
    """Return the task with each of its `local_paths` replaced."""
    return replace(
        task,
        workdir=copies[task.workdir] if isinstance(task.workdir, Path) else task.workdir,
        file_mounts={place: copies[path] for place, path in task.file_mounts.items()},
        buckets=tuple(
            replace(bucket, uploads=tuple(copies[path] for path in bucket.uploads))
            for bucket in task.buckets
        ),
    )


def _check_room(size: int) -> None:
    """Raise if the home has no room for a snapshot of this many bytes."""
    if size > (free := shutil.disk_usage(home.folder(listing.SNAPSHOTS)).free):
        raise TaskError(
            f"The task's files take {size / 1e9:.1f} GB, and {home.path()} has room for a copy "
            f"of {free / 1e9:.1f} GB.",
            "Put large data in a bucket, and leave it out with .skyignore.",
        )


def _copy(found: listing.Listing, target: Path) -> None:
    target.parent.mkdir(parents=True)
    for name, signature in found.files.items():
        if signatures.is_folder(signature):  # It is writable, so that the copy can be removed.
            os.mkdir(target / name, signatures.mode(signature) | 0o700)
        else:
            shutil.copy2(found.path(name), target / name, follow_symlinks=False)


def release(held: HeldTask) -> None:
    """Delete a task's snapshot, and forget its secrets."""
    remove(held.handle)
    inbox.secrets.pop(held.handle, None)
    on_controller.forget_secrets(held.handle)


def folder(handle: str) -> Path:
    return home.path() / listing.SNAPSHOTS / handle


def remove(handle: str) -> None:
    shutil.rmtree(folder(handle), ignore_errors=True)


def sources(task: Task) -> dict[str, Path | None]:
    """Return the file that each secret came from, or None for one that came from a variable."""
    if not (values := secrets.of(task)):
        return {}
    files = {path: secrets.in_file(path) for path in task.sources}
    return {
        name: next((path for path, given in files.items() if given.get(name) == value), None)
        for name, value in values.items()
    }


def needs(places: Mapping[str, Path | None]) -> str:
    """Say, for a plan, where a controller that has been restarted looks for these secrets."""
    found = (
        f"{name} from {path}" if path else f"{name} from the variable of that name"
        for name, path in places.items()
    )
    return (
        f"Secrets are not stored. After a restart, the controller takes {', '.join(found)}. It "
        "accepts only the values that are submitted now."
    )


def restore(held: HeldTask) -> Task:
    """Return the whole task, with its secrets. Only the controller calls this."""
    for _ in waiting.poll(_ARRIVAL_SECONDS, 0.02, 0.2):
        if held.handle in inbox.secrets or not held.sources:
            return secrets.put_back(held.stored, inbox.secrets.get(held.handle, {}))
    listing = "jobs pool status" if held.task.pool else "jobs queue"
    again = f"`sky-ext {'serve status' if held.task.service else listing}`"
    inbox.secrets[held.handle] = found = find_secrets(held, {}, again)
    return secrets.put_back(held.stored, found)


def find_secrets(
    held: HeldTask, given: Mapping[str, str], command: str = "this command again"
) -> dict[str, str]:
    """Take each secret from `given`, or else find the very value that the task was submitted with.

    A rented controller has neither the user's files nor their variables, and its own keys are no
    job's. It takes only what the user's computer has found and sent.
    """
    if on_controller.is_here():
        known = {**on_controller.secrets(held.handle), **given}
    else:
        known = {**_matching_secrets(held), **given}
    found = {name: known[name] for name in held.sources if name in known}
    if missing := [name for name in held.sources if name not in (*found, NOTIFY_SECRET)]:
        raise _missing(held, missing, command)
    return found


def with_fingerprints(held: HeldTask, values: Mapping[str, str]) -> HeldTask:
    """Return the task with these values as the only ones that it takes from now on."""
    marks = {name: secrets.fingerprint(held.handle, name, value) for name, value in values.items()}
    return replace(held, fingerprints={**held.fingerprints, **marks})


def _matching_secrets(held: HeldTask) -> dict[str, str]:
    """Return the submitted values that this computer's files and variables still have."""
    files = {path: secrets.in_file(path) for path in set(held.sources.values()) if path}
    found: dict[str, str] = {}
    for name, path in held.sources.items():
        mark = held.fingerprints.get(name)
        # Without a fingerprint, nothing tells a job's narrow key from the account's own.
        is_doubtful = not mark and name in secrets.ACCOUNT_VARIABLES
        candidates = [files[path].get(name)] if path else []
        for variable in [_ALIAS + name] if is_doubtful else [_ALIAS + name, name]:
            candidates += [os.environ.get(variable), *inbox.values.get(variable, ())]
        for value in candidates:
            if value is not None and mark in (None, secrets.fingerprint(held.handle, name, value)):
                found[name] = value
                break
    return found


def _missing(held: HeldTask, names: list[str], command: str) -> SecretsMissing:
    """Return the error that names the missing secrets, and says how to supply them."""
    name, path = names[0], held.sources[names[0]]
    cause = f"Secrets are not stored, and the controller lacks the secret {', '.join(names)}."
    is_set = (name in os.environ or name in inbox.values) and not on_controller.is_here()
    if path and not on_controller.is_here():
        cause += f" {path} no longer has its value."
    if is_set:
        verb = "is not" if name in held.fingerprints else "may not be"
        cause += f" The {name} in your shell {verb} the one that was submitted."
    # Under its usual name, a job's key would also become the one that the controller rents with.
    variable = _ALIAS + name if is_set or name in secrets.ACCOUNT_VARIABLES else name
    return SecretsMissing(
        cause,
        f"Export the submitted value as {variable}, and run {command}. For another value, "
        f"submit the work again with --secret {name}.",
    )
