"""Moves blocks over several connections to one node at once, and counts them.

One connection carries a window of data per round trip: 2 MB to OpenSSH, and little more for TCP.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

from sky_ext import parallel, waiting
from sky_ext.agent.sync import blocks
from sky_ext.agent.sync.blocks import Block
from sky_ext.errors import NodeError
from sky_ext.events import Report, Transfer
from sky_ext.remote.connection import Agent

MOST = 8  # by default, sshd starts to refuse logins when ten are under way
_BATCH_BYTES = 16 << 20  # each batch costs a round trip
_BATCH_BLOCKS = 10_000


def blocks_of(name: str, size: int, offsets: Iterable[int]) -> list[Block]:
    return [Block(name, offset, min(blocks.SIZE, size - offset)) for offset in offsets]


def spread(
    agent: Agent,
    todo: Sequence[Block],
    move: Callable[[Agent, list[Block]], None],
    most: int = MOST,
) -> None:
    """Call `move` for batches of the blocks. `agent` starts while the other lanes log in."""
    batches = deque(_batches(todo))

    def work(lane: Agent) -> None:
        while True:
            try:
                batch = batches.popleft()
            except IndexError:
                return
            move(lane, batch)

    def run(number: int) -> None:
        if number == 0 or not agent.connect_again:
            return work(agent)
        try:
            lane = agent.connect_again()
        except NodeError:
            return None  # the others do its share
        with closing(lane):
            return work(lane)

    wanted = sum(block.length for block in todo) // _BATCH_BYTES if agent.connect_again else 1
    parallel.map_all(run, range(max(1, min(wanted, most))))


def _batches(todo: Sequence[Block]) -> Iterator[list[Block]]:
    batch, size = [], 0
    for block in todo:
        batch.append(block)
        size += block.length
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_BLOCKS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Progress:
    def __init__(self, label: str, report: Report) -> None:
        self._label, self._report = label, report
        self._done = self.total = 0
        self._lock = threading.Lock()

    def expect(self, todo: Iterable[Block]) -> None:
        with self._lock:
            self.total += sum(block.length for block in todo)

    def counted(self, frames: Iterable[bytes]) -> Iterator[bytes]:
        for frame in frames:
            waiting.checkpoint()
            yield frame
            with self._lock:
                self._done += len(frame)
                # The blocks' lengths are not in the total, and only `finish` may reach it.
                self._report(Transfer(self._label, min(self._done, self.total - 1), self.total))

    def finish(self) -> None:
        self._report(Transfer(self._label, self.total, self.total))
