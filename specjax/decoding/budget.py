"""The device's half of automatic N: it estimates each draft's chance, and verifies those that repay their
row.

A draft's grade is a small integer that says what is known about it: a range of the drafter's confidence, a
range of the size of the lookup's match, or that a grammar forces it. Its survival is the chance that it is
accepted together with all the drafts before it.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

# The borders between grades, for a drafter's confidence and for the size of a lookup's match.
_CONFIDENCES = np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97], np.float32)
_SIZES = np.array([2, 3, 4, 6, 9, 14, 22], np.int32)
# The grades of confidence come first, from 0. Those of matches start at MATCHED, and FORCED is a grammar's.
UNGRADED, MATCHED = -1, len(_CONFIDENCES) + 1
FORCED = MATCHED + len(_SIZES) + 1
# The acceptance that is assumed for each grade until some has been measured.
_CONFIDENCE_GUESSES = (0.1, 0.2, 0.3, 0.45, 0.6, 0.7, 0.85, 0.9, 0.97)
_MATCH_GUESSES = (0.15, 0.3, 0.4, 0.55, 0.65, 0.75, 0.85, 0.9)
FIRST_GUESSES = (*_CONFIDENCE_GUESSES, *_MATCH_GUESSES, 1)


class DraftBudget(NamedTuple):
    """The host's estimates for a round. Costs and gains are in tokens, so they compare with a survival."""

    acceptance: Float[Array, "S grades"]  # The chance that a draft of each grade is accepted.
    thresholds: Float[Array, " B"]  # The survival that the batch's i-th best draft must beat. They rise.
    stop_below: Float[Array, "S N"]  # Drafting stops after a draft whose survival is below this.
    row_costs: Float[Array, " N"]  # The cost of a slot's k-th draft row, if the others verify as expected.
    drafter_gain: Float[Array, " S"]  # The expected gain from the drafter, which the lookup has to beat.


def grade_confidence(confidence: Array) -> Array:
    return (confidence[..., None] >= _CONFIDENCES).sum(axis=-1)


def grade_match(size: Array) -> Array:
    return MATCHED + (size[..., None] >= _SIZES).sum(axis=-1)


def survival(acceptance: Float[Array, "R grades"], grades: Int[Array, "R N"]) -> Float[Array, "R N"]:
    each = jnp.where(grades == UNGRADED, 0, jnp.take_along_axis(acceptance, grades.clip(0), axis=1))
    return jnp.where(jnp.tri(grades.shape[1], dtype=bool), each[:, None], 1).prod(axis=2)


def select_drafts(budget: DraftBudget, grades: Int[Array, "S N"], counts: Int[Array, " S"]) -> Array:
    """Return how many of its `counts` drafts each slot may verify.

    Whether a draft is verified depends only on the drafts that rank above it, and a slot's later drafts rank
    below it. So no token decides whether it is itself verified, which keeps rejection sampling unbiased.
    """
    scores = jnp.where(jnp.arange(grades.shape[1]) < counts[:, None], survival(budget.acceptance, grades), 0)
    best, order = jax.lax.top_k(scores.ravel(), min(len(budget.thresholds), scores.size))  # It is stable.
    admitted = best > budget.thresholds[: len(order)]
    return jnp.zeros_like(counts).at[order // grades.shape[1]].add(admitted.astype(counts.dtype))
