"""The round's two calls: `verify` (pass, accept, commit), then `propose`.

Prefill is the same `verify` with more than one token pending, and plain decoding is the same with no
drafts.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from specjax.config import MAX_LOGPROBS
from specjax.decoding.acceptance import Verdict, judge, leading
from specjax.decoding.copying import copy_drafts
from specjax.decoding.sampling import Spots, pick_draft, with_adjusted
from specjax.decoding.state import GENERATED, STOPS, Layout, Requests, State
from specjax.decoding.steering import FIRST_GUESSES, UNGRADED, Steering, share_out
from specjax.drafters import Context, Draft, Drafter, Observed
from specjax.layers.cache import CachePass
from specjax.layers.ragged import Ragged
from specjax.models import Target
from specjax_kernels import TopLogprobs

ASLEEP = -1  # As a depth: no drafts, and the drafter need not take in the pass either.

_zeros: Any = np.zeros  # A plan is NumPy until it is sent.


class Models(NamedTuple):
    target: Target
    drafter: Drafter | None


class Plan(NamedTuple):
    """The host's orders. It has not seen the previous round yet, so they are upper bounds."""

    grant: Int[Array, " S"]  # Rows that a slot may have in this pass.
    depth: Int[Array, " S"]  # Drafts that the drafter may make for the next.
    new_pages: Int[Array, "pools pages_per_round 3"]  # Slot, table index and page; page 0 changes nothing.
    span: Int[Array, " S"] | None = None  # Drafts that a lookup may find instead.
    excerpts: Int[Array, "S E"] | None = None  # Of earlier replies that the text may follow. -1 is padding.
    steering: Steering | None = None  # Without it, every draft is verified.

    @classmethod
    def blank(cls, layout: Layout) -> Plan:
        slots, pages = layout.num_slots, (len(layout.pools), layout.pages_per_round, 3)
        return cls(_zeros(slots, np.int32), _zeros(slots, np.int32), _zeros(pages, np.int32))

    def in_full(self, layout: Layout) -> Plan:
        """With blanks for the rest. Without them, automatic N runs `plain`."""
        slots, depth = layout.num_slots, layout.depth
        shapes = (slots, len(FIRST_GUESSES)), layout.max_logit_rows, (slots, depth), depth, slots
        return self._replace(
            span=_zeros(slots, np.int32) if layout.lookup else None,
            excerpts=_zeros((slots, layout.excerpt_size), np.int32) - 1 if layout.excerpt_size else None,
            steering=Steering(*(_zeros(shape, np.float32) for shape in shapes)) if layout.adaptive else None,
        )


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
    drafts: Int[Array, "S N"]  # These two cover those that were not verified, too.
    grades: Int[Array, "S N"]


def verify(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Report]:
    """Run up to `width` tokens through the target. Each slot past its prompt gains 1 to N + 1 tokens."""
    state = state.with_tables(_map_pages, plan.new_pages)
    requests = state.requests
    pending = requests.length - state.cache.length
    grant = plan.grant * requests.running
    counts = jnp.minimum(state.draft.counts, jnp.maximum(grant - pending, 0))
    if plan.steering is not None:
        counts = share_out(plan.steering, state.draft.grades, counts)
    rows = Ragged.pack(jnp.minimum(grant, pending + counts), width)
    ran = rows.counts > 0
    samples = ran & (rows.counts >= pending)
    draft = state.draft._replace(counts=jnp.maximum(rows.counts - pending, 0))

    with jax.named_scope("target"):
        step = CachePass(
            layout.ops, state.cache, rows, settles=state.cache.length + rows.counts - draft.counts
        )
        taps = () if models.drafter is None else models.drafter.taps
        hidden = models.target(
            _context(models, state).token_at(draft, rows.slots, step.positions), step, taps
        )
        needed = jnp.where(requests.scores_prompt, rows.counts, samples * (draft.counts + 1))
        outs = Ragged.pack(needed, min(width, layout.max_logit_rows))
        source = (rows.starts + rows.counts - outs.counts)[outs.slots] + outs.offsets
        logits = layout.for_sampling(models.target.logits(hidden.final[source], outs.live))

    with jax.named_scope("accept"):
        spots = Spots(requests, outs, step.positions[source] + 1 - requests.length[outs.slots])
        verdict = with_adjusted(
            layout,
            logits,
            spots,
            draft.tokens,
            lambda logits: judge(layout, logits, spots, draft),
            state.allowed,
        )
        requests, emitted = _append(requests, verdict, samples)
        scores = _score(layout, logits, spots._replace(requests=requests), spots.positions)

    with jax.named_scope("commit"):
        kept = jnp.where(samples, pending + emitted - 1, rows.counts)
        # A block yields one token more than its drafts.
        room = jnp.where(samples & requests.running, requests.max_length - requests.length - 1, 0)
        spent = state.draft._replace(
            counts=jnp.where(ran, 0, state.draft.counts),
            grades=jnp.where(ran[:, None], UNGRADED, draft.grades),
        )
        wanted = plan.depth.clip(0, room)
        state = state._replace(requests=requests, cache=step.commit(kept), draft=spent, wanted=wanted)
        if plan.span is not None:
            state = copy_drafts(
                layout, width, state, jnp.minimum(plan.span, room), plan.excerpts, plan.steering
            )
        if models.drafter is not None:
            follows: Array | bool = not layout.lags or plan.depth != ASLEEP
            if layout.lags and layout.catches_up:
                follows = jnp.where(samples, state.wanted, plan.depth) > 0
            seen = Observed(rows, step.positions, hidden, kept, follows)
            state = state._replace(memory=models.drafter.observe(state.memory, _context(models, state), seen))

    cached = jnp.stack([cache.length for cache in state.caches], axis=1)
    figures = emitted, draft.counts, verdict.accepted, cached, outs.starts, scores
    return state, Report(verdict.tokens, *figures, draft.confidence, draft.tokens, draft.grades)


def plain(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Report]:
    """`verify` when no drafts wait and no grammar applies. A drafter that may lag sleeps through it."""
    zeros = jnp.zeros((layout.num_slots, 1), jnp.int32)
    none: Any = {"draft": Draft(zeros, zeros[:, 0], None, zeros + 1.0, zeros), "allowed": None}
    awake = Models(models.target, None) if layout.lags else models
    new, report = verify(replace(layout, draft_method="coupled"), width, awake, state._replace(**none), plan)
    return new._replace(draft=state.draft, wanted=state.wanted, allowed=state.allowed), report


def propose(layout: Layout, width: int, models: Models, state: State, steering: Steering | None) -> State:
    """Draft for the slots that `verify` marked, of which there are at most `width`."""
    assert models.drafter is not None
    pick, old, reach = (
        functools.partial(pick_draft, layout, state.requests, steering),
        state.draft,
        layout.reach,
    )
    blank = Draft(
        old.tokens[:, :reach], state.wanted, old.probs, old.confidence[:, :reach], old.grades[:, :reach]
    )
    new, memory = models.drafter.propose(state.memory, _context(models, state), blank, pick, width)
    draft = Draft(
        old.tokens.at[:, :reach].set(new.tokens),
        jnp.where(state.wanted > 0, new.counts, old.counts),
        new.probs,
        old.confidence.at[:, :reach].set(new.confidence),
        old.grades.at[:, :reach].set(new.grades),
    )
    return state._replace(memory=memory, draft=draft)


def _context(models: Models, state: State) -> Context:
    return Context(models.target, state.cache, state.requests.tokens, state.requests.length)


def _map_pages(table: Array, new: Array) -> Array:
    slot, index, page = new.T
    return table.at[jnp.where(page > 0, slot, len(table)), index].set(page, mode="drop")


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
