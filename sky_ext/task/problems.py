"""Collects all that is wrong with an input, so that one run reports it all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from sky_ext.errors import TaskError, UsageError

MAX_PROBLEMS = 50
_MAX_SHOWN = 100


class Invalid(Exception):
    """A bad value. The complaint follows the value in a sentence, and never repeats it."""

    def __init__(self, complaint: str, fix: str) -> None:
        self.complaint = complaint
        self.fix = fix


class Problem(NamedTuple):
    line: int  # 0 for a flag, a Python value or the file as a whole
    cause: str
    fix: str


class Report:
    def __init__(self, source: str = "", error: type[UsageError] = TaskError) -> None:
        self.source = source
        self._error = error
        self._problems: dict[Problem, None] = {}
        self._notices: dict[str, int] = {}

    @property
    def notices(self) -> tuple[str, ...]:
        by_line = sorted(self._notices.items(), key=lambda notice: notice[1])
        return tuple(self._located(line, text) for text, line in by_line)

    def notice(self, line: int, text: str) -> None:
        if len(self._notices) < MAX_PROBLEMS:
            self._notices.setdefault(text, line)
        else:
            self._notices.setdefault(f"Only the first {MAX_PROBLEMS} notices are shown.", 0)

    def problem(self, line: int, cause: str, fix: str) -> None:
        self._problems[Problem(line, cause, fix)] = None
        if len(self._problems) >= MAX_PROBLEMS:
            raise self._as_error()

    def fatal(self, line: int, cause: str, fix: str) -> NoReturn:
        """A problem after which nothing more can be read."""
        self._problems[Problem(line, cause, fix)] = None
        raise self._as_error() from None

    def raise_problems(self) -> None:
        if self._problems:
            raise self._as_error()

    def _as_error(self) -> UsageError:
        problems = sorted(self._problems, key=lambda problem: problem.line)
        if len(problems) == 1:
            line, cause, fix = problems[0]
            return self._error(self._located(line, cause), fix)
        count = f"{'at least ' if len(problems) >= MAX_PROBLEMS else ''}{len(problems)}"
        listed = (f"{self._located(line, cause)}\n  {fix}" for line, cause, fix in problems)
        heading = f"{self.source or 'The task'} has {count} problems."
        return self._error("\n".join((heading, *listed)))

    def _located(self, line: int, text: str) -> str:
        return f"{self.source}, line {line}: {text}" if line else text


def quoted(text: str) -> str:
    """The user's text in a message: short, on one line, with invisible characters shown."""
    return repr(text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "...")


def inside(place: str, key: str) -> str:
    """The dotted name of a key."""
    name = key if key.isprintable() and 0 < len(key) <= _MAX_SHOWN else quoted(key)
    return f"{place}.{name}" if place else name


def nearest(word: str, known: Iterable[str]) -> str | None:
    import difflib

    by_lower = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word[:_MAX_SHOWN].lower(), by_lower, n=1)
    return by_lower[near[0]] if near else None
