"""Ragged paged attention for prefill, decode and verify alike.

One program takes a tile of (token, query head) pairs that share a KV head, so a block of drafts reads
each cached byte once.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from specjax_kernels.paging import CAUSAL, PAGE_SIZE, KVPages, Mask, Sequences, tile_queries
from specjax_kernels.reference.attention import MASKED, Softmax, start_softmax

_MIN_SIDE = 16  # A dot with a shorter side loses AMD's matrix instructions.
_TILE_BYTES = 8192  # Of queries, keys or values. Twice this spills registers on gfx1201.

warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


def _kernel(
    q_ref: Any,
    begin_ref: Any,
    end_ref: Any,
    slots_ref: Any,
    table_ref: Any,
    layer_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    out_ref: Any,
    *,
    scale: float,
    span: int,
) -> None:
    q, begin, end = q_ref[...], begin_ref[...], end_ref[...]
    sizes = jnp.maximum(end - begin, 0).astype(jnp.uint32)
    slot, head, layer = slots_ref[pl.program_id(0)], pl.program_id(1), layer_ref[0]
    length, width, dim = end.max(), q.shape[1], values_ref.shape[-1]
    # Padding columns repeat the last real one: q is 0 there, and the caller cuts them from the result.
    dims = jnp.arange(width) if width == dim else jnp.minimum(jnp.arange(width), dim - 1)
    precision = "highest" if q.dtype == jnp.float32 else None
    dot = functools.partial(jnp.dot, precision=precision, preferred_element_type=jnp.float32)

    def visit(step: Array, state: Softmax) -> Softmax:
        peak, total, out = state
        positions = step * span + jnp.arange(span)
        index = jnp.minimum(jax.lax.div(positions, PAGE_SIZE), jax.lax.div(length - 1, PAGE_SIZE))
        pages, offsets = table_ref[slot, index], jax.lax.rem(positions, PAGE_SIZE)
        k = keys_ref[layer, pages[None, :], head, dims[:, None], offsets[None, :]].astype(q.dtype)
        v = values_ref[layer, pages[:, None], head, offsets[:, None], dims[None, :]].astype(q.dtype)
        # One unsigned comparison checks both ends. Two spill registers on gfx942.
        seen = (positions[None, :] - begin[:, None]).astype(jnp.uint32) < sizes[:, None]
        scores = jnp.where(seen, dot(q, k) * scale, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        return (
            new_peak,
            total * decay + weights.sum(axis=1),
            out * decay[:, None] + dot(weights.astype(q.dtype), v),
        )

    first = jax.lax.div(begin.min(), span)
    _, total, out = jax.lax.fori_loop(first, pl.cdiv(length, span), visit, start_softmax(q.shape))
    out_ref[...] = (out / jnp.maximum(total, 1)[:, None]).astype(out_ref.dtype)


def paged_attention(
    q: Array,
    cache: KVPages,
    layer: Array,
    seqs: Sequences,
    *,
    scale: float,
    mask: Mask = CAUSAL,
    interpret: bool = False,
) -> Array:
    (tokens, heads, dim), kv_heads = q.shape, cache.keys.shape[2]
    width = max(pl.next_power_of_2(dim), _MIN_SIDE)
    span = min(max(_TILE_BYTES // (width * q.dtype.itemsize), _MIN_SIDE), 64)
    rows = min(max(pl.next_power_of_2(tokens * heads // kv_heads), _MIN_SIDE), span)
    tiles = tile_queries(jnp.pad(q, ((0, 0), (0, 0), (0, width - dim))), kv_heads, seqs, rows, mask)
    block = pl.BlockSpec((None, None, rows, width), lambda tile, head: (tile, head, 0, 0))
    by_row = pl.BlockSpec((None, rows), lambda tile, head: (tile, 0))
    out = pl.pallas_call(
        functools.partial(_kernel, scale=scale, span=span),
        out_shape=jax.ShapeDtypeStruct(tiles.q.shape, q.dtype),
        grid=tiles.q.shape[:2],
        in_specs=[block, by_row, by_row, *[pl.no_block_spec] * 5],
        out_specs=block,
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="paged_attention",
    )(tiles.q, tiles.begin, tiles.end, tiles.slots, seqs.table, layer.reshape(1), *cache)
    return tiles.restore(out)[:, :, :dim]
