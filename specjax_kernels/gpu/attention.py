"""Ragged paged attention for prefill, decode and verify alike.

One program takes a tile of (token, query head) pairs that share a KV head, so a block of drafts reads
each cached byte once. Where that makes too few programs to fill the card, each takes a part of the context.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.gpu.launch import MIN_SIDE, Target, dot
from specjax_kernels.paging import CAUSAL, FP8, PAGE_SIZE, KVPages, Mask, Sequences, tile_queries
from specjax_kernels.reference.attention import MASKED, Softmax, start_softmax

_MOST_PARTS, _SHORTEST_PART = 32, 128


def _kernel(*refs: Any, target: Target, scale: float, span: int) -> None:
    q_ref, pairs_ref, begin_ref, end_ref, slots_ref, table_ref, layer_ref, keys_ref, values_ref, *results = (
        refs
    )
    out_ref, mass_ref = results
    tile, head, part = (pl.program_id(axis) for axis in range(3))
    (group, dim), (parts, _, width) = q_ref.shape[2:], out_ref.shape[2:]
    pairs, begin, end, slot, layer = (
        pairs_ref[tile],
        begin_ref[tile],
        end_ref[tile],
        slots_ref[tile],
        layer_ref[0],
    )
    sizes, lowest, length = jnp.maximum(end - begin, 0).astype(jnp.uint32), begin.min(), end.max()
    # Padding columns repeat the last real one: q is 0 there, and the caller cuts them from the result.
    dims = jnp.arange(width) if width == dim else jnp.minimum(jnp.arange(width), dim - 1)
    q = q_ref[jax.lax.div(pairs, group)[:, None], head, jax.lax.rem(pairs, group)[:, None], dims[None, :]]
    if width > dim:
        q = jnp.where(jnp.arange(width)[None, :] < dim, q, 0)

    def widen(x: Array) -> Array:
        return (target.widen_fp8(x) if x.dtype == FP8 else x).astype(q.dtype)

    def visit(step: Array, state: Softmax) -> Softmax:
        peak, total, out = state
        positions = step * span + jnp.arange(span)
        index = jnp.minimum(jax.lax.div(positions, PAGE_SIZE), jax.lax.div(length - 1, PAGE_SIZE))
        pages, offsets = table_ref[slot, index], jax.lax.rem(positions, PAGE_SIZE)
        k = widen(keys_ref[layer, pages[None, :], head, dims[:, None], offsets[None, :]])
        # One unsigned comparison checks both ends. Two spill registers on gfx942.
        seen = (positions[None, :] - begin[:, None]).astype(jnp.uint32) < sizes[:, None]
        scores = jnp.where(seen, dot(q, k) * scale, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        # What no row sees may be NaN, which a weight of 0 would not cancel.
        stored = (positions - lowest).astype(jnp.uint32) < (length - lowest).astype(jnp.uint32)
        v = values_ref[layer, pages[:, None], head, offsets[:, None], dims[None, :]]
        v = widen(jnp.where(stored[:, None], v, 0))
        return (
            new_peak,
            total * decay + weights.sum(axis=1),
            out * decay[:, None] + dot(weights.astype(q.dtype), v),
        )

    first, last = jax.lax.div(lowest, span), pl.cdiv(length, span)
    if parts > 1:
        steps = jnp.maximum(pl.cdiv(last - first, parts), _SHORTEST_PART // span)
        first, last = first + part * steps, jnp.minimum(first + (part + 1) * steps, last)
    peak, total, out = jax.lax.fori_loop(first, last, visit, start_softmax(q.shape))
    total = jnp.maximum(total, 1)
    mass_ref[tile, head, part] = peak + jnp.log(total)

    def store() -> None:
        out_ref[tile, head, part] = (out / total[:, None]).astype(out_ref.dtype)

    if parts > 1:  # Most tiles and parts of a small batch are idle, and their zeros would outweigh the cache.
        pl.when(first < last)(store)
    else:
        store()


def paged_attention(
    target: Target,
    q: Array,
    cache: KVPages,
    layer: Array,
    seqs: Sequences,
    *,
    scale: float,
    mask: Mask = CAUSAL,
) -> Array:
    (tokens, heads, dim), kv_heads, card = q.shape, cache.keys.shape[2], target.card
    group, width = heads // kv_heads, max(pl.next_power_of_2(dim), MIN_SIDE)
    span = min(max(card.tiles.keys // (width * q.dtype.itemsize), MIN_SIDE), 32)  # 64 spills registers.
    rows = max(min(pl.next_power_of_2(tokens * group), card.tiles.queries // width, 64), MIN_SIDE)
    context = min(seqs.table.shape[1] * PAGE_SIZE, 2 * mask.window if mask.window else 2**31)
    fewest_programs = pl.cdiv(tokens * group, rows) * kv_heads
    parts = max(min(2 * card.units // fewest_programs, context // _SHORTEST_PART, _MOST_PARTS), 1)

    tiles = tile_queries(tokens, group, seqs, rows, mask)
    grid = len(tiles.slots), kv_heads, parts
    out, mass = target.launch(
        "paged_attention",
        functools.partial(_kernel, target=target, scale=scale, span=span),
        grid,
        [
            Shape((*grid, rows, width), jnp.float32 if parts > 1 else q.dtype),
            Shape((*grid, rows), jnp.float32),
        ],
        [
            q.reshape(tokens, kv_heads, group, dim),
            tiles.pairs,
            tiles.begin,
            tiles.end,
            tiles.slots,
            seqs.table,
            layer.reshape(1),
            *cache,
        ],
    )
    tile, row = jnp.divmod(tiles.origin, rows)
    out, mass = (
        out[tile, :, :, row, :dim],
        mass[tile, :, :, row][..., None],
    )  # [T, group, kv_heads, parts, dim]
    if parts > 1:
        out = jnp.where(mass > MASKED / 2, out * jax.nn.softmax(mass, axis=3), 0)
    return out.sum(axis=3).swapaxes(1, 2).reshape(q.shape).astype(q.dtype)
