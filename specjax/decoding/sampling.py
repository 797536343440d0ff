"""A request's sampling pipeline: bias, penalties, masks and noise. The target and the drafter both use it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from specjax.decoding.budget import UNGRADED, DraftBudget, grade_confidence, survival
from specjax.decoding.state import BANNED, GENERATED, STOPS, Layout, Requests
from specjax.drafters import Candidates, Draft
from specjax.layers.ragged import Ragged, for_live_rows
from specjax_kernels import Filters, Split, derive_keys, sample_among

Result = TypeVar("Result")

# Rejection sampling needs three independent streams of noise. Coupled drafts share the target's stream.
TARGET_NOISE, DRAFT_NOISE, ACCEPT_NOISE = 0, 1, 2


class LogitRows(NamedTuple):
    """Rows of logits. Each predicts the token after its request's text and `num_drafts` drafts."""

    requests: Requests
    rows: Ragged
    num_drafts: Int[Array, " R"]

    @property
    def positions(self) -> Int[Array, " R"]:
        return self.requests.length[self.rows.slots] + self.num_drafts

    @property
    def filters(self) -> Filters:
        return Filters(*(values[self.rows.slots] for values in self.requests.filters))

    def keys(self, stream: int) -> Array:
        """Return each row's random key for one stream of noise.

        The target's noise depends on the request and the position alone, so no drafter can change it. The
        other streams also depend on the place in the block. Block verification looks at drafts that it then
        drops, and a later round must not meet their noise again at the same position.
        """
        keys = derive_keys(self.requests.keys[self.rows.slots], self.positions)
        return keys if stream == TARGET_NOISE else derive_keys(keys, 4 * self.num_drafts + stream)


def _penalise(
    requests: Requests, slots: Array, num_drafts: Array, logits: Array, marks: Array, bias: Array
) -> tuple[Array, Array]:
    """Apply the bias and the penalties to logits whose tokens have these marks and biases.

    The second result says which of the tokens `min_tokens` bans.
    """
    repetition, frequency, presence = (values[slots, None] for values in requests.penalties)
    logits += bias
    penalised = jnp.where(logits > 0, logits / repetition, logits * repetition).clip(-1e30, 1e30)
    logits = jnp.where(marks > STOPS, penalised, logits)
    logits -= frequency * (marks // GENERATED) + presence * (marks >= GENERATED)
    too_early = requests.length[slots] + num_drafts < requests.min_length[slots]
    return logits, too_early[:, None] & (marks & STOPS > 0)


def _adjust(
    split: Split,
    requests: Requests,
    drafts: Array,
    allowed: Array | None,
    logits: Array,
    slots: Array,
    num_drafts: Array,
) -> Array:
    marks, ids = split.share(requests.marks[slots]), split.ids(logits.shape[1])
    earlier = jnp.where(jnp.arange(drafts.shape[1]) < num_drafts[:, None], drafts[slots], -1)
    for token in earlier.T:  # Unlike a scatter, these fuse with the rest.
        marks += jnp.where(ids == token[:, None], GENERATED, 0)
    logits, banned = _penalise(requests, slots, num_drafts, logits, marks, split.share(requests.bias[slots]))
    if allowed is not None:
        bits = allowed[slots, num_drafts.clip(0), :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
        forbidden = split.share(bits.reshape(len(slots), -1)[:, : requests.marks.shape[1]] == 0)
        banned = jnp.where(requests.guided[slots, None], forbidden, banned)
    return jnp.where(banned, -jnp.inf, logits)


def with_adjusted(
    layout: Layout,
    logits: Array,
    logit_rows: LogitRows,
    drafts: Array,
    use: Callable[[Array], Result],
    allowed: Array | None = None,
    into: Array | None = None,
) -> tuple[Result, Array | None]:
    """Call `use` on the logits after bias, penalties, min_tokens and grammars. Drafts count as output.

    `use` sits inside both branches, so that a batch which adjusts nothing does not copy its logits.
    Without branches they are always adjusted, which changes nothing for a request that has no such setting.
    If `into` is given, the adjusted logits take its memory, and are the second result.
    """
    requests, rows = logit_rows.requests, logit_rows.rows
    needed = requests.adjusts | (requests.length < requests.min_length)
    needed |= allowed is not None and requests.guided
    adjust = functools.partial(_adjust, layout.sampling_split, requests, drafts, allowed)
    is_needed, arrays = (needed & (rows.counts > 0)).any(), (logits, rows.slots, logit_rows.num_drafts)
    if into is not None:  # A branch that returned it would copy it.
        into = for_live_rows(
            layout.ops, rows._replace(live=rows.live * is_needed), adjust, *arrays, into=into
        )
    return layout.ops.when(
        is_needed,
        lambda: use(for_live_rows(layout.ops, rows, adjust, *arrays) if into is None else into),
        lambda: use(logits),
    ), into


def distribution(logits: Array, filters: Filters, tokens: Array, cutoffs: Array) -> Float[Array, "R V"]:
    """Return the probabilities from which `ops.sample` drew `tokens`."""
    temperature = filters.temperature[:, None]
    kept = jnp.where(logits >= cutoffs[:, None], logits / jnp.maximum(temperature, 1e-3), -jnp.inf)
    return jnp.where(temperature > 0, jax.nn.softmax(kept), jax.nn.one_hot(tokens, logits.shape[1]))


def pick_draft(
    layout: Layout,
    requests: Requests,
    budget: DraftBudget | None,
    draft: Draft,
    step: Array | int,
    logits: Array | Candidates,
    rows: Ragged,
    confidence: Array | None = None,
) -> Draft:
    """Choose draft `step` as the target would choose its own token there.

    With a `step` for each row, a block is chosen at once, so its penalties cannot count its own drafts.
    """
    logit_rows, split = LogitRows(requests, rows, jnp.full(len(rows.slots), step)), layout.sampling_split
    at_once, filters = jnp.ndim(step) > 0, logit_rows.filters
    if layout.policy.draft_method == "greedy":
        filters = filters._replace(temperature=jnp.zeros(len(rows.slots)))
    keys = logit_rows.keys(TARGET_NOISE if draft.probs is None else DRAFT_NOISE)
    if isinstance(logits, Candidates):
        return _pick_path(draft, logits, logit_rows, filters, keys, grade=budget is not None)
    logits = layout.for_sampling(logits)

    def choose(logits: Array) -> tuple[Array, Array | None]:
        tokens, cutoffs = layout.ops.sample(
            logits, filters, keys, live=rows.live, split=split, cutoffs=draft.probs is not None
        )
        return tokens, None if draft.probs is None else distribution(logits, filters, tokens, cutoffs)

    def put(whole: Array, values: Any) -> Array:
        return whole.at[rows.owners, step].set(values, mode="drop")

    (tokens, probs), _ = with_adjusted(
        layout, logits, logit_rows, draft.tokens[:, :0] if at_once else draft.tokens, choose
    )
    draft = draft._replace(
        tokens=put(draft.tokens, tokens), probs=None if draft.probs is None else put(draft.probs, probs)
    )
    if confidence is not None:
        draft = draft._replace(confidence=put(draft.confidence, confidence))
    if budget is None:
        return draft
    if confidence is None:
        # Under rejection sampling, a token must have no say in whether it is verified.
        scored = jnp.where(rows.mask, tokens if probs is None else logits.argmax(axis=1), -1)
        confidence = jnp.exp(layout.ops.top_logprobs(logits, scored, top=0, split=split).logprobs[:, 0])
    made = step < draft.counts[rows.slots]
    grades = put(draft.grades, jnp.where(made, grade_confidence(confidence), UNGRADED))
    if at_once or not layout.ops.branches:  # Stopping early would save nothing.
        return draft._replace(grades=grades)
    stops = (step < draft.counts) & (
        survival(budget.acceptance, grades)[:, step] < budget.stop_below[:, step]
    )
    return draft._replace(grades=grades, counts=jnp.where(stops, step + 1, draft.counts))


def _pick_path(
    draft: Draft, candidates: Candidates, logit_rows: LogitRows, filters: Filters, keys: Array, grade: bool
) -> Draft:
    """Choose whole blocks of drafts from left to right, each among its candidates and given the one before.

    The noise depends only on a row's position and the token's id. So every row can draw a winner for every
    candidate of the row before it at once, and the walk from left to right only follows those winners.
    """
    (requests, rows, steps), ids = logit_rows, candidates.ids
    slots, row, (size, count) = rows.slots, jnp.arange(len(ids)), ids.shape
    anchors = requests.tokens[slots, requests.length[slots] - 1]
    scores = candidates.logits_after(jnp.where(steps[:, None] > 0, ids[row - 1], anchors[:, None]))
    marks, bias = (jnp.tile(values[slots[:, None], ids], count) for values in (requests.marks, requests.bias))
    logits, banned = _penalise(requests, slots, steps, scores.reshape(size, -1), marks, bias)
    logits = jnp.where(banned, -jnp.inf, logits).reshape(scores.shape)
    winners, chances = sample_among(
        logits, ids[:, None], Filters(*(x[:, None] for x in filters)), keys[:, None]
    )

    before = jnp.zeros(size, jnp.int32)  # The place of the previous draft among its row's candidates.
    for back in range(draft.tokens.shape[1] - 1, 0, -1):
        before = jnp.where(steps >= back, winners[row - back, before], 0)
    chosen = winners[row, before]

    def put(whole: Array, values: Array) -> Array:
        return whole.at[rows.owners, steps].set(values, mode="drop")

    # A draft ends where the request forbids every candidate.
    ends = jnp.where((banned | (bias <= BANNED)).all(axis=1), steps, draft.tokens.shape[1])
    counts = draft.counts.at[rows.owners].min(ends, mode="drop")
    draft = draft._replace(tokens=put(draft.tokens, ids[row, chosen]), counts=counts)
    if draft.probs is not None:
        probs = jnp.zeros((size, draft.probs.shape[2])).at[row[:, None], ids].add(chances[row, before])
        draft = draft._replace(probs=put(draft.probs, probs))
    if not grade:
        return draft
    # Under rejection sampling, a token must have no say in whether it is verified.
    beliefs = jax.nn.softmax(scores[row, before])
    confidence = candidates.mass * (beliefs[row, chosen] if draft.probs is None else beliefs.max(axis=1))
    grades = jnp.where(steps < counts[slots], grade_confidence(confidence), UNGRADED)
    return draft._replace(grades=put(draft.grades, grades))
