"""The matmul kernel, whose weights stay quantised in memory and are widened to floats in registers.

A plain product is a grouped product with a single group. A program takes a tile of rows and some of their
group's outputs. If that gives too few programs to fill the card, each program also takes only a part of the
inputs (split-K). Each warp has outputs of its own, so that no weight is widened twice.
"""

from __future__ import annotations

import functools
from dataclasses import replace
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
from specjax_kernels.reference.rows import in_column_order
from specjax_kernels.weights import BLOCK, ENCODINGS, NIBBLES, Format, Weight, split_zero_points

FEW_ROWS = 64  # Up to this many rows, one tile holds them all.
_MOST_PARTS = 8


def _widen(
    card: Card, data: Array, scales: Array | None, format: Format, dtype: Any, zero: Array
) -> list[Array]:
    """Convert a tile of weights to `dtype`, and return one matrix for each plane of the activations.

    With 4-bit weights there are two planes, the even inputs and the odd inputs. Otherwise there is one.
    """
    if format == "int8_channel":
        return [narrow(card, data.astype(jnp.float32), dtype, exact=True)]
    if scales is None:
        return [data.astype(dtype)]
    if format in NIBBLES:
        return nibbles.widen(data, scales, format, dtype, zero)
    blocks, exact = data.reshape(*scales.shape, -1), scales.dtype == jnp.uint8
    if format.startswith("uint8"):  # Both products are exact, and so is their difference.
        scales, zero_points = split_zero_points(scales)
        offsets = zero_points.astype(jnp.float32) * scales
        values = blocks.astype(jnp.float32) * scales[:, :, None] - offsets[:, :, None]
        return [narrow(card, values, dtype).reshape(data.shape)]
    values, factor = (blocks.astype(jnp.float32), 1.0) if format == "int8" else from_fp8(card, blocks)
    scales = (power_of_two(scales) if exact else scales.astype(jnp.float32)) * factor
    return [narrow(card, values * scales[:, :, None], dtype, exact).reshape(data.shape)]


def _find_tile(counts_ref: Any, tile: Array, rows: int) -> tuple[Array, Array, Array]:
    """Return a tile's group, its first row, and the end of its group's rows. No tile spans two groups."""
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
    x_ref, row_scales_ref, counts_ref, data_ref, scales_ref, output_scales_ref, out_ref = refs
    (parts, _, outputs), (planes, count, inputs) = out_ref.shape, x_ref.shape
    # The tiles of rows are the grid's first axis, so that programs which run together read the same weights.
    tile, column, part = (pl.program_id(axis) for axis in range(3))
    group, start, end = _find_tile(counts_ref, tile, rows)
    own_rows, columns = start + jnp.arange(rows), column * tiles.outputs + jnp.arange(tiles.outputs)

    @pl.when(start < end)
    def multiply() -> None:
        x_rows = jnp.minimum(own_rows, count - 1)[:, None]
        matrix_rows = (group * outputs + jnp.minimum(columns, outputs - 1))[:, None]

        def visit(depth: int, done: int, step: Array, total: Array) -> Array:
            """Add a step of `depth` inputs, in a loop that starts `done` inputs into this part."""

            def columns_of(inputs_each: int) -> Array:
                width, first = depth // inputs_each, part * (share // inputs_each) + done // inputs_each
                return (first + step * width + jnp.arange(width))[None, :]

            at = columns_of(planes)
            scales, shared = None, ENCODINGS[format].group
            if scales_ref is not None and shared:
                # A scale that covers several steps is read twice. With a single column of scales, Triton
                # would let several warps widen the same weights.
                run = shared if shared <= depth else depth // 2
                scales = scales_ref[matrix_rows, columns_of(run) // (shared // run)]
            zero = end >> 30  # LLVM knows that `end` is positive, but not that it is small.
            matrices = _widen(target.card, data_ref[matrix_rows, at], scales, format, x_ref.dtype, zero)
            for plane, matrix in enumerate(matrices):
                total += dot(x_ref[plane, x_rows, at], matrix.T)
            return total

        # Full steps take as many of the part's inputs as they can, and shorter steps take the rest.
        share, total = planes * inputs // parts, jnp.zeros((rows, tiles.outputs), jnp.float32)
        rest = share % tiles.depth
        for depth, done, size in ((tiles.depth, 0, share - rest), (rest & -rest, share - rest, rest)):
            if size:
                total = jax.lax.fori_loop(0, size // depth, functools.partial(visit, depth, done), total)
        if row_scales_ref is not None:
            total *= row_scales_ref[x_rows]
        if output_scales_ref is not None:
            total *= output_scales_ref[matrix_rows.reshape(1, -1), 0]
        inside = (own_rows < end)[:, None] & (columns < outputs)[None, :]
        target.store(out_ref, (part, own_rows[:, None], columns[None, :]), total, inside)


def tiles_for(card: Card, rows: int) -> MatmulTiles:
    """Return the tile sizes for groups of about `rows` rows each."""
    few = card.tiles.few_rows
    if rows > FEW_ROWS:
        return card.tiles.many_rows
    # Unless a tile is wide for its height, Triton divides its rows among the warps, and they all widen the
    # same weights.
    return few if rows <= MIN_SIDE else few._replace(outputs=2 * few.outputs, depth=few.depth // 2)


def _multiply(target: Target, x: Array, weight: Weight, counts: Array, dtype: Any, **before: Any) -> Array:
    """Choose the tile sizes, launch the kernel, and add up the results of the parts of the inputs."""
    card, groups, count = target.card, len(counts), len(x)
    if groups > 1 or weight.format not in NIBBLES:  # Otherwise `prepare_rows` reorders the inputs.
        x, weight = in_column_order(x, weight, counts if groups > 1 else None), replace(weight, order=None)
    if weight.format in NIBBLES:
        x, row_scales = nibbles.prepare_rows(target, x, weight, **before)
    else:
        x, row_scales = jnp.pad(x, ((0, 0), (0, -x.shape[1] % BLOCK)))[None], None
    inputs, outputs, each = x.size // count, weight.shape[0] // groups, pl.cdiv(count, groups)
    tiles = tiles_for(card, each)
    rows = min(padded(each), tiles.rows)
    busy = min(count, groups)  # The most groups that can have rows. Each may leave one tile partly empty.
    # A tile's size in shared memory grows with the activations' dtype, so a wider dtype gets fewer inputs.
    tiles = tiles._replace(depth=max(tiles.depth * 2 // x.dtype.itemsize, BLOCK))
    blocks = inputs // min(inputs & -inputs, tiles.depth)  # The parts share these equally.
    columns = pl.cdiv(outputs, tiles.outputs)
    wanted = tiles.programs_per_unit * card.units // (columns * busy * pl.cdiv(each, tiles.rows))
    parts = max(n for n in range(1, min(max(wanted, 1), _MOST_PARTS) + 1) if blocks % n == 0)
    # A scale that holds for a whole row of the matrix is applied once, to the sum.
    scales = (weight.scales, weight.row_scales) if ENCODINGS[weight.format].group else (None, weight.scales)
    out = target.launch(
        f"matmul_{weight.format}",
        functools.partial(_kernel, target=target, format=weight.format, rows=rows, tiles=tiles),
        (busy + (count - busy) // rows, columns, parts),
        Shape((parts, count, outputs), dtype if parts == 1 else jnp.float32),
        [x, row_scales, counts, weight.data, *scales],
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
    """Return `x @ weight.T` for the first `live` rows.

    With 4-bit weights, `norm_weight` and `before` are passed on to `nibbles.prepare_rows`.
    """
    counts = jnp.minimum(live, len(x)).reshape(1)
    return _multiply(target, x, weight, counts, dtype, norm_weight=norm_weight, **before)


def grouped_linear(target: Target, x: Array, weight: Weight, counts: Array) -> Array:
    """Multiply each group of rows by its matrix. An empty group has no tile, so its matrix is not read."""
    return _multiply(target, x, weight, counts, x.dtype)
