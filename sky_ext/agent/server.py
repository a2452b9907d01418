"""Answers requests from the launcher, or from the head, on stdin and stdout."""

from __future__ import annotations

import _thread
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from . import (
    activity,
    buckets,
    disk,
    downloads,
    environment,
    files,
    gpu_use,
    guard,
    halt,
    handover,
    joblog,
    jobs,
    kept,
    managed,
    node,
    notify,
    scheduler,
    shell,
    spare,
    takeover,
    trees,
    usage,
)
from .wire import CHUNK, HEARTBEAT_SECONDS, PROTOCOL, Link, Refusal

_BOOT = f"{node.MEMORY}/boot"
_AWAKE = f"{node.MEMORY}/awake"  # without this, the boot guard stops a node that has limits


def serve() -> None:
    link = Link.over(0, 1)
    operations = _operations(link)
    link.greet()
    link.send({"result": _identity()})
    _thread.start_new_thread(_beat, (link,))
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = link.receive()
            assert isinstance(request, dict)
            link.send(_answer(operations[request.pop("op")], request))
    os._exit(0)


def _operations(link: Link) -> dict[str, Callable[..., Any]]:
    return {
        "claim": _claim,
        "remember_envs": environment.remember_envs,
        "hold": activity.hold,
        "run": shell.run,
        "compare": files.compare,
        "preview": files.preview,
        "prepare": files.prepare,
        "receive": partial(files.receive, link),
        "pass_on": files.pass_on,
        "commit": files.commit,
        "find": downloads.find,
        "send": partial(downloads.send, link),
        "checksums": downloads.checksums,
        "attach": partial(buckets.attach, link),
        "flush": buckets.flush,
        "submit": lambda spec: scheduler.submit(environment.with_launch_envs(spec)),
        "job": scheduler.find,
        "unfinished": scheduler.unfinished,
        "by_keys": handover.by_keys,
        "submit_managed": managed.submit,
        "watch_managed": managed.watch,
        "withdraw_managed": managed.withdraw,
        "settle_managed": managed.settle,
        "copy_log": partial(handover.copy_log, link),
        "stay_passive": handover.stay_passive,
        "collected": handover.collected,
        "fetch_failed": handover.note_failed_fetch,
        "never_ran": handover.forget,
        "reach_results": partial(_late, "bucket_results", "reach"),
        "result_trees": partial(_late, "results", "trees"),
        "upload_results": partial(_late, "results", "upload_again"),
        "made_here": partial(_late, "gathering", "made_here"),
        "keep_results": partial(_late, "results", "keep"),
        "notify": notify.remember,
        "forget_notify": notify.forget,
        "equip_replica": partial(_late, "replica", "equip"),
        "sync_station": partial(_late, "station", "sync"),
        "remove_station": partial(_late, "station", "remove"),
        "station_log": partial(_late, "station", "read_log"),
        "install_front": partial(_late, "front", "install"),
        "certificate_problem": partial(_late, "front", "certificate_problem"),
        "install_controller": partial(_late, "resident", "install"),
        "activate_controller": partial(_late, "resident", "activate"),
        "isolate": partial(_late, "isolation", "isolate"),
        "queue": scheduler.listing,
        "settle": jobs.settle,
        "cancel": scheduler.cancel,
        "tail": partial(_tail, link),
        "log": partial(_log, link),
        "arm": guard.arm,
        "guard": guard.state,
        "expect_stop": guard.expect_stop,
        "ping": guard.ping,
        "usage": usage.report,
        "quiet_gpus": gpu_use.quiet_seconds,
        "end_tree": trees.end,
        "halt": halt.obey,
    }


def wake() -> None:
    """The boot script calls this when a claimed node has restarted."""
    node.reserve_memory()
    spare.make()
    guard.wake()
    node.write(_AWAKE, "")
    kept.after_boot()
    if handover.holds_results():
        _late("misplaced", "restore_kept")
    environment.prepare()
    buckets.wake()
    if script := node.settings().get("on_boot"):
        shell.run(script, {}, 300)
    _late("resident", "wake")
    _late("front", "wake")


def _answer(operation: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        if (stored := node.settings().get("protocol", PROTOCOL)) > PROTOCOL:
            raise Refusal(f"A newer sky-ext (protocol {stored}) set it up.", "Upgrade sky-ext.")
        return {"result": operation(**arguments)}
    except Refusal as refusal:
        return {"error": refusal.args}
    except (EOFError, BrokenPipeError):
        raise
    except Exception as error:
        node.log_exception()
        return {"error": [f"{type(error).__name__}: {error}", "See ~/.sky_ext/agent.log there."]}


def _beat(link: Link) -> None:
    """Lets the launcher tell slow work from a dead connection, and ends us when it has left."""
    with suppress(OSError):
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            link.send({})
    os._exit(0)


def _identity() -> dict[str, Any]:
    """`boot` changes at every boot, which is how the launcher learns of a restart.

    The node's troubles come along, so that telling of them costs no round trip.
    """
    with node.locked("boot"):
        if not os.path.exists(_BOOT):
            node.save(_BOOT, os.urandom(6).hex())
            node.reserve_memory()
        with suppress(OSError):  # a full disk must not keep the launcher out
            takeover.begin()
    troubles = {"full": disk.full(), "unsaving": buckets.unsaving(), "silent": notify.is_lost()}
    return {"boot": node.load(_BOOT), **troubles}


def _claim(settings: dict[str, Any], guarding: dict[str, Any] | None, busy: bool) -> None:
    """Take the node into its cluster. The boot guard leaves it alone from here on."""
    if busy:
        activity.hold()
    node.save(node.SETTINGS, {**settings, "protocol": PROTOCOL})
    environment.prepare()
    if guarding:
        guard.arm(**guarding)
    if not os.path.exists(claimed := f"{node.LASTING}/claimed"):
        node.write(claimed, "")
    node.write(_AWAKE, "")
    spare.make()
    disk.reserve()
    kept.link_new()


def _late(module: str, function: str, **arguments: Any) -> Any:
    """For the modules that most commands do not need, which are slow to load."""
    loaded = __import__(f"{__package__}.{module}", fromlist=[function])
    return getattr(loaded, function)(**arguments)


def _tail(link: Link, job_id: int, lines: int) -> int:
    text, size = joblog.tail(jobs.log_path(job_id), lines)
    for start in range(0, len(text), CHUNK):
        link.send(text[start : start + CHUNK])
    link.send(b"")
    return size


def _log(link: Link, job_id: int, offset: int, follow: bool) -> dict[str, Any]:
    for data in scheduler.read_log(job_id, offset, follow):
        link.send(data)
    link.send(b"")
    return jobs.get(job_id)
