"""The round's calls: `verify` (run the target, accept, commit), then `propose`.

Prefill is the same `verify` with more than one token pending, and plain decoding is the same with no
drafts. Where a backend cannot branch, the host repeats what would be a loop: a drafter's steps, and its
`catch_up`.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from specjax.config import MAX_LOGPROBS
from specjax.decoding.acceptance import Verdict, judge, leading
from specjax.decoding.budget import UNGRADED, select_drafts
from specjax.decoding.lookup import look_up_drafts
from specjax.decoding.plan import NOT_FINITE, PAUSED, Plan, Report
from specjax.decoding.sampling import LogitRows, pick_draft, with_adjusted
from specjax.decoding.state import GENERATED, STOPS, Layout, Requests, State
from specjax.drafters import CatchesUp, Context, Draft, Drafter, Observed, Stepwise
from specjax.layers.cache import CachePass
from specjax.layers.ragged import Ragged
from specjax.models import Hidden, Target
from specjax_kernels import TopLogprobs


class Models(NamedTuple):
    target: Target
    drafter: Drafter | None


class _Batch(NamedTuple):
    """The rows of a pass: each slot's pending tokens, then its drafts."""

    rows: Ragged
    pending: Int[Array, " S"]  # Tokens of its text that the target has not consumed.
    draft: Draft  # Cut to the drafts that have a row.
    samples: Bool[Array, " S"]  # Whether it reaches the end of its text, and so gains tokens.


def verify(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Report]:
    """Run up to `width` tokens through the target. Each slot past its prompt gains 1 to N + 1 tokens."""
    state = state.with_tables(_map_pages, plan.new_pages)
    batch = _fill_batch(width, state, plan)
    draft = batch.draft

    with jax.named_scope("target"):
        step, hidden = _run_target(layout, models, state, batch)
        logits, outputs = _score_rows(layout, models, state.requests, batch, step, hidden)

    with jax.named_scope("accept"):
        decide = functools.partial(judge, layout, outputs=outputs, draft=draft)
        verdict, not_finite = with_adjusted(layout, logits, outputs, draft.tokens, decide, state.allowed)
        requests, emitted = _append(state.requests, verdict, batch.samples)
        scores = _logprobs(layout, logits, outputs, requests)

    with jax.named_scope("commit"):
        kept = jnp.where(batch.samples, batch.pending + emitted - 1, batch.rows.counts)
        state = state._replace(requests=requests, cache=step.commit(kept))
        state = _start_drafts(layout, width, state, plan, batch)
        state = _observe(
            layout, models, state, plan, batch, Observed(batch.rows, step.positions, hidden, kept)
        )

    figures = emitted, draft.counts, verdict.accepted, _cached(state), outputs.rows.starts, scores
    tokens = jnp.where(not_finite, NOT_FINITE, verdict.tokens)
    return state, Report(tokens, *figures, draft.confidence, draft.tokens, draft.grades)


def plain(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Report]:
    """`verify` when no drafts wait and no grammar applies. A drafter that may lag sleeps through it."""
    zeros = jnp.zeros((layout.num_slots, 1), jnp.int32)
    none: Any = {"draft": Draft(zeros, zeros[:, 0], None, zeros + 1.0, zeros), "allowed": None}
    awake = Models(models.target, None) if layout.policy.lags else models
    new, report = verify(
        replace(layout, policy=layout.policy._replace(draft_method="coupled")),
        width,
        awake,
        state._replace(**none),
        plan,
    )
    return new._replace(draft=state.draft, wanted=state.wanted, allowed=state.allowed), report


def catch_up(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Array]:
    """Give a drafter up to `width` of the positions that it lacks."""
    assert plan.backlog is not None
    drafter = cast(CatchesUp, models.drafter)
    state = state._replace(
        memory=drafter.catch_up(state.memory, _context(models, state), plan.backlog > 0, width)
    )
    return state, _cached(state)


def steps_on_host(layout: Layout, models: Models) -> bool:
    """Whether `propose` makes one draft a call."""
    return isinstance(models.drafter, Stepwise) and not layout.ops.branches


def propose(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, None]:
    """Draft for the slots that `verify` marked, of which there are at most `width`."""
    drafter, old, max_drafter_drafts = models.drafter, state.draft, layout.max_drafter_drafts
    assert drafter is not None
    given = Draft(
        old.tokens[:, :max_drafter_drafts],
        state.wanted,
        old.probs,
        old.confidence[:, :max_drafter_drafts],
        old.grades[:, :max_drafter_drafts],
    )
    pick = functools.partial(pick_draft, layout, state.requests, plan.budget)
    arguments = state.memory, _context(models, state), given, pick, width
    if steps_on_host(layout, models):
        new, memory = cast(Stepwise, drafter).step(*arguments, state.draft_step)
    else:
        new, memory = drafter.propose(*arguments)
    draft = Draft(
        old.tokens.at[:, :max_drafter_drafts].set(new.tokens),
        jnp.where(state.wanted > 0, new.counts, old.counts),
        new.probs,
        old.confidence.at[:, :max_drafter_drafts].set(new.confidence),
        old.grades.at[:, :max_drafter_drafts].set(new.grades),
    )
    return state._replace(
        memory=memory, draft=draft, wanted=new.counts, draft_step=state.draft_step + 1
    ), None


def _fill_batch(width: int, state: State, plan: Plan) -> _Batch:
    pending = state.requests.length - state.cache.length
    max_rows = plan.max_rows * state.requests.running
    counts = jnp.minimum(state.draft.counts, jnp.maximum(max_rows - pending, 0))
    if plan.budget is not None:
        counts = select_drafts(plan.budget, state.draft.grades, counts)
    rows = Ragged.pack(jnp.minimum(max_rows, pending + counts), width)
    draft = state.draft._replace(counts=jnp.maximum(rows.counts - pending, 0))
    return _Batch(rows, pending, draft, (rows.counts > 0) & (rows.counts >= pending))


def _run_target(layout: Layout, models: Models, state: State, batch: _Batch) -> tuple[CachePass, Hidden]:
    certain = state.cache.length + batch.rows.counts - batch.draft.counts
    step = CachePass(layout.ops, state.cache, batch.rows, settles=certain)
    tokens = _context(models, state).token_at(batch.draft, batch.rows.slots, step.positions)
    return step, models.target(tokens, step, () if models.drafter is None else models.drafter.taps)


def _score_rows(
    layout: Layout, models: Models, requests: Requests, batch: _Batch, step: CachePass, hidden: Hidden
) -> tuple[Array, LogitRows]:
    """Logits for the rows that need them: each slot's block, and a prompt that is being scored."""
    rows = batch.rows
    needed = jnp.where(requests.scores_prompt, rows.counts, batch.samples * (batch.draft.counts + 1))
    outs = Ragged.pack(needed, min(len(rows.slots), layout.max_logit_rows))
    source = (rows.starts + rows.counts - outs.counts)[outs.slots] + outs.offsets
    logits = layout.for_sampling(models.target.logits(hidden.final[source], outs.live))
    return logits, LogitRows(requests, outs, step.positions[source] + 1 - requests.length[outs.slots])


def _start_drafts(layout: Layout, width: int, state: State, plan: Plan, batch: _Batch) -> State:
    """Clear the drafts that were judged, and mark the slots that get new ones. A lookup fills its own."""
    requests, ran = state.requests, batch.rows.counts > 0
    # A block yields one token more than its drafts.
    room = jnp.where(batch.samples & requests.running, requests.max_length - requests.length - 1, 0)
    spent = state.draft._replace(
        counts=jnp.where(ran, 0, state.draft.counts),
        grades=jnp.where(ran[:, None], UNGRADED, state.draft.grades),
    )
    state = state._replace(draft=spent, wanted=plan.max_drafts.clip(0, room), draft_step=jnp.int32(0))
    if plan.max_lookup is None:
        return state
    return look_up_drafts(
        layout, width, state, jnp.minimum(plan.max_lookup, room), plan.excerpts, plan.budget
    )


def _observe(
    layout: Layout, models: Models, state: State, plan: Plan, batch: _Batch, seen: Observed
) -> State:
    if models.drafter is None:
        return state
    if layout.policy.lags and layout.policy.catches_up:
        seen = seen._replace(follows=jnp.where(batch.samples, state.wanted, plan.max_drafts) > 0)
    elif layout.policy.lags:
        seen = seen._replace(follows=plan.max_drafts != PAUSED)
    return state._replace(memory=models.drafter.observe(state.memory, _context(models, state), seen))


def _cached(state: State) -> Int[Array, "S caches"]:
    return jnp.stack([cache.length for cache in state.caches], axis=1)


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


def _logprobs(layout: Layout, logits: Array, outputs: LogitRows, requests: Requests) -> TopLogprobs:
    """Of the tokens that `requests` now have at the rows' positions, for those that asked."""
    slots, positions = outputs.rows.slots, outputs.positions
    asked = (outputs.num_drafts < 0) | requests.scores_output[slots]
    stands = outputs.rows.mask & asked & (positions < requests.length[slots])
    tokens = jnp.where(stands, requests.tokens[slots, positions], -1)
    return layout.ops.top_logprobs(
        logits, tokens, top=min(MAX_LOGPROBS, layout.vocab_size), split=layout.sampling_split
    )
