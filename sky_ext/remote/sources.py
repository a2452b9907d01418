"""Which local folder each file at a destination came from, so that one never deletes another's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from sky_ext.agent.sync import signatures
from sky_ext.agent.sync.blocks import ROOT
from sky_ext.agent.sync.manifest import is_gits
from sky_ext.task.secrets import SecretFiles

# As the node stores them: by local folder, the names that its last sync had. The latest folder is
# last. While it is the only one, None stands for all names.
Stored = Mapping[str, list[str] | None]


@dataclass(frozen=True)
class Sources:
    """What a sync from `folder` finds at a destination."""

    folder: str
    is_switch: bool  # The last sync came from another folder.
    own: set[str]
    others: dict[str, set[str]]

    @classmethod
    def of(cls, folder: str, stored: Stored, present: Mapping[str, str]) -> Sources:
        had = {
            source: (present.keys() & (present if names is None else names)) - {ROOT}
            for source, names in stored.items()
        }
        own = had.pop(folder, set())
        others = {source: names for source, names in had.items() if names}
        return cls(folder, list(stored)[-1] != folder, own, others)

    def foreign(self) -> set[str]:
        return {name for names in self.others.values() for name in names}

    def spared(self, ours: Mapping[str, str], known: SecretFiles) -> set[str]:
        """Return the names that stay on the node, although this folder lacks them."""
        repositories = tuple(f"{name}/" for name in ours if name.rpartition("/")[2] == ".git")
        spared = set()
        for source, names in self.others.items():
            for name in names - ours.keys():
                # Another repository's branches would hide ours. Its objects do no harm.
                clashes = name.startswith(repositories) and "/objects/" not in f"{name}/"
                # A project that has moved leaves names that are in neither of its two places.
                is_deleted = name in self.own and not os.path.lexists(f"{source}/{name}")
                if not (clashes or is_deleted or _is_secret(f"{source}/{name}", known)):
                    spared.add(name)
        return spared

    def after(self, ours: Mapping[str, str]) -> Stored:
        """Return what the node is to store."""
        others = {source: sorted(names) for source, names in self.others.items()}
        return {**others, self.folder: list(ours) if others else None}


def guessed(
    folder: str, previous: str | None, ours: Mapping[str, str], present: Mapping[str, str]
) -> Stored:
    """Stand in for a node that stores none. An unchanged file shows that the folder is the same."""
    unchanged = (
        name
        for name, signature in present.items()
        if ours.get(name) == signature and not (signatures.is_folder(signature) or is_gits(name))
    )
    return {previous or (folder if not present or any(unchanged) else "an earlier folder"): None}


def _is_secret(path: str, known: SecretFiles) -> bool:
    with suppress(OSError):
        return known.includes(path, os.lstat(path))
    return path in known.paths
