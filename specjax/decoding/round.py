"""The round's two calls: `verify` (pass, accept, commit), then `propose`.

Prefill is the same `verify` with more than one token pending, and plain decoding is the same with no
drafts.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from specjax.config import MAX_LOGPROBS
from specjax.decoding.acceptance import Verdict, judge, leading
from specjax.decoding.sampling import Spots, pick_draft, with_adjusted
from specjax.decoding.state import GENERATED, STOPS, Layout, Requests, State
from specjax.drafters import Context, Draft, Drafter, Observed
from specjax.layers.cache import CachePass
from specjax.layers.ragged import Ragged
from specjax.models import Target
from specjax_kernels import TopLogprobs


class Models(NamedTuple):
    target: Target
    drafter: Drafter | None


class Plan(NamedTuple):
    """The host's orders. It has not seen the previous round yet, so they are upper bounds."""

    grant: Int[Array, " S"]  # Rows that a slot may have in this pass.
    depth: Int[Array, " S"]  # Drafts that it may have in the next.
    new_pages: Int[Array, "pools pages_per_round 3"]  # Slot, table index and page; page 0 changes nothing.

    @classmethod
    def blank(cls, layout: Layout) -> Plan:
        slots, zeros = layout.num_slots, cast(Any, np.zeros)  # A plan is NumPy until it is sent.
        new_pages = zeros((len(layout.pools), layout.pages_per_round, 3), np.int32)
        return cls(zeros(slots, np.int32), zeros(slots, np.int32), new_pages)


class Report(NamedTuple):
    """What the host learns of a round."""

    tokens: Int[Array, "S N+1"]
    emitted: Int[Array, " S"]
    verified: Int[Array, " S"]  # Drafts that the target scored.
    accepted: Int[Array, " S"]  # Before a stop id cut the block.
    cached: Int[Array, "S caches"]
    first_score: Int[Array, " S"]  # A slot's first row in `scores`.
    scores: TopLogprobs
    confidence: Float[Array, "S N"]  # The drafter's, in the drafts that were verified.


def verify(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Report]:
    """Run up to `width` tokens through the target. Each slot past its prompt gains 1 to N + 1 tokens."""
    state = state.with_tables(_map_pages, plan.new_pages)
    requests = state.requests
    pending = requests.length - state.cache.length
    rows = Ragged.pack(jnp.minimum(plan.grant * requests.running, pending + state.draft.counts), width)
    ran = rows.counts > 0
    samples = ran & (rows.counts >= pending)
    draft = state.draft._replace(counts=jnp.maximum(rows.counts - pending, 0))

    with jax.named_scope("target"):
        step = CachePass(
            layout.ops, state.cache, rows, settles=state.cache.length + rows.counts - draft.counts
        )
        taps = () if models.drafter is None else models.drafter.taps
        hidden = models.target(_token_at(requests, draft, rows.slots, step.positions), step, taps)
        needed = jnp.where(requests.scores_prompt, rows.counts, samples * (draft.counts + 1))
        outs = Ragged.pack(needed, min(width, layout.max_logit_rows))
        source = (rows.starts + rows.counts - outs.counts)[outs.slots] + outs.offsets
        logits = layout.for_sampling(models.target.logits(hidden.final[source], outs.live))

    with jax.named_scope("accept"):
        spots = Spots(requests, outs, step.positions[source] + 1 - requests.length[outs.slots])
        verdict = with_adjusted(
            layout, logits, spots, draft.tokens, lambda logits: judge(layout, logits, spots, draft)
        )
        requests, emitted = _append(requests, verdict, samples)
        scores = _score(layout, logits, spots._replace(requests=requests), spots.positions)

    with jax.named_scope("commit"):
        kept = jnp.where(samples, pending + emitted - 1, rows.counts)
        room = requests.max_length - requests.length - 1  # A block yields one token more than its drafts.
        state = state._replace(
            requests=requests,
            cache=step.commit(kept),
            draft=state.draft._replace(counts=jnp.where(ran, 0, state.draft.counts)),
            wanted=jnp.where(samples & requests.running, jnp.minimum(plan.depth, room), 0),
        )
        if models.drafter is not None:
            seen = Observed(rows, step.positions, hidden, kept)
            state = state._replace(memory=models.drafter.observe(state.memory, _context(models, state), seen))

    cached = jnp.stack([cache.length for cache in state.caches], axis=1)
    return state, Report(
        verdict.tokens, emitted, draft.counts, verdict.accepted, cached, outs.starts, scores, draft.confidence
    )


def propose(layout: Layout, width: int, models: Models, state: State) -> State:
    """Draft for the slots that `verify` marked, of which there are at most `width`."""
    assert models.drafter is not None
    pick = functools.partial(pick_draft, layout, state.requests)
    blank = state.draft._replace(counts=state.wanted)
    draft, memory = models.drafter.propose(state.memory, _context(models, state), blank, pick, width)
    count = jnp.where(state.wanted > 0, draft.counts, state.draft.counts)
    return state._replace(memory=memory, draft=draft._replace(counts=count))


def _context(models: Models, state: State) -> Context:
    return Context(models.target, state.cache, state.requests.tokens, state.requests.length)


def _map_pages(table: Array, new: Array) -> Array:
    slot, index, page = new.T
    return table.at[jnp.where(page > 0, slot, len(table)), index].set(page, mode="drop")


def _token_at(requests: Requests, draft: Draft, slots: Array, positions: Array) -> Array:
    beyond = positions - requests.length[slots]
    return jnp.where(beyond < 0, requests.tokens[slots, positions], draft.tokens[slots, beyond.clip(0)])


def _append(requests: Requests, verdict: Verdict, samples: Array) -> tuple[Requests, Array]:
    """Add each block to its text, up to and including the first stop id."""
    slot, column = jnp.arange(len(samples))[:, None], jnp.arange(verdict.tokens.shape[1])
    before_stop = leading(requests.marks[slot, verdict.tokens] & STOPS == 0)
    emitted = samples * (jnp.minimum(verdict.accepted, before_stop) + 1)
    writer = jnp.where(column < emitted[:, None], slot, len(samples))
    length = requests.length + emitted
    return requests._replace(
        tokens=requests.tokens.at[writer, requests.length[:, None] + column].set(verdict.tokens, mode="drop"),
        marks=requests.marks.at[writer, verdict.tokens].add(GENERATED, mode="drop"),
        length=length,
        running=requests.running & (emitted <= before_stop) & (length < requests.max_length),
    ), emitted


def _score(layout: Layout, logits: Array, spots: Spots, positions: Array) -> TopLogprobs:
    """The logprobs of the tokens that now stand at `positions`, for the requests that asked."""
    requests, slots = spots.requests, spots.rows.slots
    asked = (spots.depth < 0) | requests.scores_output[slots]
    stands = spots.rows.mask & asked & (positions < requests.length[slots])
    tokens = jnp.where(stands, requests.tokens[slots, positions], -1)
    return layout.ops.top_logprobs(
        logits, tokens, top=min(MAX_LOGPROBS, layout.vocab_size), split=layout.sampling_split
    )
