"""What a round costs on this machine, learned from the rounds that it runs.

The logarithm of a call's time is a level, plus a slope for each doubling of its rows, plus a few terms for
the kind of call. A Kalman filter tracks them. The level moves freely, and so takes up a machine's drift
and the growth of contexts, while the shape, which is all that decisions need, moves slowly.
"""

from __future__ import annotations

import json
import math
from contextlib import suppress
from pathlib import Path

import numpy as np

from specjax.checkpoint.files import writing
from specjax.errors import InputError

FORMAT_VERSION = 1

_DOUBLINGS = 14
_KNOTS = 2.0 ** np.arange(_DOUBLINGS + 1)
_LEVEL, _REQUESTS, _PROMPT, _DRAFTER, _DRAFTER_ROWS, _DRAFTER_STEPS = range(6)
_SLOPES = slice(6, 6 + _DOUBLINGS)
_NOISE, _DRIFT, _FORGETTING = 0.1**2, 0.04**2, 3e-4


class Costs:
    """Before any timing, it assumes a roofline.

    Args:
        knee: The rows whose arithmetic takes as long as reading the weights.
        drafter_share: A drafting step, against a plain one.
        stepwise: Whether the drafter runs once for each draft, or once for a block.
    """

    def __init__(self, knee: float, drafter_share: float, stepwise: bool) -> None:
        slopes = np.diff(np.log1p(_KNOTS / knee))
        self._mean = np.array([-4, 0.01, 0, math.log(drafter_share), 0, 1 if stepwise else 0.3, *slopes])
        self._prior = np.diag(np.square([3, 0.03, 0.15, 0.7, 0.08, 0.15, *np.zeros(_DOUBLINGS)]))
        apart = np.abs(np.subtract.outer(*2 * [np.arange(_DOUBLINGS)]))
        self._prior[_SLOPES, _SLOPES] = 0.15**2 * 0.7**apart
        self._spread = self._prior.copy()
        self.observations = 0

    def verify_seconds(self, rows: np.ndarray, requests: int) -> np.ndarray:
        return self._curve(rows) * math.exp(self._mean[_REQUESTS] * math.log2(requests))

    def draft_seconds(self, rows: int, steps: np.ndarray) -> np.ndarray:
        share = math.exp(self._mean[_DRAFTER] + self._mean[_DRAFTER_ROWS] * math.log2(rows))
        return share * self._curve(np.array(rows)) * steps ** min(max(self._mean[_DRAFTER_STEPS], 0.05), 1.1)

    def saw_verify(self, seconds: float, rows: int, requests: int, prompt_rows: int) -> None:
        self._update(seconds, rows, {_REQUESTS: math.log2(requests), _PROMPT: min(prompt_rows / rows, 1)})

    def saw_draft(self, seconds: float, rows: float, steps: int) -> None:
        """`rows` is the mean over its steps."""
        self._update(
            seconds, rows, {_DRAFTER: 1, _DRAFTER_ROWS: math.log2(rows), _DRAFTER_STEPS: math.log(steps)}
        )

    def save(self, path: Path) -> None:
        """It is only a head start, so a folder that cannot be written is no error."""
        content = {
            "observations": self.observations,
            "mean": self._mean.tolist(),
            "spread": self._spread.tolist(),
        }
        with suppress(InputError), writing(path) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}))

    def load(self, path: Path) -> None:
        """A file that is missing, damaged or of another version changes nothing."""
        with suppress(OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
            content = json.loads(path.read_text())
            mean, spread = (np.array(content[name], float) for name in ("mean", "spread"))
            fits = (mean.shape, spread.shape) == (self._mean.shape, self._spread.shape)
            is_sane = (np.abs(mean) < 20).all() and (np.abs(spread) < 1e4).all()
            if content["format_version"] == FORMAT_VERSION and fits and is_sane:
                if not np.linalg.eigvalsh(spread).min() > 0:
                    return
                self.observations = max(int(content["observations"]), 0)
                self._mean, self._spread = mean, 0.9 * spread + 0.1 * self._prior

    def _curve(self, rows: np.ndarray) -> np.ndarray:
        """More rows never take less time, and never much more than in proportion."""
        logs = self._mean[_LEVEL] + np.concatenate([[0], self._mean[_SLOPES].clip(0, 0.75).cumsum()])
        return np.interp(rows, _KNOTS, np.exp(logs))

    def _update(self, seconds: float, rows: float, terms: dict[int, float]) -> None:
        x = np.zeros(len(self._mean))
        x[_LEVEL], x[_SLOPES] = 1, (math.log2(rows) - np.arange(_DOUBLINGS)).clip(0, 1)
        x[list(terms)] = list(terms.values())
        spread = self._spread + _FORGETTING * (self._prior - self._spread)
        spread[_LEVEL, _LEVEL] = self._spread[_LEVEL, _LEVEL] + _DRIFT
        error = math.log(max(seconds, 1e-6)) - x @ self._mean
        if error**2 > 9 * (x @ spread @ x + _NOISE):  # Something else had the machine. That is the level's.
            spread[_LEVEL, _LEVEL] += error**2
        pull = spread @ x
        gain = pull / (x @ pull + _NOISE)
        self._mean, self._spread = self._mean + gain * error, spread - np.outer(gain, pull)
        self.observations += 1
