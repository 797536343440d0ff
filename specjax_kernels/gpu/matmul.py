"""Products of a few rows with matrices that stay packed in memory, and are widened in registers.

A plain product is a grouped one with a single group. A program takes a tile of rows, some of its group's
outputs and, where that makes too few programs to fill the card, a part of the inputs.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.gpu.launch import MIN_SIDE, Target, dot, from_half_bits
from specjax_kernels.paging import tile_runs
from specjax_kernels.weights import BLOCK, NIBBLES, Format, Weight

_OUTPUTS, _MOST_ROWS, _MOST_PARTS = 64, 64, 8


def _widen(target: Target, data: Array, scales: Array, format: Format) -> Array:
    outputs = len(data)
    if format in NIBBLES:
        data = jnp.stack([data & 15, data >> 4], axis=-1).reshape(outputs, -1)
    if scales.dtype == jnp.uint8:
        scales = jax.lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    if format == "mxfp4":
        codes = data.astype(jnp.uint16)
        values, scales = from_half_bits((codes & 8) << 12 | (codes & 7) << 9), scales * 2.0**14
    elif format.startswith("fp8"):
        values = target.widen_fp8(data)
    else:
        values = data.astype(jnp.float32) - 8 if format == "int4" else data.astype(jnp.float32)
    return (values.reshape(outputs, -1, BLOCK) * scales.astype(jnp.float32)[:, :, None]).reshape(outputs, -1)


def _kernel(*refs: Any, target: Target, format: Format, outputs: int, depth: int, steps: int) -> None:
    x_ref, tiles_ref, data_ref, *scales_ref, out_ref = refs
    # Tiles of rows come first, so that programs which run together share their weights.
    tile, column, part = (pl.program_id(axis) for axis in range(3))
    start, count, group = (tiles_ref[field, tile] for field in range(3))
    rows = jnp.minimum(start + jnp.arange(out_ref.shape[2]), x_ref.shape[0] - 1)[:, None]
    columns = column * _OUTPUTS + jnp.arange(_OUTPUTS)
    if outputs % _OUTPUTS:
        columns = jnp.minimum(columns, outputs - 1)
    matrix_rows = (group * outputs + columns)[:, None]

    def visit(step: Array, total: Array) -> Array:
        def read(ref: Any, index: Array, width: int) -> Array:
            return ref[index, (step * width + jnp.arange(width))[None, :]]

        x, matrix = read(x_ref, rows, depth), read(data_ref, matrix_rows, depth // (1 + (format in NIBBLES)))
        if scales_ref:
            matrix = _widen(target, matrix, read(scales_ref[0], matrix_rows, depth // BLOCK), format)
        return total + dot(x, matrix.astype(x.dtype).T)

    first, blank = part * steps, jnp.zeros((len(rows), _OUTPUTS), jnp.float32)
    total = jax.lax.fori_loop(first, jnp.where(count > 0, first + steps, first), visit, blank)
    out_ref[part, tile, :, pl.ds(column * _OUTPUTS, _OUTPUTS)] = total


def _multiply(
    target: Target, x: Array, weight: Weight, outputs: int, tiles: Array, rows: int, busy: int
) -> Array:
    """`tiles` has each tile's first row, count and group. About `busy` of them have any row."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % BLOCK)))
    inputs, columns = x.shape[1], pl.cdiv(outputs, _OUTPUTS)
    depth = min(inputs & -inputs, target.card.tiles.weights // _OUTPUTS)
    wanted = min(max(2 * target.card.units // (columns * busy), 1), _MOST_PARTS)
    parts = max(n for n in range(1, wanted + 1) if inputs // depth % n == 0)
    grid = tiles.shape[1], columns, parts
    out = target.launch(
        f"matmul_{weight.format}",
        functools.partial(
            _kernel,
            target=target,
            format=weight.format,
            outputs=outputs,
            depth=depth,
            steps=inputs // depth // parts,
        ),
        grid,
        Shape((parts, grid[0], rows, columns * _OUTPUTS), jnp.float32),
        [x, tiles, *jax.tree.leaves(weight)],
    )
    return out.sum(axis=0).reshape(grid[0] * rows, -1)[:, :outputs]


def _tile_rows(rows: int) -> int:
    return min(max(pl.next_power_of_2(rows), MIN_SIDE), _MOST_ROWS)


def product(target: Target, x: Array, weight: Weight, live: Array) -> Array:
    """How the inputs are parted does not depend on the batch, and so neither does the order of the sums."""
    rows = _tile_rows(len(x))
    starts = jnp.arange(0, len(x), rows)
    tiles = jnp.stack([starts, live - starts, 0 * starts])
    return _multiply(target, x, weight, weight.shape[0], tiles, rows, 1)[: len(x)]


def grouped_linear(target: Target, x: Array, weight: Weight, counts: Array) -> Array:
    """A group without rows has no tile, so its matrix is never read."""
    rows, busy = _tile_rows(pl.cdiv(len(x), len(counts))), min(len(x), len(counts))
    starts = jnp.cumsum(counts) - counts
    runs = tile_runs(starts, counts, len(x), 1, rows)
    tiles = jnp.stack([starts[runs.owners] + runs.offsets, counts[runs.owners] - runs.offsets, runs.owners])
    return _multiply(target, x, weight, weight.shape[0] // len(counts), tiles, rows, busy)[
        runs.origin
    ].astype(x.dtype)
