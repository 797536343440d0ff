"""What the host sends to the device for a round, and what comes back."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from specjax.decoding.budget import FIRST_GUESSES, DraftBudget
from specjax.decoding.state import Layout
from specjax_kernels import TopLogprobs

PAUSED = -1  # In `Plan.max_drafts`, this means no drafts, and that the drafter may skip the pass too.
NOT_FINITE = -1  # In `Report.tokens`, this stands for a token whose logits held a NaN or an infinity.

_zeros: Any = np.zeros  # A plan is NumPy until it is sent.


class Plan(NamedTuple):
    """The host's orders for a round. They are upper bounds, since it has not seen the previous round yet."""

    max_rows: Int[Array, " S"]  # The rows that each slot may have in this pass.
    max_drafts: Int[Array, " S"]  # The drafts that the drafter may make for the next pass.
    new_pages: Int[Array, "pools pages_per_round 3"]  # Slot, table index and page; page 0 changes nothing.
    max_lookup: Int[Array, " S"] | None = None  # The drafts that the lookup may find instead.
    excerpts: Int[Array, "S E"] | None = None  # Pieces of earlier replies to search, padded with -1.
    budget: DraftBudget | None = None  # Without it, every draft is verified.
    backlog: Int[Array, " S"] | None = None  # The positions that a draft model has to catch up on.

    @classmethod
    def blank(cls, layout: Layout, plain: bool = False) -> Plan:
        """Return a plan that runs nothing.

        A `plain` plan is for a round that automatic N runs without drafts.
        """
        slots, pages = layout.num_slots, (len(layout.pools), layout.pages_per_round, 3)
        plan = cls(_zeros(slots, np.int32), _zeros(slots, np.int32), _zeros(pages, np.int32))
        if plain:
            return plan
        return plan._replace(
            max_lookup=_zeros(slots, np.int32) if layout.policy.lookup else None,
            excerpts=_zeros((slots, layout.excerpt_size), np.int32) - 1 if layout.excerpt_size else None,
            budget=blank_budget(layout) if layout.policy.adaptive else None,
            backlog=_zeros(slots, np.int32) if layout.policy.catches_up and not layout.ops.branches else None,
        )


def blank_budget(layout: Layout) -> DraftBudget:
    """Return a budget under which no draft is verified."""
    slots, drafts = layout.num_slots, layout.max_drafts
    shapes = (slots, len(FIRST_GUESSES)), layout.max_logit_rows, (slots, drafts), drafts, slots
    return DraftBudget(*(_zeros(shape, np.float32) for shape in shapes))


class Captured(NamedTuple):
    """The target's states in a pass. Slot `s` committed `kept[s]` rows, from row `starts[s]` on."""

    features: Float[Array, "T taps*D"]  # They are float16, as training stores them.
    starts: Int[Array, " S"]
    kept: Int[Array, " S"]


class Report(NamedTuple):
    """What the host learns of a round."""

    tokens: Int[Array, "S N+1"]
    emitted: Int[Array, " S"]  # How many of those tokens each slot gained.
    verified: Int[Array, " S"]  # The drafts that the target scored.
    accepted: Int[Array, " S"]  # The drafts that were accepted, counting any after a stop id.
    cached: Int[Array, "S caches"]  # The committed length of each cache.
    first_score: Int[Array, " S"]  # A slot's first row in `scores`.
    scores: TopLogprobs
    confidence: Float[Array, "S N"]  # The drafter's confidence in the drafts that were verified.
    drafts: Int[Array, "S N"]  # These two fields include the drafts that were not verified.
    grades: Int[Array, "S N"]
    captured: Captured | None = None  # It is there only if the layout has `captured_taps`.
