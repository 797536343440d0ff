"""The kernels for ragged paged attention, which serve prefill, decoding and verifying alike.

One program takes a tile of (token, query head) pairs that share a KV head, so a block of drafts reads each
cached byte once. If that gives too few programs to fill the card, each program takes only a part of the
context, and a second kernel joins the parts, as in FlashDecoding.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.gpu.launch import MIN_SIDE, Target, dot, load, padded
from specjax_kernels.gpu.numbers import from_fp8, narrow
from specjax_kernels.paging import CAUSAL, FP8, PAGE_SIZE, KVPages, Mask, Sequences, tile_queries
from specjax_kernels.reference.attention import MASKED, Softmax, start_softmax, with_sinks

_MOST_PARTS, _SHORTEST_PART, _SLICE = 32, 128, 128
# From this many tokens on, a second loop for the steps that need no mask is worth its compile time.
_PREFILL_TOKENS = 128
_LOG2_E = math.log2(math.e)  # The softmax works in base 2.


def _widen(target: Target, x: Array, like: Any) -> Array:
    """Convert cached keys or values to the dtype of `like`."""
    if x.dtype != FP8:
        return x.astype(like.dtype)
    values, factor = from_fp8(target.card, x)
    return narrow(target.card, values * factor, like.dtype, exact=True)


def _columns(size: int) -> Array:
    """Return the column indices of a head, padded to a power of two.

    The padding repeats the last real column. That is harmless, because the queries are 0 there and the caller
    leaves those columns out of the result.
    """
    return jnp.arange(size) if padded(size) == size else jnp.minimum(jnp.arange(padded(size)), size - 1)


def _read_queries(q_ref: Any, pairs: Array, head: Any, first: Array | int, size: int) -> Array:
    """Load `size` columns of a tile's queries, from column `first` on, and pad them with zeros."""
    group = q_ref.shape[2]
    q = q_ref[
        jax.lax.div(pairs, group)[:, None],
        head,
        jax.lax.rem(pairs, group)[:, None],
        first + _columns(size)[None, :],
    ]
    return q if padded(size) == size else jnp.where(jnp.arange(padded(size))[None, :] < size, q, 0)


def _locate(table_ref: Any, slot: Array, positions: Array, length: Array | None) -> tuple[Array, Array]:
    """Return the pages and offsets of a slot's positions. Positions from `length` on get its last page."""
    index = positions >> PAGE_SIZE.bit_length() - 1
    if length is not None:
        index = jnp.minimum(index, jax.lax.div(length - 1, PAGE_SIZE))
    return table_ref[slot, index], positions & PAGE_SIZE - 1


def _kernel(*refs: Any, target: Target, scale: float, span: int) -> None:
    """Attend from one tile of queries to one part of the context of one KV head, with an online softmax."""
    q_ref, pairs_ref, begin_ref, end_ref, slots_ref, table_ref, layer_ref, keys_ref, values_ref = refs[:9]
    sinks_ref, scales_ref, out_ref, *mass_ref = refs[9:]
    tile, head, part = (pl.program_id(axis) for axis in range(3))
    dim, value_dim, (tokens, _, group, parts, _) = keys_ref.shape[3], values_ref.shape[4], out_ref.shape
    pairs, begin, end, slot = (ref[tile] for ref in (pairs_ref, begin_ref, end_ref, slots_ref))
    sizes, lowest, length = jnp.maximum(end - begin, 0).astype(jnp.uint32), begin.min(), end.max()
    layer, is_latent, key_scale, value_scale = layer_ref[0], q_ref.shape[3] > dim, scale * _LOG2_E, 1.0
    if scales_ref is not None:
        column = jax.lax.rem(slot * q_ref.shape[1] + head, scales_ref.shape[1])
        key_scale, value_scale = key_scale * scales_ref[0, column], scales_ref[1, column]
    # If the head is too wide for its queries to stay in registers, each step reads them again in slices.
    in_slices = value_dim > target.card.tiles.widest_head and value_dim % _SLICE == 0
    # With the widest queries and an FP8 cache to convert, a second loop would spill registers.
    is_crowded = value_dim == target.card.tiles.widest_head and keys_ref.dtype == FP8

    def visit(q: Array | None, latent: Array | None, masked: bool, step: Array, state: Softmax) -> Softmax:
        peak, total, out = state
        positions = step * span + jnp.arange(span)
        pages, offsets = _locate(table_ref, slot, positions, length if masked else None)

        def read_values() -> Array:
            v = values_ref[layer, pages[:, None], head, offsets[:, None], _columns(value_dim)[None, :]]
            if masked:  # Values that no row sees may be NaN, which a weight of 0 would not cancel.
                stored = (positions - lowest).astype(jnp.uint32) < (length - lowest).astype(jnp.uint32)
                v = jnp.where(stored[:, None], v, 0)
            return _widen(target, v, q_ref)

        def add_slice(index: Array, scores: Array) -> Array:
            columns = (index * _SLICE + jnp.arange(_SLICE))[:, None]
            if is_latent:
                k = values_ref[layer, pages[None, :], head, offsets[None, :], columns]
            else:
                k = keys_ref[layer, pages[None, :], head, columns, offsets[None, :]]
            part = _read_queries(q_ref, pairs, head, dim * is_latent + index * _SLICE, _SLICE)
            return scores + dot(part, _widen(target, k, q_ref))

        scores = jnp.zeros((len(pairs), span), jnp.float32)
        if q is not None:
            k = keys_ref[layer, pages[None, :], head, _columns(dim)[:, None], offsets[None, :]]
            scores = dot(q, _widen(target, k, q))
        if latent is not None:
            v = read_values()
            scores += dot(latent, v.T)
        if in_slices:
            scores = jax.lax.fori_loop(0, value_dim // _SLICE, add_slice, scores)
        scores *= key_scale
        if masked:  # One unsigned comparison checks both ends. Two would spill registers on gfx942.
            seen = (positions[None, :] - begin[:, None]).astype(jnp.uint32) < sizes[:, None]
            scores = jnp.where(seen, scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        if latent is None:
            v = read_values()
        update = dot(narrow(target.card, weights, q_ref.dtype), v)
        return new_peak, total * decay + weights.sum(axis=1), out * decay[:, None] + update

    first, last = jax.lax.div(lowest, span), pl.cdiv(length, span)
    if parts > 1:
        steps = jnp.maximum(pl.cdiv(last - first, parts), _SHORTEST_PART // span)
        first, last = first + part * steps, jnp.minimum(first + (part + 1) * steps, last)
    token, member = jax.lax.div(pairs, group), jax.lax.rem(pairs, group)

    def attend() -> Array:
        q = None if in_slices and not is_latent else _read_queries(q_ref, pairs, head, 0, dim)
        latent = _read_queries(q_ref, pairs, head, dim, value_dim) if is_latent and not in_slices else None
        state, inner = start_softmax((len(pairs), padded(value_dim))), last
        if sinks_ref is not None:  # Only the first part counts the sinks, and it is never the idle one.
            sinks = sinks_ref[head * group + member] * _LOG2_E
            state = with_sinks(state, jnp.where(part == 0, sinks, state[0]))
        skipped: Array | int = 0
        if parts == 1 and tokens >= _PREFILL_TOKENS and not is_crowded:
            # Every row sees all positions of the steps from `inner` to `outer`, so those need no mask.
            inner = pl.cdiv(jnp.where(end > 0, begin, 0).max(), span)
            outer = jnp.maximum(jax.lax.div(jnp.where(end > 0, end, length).min(), span), inner)
            state = jax.lax.fori_loop(inner, outer, functools.partial(visit, q, latent, False), state)
            skipped = outer - inner

        def visit_edge(index: Array, state: Softmax) -> Softmax:
            return visit(q, latent, True, jnp.where(index < inner, index, index + skipped), state)

        peak, total, out = jax.lax.fori_loop(first, last - skipped, visit_edge, state)
        total, columns = jnp.maximum(total, 1), jnp.arange(padded(value_dim))[None, :]
        index = token[:, None], head, member[:, None], part, columns
        out *= (value_scale / total)[:, None]
        target.store(out_ref, index, out, (end > 0)[:, None] & (columns < value_dim))
        return peak + jnp.log(total) * _LOG2_E

    # Most tiles and parts of a small batch are idle.
    mass = jax.lax.cond(first < last, attend, lambda: jnp.full(len(pairs), MASKED, jnp.float32))
    if mass_ref:
        target.store(mass_ref[0], (token, head, member, part), mass, end > 0)


def _join_kernel(parts_ref: Any, mass_ref: Any, out_ref: Any, *, target: Target) -> None:
    """Combine the results of the parts of the context, for one query.

    A part's `mass` is the base-2 logarithm of the sum of its weights. An idle part has written only its mass.
    """
    row, (_, count, dim) = pl.program_id(0), parts_ref.shape
    parts, columns = jnp.arange(pl.next_power_of_2(count)), jnp.arange(padded(dim))
    mass = load(mass_ref, (row, parts), parts < count, MASKED)
    written = ((mass > MASKED / 2) & (parts < count))[:, None] & (columns < dim)[None, :]
    weights = jnp.exp2(mass - mass.max())
    values = load(parts_ref, (row, parts[:, None], columns[None, :]), written, 0)
    target.store(
        out_ref, (row, columns), (values * weights[:, None]).sum(axis=0) / weights.sum(), columns < dim
    )


def paged_attention(
    target: Target,
    q: Array,
    cache: KVPages,
    layer: Array,
    seqs: Sequences,
    sinks: Array | None = None,
    scales: Array | None = None,
    *,
    scale: float,
    mask: Mask = CAUSAL,
) -> Array:
    """Choose the tile sizes and the number of parts, and launch the attention kernels."""
    (tokens, heads, dim), kv_heads, card = q.shape, cache.keys.shape[2], target.card
    group, value_dim = heads // kv_heads, cache.values.shape[4]
    width = padded(value_dim)
    span = min(max(card.tiles.keys // (width * q.dtype.itemsize), MIN_SIDE), card.tiles.span)
    rows = max(
        min(pl.next_power_of_2(group * (1 if mask.lone else tokens)), card.tiles.queries // width, 64),
        MIN_SIDE,
    )
    context = min(seqs.table.shape[1] * PAGE_SIZE, 2 * mask.window if mask.window else 2**31)
    fewest_programs = (tokens if mask.lone else pl.cdiv(tokens * group, rows)) * kv_heads
    wanted = card.tiles.programs_per_unit * card.units // fewest_programs
    parts = max(min(wanted, context // _SHORTEST_PART, _MOST_PARTS), 1)

    tiles, shape = tile_queries(tokens, group, seqs, rows, mask), (tokens, kv_heads, group, parts)
    out, *mass = target.launch(
        "paged_attention",
        functools.partial(_kernel, target=target, scale=scale, span=span),
        (len(tiles.slots), kv_heads, parts),
        [Shape((*shape, value_dim), jnp.float32), Shape(shape, jnp.float32)]
        if parts > 1
        else [Shape((*shape, value_dim), q.dtype)],
        [
            q.reshape(tokens, kv_heads, group, dim),
            tiles.pairs,
            tiles.begin,
            tiles.end,
            tiles.slots,
            seqs.table,
            layer.reshape(1),
            *cache,
            sinks,
            scales,
        ],
        stages=card.tiles.stages,
    )
    return (join_parts(target, out, mass[0], q.dtype) if mass else out).reshape(tokens, heads, value_dim)


def join_parts(target: Target, out: Array, mass: Array, dtype: Any) -> Array:
    """Combine the results in `out`, whose last two axes are the parts and the columns, into a row a query."""
    parts, dim = out.shape[-2:]
    return target.launch(
        "join_parts",
        functools.partial(_join_kernel, target=target),
        (mass.size // parts,),
        Shape((mass.size // parts, dim), dtype),
        [out.reshape(-1, parts, dim), mass.reshape(-1, parts)],
        warps=4,
    )


def _block_kernel(*refs: Any, target: Target, block: int, parts: int) -> None:
    """Score every `parts`-th block of the context for one tile of queries."""
    q_ref, pairs_ref, end_ref, slots_ref, table_ref, layer_ref, keys_ref, values_ref, out_ref = refs
    tile, part, layer = pl.program_id(0), pl.program_id(1), layer_ref[0]
    pairs, end, slot = (ref[tile] for ref in (pairs_ref, end_ref, slots_ref))
    dim, value_dim, length, span = keys_ref.shape[3], values_ref.shape[4], end.max(), min(block & -block, 32)
    q, latent = _read_queries(q_ref, pairs, 0, 0, dim), _read_queries(q_ref, pairs, 0, dim, value_dim)

    def score(step: Array, best: Array) -> Array:
        positions = step * span + jnp.arange(span)
        pages, offsets = _locate(table_ref, slot, positions, length)
        k = keys_ref[layer, pages[None, :], 0, _columns(dim)[:, None], offsets[None, :]]
        v = values_ref[layer, pages[None, :], 0, offsets[None, :], _columns(value_dim)[:, None]]
        scores = dot(q, _widen(target, k, q)) + dot(latent, _widen(target, v, q))
        return jnp.maximum(best, jnp.where(positions[None, :] < end[:, None], scores, MASKED).max(axis=1))

    def visit(turn: Array, _: None) -> None:
        index, steps = turn * parts + part, block // span
        blank = jnp.full(end.shape, MASKED, jnp.float32)
        out_ref[tile, index] = jax.lax.fori_loop(index * steps, (index + 1) * steps, score, blank)

    jax.lax.fori_loop(0, pl.cdiv(pl.cdiv(length, block) - part, parts), visit, None)


def block_scores(
    target: Target, q: Array, cache: KVPages, layer: Array, seqs: Sequences, *, block: int
) -> Array:
    (tokens, heads, _), blocks = q.shape, pl.cdiv(seqs.table.shape[1] * PAGE_SIZE, block)
    rows = min(padded(tokens * heads), 32)
    tiles = tile_queries(tokens, heads, seqs, rows, CAUSAL)
    parts = max(
        min(target.card.tiles.programs_per_unit * target.card.units // pl.cdiv(tokens * heads, rows), blocks),
        1,
    )
    out = target.launch(
        "block_scores",
        functools.partial(_block_kernel, target=target, block=block, parts=parts),
        (len(tiles.slots), parts),
        Shape((len(tiles.slots), blocks, rows), jnp.float32),
        [q[:, None], tiles.pairs, tiles.end, tiles.slots, seqs.table, layer.reshape(1), *cache],
    )
    tile, row = jnp.divmod(tiles.origin, rows)
    return out[tile, :, row]
