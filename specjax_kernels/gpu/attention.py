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

_MOST_PARTS, _SHORTEST_PART, _SLICE = 32, 128, 128


def _widen(target: Target, x: Array, like: Any) -> Array:
    return (target.widen_fp8(x) if x.dtype == FP8 else x).astype(like.dtype)


def _padded(size: int) -> int:
    return max(pl.next_power_of_2(size), MIN_SIDE)


def _columns(size: int) -> Array:
    """Padding columns repeat the last real one: q is 0 there, and the caller cuts them from the result."""
    return jnp.arange(size) if _padded(size) == size else jnp.minimum(jnp.arange(_padded(size)), size - 1)


def _read_queries(q_ref: Any, pairs: Array, head: Any, first: Array | int, size: int) -> Array:
    group = q_ref.shape[2]
    q = q_ref[
        jax.lax.div(pairs, group)[:, None],
        head,
        jax.lax.rem(pairs, group)[:, None],
        first + _columns(size)[None, :],
    ]
    return q if _padded(size) == size else jnp.where(jnp.arange(_padded(size))[None, :] < size, q, 0)


def _locate(table_ref: Any, slot: Array, positions: Array, length: Array) -> tuple[Array, Array]:
    index = jnp.minimum(jax.lax.div(positions, PAGE_SIZE), jax.lax.div(length - 1, PAGE_SIZE))
    return table_ref[slot, index], jax.lax.rem(positions, PAGE_SIZE)


def _kernel(*refs: Any, target: Target, scale: float, span: int) -> None:
    q_ref, pairs_ref, begin_ref, end_ref, slots_ref, table_ref, layer_ref, keys_ref, values_ref = refs[:9]
    out_ref, mass_ref = refs[9:]
    tile, head, part = (pl.program_id(axis) for axis in range(3))
    dim, value_dim, parts = keys_ref.shape[3], values_ref.shape[4], out_ref.shape[2]
    pairs, begin, end, slot = (ref[tile] for ref in (pairs_ref, begin_ref, end_ref, slots_ref))
    sizes, lowest, length = jnp.maximum(end - begin, 0).astype(jnp.uint32), begin.min(), end.max()
    layer, is_latent = layer_ref[0], q_ref.shape[3] > dim
    # Where the widest part of the queries does not stay in registers, each step reads it again in slices.
    in_slices = value_dim > target.card.tiles.widest_head and value_dim % _SLICE == 0
    q = None if in_slices and not is_latent else _read_queries(q_ref, pairs, head, 0, dim)
    latent = _read_queries(q_ref, pairs, head, dim, value_dim) if is_latent and not in_slices else None

    def visit(step: Array, state: Softmax) -> Softmax:
        peak, total, out = state
        positions = step * span + jnp.arange(span)
        pages, offsets = _locate(table_ref, slot, positions, length)

        def read_values() -> Array:
            """What no row sees may be NaN, which a weight of 0 would not cancel."""
            stored = (positions - lowest).astype(jnp.uint32) < (length - lowest).astype(jnp.uint32)
            v = values_ref[layer, pages[:, None], head, offsets[:, None], _columns(value_dim)[None, :]]
            return _widen(target, jnp.where(stored[:, None], v, 0), q_ref)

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
        # One unsigned comparison checks both ends. Two spill registers on gfx942.
        seen = (positions[None, :] - begin[:, None]).astype(jnp.uint32) < sizes[:, None]
        scores = jnp.where(seen, scores * scale, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        if latent is None:
            v = read_values()
        return (
            new_peak,
            total * decay + weights.sum(axis=1),
            out * decay[:, None] + dot(weights.astype(q_ref.dtype), v),
        )

    first, last = jax.lax.div(lowest, span), pl.cdiv(length, span)
    if parts > 1:
        steps = jnp.maximum(pl.cdiv(last - first, parts), _SHORTEST_PART // span)
        first, last = first + part * steps, jnp.minimum(first + (part + 1) * steps, last)
    peak, total, out = jax.lax.fori_loop(first, last, visit, start_softmax(out_ref.shape[3:]))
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
    group, value_dim = heads // kv_heads, cache.values.shape[4]
    width = _padded(value_dim)
    span = min(max(card.tiles.keys // (width * q.dtype.itemsize), MIN_SIDE), 32)  # 64 spills registers.
    rows = max(
        min(pl.next_power_of_2(group * (1 if mask.lone else tokens)), card.tiles.queries // width, 64),
        MIN_SIDE,
    )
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
        out[tile, :, :, row, :value_dim],
        mass[tile, :, :, row][..., None],
    )  # [T, group, kv_heads, parts, dim]
    if parts > 1:
        out = jnp.where(mass > MASKED / 2, out * jax.nn.softmax(mass, axis=3), 0)
    return out.sum(axis=3).swapaxes(1, 2).reshape(tokens, heads, value_dim).astype(q.dtype)


def _block_kernel(*refs: Any, target: Target, block: int, parts: int) -> None:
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
    rows = min(_padded(tokens * heads), 32)
    tiles = tile_queries(tokens, heads, seqs, rows, CAUSAL)
    parts = max(min(2 * target.card.units // pl.cdiv(tokens * heads, rows), blocks), 1)
    out = target.launch(
        "block_scores",
        functools.partial(_block_kernel, target=target, block=block, parts=parts),
        (len(tiles.slots), parts),
        Shape((len(tiles.slots), blocks, rows), jnp.float32),
        [q[:, None], tiles.pairs, tiles.end, tiles.slots, seqs.table, layer.reshape(1), *cache],
    )
    tile, row = jnp.divmod(tiles.origin, rows)
    return out[tile, :, row]
