"""Putting costs and beliefs through the policy, for one batch."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from specjax.checkpoint.files import cache_folder
from specjax.decoding.plan import PAUSED
from specjax.engine.draft_length import choice
from specjax.engine.draft_length.acceptance import Beliefs, Leaning
from specjax.engine.draft_length.costs import Costs
from specjax.engine.scheduler import Slot
from specjax.engine.startup.loading import LoadedModel
from specjax_kernels.platforms import describe_devices

_HORIZON = 200  # The tokens that a reply is taken to have left, at most.
_HANDICAP = 2  # For a lookup. Where the text repeats, the drafter too does better than on average.
_BULK = 128  # Rows in a pass of a drafter that catches up.


class Course(NamedTuple):
    """A decision. Its arrays have a row for each seat, and `decoding.draft_budget` says what they mean."""

    slots: list[Slot]
    depths: np.ndarray
    rows: int  # That the drafter's drafts are expected to take.
    rate: float  # Tokens a second.
    plain_seconds: float  # Of a round without drafts.
    steering_seconds: float  # What it adds to such a round to look for matches and to price drafts.
    probe_seconds: list[float]  # What it would add to try one draft.
    chances: np.ndarray
    floors: np.ndarray
    row_costs: np.ndarray
    worth: np.ndarray


class Navigator:
    def __init__(self, loaded: LoadedModel, buckets: Sequence[int]) -> None:
        self._layout = layout = loaded.layout
        self._buckets = np.array(buckets)
        target, drafter = (sum(leaf.nbytes for leaf in jax.tree.leaves(model)) for model in loaded.models)
        self.costs = Costs(
            6 if layout.ops.on_host else 200, min(max(drafter / target, 0.02), 1), layout.policy.stepwise
        )
        self.file = _profile_of(loaded)
        self.costs.load(self.file)
        self.beliefs = Beliefs(layout.max_drafter_drafts)
        self._pace = np.zeros(3)  # For a request in a round: the mean drafts accepted, verified and made.

    def steering_seconds(self, requests: int, round_seconds: float) -> float:
        """Too small to tell from the noise of timings, so it is assumed."""
        return min(5e-4 + 1.5e-4 * requests if self._layout.ops.on_host else 1e-4, 0.15 * round_seconds)

    def saw(self, rounds: int, load: int, *sums: int) -> None:
        """`sums` are those of `_pace`, over `rounds` rounds of single requests."""
        self._pace += (np.array(sums) / rounds - self._pace) * min(rounds / (32 * load), 1)

    def chart(self, slots: list[Slot], leanings: list[Leaning], load: int) -> Course:
        layout, max_drafter_drafts = self._layout, self._layout.max_drafter_drafts
        chances, acceptance = self.beliefs.of(leanings)
        allowed = np.array([min(slot.drafts, max_drafter_drafts) for slot in slots])
        survival = acceptance.cumprod(axis=1) * (np.arange(max_drafter_drafts) < allowed[:, None])
        verify = self._verify_seconds(load)
        draft = self.costs.draft_seconds(len(slots), np.arange(max_drafter_drafts + 1))
        if not layout.policy.automatic:  # The drafts are made anyway.
            verify, draft = verify + draft[-1], 0 * draft
        draft_budget, catch_up = self.steering_seconds(load, verify[0]), self._catch_up_seconds(slots)
        depths, rate = choice.decide(survival, load, verify, draft + draft_budget)
        if catch_up.any() and depths.any():
            left = np.array([slot.sample.request.max_length - len(slot.sample.tokens) for slot in slots])
            if (late := catch_up > np.minimum(left, _HORIZON) * (verify[0] / load - 1 / rate)).any():
                depths, rate = choice.decide(survival * ~late[:, None], load, verify, draft + draft_budget)

        rate = max(rate, self._recent_rate(load, verify, draft))
        rows, drafting = int(depths.sum()), max(int(np.count_nonzero(depths)), 1)
        # Padding aside: over many rounds, each row has its share in the step to a wider bucket.
        smooth = self.costs.verify_seconds(load + drafting * np.arange(layout.max_drafts + 1), load)
        row_costs, steps = choice.row_prices(rate, smooth) / drafting, rate * np.diff(draft) / drafting
        gains = (survival - row_costs[:max_drafter_drafts] - steps) * (
            np.arange(max_drafter_drafts) < depths[:, None]
        )
        worth = _HANDICAP * gains.sum(axis=1).clip(0)
        if layout.policy.lags and not rows:
            depths = np.full_like(depths, PAUSED)
        floors = np.zeros((len(slots), 0))
        if (
            layout.policy.automatic and layout.policy.stepwise and layout.ops.branches
        ):  # Else the host fixes the steps.
            floors = choice.floors(acceptance, row_costs[:max_drafter_drafts], steps)
            # Its confidence may take a request further, but in a batch each step holds up all the others.
            depths = np.where(
                depths > 0, np.minimum(depths + max(max_drafter_drafts // drafting**2, 1), allowed), depths
            )
        probe = catch_up + self.costs.draft_seconds(1, np.array(1)) + row_costs[0] / rate + 4 * draft_budget
        seconds = (
            float(verify[0]),
            float(draft_budget),
            probe.tolist(),
        )  # Idle rounds read these, without NumPy.
        return Course(slots, depths, rows, rate, *seconds, chances, floors, row_costs, worth)

    def _verify_seconds(self, load: int) -> np.ndarray:
        layout, buckets = self._layout, self._buckets
        rows = np.arange(load, min(layout.max_logit_rows, load * (layout.max_drafts + 1)) + 1)
        padded = rows if layout.ops.skips_padding else buckets[np.searchsorted(buckets, rows)]
        return self.costs.verify_seconds(padded, load)

    def _catch_up_seconds(self, slots: list[Slot]) -> np.ndarray:
        owes = self._layout.policy.lags and self._layout.policy.catches_up
        lags = [len(slot.sample.tokens) - slot.num_cached[1] - 2 if owes else 0 for slot in slots]
        return np.maximum(lags, 0) * self.costs.draft_seconds(_BULK, np.array(1)) / _BULK

    def _recent_rate(self, load: int, verify: np.ndarray, draft: np.ndarray) -> float:
        """Time is worth what it yields, and lookups and confidence yield more than a plan foresees."""
        accepted, verified, made = self._pace
        calls = (load * verified, verify), (made, draft)
        return float(load * (1 + accepted) / sum(np.interp(x, np.arange(len(y)), y) for x, y in calls))


def _profile_of(loaded: LoadedModel) -> Path:
    """Costs follow from the device, the kernels and the shapes of weights and caches."""
    layout, shapes = loaded.layout, [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(loaded.models)]
    facts = (
        describe_devices()[0],
        layout.ops.description,
        layout.placement.split,
        layout.caches[0].dtype,
        shapes,
    )
    return cache_folder() / "costs" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.json"
