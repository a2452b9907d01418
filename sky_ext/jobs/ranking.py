"""Orders jobs by one of their metrics or values, and says which way is better."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Sequence
from contextlib import suppress

from sky_ext.errors import UsageError
from sky_ext.signatures import checked
from sky_ext.state.managed import JobStatus
from sky_ext.state.summaries import ManagedJob

_MOST_NAMED = 20
_LOWER = r"[a-z]*loss|err|errors?|perplexity|ppl|nll|r?mse|mae|wer|cer|fid|latency|regret|brier"
_HIGHER = (
    r"acc|[a-z]*accuracy|f1|[a-z]*auc|auroc|auprc|m?ap|bleu|sacrebleu|rouge[a-z]*|meteor|[a-z]*score"
    r"|rewards?|returns?|precision|recall|m?iou|dice|psnr|ssim|r2|mrr|ndcg|mcc|correlation|pearsonr?"
    r"|spearmanr?|em|exact match|top|pass|success|win|throughput|per s(ec|econd)?|mfu|elo"
)


@checked
def ranked(
    jobs: Sequence[ManagedJob], key: str, *, highest: bool | None = None
) -> list[ManagedJob]:
    """Return the jobs in the order of a metric or a swept variable, with the best first.

    By a metric, the jobs that have succeeded come first, then those under way, then the others, and
    last those without a finite number. `highest` says which way is better; see `is_higher_better`.
    """
    is_metric = any(key in job.metrics for job in jobs)
    if not (is_metric or any(key in job.values for job in jobs)):
        _check_it_may_come(jobs, key)
    sign = -1 if (is_higher_better(key) if highest is None else highest) else 1

    def value(job: ManagedJob) -> object:
        return (job.metrics if is_metric else job.values).get(key)

    def order(job: ManagedJob) -> tuple[int, float]:
        if (number := _number(value(job))) is None:
            return 3 + (value(job) is None), 0
        is_behind = is_metric and job.status is not JobStatus.SUCCEEDED
        return is_behind * (1 + job.status.is_final), sign * number

    return sorted(sorted(jobs, key=lambda job: str(value(job)), reverse=sign < 0), key=order)


@checked
def best(jobs: Sequence[ManagedJob], key: str, *, highest: bool | None = None) -> ManagedJob | None:
    """Return the best of the jobs that have succeeded with a finite number for this metric."""
    for job in ranked(jobs, key, highest=highest)[:1]:
        if job.status is JobStatus.SUCCEEDED and _number(job.metrics.get(key)) is not None:
            return job
    return None


@checked
def is_higher_better(key: str) -> bool:
    """Guess from a metric's name: true for the likes of accuracy, and false for all others."""
    words = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", key)).lower()
    lower, higher = (re.search(rf"\b({each})\d*\b", words) for each in (_LOWER, _HIGHER))
    return bool(higher and not lower)


def _check_it_may_come(jobs: Sequence[ManagedJob], key: str) -> None:
    """Raise, unless the jobs have yet to report anything."""
    metrics = list(dict.fromkeys(name for job in jobs for name in job.metrics))
    if not metrics and (not jobs or any(not job.ended for job in jobs)):
        return
    known = [*metrics, *dict.fromkeys(name for job in jobs for name in job.values)]
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(key.lower(), by_lower, 1, 0.5)
    shown = ", ".join(map(repr, known[:_MOST_NAMED])) + (", ..." if known[_MOST_NAMED:] else "")
    hints = [f"Did you mean {by_lower[close[0]]!r}?"] if close else []
    hints += [f"These jobs have {shown}."] if known else []
    hints += [] if metrics else ["A task reports metrics in the file that its `metrics` key names."]
    raise UsageError(f"No job has a metric or a value named {key!r}.", " ".join(hints))


def _number(value: object) -> float | None:
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError):
            return number if math.isfinite(number := float(value)) else None
    return None
