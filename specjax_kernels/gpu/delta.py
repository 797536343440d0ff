"""Gated DeltaNet for prefill, decode and verify alike, in chunks of 16 positions.

A program keeps some columns of one head's matrix in registers, so a pass reads and writes it once. Within a
chunk, the corrections solve one triangular system (Yang et al., 2024).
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

from specjax_kernels.gpu.launch import MIN_SIDE, Target, dot
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps, prepare

Dot = Callable[[Array, Array], Array]

_CHUNK = MIN_SIDE


def fits(state: DeltaState) -> bool:
    return all(size >= MIN_SIDE and size == pl.next_power_of_2(size) for size in state.matrices.shape[3:])


def _dot_in_halves(a: Array, b: Array) -> Array:
    """To 16 bits, on the bfloat16 matrix units. RDNA has none for float32, and CDNA's are far slower."""

    def halves(x: Array) -> list[Array]:
        high = x.astype(jnp.bfloat16)
        return [high, (x - high).astype(jnp.bfloat16)] if x.dtype == jnp.float32 else [x]

    first, *rest = [dot(x, y) for i, x in enumerate(halves(a)) for j, y in enumerate(halves(b)) if i + j < 2]
    return sum(rest, first)


def _invert(dot: Dot, lower: Array) -> Array:
    """The inverse of 1 + `lower`, from blocks that double. A power series would cancel badly."""
    i, j = jnp.arange(_CHUNK)[:, None], jnp.arange(_CHUNK)[None, :]

    def double(level: Array, inverse: Array) -> Array:
        return inverse - dot(dot(inverse, jnp.where((i ^ j) >> level == 1, lower, 0)), inverse)

    return jax.lax.fori_loop(1, 4, double, jnp.where(i == j, 1.0, jnp.where(i ^ j == 1, -lower, 0)))


def _run_chunk(
    dot: Dot, matrix: Array, q: Array, k: Array, v: Array, strength: Array, fade: Array
) -> tuple[Array, Array]:
    """`fade` is the log of each position's decay. A row whose strength and fade are 0 changes nothing."""
    i, j = jnp.arange(_CHUNK)[:, None], jnp.arange(_CHUNK)[None, :]
    faded = jnp.where(j <= i, fade[None, :], 0).sum(axis=1)
    between = jnp.where(j <= i, jnp.exp(jnp.minimum(faded[:, None] - faded[None, :], 0)), 0)
    left, total = jnp.exp(faded)[:, None], fade.sum()
    overlaps, matches, rounded = dot(k, k.T), dot(q, k.T), matrix.astype(k.dtype)
    recalled, asked = dot(k, rounded), dot(q, rounded)
    solve = _invert(dot, jnp.where(j < i, strength[:, None] * between * overlaps, 0))
    corrections = dot(solve, strength[:, None] * (v - left * recalled))
    out = left * asked + dot(between * matches, corrections)
    return jnp.exp(total) * matrix + dot(
        k.T, (jnp.exp(total - faded)[:, None] * corrections).astype(k.dtype)
    ), out


def _kernel(*refs: Any, width: int) -> None:
    before_ref, _, q_ref, k_ref, v_ref, gates_ref, steps_ref, layer_ref, after_ref, _, out_ref = refs
    head, columns, layer = pl.program_id(1), pl.ds(pl.program_id(2) * width, width), layer_ref[0]
    slot, start, certain, count, settled = (steps_ref[field, pl.program_id(0)] for field in range(5))
    key_head = jax.lax.div(head, v_ref.shape[1] // k_ref.shape[1])
    multiply = dot if q_ref.dtype == jnp.float32 else _dot_in_halves

    # Chunks are counted from the last certain row, so that one ends there.
    def visit(chunk: Array, matrix: Array) -> Array:
        index = certain + chunk * _CHUNK + jnp.arange(_CHUNK)
        rows = jnp.where((index >= 0) & (index < count), start + index, q_ref.shape[0] - 1)
        heads = q_ref[rows, key_head, :], k_ref[rows, key_head, :], v_ref[rows, head, columns]
        matrix, out = _run_chunk(multiply, matrix, *heads, gates_ref[0, rows, head], gates_ref[1, rows, head])
        out_ref[rows, head, columns] = (out * len(matrix) ** -0.5).astype(out_ref.dtype)

        @pl.when(chunk == -1)
        def settle() -> None:
            after_ref[layer, slot, head, :, columns] = matrix

        return matrix

    @pl.when(count > 0)
    def run() -> None:
        matrix = jnp.where(settled > 0, before_ref[layer, slot, head, :, columns], 0)
        jax.lax.fori_loop(-pl.cdiv(certain, _CHUNK), pl.cdiv(count - certain, _CHUNK), visit, matrix)


def delta_net(
    target: Target, x: Array, params: DeltaParams, state: DeltaState, layer: Array, steps: Steps
) -> tuple[Array, DeltaState]:
    """XLA prepares a row for every position after the settled ones, and a last one of zeros."""
    (heads, _, value_dim), slots = state.matrices.shape[2:], len(steps.counts)
    busy, width, runs = min(len(x), slots), min(value_dim, target.card.tiles.state_columns), steps.counts > 0
    counts = jnp.where(runs, steps.lengths - steps.settled, 0)
    ends, row = (
        jnp.cumsum(counts),
        jnp.arange(len(x) + busy * (state.history.shape[2] + 1 - len(params.taps)) + 1),
    )
    owners = (row[:, None] >= ends[:-1]).sum(axis=1)
    prepared = prepare(x, params, state, layer, steps, owners, row + (steps.lengths - ends)[owners])
    q, k, v, strength, fade = (
        jnp.where((row < ends[-1]).reshape(-1, *[1] * (y.ndim - 1)), y, 0) for y in prepared
    )

    [active] = jnp.nonzero(runs, size=busy, fill_value=runs.argmin())
    fields = jnp.stack(
        [jnp.arange(slots), ends - counts, steps.settles - steps.settled, counts, steps.settled]
    )
    *arrays, out = target.launch(
        "delta_net",
        functools.partial(_kernel, width=width),
        (busy, heads, value_dim // width),
        [*(Shape(array.shape, array.dtype) for array in state), Shape(v.shape, x.dtype)],
        # The history only passes through, so that XLA updates it afterwards and in place.
        [
            *state,
            q.astype(x.dtype),
            k.astype(x.dtype),
            v,
            jnp.stack([strength, fade]),
            fields[:, active],
            layer.reshape(1),
        ],
        aliases=2,
    )
    new, new_ends = jnp.arange(len(x)), steps.starts + steps.counts
    return out[new + (ends - new_ends)[(new[:, None] >= new_ends[:-1]).sum(axis=1)]], DeltaState(*arrays)
