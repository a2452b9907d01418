"""Brings to the head what a job's other nodes wrote at its results' paths, such as shards.

The head's own file wins when two nodes have the same name, since the ranks of most programs then
write the same thing.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import blocks, filesystem, jobs, node, outputs, signatures
from .peers import Peer
from .wire import Link, Refusal


def made_here(job_id: int, workdir: str | None, path: str) -> dict[str, list[str]]:
    """On a worker: return the source and signature of each file that the job wrote, by name."""
    if not os.path.exists(mark := jobs.began_path(job_id)):
        return {}
    began_ns = os.stat(mark).st_mtime_ns
    made = outputs.made(outputs.listing(workdir, path), outputs.changed_since(began_ns), began_ns)
    outputs.make_readable([each.source for each in made.files.values()])
    return {name: [os.path.realpath(e.source), e.signature] for name, e in made.files.items()}


def gather(job: dict[str, Any], path: str, tree: str) -> None:
    """On the head: add the workers' files to a staged tree. Raises if any could not be copied."""
    for rank in filter(None, map(int, job["devices"])):
        with _connected(rank) as link:
            asked = {"job_id": job["id"], "workdir": job["workdir"], "path": path}
            link.send({"op": "made_here", **asked})
            for name, (source, signature) in link.reply().items():
                target = os.path.normpath(f"{tree}/{name}")
                if filesystem.is_inside(target, tree) and not os.path.lexists(target):
                    _copy(link, source, signature, target)


def _copy(link: Link, source: str, signature: str, target: str) -> None:
    size, partials = signatures.size(signature), blocks.partial_folder(target, False)
    spans = [(at, min(blocks.SIZE, size - at)) for at in blocks.offsets(size)]
    link.send({"op": "send", "root": source, "wanted": [[blocks.ROOT, *each] for each in spans]})
    try:
        blocks.write(partials, [blocks.Block("file", *each) for each in spans], link.stream())
        link.reply()
        mode, mtime_ns = signatures.mode(signature), signatures.mtime_ns(signature)
        blocks.finish(f"{partials}/file", mode | 0o400, mtime_ns)
        os.replace(f"{partials}/file", target)
    finally:
        filesystem.remove(partials)


@contextmanager
def _connected(rank: int) -> Iterator[Link]:
    peer = Peer(rank, "serve")
    try:
        peer.link.greeting()
        peer.link.reply()  # It first says who it is.
        yield peer.link
    except EOFError:
        raise Refusal(f"{node.label(rank)} does not answer.") from None
    finally:
        peer.close()
