"""The kernel for attention over the latents that an indexer has chosen.

Each token has positions of its own, so a program takes the heads of one token. As in paged attention, a small
batch also divides the positions into parts, which a second kernel joins.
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

from specjax_kernels.gpu.attention import _columns, _locate, _widen, join_parts
from specjax_kernels.gpu.launch import MIN_SIDE, Target, dot, load, padded
from specjax_kernels.gpu.numbers import narrow
from specjax_kernels.paging import KVPages, Sequences
from specjax_kernels.reference.attention import MASKED, Softmax, start_softmax
from specjax_kernels.reference.latent import Chosen, locate_rows

_SHORTEST_PART, _SLICE = 64, 128


def _kernel(*refs: Any, target: Target, scale: float, rows: int, span: int) -> None:
    """Attend from `rows` heads of one token to one part of its positions, with an online softmax."""
    q_ref, positions_ref, counts_ref, slots_ref, table_ref, layer_ref, cache_ref, out_ref, *mass_ref = refs
    (_, heads, parts, rank), token, part = out_ref.shape, pl.program_id(0), pl.program_id(2)
    head, rope_dim = pl.program_id(1) * rows + jnp.arange(rows), q_ref.shape[2] - rank
    count, slot, layer = counts_ref[token], slots_ref[token], layer_ref[0]
    steps = jnp.maximum(pl.cdiv(pl.cdiv(count, span), parts), _SHORTEST_PART // span)
    first, last = part * steps, jnp.minimum((part + 1) * steps, pl.cdiv(count, span))
    # If the queries are too wide to stay in registers, each step reads them again in slices.
    in_slices = rank > target.card.tiles.widest_head and rank % _SLICE == 0

    def read_queries(start: Array | int, size: int) -> Array:
        columns = jnp.arange(padded(size))[None, :]
        inside = (head < heads)[:, None] & (columns < size)
        return load(q_ref, (token, head[:, None], start + columns), inside, 0)

    def visit(q_rope: Array, q_latent: Array | None, step: Array, state: Softmax) -> Softmax:
        index = step * span + jnp.arange(span)
        pages, offsets = _locate(table_ref, slot, positions_ref[token, jnp.minimum(index, count - 1)], None)

        def read(start: Array | int, size: int) -> Array:
            cached = cache_ref[layer, pages[:, None], 0, offsets[:, None], start + _columns(size)[None, :]]
            return _widen(target, cached, q_ref)

        def add_slice(number: Array, scores: Array) -> Array:
            start = rope_dim + number * _SLICE
            return scores + dot(read_queries(start, _SLICE), read(start, _SLICE).T)

        scores = dot(q_rope, read(0, rope_dim).T)
        if q_latent is None:
            scores = jax.lax.fori_loop(0, rank // _SLICE, add_slice, scores)
        latents = read(rope_dim, rank)
        if q_latent is not None:
            scores += dot(q_latent, latents.T)
        scores = jnp.where(index[None, :] < count, scores * (scale * math.log2(math.e)), MASKED)
        return add_to_softmax(target, state, scores, latents)

    def attend() -> Array:
        queries = read_queries(0, rope_dim), None if in_slices else read_queries(rope_dim, rank)
        blank, columns = start_softmax((rows, padded(rank))), jnp.arange(padded(rank))[None, :]
        peak, total, out = jax.lax.fori_loop(first, last, functools.partial(visit, *queries), blank)
        inside = (head < heads)[:, None] & (columns < rank)
        target.store(out_ref, (token, head[:, None], part, columns), out * (1 / total)[:, None], inside)
        return peak + jnp.log(total) * math.log2(math.e)

    mass = jax.lax.cond(first < last, attend, lambda: jnp.full(rows, MASKED, jnp.float32))
    if mass_ref:
        target.store(mass_ref[0], (token, head, part), mass, head < heads)


def add_to_softmax(target: Target, state: Softmax, scores: Array, values: Array) -> Softmax:
    """Advance an online softmax, whose scores are in base 2, by one tile of positions."""
    peak, total, out = state
    new_peak = jnp.maximum(peak, scores.max(axis=1))
    weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
    update = dot(narrow(target.card, weights, values.dtype), values)
    return new_peak, total * decay + weights.sum(axis=1), out * decay[:, None] + update


def chosen_attention(
    target: Target,
    q: Array,
    cache: KVPages,
    layer: Array,
    seqs: Sequences,
    chosen: Chosen,
    *,
    scale: float,
    rank: int,
) -> Array:
    (tokens, heads, _), tiles = q.shape, target.card.tiles
    rows = max(min(padded(heads), tiles.queries // padded(rank)), MIN_SIDE)
    span = min(max(tiles.keys // (padded(rank) * q.dtype.itemsize), MIN_SIDE), tiles.span)
    wanted = tiles.programs_per_unit * target.card.units // (tokens * pl.cdiv(heads, rows))
    parts = max(min(wanted, chosen.positions.shape[1] // _SHORTEST_PART, 32), 1)
    (slots, ends), shape = locate_rows(seqs, tokens), (tokens, heads, parts)
    counts = jnp.minimum(chosen.counts, ends)
    out, *mass = target.launch(
        "chosen_attention",
        functools.partial(_kernel, target=target, scale=scale, rows=rows, span=span),
        (tokens, pl.cdiv(heads, rows), parts),
        [Shape((*shape, rank), jnp.float32), Shape(shape, jnp.float32)]
        if parts > 1
        else [Shape((*shape, rank), q.dtype)],
        [q, chosen.positions, counts, slots, seqs.table, layer.reshape(1), cache.values],
        stages=tiles.stages,
    )
    return (join_parts(target, out, mass[0], q.dtype) if mass else out).reshape(tokens, heads, rank)
