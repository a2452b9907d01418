"""Keeps a submission on the accounts that it was made with, whichever shell comes later.

A submission stores an account's id for each cloud. The controller has the keys of every shell
that a command was run in, and works with those that reach that account.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from sky_ext import errors, parallel, shell_keys
from sky_ext.cluster import cloud_state
from sky_ext.config import Config, reader
from sky_ext.controller import inbox
from sky_ext.planner.plans import Plan
from sky_ext.provision import registry
from sky_ext.provision.registry import Cloud
from sky_ext.shell_keys import Keys
from sky_ext.state import rentals
from sky_ext.state.records import Rental
from sky_ext.task.task import Task

Accounts = Mapping[
    str, str
]  # By cloud. An empty id could not be asked, and the first rental sets it.
_KNOWN_SECONDS = 60  # A key in a file may be changed at any time.
_known: dict[str, tuple[float, bool]] = {}  # This says when keys were tried, and if they reached.
_refused: dict[str, float] = {}  # This says when a cloud last refused a set of keys.
_revoked: dict[tuple[str, str], float] = {}  # This says when an account's last key was found dead.


def of_this_shell(plan: Plan, task: Task, config: Config) -> dict[str, str]:
    """Return the accounts that a plan was made on."""
    clouds = {each.offer.cloud for each in plan.choices}
    clouds |= {each.cloud for each in plan.ruled_out if not each.routine} & {*registry.installed()}
    silent = {each.cloud for each in plan.ruled_out if each.obstacle == "network"}
    return dict.fromkeys(clouds, "") | ask(clouds - silent, task, config)


def ask(clouds: Iterable[str], task: Task, config: Config) -> dict[str, str]:
    """Return the accounts that this shell has on these clouds."""
    asked = sorted(clouds)
    found = parallel.attempt_all(lambda cloud: _account(cloud, task, config), asked)
    known = {cloud: each for cloud, each in zip(asked, found, strict=True) if isinstance(each, str)}
    return dict.fromkeys(asked, "") | known


def restrict(
    plan: Plan, task: Task, accounts: Accounts | None, advice: str
) -> tuple[Plan, Accounts | None]:
    """Leave out the offers that another account would pay for, and raise if that leaves none.

    Returns the accounts too, with those that were not known yet. `advice` says how to move the
    work to another account.
    """
    config, offered = reader.load(lenient=True), {each.offer.cloud for each in plan.choices}
    own = dict.fromkeys(offered, "") if accounts is None else dict(accounts)
    usable, problems = set(), list[errors.SkyExtError]()
    for cloud in sorted(own.keys() & offered):
        account = _account(cloud, task, config)
        if not own[cloud] or _successor(cloud, own[cloud]) == (shell_keys.in_use(cloud) or {}):
            own[cloud] = account
        if account == own[cloud] or account in rentals.same_accounts(cloud, own[cloud]):
            usable.add(cloud)
            continue
        cause = f"The key for {cloud} is another account's, or has been rotated."
        hint = f"Run any `sky-ext` command with the key that this was submitted with. {advice}"
        problems.append(errors.AccountMismatch(cause, hint))
    for each in plan.ruled_out:
        if own.get(each.cloud) and each.obstacle == "credentials":
            hint = f"Run any `sky-ext` command with a working key for {each.cloud}."
            problems.append(errors.CredentialsMissing(each.reason, hint))
    choices = tuple(each for each in plan.choices if each.offer.cloud in usable)
    if problems and not choices:
        raise problems[0]
    return replace(plan, choices=choices), own or accounts


@contextmanager
def own_keys(
    accounts: Accounts | None, rental: Rental | None, task: Task | None = None
) -> Iterator[None]:
    """Work with the keys that reach these accounts, and that of the rental, inside the block.

    If a cloud refuses them, the next block tries others.
    """
    wanted = {**(accounts or {}), **({rental.offer.cloud: rental.account} if rental else {})}
    chosen = {
        cloud: _choose(cloud, account, rental, task or Task())
        for cloud, account in wanted.items()
        if inbox.keys.get(cloud)
    }
    try:
        with shell_keys.using(chosen):
            yield
    except errors.SkyExtError as error:
        if error.obstacle == "credentials":
            _refused.update({repr(each): time.monotonic() for each in chosen.items()})
        raise


def _choose(cloud: str, account: str, rental: Rental | None, task: Task) -> Keys:
    """Return the oldest keys that reach the account. With none, return the newest, to say why."""
    known = list(inbox.keys[cloud])
    if not (known[1:] or repr((cloud, known[0])) in _refused):
        return known[0]
    own = rental if rental and rental.offer.cloud == cloud else None
    reaching = [keys for keys in known if _reaches(cloud, keys, account, own, task)]
    if not reaching:
        return next(filter(None, reversed(known)), {})
    if not own and all(_is_rejected(cloud, keys, task) for keys in reaching):
        refused = min(_refused.get(repr((cloud, keys)), math.inf) for keys in reaching)
        _revoked.setdefault((cloud, account), refused)
        if successor := _successor(cloud, account):
            return successor
    return min(reaching, key=lambda keys: _refused.get(repr((cloud, keys)), 0.0))


def _successor(cloud: str, account: str) -> Keys | None:
    """Return the keys that a command has brought since the account's own were found revoked.

    Where an account's id is only its key's fingerprint, and it has no machine for a new key to
    see, nothing else can show that the key was rotated.
    """
    keys, arrived = inbox.newest.get(cloud, ({}, 0.0))
    return keys if keys and arrived > _revoked.get((cloud, account), math.inf) else None


def _is_rejected(name: str, keys: Keys, task: Task) -> bool:
    """Return whether the cloud rejects these keys. It is asked only once they have failed."""
    if repr((name, keys)) not in _refused:
        return False
    try:
        with shell_keys.using({name: keys}):
            cloud = _cloud(name, task, reader.load(lenient=True))
            cloud.api.check_credentials(cloud.settings)
    except (errors.CloudError, errors.PluginError, errors.UsageError) as error:
        return isinstance(error, errors.CredentialsRejected)
    _refused.pop(repr((name, keys)), None)
    return False


def _reaches(cloud: str, keys: Keys, account: str, rental: Rental | None, task: Task) -> bool:
    """Return whether these keys are the account's. A rotated key proves that by seeing a rental."""
    question = repr((cloud, keys, account, rental and rental.name_on_cloud, inbox.changes))
    asked, answer = _known.get(question, (-math.inf, False))
    if time.monotonic() - asked < _KNOWN_SECONDS:
        return answer
    config, answer = reader.load(lenient=True), False
    try:
        with shell_keys.using({cloud: keys}):
            if rental:
                loaded = cloud_state.cloud_of(rental, config)
                answer = bool(cloud_state.confirm_account(rental, loaded))
            else:
                found = _account(cloud, task, config)
                answer = not account or found in rentals.same_accounts(cloud, account)
    except errors.CloudUnreachable:
        return False
    except (errors.CloudError, errors.PluginError, errors.UsageError):
        pass
    _known[question] = (time.monotonic(), answer)
    return answer


def _account(name: str, task: Task, config: Config) -> str:
    cloud = _cloud(name, task, config)
    return cloud.api.get_account(cloud.settings)


def _cloud(name: str, task: Task, config: Config) -> Cloud:
    return registry.load(name, config, dict(task.cloud_settings.get(name, {})))
