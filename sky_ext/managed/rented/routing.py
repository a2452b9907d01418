"""The desk's functions, over both this computer's jobs and those of a rented controller."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import ParamSpec, TypeVar

from sky_ext import errors
from sky_ext import names as patterns
from sky_ext.cluster import logcopy
from sky_ext.controller import snapshot
from sky_ext.controller.remote import manner, rpc_client
from sky_ext.events import Notice
from sky_ext.managed import desk, head, selecting
from sky_ext.managed.model import ManagedJob, News, PoolStatus, Sweep
from sky_ext.managed.rented import desk as rented_desk
from sky_ext.managed.rented import mirror
from sky_ext.managed.rented.model import Sent
from sky_ext.managed.selecting import JobNotFound
from sky_ext.state import database, managed, rented

P = ParamSpec("P")
T = TypeVar("T")

_STALE = "The rented controller's work is shown as last seen."
_NAMED = "json_extract(data, '$.job.name') = ?"
_LIVE = "json_extract(data, '$.job.ended') IS NULL"
_RECENT = f"""
    key >= ? OR ({_LIVE} AND json_extract(data, '$.job.status') != 'PENDING') OR key IN (
        SELECT MIN(key) FROM mirror WHERE kind = 'job' AND {_LIVE}
        GROUP BY json_extract(data, '$.handles')
    )
"""


def jobs(ids: tuple[int, ...], names: tuple[str, ...], newest: int | None) -> list[ManagedJob]:
    own = _own(ids)
    failure = _catch_up() if names or not ids or len(own) < len({*ids}) else None
    if ids or names:
        here, there = _select(ids, names, failure)
        found = desk.jobs(here, (), None) if here else []
    else:
        with database.snapshot():
            first = managed.next_job_id() - newest if newest else 0
        there = rented.read("job", Sent, _RECENT, first)
        found = desk.jobs((), (), newest)
    if failure:
        manner.report(Notice(f"{_STALE} {failure.message}", warning=True))
    for job in (each.job for each in there):
        unsure = replace(job, waiting=True, details="as last seen; its controller is not reached")
        found.append(unsure if failure and not job.ended else job)
    return sorted(found, key=lambda job: job.id)


def sweeps(first_jobs: tuple[int, ...]) -> list[Sweep]:
    there = [each for each in rented.read("sweep", Sweep) if each.id in first_jobs]
    return sorted([*desk.sweeps(first_jobs), *there], key=lambda sweep: sweep.id)


def news(positions: Mapping[int, int], last_lines: int, with_logs: bool) -> News:
    there, parts = {each.job.id: each for each in mirror.by_ids(list(positions))}, []
    if own := {key: at for key, at in positions.items() if key not in there}:
        parts.append(desk.news(own, last_lines, with_logs))
    if live := {key: positions[key] for key, each in there.items() if not each.closed}:
        parts.append(rpc_client.call(desk.news, live, last_lines, with_logs))
    for job in (each.job for each in there.values() if each.closed):
        data, after = b"", positions[job.id]
        if with_logs:
            data, after = logcopy.read_on(head.job_log(job.id), after, last_lines)
        parts.append(News((job,), {job.id: data.decode("latin-1")}, {job.id: after}, True))
    return News(
        tuple(job for part in parts for job in part.jobs),
        {key: text for part in parts for key, text in part.texts.items()},
        {key: at for part in parts for key, at in part.positions.items()},
        all(part.tidy for part in parts),
    )


def cancel(ids: tuple[int, ...], names: tuple[str, ...], pool: str | None) -> list[int]:
    if pool:
        return _at_pool(pool, desk.cancel, (), (), pool)
    failure = _catch_up() if names or len(_own(ids)) < len({*ids}) else None
    here, there = _select(ids, names, failure, every=True)
    cancelled = desk.cancel(here, (), None) if here else []
    if live := tuple(each.job.id for each in there if not each.closed):
        with _changing():
            cancelled += rpc_client.call(desk.cancel, live, (), None)
    return sorted(cancelled)


def resume(ids: tuple[int, ...], names: tuple[str, ...]) -> tuple[int, ...]:
    here, there = _select(ids, names, _catch_up())
    resumed = desk.resume(here, ()) if here else ()
    if live := tuple(each.job.id for each in there if not each.closed):
        with _changing():
            resumed += rpc_client.call(desk.resume, live, ())
    return tuple(sorted(resumed))


def cancel_all() -> list[int]:
    cancelled = desk.cancel_all()
    if (record := mirror.record()) and record.pending:
        with _changing():
            cancelled += rpc_client.call(desk.cancel_all)
    return sorted(cancelled)


def rerun(
    ids: tuple[int, ...], names: tuple[str, ...], secrets: Mapping[str, str]
) -> tuple[int, ...]:
    here, there = _select(ids, names, _catch_up())
    failed = tuple(e.job.id for e in there if e.job.ended and e.job.status != "SUCCEEDED")
    tasks = rpc_client.call(rented_desk.tasks_of, failed) if failed and mirror.record() else []
    own = rented_desk.tasks_of(here)
    if failed:
        known = {each.handle for each in tasks}
        if not all(known.issuperset(e.handles) for e in there if e.job.id in failed):
            cause = "Its files went with the rented controller that ran it."
            raise errors.UsageError(cause, "Launch it again.")
        selecting.check_secrets([*tasks, *own], secrets)
        given = {each.handle: snapshot.find_secrets(each, secrets) for each in tasks}
        with _changing():
            rpc_client.call(rented_desk.rerun, failed, given)
        secrets = {k: v for k, v in secrets.items() if any(k in each.sources for each in own)}
    return tuple(sorted([*failed, *(desk.rerun(here, (), secrets) if here else ())]))


def pools(wanted: tuple[str, ...]) -> list[PoolStatus]:
    if failure := _catch_up():
        manner.report(Notice(f"{_STALE} {failure.message}", warning=True))
    there = [p for p in rented.read("pool", PoolStatus) if patterns.selects(wanted, p.name)]
    rest = tuple(name for name in wanted if name not in [each.name for each in there])
    return [*(desk.pools(rest) if rest or not wanted else ()), *there]


def resize_pool(name: str, workers: int) -> None:
    _at_pool(name, desk.resize_pool, name, workers)


def close_pool(name: str) -> None:
    _at_pool(name, desk.close_pool, name)


def worker_log(
    name: str, worker: int | None, position: int, last_lines: int
) -> tuple[str, int, bool]:
    if _is_pool_there(name):
        return rpc_client.call(desk.worker_log, name, worker, position, last_lines)
    return desk.worker_log(name, worker, position, last_lines)


def _catch_up() -> errors.SkyExtError | None:
    """This computer's own jobs must stay in sight, whatever has become of the controller."""
    try:
        mirror.catch_up()
    except errors.Cancelled:
        raise
    except errors.SkyExtError as error:
        return error if mirror.record() else None
    return None


@contextmanager
def _changing() -> Iterator[None]:
    with rented.turn():
        rented.change(pending=True)
        yield
        _catch_up()


def _is_pool_there(name: str) -> bool:
    return name in [each.name for each in rented.read("pool", PoolStatus)]


def _at_pool(name: str, function: Callable[P, T], *given: P.args, **named: P.kwargs) -> T:
    if not _is_pool_there(name):
        _catch_up()
    if not _is_pool_there(name):
        return function(*given, **named)
    with _changing():
        return rpc_client.call(function, *given, **named)


def _own(ids: tuple[int, ...]) -> list[int]:
    with database.snapshot():
        return [job.id for job in managed.by_ids(ids)]


def _select(
    ids: tuple[int, ...],
    names: tuple[str, ...],
    failure: errors.SkyExtError | None,
    every: bool = False,
) -> tuple[tuple[int, ...], list[Sent]]:
    """The ids of this computer's jobs, and the controller's jobs, by the rules of `selecting`."""
    there = {each.job.id: each for each in mirror.by_ids(ids)}
    here = [each for each in ids if each not in there]
    try:
        with database.snapshot():
            selecting.jobs(here, ())
            for name in names:
                sent = rented.read("job", Sent, _NAMED, name.encode(errors="replace").decode())
                own = []
                with suppress(*[JobNotFound] * bool(sent)):
                    own = [job.id for job in selecting.jobs((), (name,), every)]
                if sent and not every:
                    is_later = sent[-1].job.id > max(own, default=0)
                    latest = [each for each in sent if each.handles == sent[-1].handles]
                    own, sent = ([], latest) if is_later else (own, [])
                here += own
                there.update({each.job.id: each for each in sent})
    except JobNotFound as missing:
        raise failure or missing from None
    return tuple(here), list(there.values())
