"""Has all ranks of a job take a step together, which is what makes a save common to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import peers
from ..wire import Link, Refusal
from . import restore
from .bucket import BucketStore
from .restore import Draft
from .saves import Damaged
from .staging import Staging

_staging = functools.lru_cache(maxsize=None)(Staging)  # It remembers what earlier looks have seen.
_OF_STAGING = (
    *("look", "mark", "matches", "note_signal", "is_whole_at_end", "has_begun"),
    *("pin", "check", "hold", "commit", "unpin", "stored", "forget", "clear"),
)


def step(series: str, name: str, arguments: list[Any]) -> dict[str, Any]:
    """Take one step on this node. Damage is told apart, since an older save may be whole."""
    try:
        return {"value": _action(series, name)(*arguments)}
    except Damaged as error:
        return {"damaged": error.args[0]}
    except OSError as error:
        raise Refusal(f"{error.filename or 'the disk'}: {error.strerror}") from None


def value_of(answer: dict[str, Any]) -> Any:
    """Return what a step has given, or raise its damage."""
    if "damaged" in answer:
        raise Damaged(answer["damaged"])
    return answer["value"]


class Ranks:
    """The head's way to a job's nodes, in the order of their ranks."""

    def __init__(self, series: str, links: list[Link | None]) -> None:
        self._series, self._links = series, links

    def __len__(self) -> int:
        return len(self._links)

    def all(self, name: str, *arguments: Any) -> list[Any]:
        return self.each(name, [arguments] * len(self))

    def each(self, name: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        """Take a step on every rank with its own arguments, and return once all have."""

        def take(link: Link | None, own: Sequence[Any]) -> Any:
            if not link:
                return value_of(step(self._series, name, list(own)))
            request = {"series": self._series, "name": name, "arguments": own}
            link.send({"op": "checkpoint_step", **request})
            return value_of(link.reply())

        if len(self) == 1:
            return [take(self._links[0], arguments[0])]
        with ThreadPoolExecutor(len(self)) as threads:
            return list(threads.map(take, self._links, arguments))


@contextmanager
def connected(series: str, numbers: Sequence[int]) -> Iterator[Ranks]:
    """Reach the nodes of these numbers, of which 0 is the head."""
    with ExitStack() as stack:
        links = [stack.enter_context(peers.connected(n)) if n else None for n in numbers]
        yield Ranks(series, links)


def _action(series: str, name: str) -> Callable[..., Any]:
    if name in _OF_STAGING:
        action: Callable[..., Any] = getattr(_staging(series), name)
        return action
    draft = Draft(series)
    others: dict[str, Callable[..., Any]] = {
        "offer": draft.offer,
        "assemble": draft.assemble,
        "discard": draft.discard,
        "after_job": functools.partial(restore.after_job, series),
        "upload": lambda place, chunks: BucketStore(place, series).upload(chunks),
        "fetch": lambda place, chunks: BucketStore(place, series).fetch(
            chunks, draft.chunks.folder
        ),
    }
    return others[name]
