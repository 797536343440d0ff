"""The rules that decide how many drafts are accepted, and which token follows them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from specjax.decoding.budget import MATCHED
from specjax.decoding.sampling import ACCEPT_NOISE, TARGET_NOISE, LogitRows, distribution
from specjax.decoding.state import Layout
from specjax.drafters import Draft
from specjax_kernels import Filters, uniform


class Verdict(NamedTuple):
    tokens: Int[Array, "S N+1"]  # The accepted drafts, one token of the target's, then padding.
    accepted: Int[Array, " S"]


def leading(flags: Bool[Array, "S N"]) -> Int[Array, " S"]:
    """Count the flags of each row that are set, up to the first that is not."""
    return jnp.where(flags, flags.shape[1], jnp.arange(flags.shape[1])).min(axis=1)


def judge(
    layout: Layout, logits: Array, logit_rows: LogitRows, draft: Draft
) -> tuple[Verdict, Bool[Array, "S N+1"]]:
    """Accept or reject each slot's drafts, and sample the token after the accepted ones.

    A slot's last `draft.counts + 1` rows of logits belong to its block. The second result says which of those
    rows had logits that are not finite.
    """
    first = logit_rows.rows.starts + logit_rows.rows.counts - draft.counts - 1
    block = first[:, None] + jnp.arange(draft.tokens.shape[1] + 1)
    drafted = jnp.arange(draft.tokens.shape[1]) < draft.counts[:, None]
    tokens, cutoffs = layout.ops.sample(
        logits,
        logit_rows.filters,
        logit_rows.keys(TARGET_NOISE),
        live=logit_rows.rows.live,
        split=layout.sampling_split,
        cutoffs=layout.policy.draft_method == "probabilistic",
    )
    verdict, matches = match(tokens[block], draft.tokens, drafted), logit_rows.requests.guided
    not_finite = jnp.isnan(cutoffs)[block]
    if (rates := layout.policy.synthetic_rates) is not None:
        coins = uniform(logit_rows.keys(ACCEPT_NOISE), 0)[block[:, :1]]
        other = _keep(draft, leading(drafted & (coins < jnp.array(rates))), tokens[block])
    elif layout.policy.draft_method == "probabilistic":
        p = distribution(logits, logit_rows.filters, tokens, cutoffs)
        other = _reject(layout, p, logit_rows, draft, block, drafted)
        matches |= draft.grades[:, 0] >= MATCHED
    else:
        return verdict, not_finite
    # Matching is exact whoever chose the drafts, so it judges those that a grammar cut or the lookup found.
    return Verdict(
        jnp.where(matches[:, None], verdict.tokens, other.tokens),
        jnp.where(matches, verdict.accepted, other.accepted),
    ), not_finite


def match(chosen: Int[Array, "S N+1"], drafts: Int[Array, "S N"], drafted: Bool[Array, "S N"]) -> Verdict:
    """Accept drafts for as long as they are the tokens that the target chose.

    The text is then the target's.
    """
    return Verdict(chosen, leading(drafted & (drafts == chosen[:, :-1])))


def _reject(
    layout: Layout, p: Array, logit_rows: LogitRows, draft: Draft, block: Array, drafted: Array
) -> Verdict:
    """Apply rejection sampling (Leviathan et al., 2023) or block verification (Sun et al., 2024).

    As in those papers, `p` is the target's distribution and `q` is the drafter's.
    """
    slots, num_drafts = logit_rows.rows.slots, logit_rows.num_drafts.clip(0)
    proposed = draft.tokens[slots, num_drafts]
    q = jax.nn.one_hot(proposed, p.shape[1]) if draft.probs is None else draft.probs[slots, num_drafts]
    # After the last draft nothing was proposed, so the token is drawn from p itself.
    q = jnp.where((num_drafts < draft.counts[slots])[:, None], q, 0)
    row = jnp.arange(len(p))
    ratios = jnp.where(drafted, (p[row, proposed] / q[row, proposed])[block[:, :-1]], 0)
    coins = uniform(logit_rows.keys(ACCEPT_NOISE), 0)[block[:, :-1]]

    if layout.policy.rejection_method == "standard":
        left = residual(p, q)
        accepted = leading(drafted & (coins < ratios))
    else:
        weights = [jnp.ones(len(ratios))]
        for ratio in ratios.T:
            weights.append(jnp.minimum(weights[-1] * ratio, 1))
        weight = jnp.stack(weights, axis=1)
        left = residual(weight[slots, num_drafts, None] * p, q)
        mass, weight = left.sum(axis=1)[block[:, 1:]], weight[:, 1:]
        # After the last draft the mass is the weight, and so is this chance. 0 / 0 counts as 1.
        passes = drafted & ((coins * (mass + (1 - weight)) < mass) | (weight == 1))
        accepted = jnp.where(passes, jnp.arange(1, passes.shape[1] + 1), 0).max(axis=1)

    left = jnp.where(left.sum(axis=1, keepdims=True) > 0, left, p)
    one = jnp.ones(len(p))
    unfiltered = Filters(one, jnp.zeros(len(p), jnp.int32), one, 0 * one)
    redrawn, _ = layout.ops.sample(
        jnp.log(left), unfiltered, logit_rows.keys(TARGET_NOISE), live=logit_rows.rows.live
    )
    return _keep(draft, accepted, redrawn[block])


def _keep(draft: Draft, accepted: Int[Array, " S"], others: Int[Array, "S N+1"]) -> Verdict:
    """Return the verdict that keeps `accepted` drafts, and goes on with `others`."""
    stands = jnp.arange(others.shape[1]) < accepted[:, None]
    return Verdict(jnp.where(stands, jnp.pad(draft.tokens, ((0, 0), (0, 1))), others), accepted)


def residual(p: Array, q: Array) -> Array:
    """Return the probability that the target gives each token beyond what the drafter gave it."""
    return jnp.maximum(p - q, 0)
