"""An experiment yields a finding for each assumption that it settles."""

import enum
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

PAGES = Path(__file__).parents[2] / "docs/clouds"
# One's own hardware has pages too, and no account: the usual tests run its real software.
CLOUDS = sorted({page.stem for page in PAGES.glob("*.md")} - {"ssh", "slurm", "kubernetes"})


class Verdict(enum.Enum):
    HOLDS = "holds"
    WRONG = "WRONG"
    OPEN = "not settled"


@dataclass(frozen=True)
class Finding:
    id: str
    verdict: Verdict
    seen: str


@dataclass(frozen=True)
class Experiment:
    steps: Callable[..., Iterator[Finding]]
    settles: tuple[str, ...]

    @property
    def title(self):
        return self.steps.__doc__


class Unavailable(Exception):
    """This account or this run lacks something that the experiment needs. It is no failure."""


def experiment(*settles):
    return lambda steps: Experiment(steps, settles)


def judged(id, holds, seen):
    return Finding(id, Verdict.HOLDS if holds else Verdict.WRONG, seen)


def unsettled(id, reason):
    return Finding(id, Verdict.OPEN, reason)


def assumptions(cloud):
    """The table on the cloud's page, by id. Anything else that looks like an entry is refused."""
    page = (PAGES / f"{cloud}.md").read_text()
    section = page.partition("\n## Assumptions\n")[2].partition("\n## ")[0]
    entries = re.findall(r"(?m)^(?:\||[-*] |\d+\. ).*", section)[2:]
    rows = [re.match(r"\| `([\w-]+)` \| (.+?) \|", entry) for entry in entries]
    if not rows or not all(rows) or len({row[1] for row in rows}) < len(rows):
        raise ValueError(f"Each assumption in {cloud}.md must be a table row with its own id.")
    return {row[1]: row[2] for row in rows}
