"""How much to draft and to verify, for the most expected tokens a second. Pure functions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

_MARGIN = 1.03  # What drafting must promise over plain decoding, since both figures are estimates.
_STAKE = 0.25  # And this share of a first step, for the prompts and unused drafts that its timing leaves out.
_CURIOSITY = 0.85  # One more draft also opens the way to the next, and need not be verified if it looks bad.


class Decision(NamedTuple):
    depths: Int[np.ndarray, " R"]  # The drafts that each request is expected to verify.
    rate: float  # Tokens a second.


def decide(
    survival: Float[np.ndarray, "R N"],
    requests: int,
    verify_seconds: Float[np.ndarray, " B+1"],
    draft_seconds: Float[np.ndarray, " N+1"],
) -> Decision:
    """Try each number of drafting steps, with every count of the likeliest drafts that it yields.

    Args:
        survival: For each request that can draft, the chance that its first k + 1 drafts are accepted.
        requests: All that share the round. Each gains one token anyway.
        verify_seconds: The target's pass, by the number of drafts in it.
        draft_seconds: The drafter's work, by its number of steps.
    """
    best = Decision(np.zeros(len(survival), int), requests / verify_seconds[0])
    first_step = np.diff(draft_seconds[:2]).sum() / verify_seconds[0]
    to_beat, previous = (_MARGIN + _STAKE * first_step) * best.rate, 0.0
    for steps in range(1, survival.shape[1] + 1):
        scores = survival[:, :steps].ravel()
        order = np.argsort(-scores, kind="stable")[: len(verify_seconds) - 1]
        if not len(order):
            break
        rates = (requests + scores[order].cumsum()) / (
            verify_seconds[1 : len(order) + 1] + draft_seconds[steps]
        )
        last = int(rates.argmax())
        if rates[last] > to_beat:
            to_beat = float(rates[last])
            best = Decision(np.bincount(order[: last + 1] // steps, minlength=len(survival)), to_beat)
        elif rates[last] < previous:
            break
        previous = rates[last]
    return best


def row_prices(rate: float, verify_seconds: Float[np.ndarray, " B+1"]) -> Float[np.ndarray, " B"]:
    """The tokens that the time of each further row would otherwise yield. They never fall."""
    return np.maximum.accumulate(rate * np.diff(verify_seconds))


def floors(
    acceptance: Float[np.ndarray, "R N"],
    row_costs: Float[np.ndarray, " N"],
    step_prices: Float[np.ndarray, " N"],
) -> Float[np.ndarray, "R N-1"]:
    """The survival after each draft below which the next would not repay its step and its row."""
    return _CURIOSITY * (row_costs + step_prices)[1:] / np.maximum(acceptance[:, 1:], 1e-3)
