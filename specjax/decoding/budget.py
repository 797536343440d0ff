"""The device's half of automatic N: each draft's chance, and whether that is worth what it costs.

A draft's survival is its chance to be accepted with all those before it. The host sets the prices.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

# A draft's grade says what is known of it: a drafter's confidence, a match's size, or a grammar's say.
_CONFIDENCES = np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97], np.float32)
_SIZES = np.array([2, 3, 4, 6, 9, 14, 22], np.int32)
UNGRADED, MATCHED = -1, len(_CONFIDENCES) + 1
FORCED = MATCHED + len(_SIZES) + 1
# Each grade's chance, until acceptance has been seen.
FIRST_GUESSES = (
    0.1,
    0.2,
    0.3,
    0.45,
    0.6,
    0.7,
    0.85,
    0.9,
    0.97,
    0.15,
    0.3,
    0.4,
    0.55,
    0.65,
    0.75,
    0.85,
    0.9,
    1,
)


class DraftBudget(NamedTuple):
    acceptance: Float[Array, "S grades"]
    thresholds: Float[
        Array, " B"
    ]  # The survival that the batch's i-th best draft must beat. They never fall.
    stop_below: Float[Array, "S N"]  # Drafting stops after a draft whose survival is below this.
    row_costs: Float[Array, " N"]  # The price of a slot's k-th row, if the others verify as expected.
    drafter_gain: Float[Array, " S"]  # The drafter's expected gain, in tokens, which a lookup has to beat.


def grade_confidence(confidence: Array) -> Array:
    return (confidence[..., None] >= _CONFIDENCES).sum(axis=-1)


def grade_match(size: Array) -> Array:
    return MATCHED + (size[..., None] >= _SIZES).sum(axis=-1)


def survival(acceptance: Float[Array, "R grades"], grades: Int[Array, "R N"]) -> Float[Array, "R N"]:
    each = jnp.where(grades == UNGRADED, 0, jnp.take_along_axis(acceptance, grades.clip(0), axis=1))
    return jnp.where(jnp.tri(grades.shape[1], dtype=bool), each[:, None], 1).prod(axis=2)


def select_drafts(
    budget: DraftBudget, grades: Int[Array, "S N"], counts: Int[Array, " S"]
) -> Int[Array, " S"]:
    """How many of its `counts` drafts each slot may verify.

    Only drafts that rank above one bear on whether it is admitted, and a slot's later drafts rank below
    it. So no token decides its own admission, which keeps rejection sampling unbiased.
    """
    scores = jnp.where(jnp.arange(grades.shape[1]) < counts[:, None], survival(budget.acceptance, grades), 0)
    best, order = jax.lax.top_k(
        scores.ravel(), min(len(budget.thresholds), scores.size)
    )  # Ties keep their order.
    admitted = best > budget.thresholds[: len(order)]
    return jnp.zeros_like(counts).at[order // grades.shape[1]].add(admitted.astype(counts.dtype))
