"""Choosing which speculative config to recommend, as a pure function of the measurements."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from specjax.bench.measure import Spread
from specjax.bench.tune.candidates import Method
from specjax.bench.tune.results import NumDrafts, Stage, label

_MARGIN = 1.03  # A smaller lead than this ratio is ignored, since a few repeats can agree by chance.
_NO_GAIN = Spread(1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Choice:
    """A config that could be recommended, with its measured speedups and the reason for choosing it."""

    name: str
    speculative_config: dict[str, Any] | None  # None stands for plain decoding.
    speedups: list[Spread]  # The speedup over plain decoding at each concurrency.
    reason: str = ""

    @property
    def score(self) -> float:
        return statistics.geometric_mean(speedup.median for speedup in self.speedups)

    def beats(self, other: Choice) -> bool:
        """Whether this choice leads `other` at some concurrency, trails at none, and is faster overall."""
        pairs = list(zip(self.speedups, other.speedups, strict=True))
        ahead, behind = any(_leads(a, b) for a, b in pairs), any(_leads(b, a) for a, b in pairs)
        return ahead and not behind and self.score > other.score


def _leads(a: Spread, b: Spread) -> bool:
    """Whether `a` is faster than `b` beyond the noise: their ranges are apart, and by a real margin."""
    return a.low > b.high and a.median > _MARGIN * b.median


def choose(methods: Sequence[Method], stages: Sequence[Stage]) -> Choice:
    """Return the config to recommend, which is plain decoding if nothing beats that.

    The kinds of config are tried from the simplest: automatic N, a fixed N, and then N by batch size. A later
    kind is chosen only if it beats both plain decoding and the choice so far.
    """
    plain = Choice(label(None, 0), None, [_NO_GAIN] * len(stages))
    kinds = {
        "No fixed N beats it beyond the noise, and it follows the load and the text.": [
            _constant(method, "auto", stages) for method in methods
        ],
        "It wins beyond the noise, on these prompts and at this load.": [
            _constant(method, num_drafts, stages) for method in methods for num_drafts in method.depths
        ],
        "It wins beyond the noise on these prompts. Its figures are those of the fixed N that it takes at "
        "each concurrency, and plain decoding's for N = 0.": [
            choice for method in methods if (choice := _scheduled(method, stages))
        ],
    }
    chosen = replace(plain, reason=_why_plain(stages))
    for reason, choices in kinds.items():
        if better := [choice for choice in choices if choice.beats(plain) and choice.beats(chosen)]:
            chosen = replace(max(better, key=lambda choice: choice.score), reason=reason)
    return chosen


def _why_plain(stages: Sequence[Stage]) -> str:
    gains = [stage for stage in stages if any(_leads(point.speedup, _NO_GAIN) for point in stage.points)]
    if not gains:
        return "Nothing beats it beyond the noise, on these prompts and at this load."
    levels = ",".join(str(stage.concurrency) for stage in gains)
    return f"Drafts gain at some levels but lose at others. For the former alone, try --concurrency {levels}."


def _constant(method: Method, num_drafts: NumDrafts, stages: Sequence[Stage]) -> Choice:
    """Return the choice of one method with the same `num_speculative_tokens` at every concurrency."""
    config = method.speculative_config | {"num_speculative_tokens": num_drafts}
    speedups = [stage.of(method.name)[num_drafts].speedup for stage in stages]
    return Choice(label(method.name, num_drafts), config, speedups)


def _scheduled(method: Method, stages: Sequence[Stage]) -> Choice | None:
    """Return the choice of one method with N by batch size, or None if the same N is best throughout.

    Each concurrency gets its fastest fixed N, or 0 if none leads plain decoding. The range of batch sizes for
    each ends at the geometric mean of that concurrency and the next.
    """
    best, speedups = [], []
    for stage in stages:
        measured = {n: stage.of(method.name)[n].speedup for n in method.depths}
        useful = {0: _NO_GAIN} | {n: speedup for n, speedup in measured.items() if _leads(speedup, _NO_GAIN)}
        best.append(max(useful, key=lambda n: useful[n].median))
        speedups.append(useful[best[-1]])
    if len(set(best)) == 1:
        return None
    levels = [stage.concurrency for stage in stages]
    ends = [math.isqrt(low * high) for low, high in itertools.pairwise(levels)] + levels[-1:]
    rows: list[list[int]] = []
    for end, num_drafts in zip(ends, best, strict=True):
        if rows and rows[-1][2] == num_drafts:
            rows[-1][1] = end
        else:
            rows.append([rows[-1][1] + 1 if rows else 1, end, num_drafts])
    keys = {"num_speculative_tokens": max(best), "num_speculative_tokens_per_batch_size": rows}
    return Choice(f"{method.name}, N by batch size", method.speculative_config | keys, speedups)
