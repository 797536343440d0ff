"""Estimates of how often drafts are accepted.

There are two kinds. Acceptance by position predicts a draft that has not been made yet. Acceptance by grade
(see `decoding.budget`) judges a draft that exists, from the drafter's confidence or the size of a match.
The engine keeps a running mean of both for each range of temperature, and each request adds an offset.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import numpy as np

from specjax.decoding.budget import FIRST_GUESSES, FORCED, MATCHED

_TEMPERATURES = (0.3, 0.85, 1.2)  # The borders between the ranges.
_GRADES = len(FIRST_GUESSES)
_FIRST_ACCEPTANCE = 0.7  # This is hopeful, so that a new engine tries its drafter.
_GUESS_WEIGHT = 5  # A first guess counts as this many drafts.
_BY_CONFIDENCE, _BY_MATCH, _BY_POSITION = range(3)


class RequestAcceptance:
    """How far one request's acceptance lies from the engine's means: by confidence, match and position."""

    def __init__(self, temperature: float) -> None:
        self.temperature_range = bisect.bisect(_TEMPERATURES, temperature)
        self.offsets, self.counts = [0.0] * 3, [0] * 3

    @property
    def is_low(self) -> bool:
        """Whether its own recent misses, and not the engine's means, may be what keeps it from drafting."""
        return self.offsets[_BY_POSITION] < -0.04

    def fade(self) -> None:
        """Shrink the offset of a request that does not draft, since it cannot learn that things improved."""
        self.offsets[_BY_POSITION] *= 0.7


class Acceptance:
    """An engine's running means. Its table has a column for each grade, and then one for each position."""

    def __init__(self, positions: int) -> None:
        first = [*FIRST_GUESSES, *[_FIRST_ACCEPTANCE] * positions]
        self._means = np.tile(first, (len(_TEMPERATURES) + 1, 1))
        self._counts = np.zeros_like(self._means)
        widths = MATCHED, _GRADES - MATCHED, positions
        self._offset_of = np.repeat([_BY_CONFIDENCE, _BY_MATCH, _BY_POSITION], widths)

    def of(self, requests: Sequence[RequestAcceptance]) -> tuple[np.ndarray, np.ndarray]:
        """Return the acceptance by grade and the acceptance by position, with a row for each request."""
        offsets = np.array([request.offsets for request in requests])[:, self._offset_of]
        ranges = [request.temperature_range for request in requests]
        means, later = self._means[ranges], np.s_[:, _GRADES + 1 :]
        # A later position is seldom reached if the first one fails, so its guess follows that one's mean.
        guessed = _GUESS_WEIGHT / (_GUESS_WEIGHT + self._counts[ranges][later])
        means[later] += guessed * (means[:, _GRADES : _GRADES + 1] - _FIRST_ACCEPTANCE)
        # An offset counts for less where the mean is close to 0 or 1.
        chances = (means + offsets * np.minimum(4 * means * (1 - means) + 0.2, 1)).clip(0.001, 0.995)
        chances[:, FORCED] = 1
        return chances[:, :_GRADES], chances[:, _GRADES:]

    def doubt(self, request: RequestAcceptance) -> None:
        """Let the next first drafts at this temperature count as much as those of a new engine."""
        self._counts[request.temperature_range, _GRADES] = 0

    def update(self, request: RequestAcceptance, grade: int, position: int, hit: bool) -> None:
        """Count a draft whose predecessors were all accepted."""
        if grade == FORCED:
            return
        for column in (grade,) if grade >= MATCHED else (grade, _GRADES + position):
            at, own = (request.temperature_range, column), self._offset_of[column]
            error = hit - self._means[at]
            self._counts[at] = min(self._counts[at] + 1, 95)
            self._means[at] += error / (self._counts[at] + _GUESS_WEIGHT)
            request.counts[own] += 1
            request.offsets[own] += (error - request.offsets[own]) * max(1 / (request.counts[own] + 15), 0.04)
