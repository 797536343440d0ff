"""What a round costs on this machine, learned from the rounds that it runs.

The logarithm of a call's time is a level, plus a slope for each doubling of its rows, plus a few terms for
the kind of call. A Kalman filter tracks them. The level moves freely, and so takes up a machine's drift
and the growth of contexts, while the shape, which is all that decisions need, moves slowly.
"""

from __future__ import annotations

import hashlib
import json
import math
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from specjax.checkpoint.files import cache_folder, writing
from specjax.engine.startup.loading import LoadedModel
from specjax.errors import InputError
from specjax_kernels.platforms import describe_devices

FORMAT_VERSION = 1

_DOUBLINGS = 14
_KNOTS = 2.0 ** np.arange(_DOUBLINGS + 1)
_LEVEL, _REQUESTS, _PROMPT, _DRAFTER, _DRAFTER_ROWS, _DRAFTER_STEPS = range(6)
_SLOPES = slice(6, 6 + _DOUBLINGS)
_NOISE, _DRIFT, _FORGETTING = 0.1**2, 0.04**2, 3e-4
_CATCH_UP_ROWS = 128  # The size of a typical pass in which a draft model catches up.


class Costs:
    """A model of the time that the target and the drafter take. Before any timing, it assumes a roofline.

    Args:
        knee: The number of rows whose arithmetic takes as long as reading the weights.
        drafter_share: The time of a drafting step, as a share of the time of a plain round.
        stepwise: Whether the drafter runs once for each draft, or once for a block.
    """

    def __init__(self, knee: float, drafter_share: float, stepwise: bool) -> None:
        slopes = np.diff(np.log1p(_KNOTS / knee))
        self._mean = np.array([-4, 0.01, 0, math.log(drafter_share), 0, 1 if stepwise else 0.3, *slopes])
        self._prior = np.diag(np.square([3, 0.03, 0.15, 0.7, 0.08, 0.15, *np.zeros(_DOUBLINGS)]))
        apart = np.abs(np.subtract.outer(*2 * [np.arange(_DOUBLINGS)]))
        self._prior[_SLOPES, _SLOPES] = 0.15**2 * 0.7**apart
        self._spread = self._prior.copy()
        self._last_rows = 1.0
        self.observations = 0

    def verify_seconds(self, rows: np.ndarray, requests: int) -> np.ndarray:
        """Return the time of the target's pass, for each number of `rows`."""
        return self._curve(rows) * math.exp(self._mean[_REQUESTS] * math.log2(requests))

    def draft_seconds(self, rows: int, steps: np.ndarray) -> np.ndarray:
        """Return the time that drafting for `rows` requests takes, for each number of `steps`."""
        share = math.exp(self._mean[_DRAFTER] + self._mean[_DRAFTER_ROWS] * math.log2(rows))
        return share * self._curve(np.array(rows)) * steps ** min(max(self._mean[_DRAFTER_STEPS], 0.05), 1.1)

    def catch_up_seconds(self, tokens: np.ndarray) -> np.ndarray:
        """Return the time in which a draft model takes in `tokens` that it lacks."""
        return tokens * self.draft_seconds(_CATCH_UP_ROWS, np.array(1)) / _CATCH_UP_ROWS

    def saw_verify(self, seconds: float, rows: int, requests: int, prompt_rows: int) -> None:
        self._update(seconds, rows, {_REQUESTS: math.log2(requests), _PROMPT: min(prompt_rows / rows, 1)})

    def saw_draft(self, seconds: float, rows: float, steps: int) -> None:
        """Take in a timing of the drafter. `rows` is the mean over its steps."""
        self._update(
            seconds, rows, {_DRAFTER: 1, _DRAFTER_ROWS: math.log2(rows), _DRAFTER_STEPS: math.log(steps)}
        )

    def save(self, path: Path) -> None:
        """Write the costs to `path`. They are only a head start, so a failure to write is ignored."""
        content = {
            "observations": self.observations,
            "mean": self._mean.tolist(),
            "spread": self._spread.tolist(),
        }
        with suppress(InputError), writing(path, durable=False) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **content}))

    def load(self, path: Path) -> None:
        """Read saved costs. A file that is missing, damaged or of another version changes nothing."""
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
        """Return the time of a pass. It never falls with the rows, and grows about in proportion at most."""
        logs = self._mean[_LEVEL] + np.concatenate([[0], self._mean[_SLOPES].clip(0, 0.75).cumsum()])
        return np.interp(rows, _KNOTS, np.exp(logs))

    def _update(self, seconds: float, rows: float, terms: dict[int, float]) -> None:
        """Run a step of the Kalman filter on one timing. `terms` describe the kind of call."""
        x = np.zeros(len(self._mean))
        x[_LEVEL], x[_SLOPES] = 1, (math.log2(rows) - np.arange(_DOUBLINGS)).clip(0, 1)
        x[list(terms)] = list(terms.values())
        spread = self._spread + _FORGETTING * (self._prior - self._spread)
        spread[_LEVEL, _LEVEL] = self._spread[_LEVEL, _LEVEL] + _DRIFT
        error = math.log(max(seconds, 1e-6)) - x @ self._mean
        # An outlier means that another process was running, so it moves the level and not the shape.
        if error**2 > 9 * (x @ spread @ x + _NOISE):
            spread[_LEVEL, _LEVEL] += error**2
            if _DRAFTER in terms:  # A share that is far off, as a saved one may be, must be able to recover.
                spread[_DRAFTER, _DRAFTER] += error**2 / 4
            # After a call of a very different size, it may instead mean that the slopes are wrong.
            apart = abs(math.log2(rows / self._last_rows)) / _DOUBLINGS
            spread[_SLOPES, _SLOPES] += apart / 4 * self._prior[_SLOPES, _SLOPES]
        pull = spread @ x
        gain = pull / (x @ pull + _NOISE)
        self._mean, self._spread = self._mean + gain * error, spread - np.outer(gain, pull)
        self.observations, self._last_rows = self.observations + 1, rows


def initial_costs(loaded: LoadedModel) -> Costs:
    """Return the costs that are assumed for a model before any round has been timed."""
    target, drafter = (sum(leaf.nbytes for leaf in jax.tree.leaves(model)) for model in loaded.models)
    knee = 6 if loaded.layout.ops.on_host else 200
    return Costs(knee, min(max(drafter / target, 0.02), 1), loaded.layout.policy.stepwise)


def profile_path(loaded: LoadedModel) -> Path:
    """Return the file of a model's costs. They depend on the device, the kernels and the arrays' shapes."""
    layout, shapes = loaded.layout, [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(loaded.models)]
    setup = describe_devices()[0], layout.ops.description, layout.placement.split, layout.caches[0].dtype
    return (
        cache_folder() / "costs" / f"{hashlib.sha256(repr((*setup, shapes)).encode()).hexdigest()[:24]}.json"
    )
