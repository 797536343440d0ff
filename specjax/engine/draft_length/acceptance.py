"""How often drafts are accepted: by grade, which calibrates confidence, and by position, which predicts.

The engine keeps a running mean of each, for each range of temperature. A request adds its own deviation.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from specjax.decoding.budget import FIRST_GUESSES, FORCED, MATCHED

_TEMPERATURES = (0.3, 0.85, 1.2)
_GRADES = len(FIRST_GUESSES)
_FIRST_ACCEPTANCE = 0.7  # Hopeful, so that a drafter gets tried.
_CONFIDENT, _MATCHED, _PLACED = range(3)


@dataclass
class Leaning:
    """A request's deviation from the engine's means: for confidences, for matches and for positions."""

    kind: int
    shifts: list[float] = field(default_factory=lambda: [0.0] * 3)
    counts: list[int] = field(default_factory=lambda: [0] * 3)

    @classmethod
    def at(cls, temperature: float) -> Leaning:
        return cls(bisect.bisect(_TEMPERATURES, temperature))

    @property
    def discouraged(self) -> bool:
        """Whether a bad stretch of its own, and not the engine's means, may keep it from drafting."""
        return self.shifts[_PLACED] < -0.04

    def fade(self) -> None:
        """A request that has stopped drafting learns nothing, so it has to forget its bad stretch."""
        self.shifts[_PLACED] *= 0.7


class Beliefs:
    def __init__(self, max_drafter_drafts: int) -> None:
        first = [*FIRST_GUESSES, *[_FIRST_ACCEPTANCE] * max_drafter_drafts]
        self._means = np.tile(first, (len(_TEMPERATURES) + 1, 1))
        self._counts = np.zeros_like(self._means)
        self._shift_of = np.repeat(
            [_CONFIDENT, _MATCHED, _PLACED], [MATCHED, _GRADES - MATCHED, max_drafter_drafts]
        )

    def of(self, leanings: Sequence[Leaning]) -> tuple[np.ndarray, np.ndarray]:
        """For each request: the chance of each grade, and of the drafter's draft at each position."""
        shifts = np.array([leaning.shifts for leaning in leanings])[:, self._shift_of]
        means = self._means[[leaning.kind for leaning in leanings]]
        chances = (means + shifts * np.minimum(4 * means * (1 - means) + 0.2, 1)).clip(0.001, 0.995)
        chances[:, FORCED] = 1
        return chances[:, :_GRADES], chances[:, _GRADES:]

    def saw(self, leaning: Leaning, grade: int, position: int, hit: bool, rare: bool = False) -> None:
        """A draft whose forerunners all stood. A `rare` one ends a long pause, which outdates the mean."""
        if grade == FORCED:
            return
        for column in (grade,) if grade >= MATCHED else (grade, _GRADES + position):
            at, own = (leaning.kind, column), self._shift_of[column]
            error = hit - self._means[at]
            self._counts[at] = min(self._counts[at] + 1, 3 if rare and grade < MATCHED else 95)
            self._means[at] += error / (self._counts[at] + 5)
            leaning.counts[own] += 1
            leaning.shifts[own] += (error - leaning.shifts[own]) * max(1 / (leaning.counts[own] + 15), 0.04)
