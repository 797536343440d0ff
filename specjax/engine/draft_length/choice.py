"""The choice of N: how much to draft and to verify, for the most expected tokens a second.

These are pure functions of measured costs and acceptance. A draft's survival is the chance that it is
accepted together with all the drafts before it. Time is converted to tokens at the expected rate, so that
the cost of a row or of a drafting step can be compared with a survival.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from specjax.decoding.state import Layout
from specjax.engine.draft_length.costs import Costs

_MARGIN = 1.03  # Drafting must promise this speedup over plain decoding, since both figures are estimates.
# It must also promise to repay this share of the drafter's time again. That time is spent whatever becomes of
# the drafts, and the requests that look best are partly those whose estimates are too high.
_CAUTION = 0.3
_HORIZON = 200  # A reply is assumed to end within this many tokens.


class Batch(NamedTuple):
    """What the choice knows of the decoding requests. Each array has a row for each of them."""

    load: int  # The requests that share a round, including those that are about to.
    acceptance: Float[np.ndarray, "R N"]  # The chance of the drafter's k-th draft, if those before it stand.
    max_drafts: Int[np.ndarray, " R"]
    tokens_left: Int[np.ndarray, " R"]
    catch_up_seconds: Float[np.ndarray, " R"]  # The time that a draft model needs before it can draft.


class Choice(NamedTuple):
    """The best use of the drafter for a batch. `DraftBudget` explains the last three fields."""

    max_drafts: Int[np.ndarray, " R"]
    rows: int  # The drafts that are expected to be verified. 0 means that the drafter does not pay.
    rate: float  # The expected tokens a second.
    next_row: Float[np.ndarray, " T"]  # By the rows in a pass: the cost of one more, in tokens.
    row_costs: Float[np.ndarray, " N"]
    drafter_gain: Float[np.ndarray, " R"]
    stop_below: Float[np.ndarray, "R N-1"]


def choose(layout: Layout, buckets: Sequence[int], costs: Costs, batch: Batch) -> Choice:
    """Choose each request's number of drafts, and price further rows and steps at the resulting rate."""
    load, most, positions = batch.load, layout.max_drafter_drafts, np.arange(layout.max_drafter_drafts)
    survival = batch.acceptance.cumprod(axis=1) * (positions < batch.max_drafts[:, None])
    rows = np.arange(load, min(layout.max_logit_rows, load * (layout.max_drafts + 1)) + 1)
    padded = rows if layout.ops.skips_padding else np.take(buckets, np.searchsorted(buckets, rows))
    verify = costs.verify_seconds(padded, load)
    draft = costs.draft_seconds(len(survival), np.arange(most + 1))
    if not layout.policy.automatic:  # With a given N, the drafts are made whatever is verified.
        verify, draft = verify + draft[-1], 0 * draft
    draft += overhead_seconds(layout, load, verify[0])

    drafts, rate = best_drafts(survival, load, verify, draft)
    # A draft model catches up with a request only if the rest of the reply can repay that.
    saving = np.minimum(batch.tokens_left, _HORIZON) * (verify[0] / load - 1 / rate)
    if drafts.any() and (late := batch.catch_up_seconds > saving).any():
        drafts, rate = best_drafts(survival * ~late[:, None], load, verify, draft)

    # These costs ignore padding, since over many rounds each row has its share in a wider bucket.
    num_rows, drafting = int(drafts.sum()), max(int(np.count_nonzero(drafts)), 1)
    seconds = costs.verify_seconds(np.arange(layout.max_tokens + load * layout.max_drafts + 1), load)
    by_position = np.diff(seconds[load + drafting * np.arange(layout.max_drafts + 1)])
    row_costs = rate * np.maximum.accumulate(by_position) / drafting
    draft_costs = row_costs[:most] + rate * np.diff(draft) / drafting
    gain = ((survival - draft_costs) * (positions < drafts[:, None])).sum(axis=1).clip(0)
    stop_below = np.zeros_like(survival[:, 1:])
    if layout.policy.automatic and layout.policy.stepwise and layout.ops.branches:
        # The device can stop by itself, so a sure drafter may go further. In a batch it may go only a little
        # further, because each step holds up all the other requests. One request is enough to bring about a
        # step that was not planned, so that request alone has to repay it.
        alone = row_costs[:most] + rate * np.diff(draft)
        stop_below = np.where(positions < drafts.max(), draft_costs, alone)[1:] / batch.acceptance[:, 1:]
        drafts = np.minimum(drafts + max(most // drafting**2, 1), batch.max_drafts) * (drafts > 0)
    return Choice(drafts, num_rows, rate, rate * np.diff(seconds), row_costs, gain, stop_below)


def pays_alone(layout: Layout, costs: Costs, acceptance: Float[np.ndarray, " N"]) -> bool:
    """Return whether the drafter would speed up a request that had the engine to itself."""
    counts = np.arange(len(acceptance) + 1)
    verify = costs.verify_seconds(counts + 1, 1)
    draft = costs.draft_seconds(1, counts) + overhead_seconds(layout, 1, verify[0])
    return bool(best_drafts(acceptance.cumprod()[None], 1, verify, draft)[0].any())


def best_drafts(
    survival: Float[np.ndarray, "R N"],
    requests: int,
    verify_seconds: Float[np.ndarray, " B+1"],
    draft_seconds: Float[np.ndarray, " N+1"],
) -> tuple[Int[np.ndarray, " R"], float]:
    """Return the drafts that each request should verify, and the tokens a second that this yields.

    It tries each number of drafting steps, and for each of those, every count of the likeliest drafts.

    Args:
        survival: The survival of each draft, for each request that can draft.
        requests: All the requests that share the round. Each gains one token even without drafts.
        verify_seconds: The time of the target's pass, by the number of drafts in it.
        draft_seconds: The time of the drafter, by its number of steps.
    """
    drafts, rate = np.zeros(len(survival), int), requests / verify_seconds[0]
    to_beat, previous = _MARGIN * rate, 0.0
    for steps in range(1, survival.shape[1] + 1 if len(verify_seconds) > 1 else 0):
        scores = survival[:, :steps].ravel()
        order = np.argsort(-scores, kind="stable")[: len(verify_seconds) - 1]
        seconds = verify_seconds[1 : len(order) + 1] + draft_seconds[steps]
        rates = (requests + scores[order].cumsum()) / seconds
        best = float(rates[last := rates.argmax()])
        if best > rate and best / (1 + _CAUTION * draft_seconds[steps] / seconds[last]) > to_beat:
            drafts, rate = np.bincount(order[: last + 1] // steps, minlength=len(survival)), best
        elif best < previous:
            break
        previous = best
    return drafts, float(rate)


def overhead_seconds(layout: Layout, requests: int, round_seconds: float) -> float:
    """Return what the lookup and the selection of drafts add to a round.

    The figure is assumed, because it is too small to tell from the noise of timings.
    """
    return min(5e-4 + 1.5e-4 * requests if layout.ops.on_host else 1e-4, 0.15 * round_seconds)
