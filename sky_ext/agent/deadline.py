"""Runs work that may hang, such as saving to a bucket, in processes that can be given up on."""

from __future__ import annotations

import json
import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import node


def run(may_go_on: Callable[[], bool], *works: Callable[[], Any]) -> list[Any]:
    """Do all at once, for as long as `may_go_on`. Work that failed or was cut short gives None."""
    children = dict(map(_fork, works))
    answers, waiting = dict.fromkeys(children, b""), set(children)
    try:
        while waiting and may_go_on():
            for reader in select.select(list(waiting), [], [], 0.25)[0]:
                if data := os.read(reader, 1 << 16):
                    answers[reader] += data
                else:
                    waiting.remove(reader)
    finally:
        for reader, pid in children.items():
            with suppress(OSError):
                if reader in waiting:
                    os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG if reader in waiting else 0)  # a hung disk defies kills
            os.close(reader)
    return [None if each in waiting else json.loads(answers[each] or "null") for each in children]


def _fork(work: Callable[[], Any]) -> tuple[int, int]:
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return reader, pid
    try:
        os.setsid()
        node.close_other_files(writer)
        with open(writer, "w", encoding="utf-8") as file:
            file.write(json.dumps(work()))
    except BaseException:
        node.log_exception()
    finally:
        os._exit(0)
