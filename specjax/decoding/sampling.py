"""A request's sampling pipeline. The target and the drafter both go through it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from specjax.decoding.state import GENERATED, STOPS, Layout, Requests
from specjax.drafters import Draft
from specjax.layers.ragged import Ragged
from specjax_kernels import Filters, Split, derive_keys

Result = TypeVar("Result")

# Rejection sampling needs three independent streams of noise. Coupling uses the first for both models.
TARGET_NOISE, DRAFT_NOISE, ACCEPT_NOISE = 0, 1, 2


class Spots(NamedTuple):
    """Where rows of logits stand: each predicts the token after its request's text and `depth` drafts."""

    requests: Requests
    rows: Ragged
    depth: Int[Array, " R"]

    @property
    def positions(self) -> Int[Array, " R"]:
        return self.requests.length[self.rows.slots] + self.depth

    @property
    def filters(self) -> Filters:
        return Filters(*(values[self.rows.slots] for values in self.requests.filters))

    def keys(self, stream: int) -> Array:
        """The target's noise depends on the request and the position alone, so no drafter can change it.

        The other streams take in the depth too. Block verification looks at drafts that it then
        drops, and a later round must not meet their noise again at the same position.
        """
        keys = derive_keys(self.requests.keys[self.rows.slots], self.positions)
        return keys if stream == TARGET_NOISE else derive_keys(keys, 4 * self.depth + stream)


def _adjust(split: Split, logits: Array, spots: Spots, drafts: Array) -> Array:
    requests, slots = spots.requests, spots.rows.slots
    earlier = jnp.arange(drafts.shape[1]) < spots.depth[:, None]
    drafted = jnp.arange(len(slots))[:, None], split.local(drafts[slots], logits.shape[1])
    marks = split.share(requests.marks)[slots].at[drafted].add(GENERATED * earlier, mode="drop")
    repetition, frequency, presence = (values[slots, None] for values in requests.penalties)
    logits += split.share(requests.bias)[slots]
    penalised = jnp.where(logits > 0, logits / repetition, logits * repetition).clip(-1e30, 1e30)
    logits = jnp.where(marks > STOPS, penalised, logits)
    logits -= frequency * (marks // GENERATED) + presence * (marks >= GENERATED)
    too_early = spots.positions < requests.min_length[slots]
    return jnp.where(too_early[:, None] & (marks & STOPS > 0), -jnp.inf, logits)


def with_adjusted(
    layout: Layout, logits: Array, spots: Spots, drafts: Array, use: Callable[[Array], Result]
) -> Result:
    """Call `use` on the logits after bias, penalties and min_tokens; earlier drafts count as output.

    `use` sits inside both branches, so that a batch which adjusts nothing does not copy its logits.
    """
    requests = spots.requests
    needed = (spots.rows.counts > 0) & (requests.adjusts | (requests.length < requests.min_length))
    return jax.lax.cond(
        needed.any(), lambda: use(_adjust(layout.sampling_split, logits, spots, drafts)), lambda: use(logits)
    )


def distribution(logits: Array, filters: Filters, tokens: Array, cutoffs: Array) -> Float[Array, "R V"]:
    """The probabilities from which `ops.sample` drew `tokens`."""
    temperature = filters.temperature[:, None]
    kept = jnp.where(logits >= cutoffs[:, None], logits / jnp.maximum(temperature, 1e-3), -jnp.inf)
    return jnp.where(temperature > 0, jax.nn.softmax(kept), jax.nn.one_hot(tokens, logits.shape[1]))


def pick_draft(
    layout: Layout, requests: Requests, draft: Draft, step: Array | int, logits: Array, rows: Ragged
) -> Draft:
    """Choose draft `step` as the target would choose its own token there."""
    spots = Spots(requests, rows, jnp.full(len(logits), step))
    filters = spots.filters
    if layout.draft_method == "greedy":
        filters = filters._replace(temperature=jnp.zeros(len(logits)))
    keys = spots.keys(TARGET_NOISE if draft.probs is None else DRAFT_NOISE)

    def choose(logits: Array) -> tuple[Array, Array | None]:
        tokens, cutoffs = layout.ops.sample(
            logits, filters, keys, live=rows.live, split=layout.sampling_split
        )
        return tokens, None if draft.probs is None else distribution(logits, filters, tokens, cutoffs)

    tokens, probs = with_adjusted(layout, layout.for_sampling(logits), spots, draft.tokens, choose)
    return draft._replace(
        tokens=draft.tokens.at[rows.owners, step].set(tokens, mode="drop"),
        probs=None if draft.probs is None else draft.probs.at[rows.owners, step].set(probs, mode="drop"),
    )
