"""Drafting by lookup, which copies what followed an earlier occurrence of the text's ending.

A lookup needs no weights, so it runs inside `verify` and adds no call to the round.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from specjax.decoding.acceptance import leading
from specjax.decoding.budget import UNGRADED, DraftBudget, grade_match, survival
from specjax.decoding.state import Layout, State
from specjax.drafters import lookup
from specjax.layers.ragged import Ragged, for_live_rows


def look_up_drafts(
    layout: Layout,
    width: int,
    state: State,
    max_lookup: Int[Array, " S"],
    excerpts: Array | None,
    budget: DraftBudget | None,
) -> State:
    """Draft up to `max_lookup` tokens for each slot whose match promises more than its drafter does."""
    rule, requests, step = layout.policy.lookup, state.requests, jnp.arange(layout.max_drafts)
    assert rule is not None
    rows = Ragged.pack(max_lookup > 0, min(width, layout.num_slots))
    found, size = for_live_rows(
        layout.ops,
        rows,
        lambda slots, length: lookup.search(
            layout.ops, rule, layout.max_drafts, requests.tokens, slots, length, excerpts
        ),
        rows.slots,
        requests.length[rows.slots] * rows.mask,
    )
    counts = jnp.minimum(leading(found >= 0), max_lookup[rows.slots])
    # Each draft that stands makes the match one longer.
    grades = jnp.where(step < counts[:, None], grade_match(size[:, None] + step), UNGRADED)
    chosen = rows.mask & (counts > 0)
    if budget is not None and layout.max_drafter_drafts:
        gain = jnp.maximum(survival(budget.acceptance[rows.slots], grades) - budget.row_costs, 0).sum(axis=1)
        chosen &= (gain > budget.drafter_gain[rows.slots]) | (state.wanted[rows.slots] == 0)
    owners, draft = jnp.where(chosen, rows.slots, layout.num_slots), state.draft
    return state._replace(
        draft=draft._replace(
            tokens=draft.tokens.at[owners].set(found.clip(0), mode="drop"),
            counts=draft.counts.at[owners].set(counts, mode="drop"),
            grades=draft.grades.at[owners].set(grades, mode="drop"),
        ),
        wanted=state.wanted.at[owners].set(0, mode="drop"),
    )
