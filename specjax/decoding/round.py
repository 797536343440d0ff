"""The compiled calls of a round: `verify` runs the target, accepts and commits, and `propose` then drafts.

Prefill is the same `verify` with more than one token pending, and plain decoding is the same without drafts.
On a GPU a loop would wait for the host, so there the host launches each of a drafter's steps, and each pass
of `catch_up`, as a call of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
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
from specjax.decoding.plan import NOT_FINITE, PAUSED, Captured, Plan, Report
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
    """The rows of a pass. Each slot has its pending tokens, and then its drafts."""

    rows: Ragged
    pending: Int[Array, " S"]  # The tokens of each slot's text that the target has not consumed.
    draft: Draft  # Only the drafts that have a row are counted.
    samples: Bool[Array, " S"]  # Whether the pass reaches the end of the slot's text, so that it grows.


def verify(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Report]:
    """Run up to `width` tokens through the target. Each slot past its prompt gains 1 to N + 1 tokens."""
    state = state.with_tables(_map_pages, plan.new_pages)
    batch = _fill_batch(width, state, plan)
    draft = batch.draft

    with jax.named_scope("target"):
        step, hidden, features = _run_target(layout, models, state, batch)
        logits, logit_rows = _score_rows(layout, models, state.requests, batch, step, hidden)

    with jax.named_scope("accept"):
        decide = functools.partial(judge, layout, logit_rows=logit_rows, draft=draft)
        spare = state.logits[1] if layout.keeps_logits(width) else None
        (verdict, not_finite), spare = with_adjusted(
            layout, logits, logit_rows, draft.tokens, decide, state.allowed, spare
        )
        state = state if spare is None else state._replace(logits=(logits, spare))
        requests, emitted = _append(state.requests, verdict, batch.samples)
        scores = _logprobs(layout, logits, logit_rows, requests)

    with jax.named_scope("commit"):
        kept = jnp.where(batch.samples, batch.pending + emitted - 1, batch.rows.counts)
        state = state._replace(requests=requests, cache=step.commit(kept))
        state = _start_drafts(layout, width, state, plan, batch)
        seen = Observed(batch.rows, step.positions, hidden, kept)
        state = _observe(layout, models, state, plan, batch, seen)

    figures = emitted, draft.counts, verdict.accepted, _cached(state), logit_rows.rows.starts, scores
    tokens = jnp.where(not_finite, NOT_FINITE, verdict.tokens)
    captured = None if features is None else Captured(features, batch.rows.starts, kept)
    return state, Report(tokens, *figures, draft.confidence, draft.tokens, draft.grades, captured)


def plain(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Report]:
    """Run `verify` for a round without drafts or grammars. A drafter that may lag takes no part in it."""
    zeros = jnp.zeros((layout.num_slots, 1), jnp.int32)
    none: Any = {"draft": Draft(zeros, zeros[:, 0], None, zeros + 1.0, zeros), "allowed": None}
    models = Models(models.target, None) if layout.policy.lags else models
    layout = replace(layout, policy=layout.policy._replace(draft_method="coupled"))
    new, report = verify(layout, width, models, state._replace(**none), plan)
    return new._replace(draft=state.draft, wanted=state.wanted, allowed=state.allowed), report


def catch_up(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, Array]:
    """Run a draft model over at most `width` of the positions that its cache lacks."""
    assert plan.backlog is not None
    drafter = cast(CatchesUp, models.drafter)
    memory = drafter.catch_up(state.memory, _context(models, state), plan.backlog > 0, width)
    state = state._replace(memory=memory)
    return state, _cached(state)


def steps_on_host(layout: Layout, models: Models) -> bool:
    """Return whether `propose` makes only one draft, so that the host has to call it for each."""
    return isinstance(models.drafter, Stepwise) and not layout.ops.branches


def propose(layout: Layout, width: int, models: Models, state: State, plan: Plan) -> tuple[State, None]:
    """Draft for the slots that `verify` marked, of which there are at most `width`."""
    drafter, old, most = models.drafter, state.draft, layout.max_drafter_drafts
    assert drafter is not None
    given = Draft(
        old.tokens[:, :most], state.wanted, old.probs, old.confidence[:, :most], old.grades[:, :most]
    )
    pick = functools.partial(pick_draft, layout, state.requests, plan.budget)
    arguments = state.memory, _context(models, state), given, pick, width
    if steps_on_host(layout, models):
        new, memory = cast(Stepwise, drafter).step(*arguments, state.draft_step)
    else:
        new, memory = drafter.propose(*arguments)
    draft = Draft(
        old.tokens.at[:, :most].set(new.tokens),
        jnp.where(state.wanted > 0, new.counts, old.counts),
        new.probs,
        old.confidence.at[:, :most].set(new.confidence),
        old.grades.at[:, :most].set(new.grades),
    )
    state = state._replace(memory=memory, draft=draft, wanted=new.counts, draft_step=state.draft_step + 1)
    return state, None


def _fill_batch(width: int, state: State, plan: Plan) -> _Batch:
    """Divide the pass's rows between the slots, within the upper bounds of the plan."""
    pending = state.requests.length - state.cache.length
    max_rows = plan.max_rows * state.requests.running
    counts = jnp.minimum(state.draft.counts, jnp.maximum(max_rows - pending, 0))
    if plan.budget is not None:
        counts = select_drafts(plan.budget, state.draft.grades, counts)
    rows = Ragged.pack(jnp.minimum(max_rows, pending + counts), width)
    draft = state.draft._replace(counts=jnp.maximum(rows.counts - pending, 0))
    return _Batch(rows, pending, draft, (rows.counts > 0) & (rows.counts >= pending))


def _run_target(
    layout: Layout, models: Models, state: State, batch: _Batch
) -> tuple[CachePass, Hidden, Array | None]:
    """Return the target's pass, the states that the drafter observes, and the states that are captured."""
    certain = state.cache.length + batch.rows.counts - batch.draft.counts
    step = CachePass(layout.ops, state.cache, batch.rows, settles=certain)
    tokens = _context(models, state).token_at(batch.draft, batch.rows.slots, step.positions)
    observed = () if models.drafter is None else models.drafter.taps
    final, taps = models.target(tokens, step, observed + layout.captured_taps)
    features = as_features(taps[len(observed) :]) if layout.captured_taps else None
    return step, Hidden(final, taps[: len(observed)]), features


def as_features(taps: Sequence[Array]) -> Array:
    """Join taps into rows of float16. A value beyond its range becomes its largest."""
    return jnp.concatenate(taps, axis=1).astype(jnp.float32).clip(-65504, 65504).astype(jnp.float16)


def _score_rows(
    layout: Layout, models: Models, requests: Requests, batch: _Batch, step: CachePass, hidden: Hidden
) -> tuple[Array, LogitRows]:
    """Compute logits for the rows that need them: each slot's block, and a prompt that asks for logprobs."""
    rows = batch.rows
    needed = jnp.where(requests.scores_prompt, rows.counts, batch.samples * (batch.draft.counts + 1))
    width, most = len(rows.slots), layout.max_logit_rows
    outs = Ragged.pack(needed, most if layout.keeps_logits(width) else min(width, most))
    source = (rows.starts + rows.counts - outs.counts)[outs.slots] + outs.offsets
    logits = layout.for_sampling(models.target.logits(hidden.final[source], outs.live))
    return logits, LogitRows(requests, outs, step.positions[source] + 1 - requests.length[outs.slots])


def _start_drafts(layout: Layout, width: int, state: State, plan: Plan, batch: _Batch) -> State:
    """Clear the drafts that were judged, run the lookup, and mark the slots that the drafter is to serve."""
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
    """Show the drafter the target's pass. A drafter that may lag skips the slots for which it is paused."""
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
    """Enter new pages into a page table."""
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


def _logprobs(layout: Layout, logits: Array, logit_rows: LogitRows, requests: Requests) -> TopLogprobs:
    """Compute the logprobs of the tokens that stand at the rows' positions, for the requests that asked."""
    slots, positions = logit_rows.rows.slots, logit_rows.positions
    asked = (logit_rows.num_drafts < 0) | requests.scores_output[slots]
    stands = logit_rows.rows.mask & asked & (positions < requests.length[slots])
    tokens = jnp.where(stands, requests.tokens[slots, positions], -1)
    return layout.ops.top_logprobs(
        logits, tokens, top=min(MAX_LOGPROBS, layout.vocab_size), split=layout.sampling_split
    )
