"""The kernels of the indexer. One scores every position for each row, and the other picks the row's best.

The scores pass through a buffer that is as wide as the longest context. If all rows together would make that
buffer too large, they take turns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.cards import Card
from specjax_kernels.gpu.attention import _columns, _widen
from specjax_kernels.gpu.launch import Target, dot, load, padded
from specjax_kernels.gpu.numbers import to_order
from specjax_kernels.gpu.routing import TAKEN
from specjax_kernels.paging import CAUSAL, PAGE_SIZE, KVPages, Sequences, tile_queries
from specjax_kernels.reference.latent import locate_rows, rows_within

_SPAN, _FEWEST_STEPS = 64, 4  # The positions in a step of the scoring loop, and the steps in a program.
# The picking kernel deals a row's scores into at most `_COLUMNS` columns, reading `_AHEAD` rounds in a step,
# and keeps the `_DEPTH` best of each column in registers.
_COLUMNS, _AHEAD, _DEPTH = 2048, 4, 8


def _score_kernel(*refs: Any, target: Target, count: int, parts: int) -> None:
    """Score one part of the context for a tile of tokens. The scores go through `to_order`."""
    q_ref, weights_ref, tokens_ref, end_ref, slots_ref, table_ref, layer_ref, keys_ref, out_ref = refs
    (total, heads, dim), tile, part = q_ref.shape, pl.program_id(0), pl.program_id(1)
    tokens, end, slot = (ref[tile] for ref in (tokens_ref, end_ref, slots_ref))
    length, layer = end.max(), layer_ref[0]
    last = jnp.where(length > count, pl.cdiv(length, _SPAN), 0)
    steps = jnp.maximum(pl.cdiv(last, parts), _FEWEST_STEPS)

    @pl.when(part * steps < last)
    def score() -> None:
        pair = jnp.arange(len(tokens) * padded(heads))
        token = jnp.minimum(tokens.min() + jax.lax.div(pair, padded(heads)), total - 1)
        head, columns = jax.lax.rem(pair, padded(heads)), jnp.arange(padded(dim))[None, :]
        inside = (head < heads)[:, None] & (columns < dim)
        q = load(q_ref, (token[:, None], head[:, None], columns), inside, 0)
        weights = load(weights_ref, (token, head), head < heads, 0)

        def visit(step: Array, _: None) -> None:
            positions = step * _SPAN + jnp.arange(_SPAN)
            # Only `div` and `rem` let Triton see that a page's keys are contiguous, and load them as vectors.
            index, offsets = jax.lax.div(positions, PAGE_SIZE), jax.lax.rem(positions, PAGE_SIZE)
            pages = table_ref[slot, jnp.minimum(index, jax.lax.div(length - 1, PAGE_SIZE))]
            k = keys_ref[layer, pages[None, :], 0, _columns(dim)[:, None], offsets[None, :]]
            by_head = jnp.maximum(dot(q, _widen(target, k, q)), 0) * weights[:, None]
            scores = by_head.reshape(len(tokens), -1, _SPAN).sum(axis=1)
            orders = jnp.where(scores == 0, 0, to_order(scores))  # -0 ties with 0.
            target.store(out_ref, (tokens[:, None], positions[None, :]), orders, (end > count)[:, None])

        jax.lax.fori_loop(part * steps, jnp.minimum((part + 1) * steps, last), visit, None)


def _bisect(count_above: Callable[[Array], Array], low: Array, high: Array, count: int) -> Array:
    """Find a cutoff from `low` to `high`, which at least `count` scores reach and at most `count` exceed.

    The first of these conditions must hold for `low`, and the second for `high`.
    """

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)  # This mean cannot overflow.
        above = count_above(middle)
        low = jnp.where(above > count, middle + 1, jnp.where(above == count, middle, low))
        return low, jnp.where(above > count, high, middle)

    return jax.lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve, (low, high))[0]


def _pick_kernel(orders_ref: Any, ends_ref: Any, out_ref: Any, *, target: Target, columns: int) -> None:
    """Write the positions of one row's best scores. It usually reads the row twice.

    The first reading keeps the best few of each column, and the cutoff is sought among those. That is the
    true cutoff unless some column may have lost a score above it. Only then does the search go on in memory.
    The last reading writes the positions that pass.
    """
    row, count, size = pl.program_id(0), out_ref.shape[1], _AHEAD * columns
    end = ends_ref[row]
    steps, half = pl.cdiv(end, size), size // 2  # The masks of a whole step's stores would spill registers.

    def read(first: Array, size: int) -> Array:
        positions = first + jnp.arange(size)
        return jnp.where(positions < end, orders_ref[row, positions], TAKEN)

    def keep_best(step: Array, best: list[Array]) -> list[Array]:
        for orders in [read(step * size + turn * columns, columns) for turn in range(_AHEAD)]:
            for rank, held in enumerate(best):
                best[rank], orders = jnp.maximum(held, orders), jnp.minimum(held, orders)
        return best

    def above_in_memory(cutoff: Array) -> Array:
        def add(step: Array, above: Array) -> Array:
            return above + (read(step * size, size) > cutoff)

        return jax.lax.fori_loop(0, steps, add, jnp.zeros(size, jnp.int32)).sum()

    @pl.when(end <= count)
    def take_all() -> None:
        positions = jnp.arange(padded(count))
        target.store(out_ref, (row, positions), positions, positions < count)

    @pl.when(end > count)
    def pick() -> None:
        best = jax.lax.fori_loop(0, steps, keep_best, [jnp.full(columns, TAKEN, jnp.int32)] * _DEPTH)

        def above_in_registers(cutoff: Array) -> Array:
            first, *rest = ((orders > cutoff).astype(jnp.int32) for orders in best)
            return sum(rest, first).sum()

        low = _bisect(above_in_registers, jnp.int32(TAKEN), best[0].max(), count)
        cutoff = _bisect(above_in_memory, low, jnp.maximum(low, best[-1].max()), count)
        above = jax.lax.cond(cutoff < best[-1].max(), above_in_memory, above_in_registers, cutoff)

        def write(step: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
            orders = read(step * half, half)
            # One scan counts the scores above the cutoff in its low half, and the ties in its high half.
            marks = jnp.where(orders > cutoff, 1, jnp.where(orders == cutoff, 1 << 16, 0))
            earlier, both = jnp.cumsum(marks) - marks, marks.sum()
            ties = before[1] + (earlier >> 16)
            index = before[0] + (earlier & 0xFFFF) + jnp.minimum(ties, count - above)
            passes = (marks == 1) | ((marks > 1) & (ties < count - above))
            target.store(out_ref, (row, index), step * half + jnp.arange(half), passes)
            return before[0] + (both & 0xFFFF), before[1] + (both >> 16)

        jax.lax.fori_loop(0, pl.cdiv(end, half), write, (jnp.int32(0), jnp.int32(0)))


def _pick_columns(count: int) -> int:
    return min(padded(count), _COLUMNS)


def buffer_shape(card: Card, tokens: int, max_len: int, count: int) -> tuple[int, int]:
    """Return the rows that take a turn together, and the width of their scores."""
    step = max(_AHEAD * _pick_columns(count), _SPAN)
    width = pl.cdiv(max_len, step) * step
    turns = pl.cdiv(tokens, max(card.tiles.index_scores // width, 1))
    return pl.cdiv(tokens, turns), width


def _choose(
    target: Target,
    q: Array,
    weights: Array,
    keys: Array,
    layer: Array,
    seqs: Sequences,
    count: int,
    width: int,
) -> Array:
    (tokens, heads, dim), card = q.shape, target.card
    each = min(pl.next_power_of_2(tokens), max(card.tiles.queries // (padded(heads) * padded(dim)), 1))
    tiles = tile_queries(tokens, 1, seqs, each, CAUSAL)
    # Even a large batch is cut into parts, because one row may have a far longer context than the rest.
    wanted = max(card.tiles.programs_per_unit * card.units // pl.cdiv(tokens, each), 8)
    parts = min(wanted, pl.cdiv(width, _FEWEST_STEPS * _SPAN))
    orders = target.launch(
        "index_scores",
        functools.partial(_score_kernel, target=target, count=count, parts=parts),
        (len(tiles.slots), parts),
        Shape((tokens, width), jnp.int32),
        [q, weights, tiles.pairs, tiles.end, tiles.slots, seqs.table, layer.reshape(1), keys],
    )
    return target.launch(
        "pick_positions",
        functools.partial(_pick_kernel, target=target, columns=_pick_columns(count)),
        (tokens,),
        Shape((tokens, count), jnp.int32),
        [orders, locate_rows(seqs, tokens)[1]],
        warps=512 // card.wavefront,
    )


def choose_positions(
    target: Target, q: Array, weights: Array, cache: KVPages, layer: Array, seqs: Sequences, *, count: int
) -> Array:
    rows, width = buffer_shape(target.card, len(q), seqs.table.shape[1] * PAGE_SIZE, count)
    results: list[Array] = []
    for first in range(0, len(q), rows):
        if results:  # This keeps XLA from scoring ahead, which would take a second buffer.
            results[-1], q = jax.lax.optimization_barrier((results[-1], q))
        own = q[first : first + rows], weights[first : first + rows]
        results.append(
            _choose(target, *own, cache.keys, layer, rows_within(seqs, first, len(own[0])), count, width)
        )
    return jnp.concatenate(results)
