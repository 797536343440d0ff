"""The references for an indexer, for attention over the latents that it chooses, and for expanded heads.

A cache with an indexer has one head. Its keys are the indexer's, and each of its values is a position's
rotated key followed by its latent. Attention reads scattered positions, and this keeps each in one piece.

These references treat the rows one by one, so that no bit of a row's result depends on the batch. `together`
makes them treat that many rows at a time instead, which is much faster on a GPU.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from specjax_kernels.paging import FP8, PAGE_SIZE, KVPages, Sequences
from specjax_kernels.reference import attention
from specjax_kernels.reference.attention import MASKED, Softmax
from specjax_kernels.weights import Weight

_SPAN = 64  # The positions in one step of attention's loop, and the fewest in a step of the indexer's.


class LatentSizes(NamedTuple):
    """The sizes of a layer of latent attention on one device."""

    heads: int
    rank: int  # The width of a latent.
    rope_dim: int  # The width of the rotated key, which the heads share.
    key_dim: int  # The width of the rest of a head's key, once it is expanded.
    value_dim: int


class Chosen(NamedTuple):
    """The positions that each row reads: the first `counts[t]` of `positions[t]`, in ascending order."""

    positions: Int[Array, "T count"]
    counts: Int[Array, " T"]


def locate_rows(seqs: Sequences, tokens: int) -> tuple[Int[Array, " T"], Int[Array, " T"]]:
    """Return each row's sequence, and how many positions the row sees. A row of no sequence sees none."""
    row = jnp.arange(tokens)
    slots = (row[:, None] >= (seqs.starts + seqs.counts)[:-1]).sum(axis=1)
    later = (seqs.starts + seqs.counts)[slots] - row - 1
    return slots, jnp.where((later >= 0) & (later < seqs.counts[slots]), seqs.lengths[slots] - later, 0)


def rows_within(seqs: Sequences, first: Array | int, tokens: int) -> Sequences:
    """Return the batch that consists of the `tokens` rows from `first` on."""
    starts, ends = seqs.starts - first, seqs.starts + seqs.counts - first
    lengths = seqs.lengths - jnp.maximum(ends - tokens, 0)
    starts, ends = starts.clip(0, tokens), ends.clip(0, tokens)
    return Sequences(seqs.table, starts, ends - starts, lengths)


def _widen(x: Array, like: Array) -> Array:
    return (x.view(jnp.float8_e4m3fn) if x.dtype == FP8 else x).astype(like.dtype)


def _product(equation: str, a: Array, b: Array) -> Array:
    return jnp.einsum(equation, a, b, precision="highest", preferred_element_type=jnp.float32)


def choose_positions(
    q: Float[Array, "T heads dim"],
    weights: Float[Array, "T heads"],
    cache: KVPages,
    layer: Int[Array, ""],
    seqs: Sequences,
    *,
    count: int,
    together: int | None = None,
) -> Int[Array, "T count"]:
    """Return the `count` best positions of each row, among those up to its own, in ascending order.

    A position's score is the sum over the heads of `weights * relu(q . key)`. The earlier position wins a
    tie. A row that sees at most `count` positions gets `arange(count)`.
    """
    pages = -(-max(count, _SPAN) // PAGE_SIZE)
    span = pages * PAGE_SIZE

    def choose(row: tuple[Array, ...]) -> Array:
        q, weights, slot, end = row

        def visit(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            keys = _widen(cache.keys[layer, seqs.table[slot, step * pages + jnp.arange(pages)], 0], q)
            by_head = jax.nn.relu(_product("hd,pds->hps", q, keys)).reshape(len(q), span)
            scores, positions = (by_head * weights[:, None]).sum(axis=0), step * span + jnp.arange(span)
            scores = jnp.where(
                positions < end, jnp.where(scores == 0, 0, scores), -jnp.inf
            )  # -0 ties with 0.
            scores, positions = jnp.append(best[0], scores), jnp.append(best[1], positions)
            kept = jnp.sort(jax.lax.top_k(scores, count)[1])
            return scores[kept], positions[kept]

        steps = jnp.where(end > count, -(-end // span), 0)
        return jax.lax.fori_loop(0, steps, visit, (jnp.full(count, -jnp.inf), jnp.arange(count)))[1]

    return jax.lax.map(choose, (q, weights, *locate_rows(seqs, len(q))), batch_size=together)


def chosen_attention(
    q: Float[Array, "T heads rope_dim+rank"],
    cache: KVPages,
    layer: Int[Array, ""],
    seqs: Sequences,
    chosen: Chosen,
    *,
    scale: float,
    rank: int,
    together: int | None = None,
) -> Float[Array, "T heads rank"]:
    """Attend from each row to its chosen positions in a cache with an indexer."""

    def attend(row: tuple[Array, ...]) -> Array:
        q, slot, positions, count = row

        def visit(step: Array, state: Softmax) -> Softmax:
            (peak, total, out), index = state, step * _SPAN + jnp.arange(_SPAN)
            at = positions[jnp.minimum(index, count - 1)]
            both = _widen(cache.values[layer, seqs.table[slot, at // PAGE_SIZE], 0, at % PAGE_SIZE], q)
            scores = jnp.where(index < count, _product("hd,sd->hs", q, both) * scale, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
            update = _product("hs,sd->hd", weights.astype(q.dtype), both[:, -rank:])
            return new_peak, total * decay + weights.sum(axis=1), out * decay[:, None] + update

        _, total, out = jax.lax.fori_loop(
            0, -(-count // _SPAN), visit, attention.start_softmax((len(q), rank))
        )
        return (out / jnp.maximum(total, 1)[:, None]).astype(q.dtype)

    slots, ends = locate_rows(seqs, len(q))
    rows = q, slots, chosen.positions, jnp.minimum(chosen.counts, ends)
    return jax.lax.map(attend, rows, batch_size=together)


def expanded_attention(
    q: Float[Array, "T heads rope_dim+key_dim"],
    cache: KVPages,
    layer: Int[Array, ""],
    seqs: Sequences,
    to_keys: Weight,
    to_values: Weight,
    *,
    scale: float,
    sizes: LatentSizes,
) -> Float[Array, "T heads value_dim"]:
    """Attend causally to the keys and values into which a latent cache expands, with or without an indexer.

    `to_keys` stacks a `[rank, key_dim]` matrix for each head, and `to_values` a `[value_dim, rank]` matrix.
    Neither is quantised. The kernel applies them to the latents. This reference applies them to the queries
    and the results, which comes to the same.
    """
    q_rope, q_rest = jnp.split(q, [sizes.rope_dim], axis=2)
    keys = to_keys.data[:, : sizes.key_dim].reshape(sizes.heads, sizes.rank, -1).astype(q.dtype)
    values = to_values.data[:, : sizes.rank].reshape(sizes.heads, -1, sizes.rank).astype(q.dtype)
    q = jnp.concatenate([q_rope, _product("thd,hrd->thr", q_rest, keys).astype(q.dtype)], axis=2)
    if cache.values.shape[4] == sizes.rank:
        mixed = attention.paged_attention(q, cache, layer, seqs, scale=scale)
    else:
        width = seqs.table.shape[1] * PAGE_SIZE
        every = Chosen(jnp.broadcast_to(jnp.arange(width), (len(q), width)), jnp.full(len(q), width))
        mixed = chosen_attention(q, cache, layer, seqs, every, scale=scale, rank=sizes.rank, together=_SPAN)
    return _product("thr,hvr->thv", mixed, values).astype(q.dtype)
