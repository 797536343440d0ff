"""Products with matrices that stay packed in memory, and are widened in registers.

A plain product is a grouped one with a single group. A program takes a tile of rows, some of its group's
outputs and, where that makes too few programs to fill the card, a part of the inputs. Each warp has
outputs of its own, so that no weight is widened twice.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.cards import Card, MatmulTiles
from specjax_kernels.gpu import nibbles
from specjax_kernels.gpu.launch import MIN_SIDE, Target, dot, load, padded
from specjax_kernels.gpu.numbers import from_fp8, narrow, power_of_two
from specjax_kernels.weights import BLOCK, NIBBLES, Format, Weight

FEW_ROWS = 64  # Up to here one tile holds all the rows.
_MOST_PARTS = 8


def _widen(
    card: Card, data: Array, scales: Array | None, format: Format, dtype: Any, zero: Array
) -> list[Array]:
    """A matrix for each plane of the rows."""
    if scales is None:
        return [data.astype(dtype)]
    if format in NIBBLES:
        return nibbles.widen(data, scales, format, dtype, zero)
    blocks, exact = data.reshape(*scales.shape, BLOCK), scales.dtype == jnp.uint8
    values, factor = (blocks.astype(jnp.float32), 1.0) if format == "int8" else from_fp8(card, blocks)
    scales = (power_of_two(scales) if exact else scales.astype(jnp.float32)) * factor
    return [narrow(card, values * scales[:, :, None], dtype, exact).reshape(data.shape)]


def _find_tile(counts_ref: Any, tile: Array, rows: int) -> tuple[Array, Array, Array]:
    """Its group, its first row, and the end of its group's rows. No tile holds two groups."""
    if (groups := counts_ref.shape[0]) == 1:
        return jnp.int32(0), tile * rows, counts_ref[0]
    index = jnp.arange(padded(groups))
    counts = load(counts_ref, (index,), index < groups, 0)
    needed = pl.cdiv(counts, rows)
    ends = jnp.cumsum(needed)
    before = ends <= tile
    start = tile * rows + jnp.where(before, counts - needed * rows, 0).sum()
    return before.astype(jnp.int32).sum(), start, jnp.where(ends - needed <= tile, counts, 0).sum()


def _kernel(*refs: Any, target: Target, format: Format, rows: int, tiles: MatmulTiles) -> None:
    x_ref, lacking_ref, counts_ref, data_ref, scales_ref, out_ref = refs
    (parts, _, outputs), (planes, count, inputs) = out_ref.shape, x_ref.shape
    # Tiles of rows come first, so that programs which run together share their weights.
    tile, column, part = (pl.program_id(axis) for axis in range(3))
    group, start, end = _find_tile(counts_ref, tile, rows)
    own_rows, columns = start + jnp.arange(rows), column * tiles.outputs + jnp.arange(tiles.outputs)

    @pl.when(start < end)
    def multiply() -> None:
        x_rows = jnp.minimum(own_rows, count - 1)[:, None]
        matrix_rows = (group * outputs + jnp.minimum(columns, outputs - 1))[:, None]

        def visit(step: Array, total: Array) -> Array:
            def columns_of(width: int) -> Array:
                return (step * width + jnp.arange(width))[None, :]

            at = columns_of(tiles.depth // planes)
            scales = None if scales_ref is None else scales_ref[matrix_rows, columns_of(tiles.depth // BLOCK)]
            for plane, matrix in enumerate(
                _widen(target.card, data_ref[matrix_rows, at], scales, format, x_ref.dtype, end >> 31)
            ):
                total += dot(x_ref[plane, x_rows, at], matrix.T)
            return total

        steps, blank = planes * inputs // tiles.depth // parts, jnp.zeros((rows, tiles.outputs), jnp.float32)
        total = jax.lax.fori_loop(part * steps, (part + 1) * steps, visit, blank)
        if lacking_ref is not None:
            total *= lacking_ref[x_rows]
        inside = (own_rows < end)[:, None] & (columns < outputs)[None, :]
        target.store(out_ref, (part, own_rows[:, None], columns[None, :]), total, inside)


def tiles_for(card: Card, rows: int) -> MatmulTiles:
    """For groups of about so many rows."""
    few = card.tiles.few_rows
    if rows > FEW_ROWS:
        return card.tiles.many_rows
    # Triton gives the warps different rows, and so the same weights, unless the tile is wide for its height.
    return few if rows <= MIN_SIDE else few._replace(outputs=2 * few.outputs, depth=few.depth // 2)


def _multiply(target: Target, x: Array, weight: Weight, counts: Array, dtype: Any, **before: Any) -> Array:
    card, groups, count = target.card, len(counts), len(x)
    if weight.format in NIBBLES:
        x, lacking = nibbles.prepare_rows(target, x, weight.format, **before)
    else:
        x, lacking = jnp.pad(x, ((0, 0), (0, -x.shape[1] % BLOCK)))[None], None
    inputs, outputs, each = x.size // count, weight.shape[0] // groups, pl.cdiv(count, groups)
    tiles = tiles_for(card, each)
    rows, busy = (
        min(padded(each), tiles.rows),
        min(count, groups),
    )  # Each busy group may leave a tile part empty.
    # A tile's bytes in LDS follow those of the activations.
    tiles = tiles._replace(depth=min(inputs & -inputs, max(tiles.depth * 2 // x.dtype.itemsize, BLOCK)))
    columns = pl.cdiv(outputs, tiles.outputs)
    wanted = tiles.programs_per_unit * card.units // (columns * busy * pl.cdiv(each, tiles.rows))
    parts = max(n for n in range(1, min(max(wanted, 1), _MOST_PARTS) + 1) if inputs // tiles.depth % n == 0)
    out = target.launch(
        f"matmul_{weight.format}",
        functools.partial(_kernel, target=target, format=weight.format, rows=rows, tiles=tiles),
        (busy + (count - busy) // rows, columns, parts),
        Shape((parts, count, outputs), dtype if parts == 1 else jnp.float32),
        [x, lacking, counts, weight.data, weight.scales],
        warps=tiles.warps,
        stages=tiles.stages,
    )
    return out.sum(axis=0, dtype=out.dtype).astype(dtype)


def product(
    target: Target,
    x: Array,
    weight: Weight,
    live: Array,
    norm_weight: Array | None,
    *,
    dtype: Any,
    **before: Any,
) -> Array:
    """For 4-bit weights, `norm_weight` and `before` are the options of `nibbles.prepare_rows`."""
    counts = jnp.minimum(live, len(x)).reshape(1)
    return _multiply(target, x, weight, counts, dtype, norm_weight=norm_weight, **before)


def grouped_linear(target: Target, x: Array, weight: Weight, counts: Array) -> Array:
    """A group without rows has no tile, so its matrix is never read."""
    return _multiply(target, x, weight, counts, x.dtype)
