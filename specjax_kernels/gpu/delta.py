"""Gated DeltaNet for prefill, decode and verify alike, in chunks of 16 positions.

A program keeps some columns of one head's matrix in registers, so a pass reads and writes it once. Within a
chunk, the corrections solve one triangular system (Yang et al., 2024).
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
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps, unit

_CHUNK, _COLUMNS = MIN_SIDE, 32


def fits(state: DeltaState) -> bool:
    return all(size >= MIN_SIDE and size == pl.next_power_of_2(size) for size in state.matrices.shape[3:])


def _invert(lower: Array) -> Array:
    """The inverse of 1 + `lower`, from blocks that double. A power series would cancel badly."""
    i, j = jnp.arange(_CHUNK)[:, None], jnp.arange(_CHUNK)[None, :]
    inverse = jnp.where(i == j, 1.0, jnp.where(i ^ j == 1, -lower, 0))
    for size in (2, 4, 8):
        corner = jnp.where((i ^ j >= size) & (i ^ j < 2 * size), lower, 0)
        inverse -= dot(dot(inverse, corner), inverse)
    return inverse


def _run_chunk(
    matrix: Array, q: Array, k: Array, v: Array, strength: Array, fade: Array
) -> tuple[Array, Array]:
    """`fade` is the log of each position's decay. A row whose strength and fade are 0 changes nothing."""
    i, j = jnp.arange(_CHUNK)[:, None], jnp.arange(_CHUNK)[None, :]
    faded = jnp.where(j <= i, fade[None, :], 0).sum(axis=1)
    between = jnp.where(j <= i, jnp.exp(jnp.minimum(faded[:, None] - faded[None, :], 0)), 0)
    left, total = jnp.exp(faded)[:, None], fade.sum()
    solve = _invert(jnp.where(j < i, strength[:, None] * between * dot(k, k.T), 0))
    corrections = dot(solve, strength[:, None] * (v - left * dot(k, matrix)))
    out = left * dot(q, matrix) + dot(between * dot(q, k.T), corrections)
    return jnp.exp(total) * matrix + dot(k.T, jnp.exp(total - faded)[:, None] * corrections), out


def _kernel(*refs: Any, width: int) -> None:
    (
        before_ref,
        history_ref,
        x_ref,
        taps_ref,
        rates_ref,
        biases_ref,
        steps_ref,
        layer_ref,
        after_ref,
        _,
        out_ref,
    ) = refs
    (heads, dim, value_dim), (taps, channels), ring = (
        before_ref.shape[2:],
        taps_ref.shape,
        history_ref.shape[2],
    )
    head, columns, layer = pl.program_id(1), pl.program_id(2) * width, layer_ref[0]
    slot, start, count, length, settled, settles = (steps_ref[field, pl.program_id(0)] for field in range(6))
    keys, first_new, last_row = (channels - heads * value_dim) // 2, length - count, x_ref.shape[0] - 1
    first_key = jax.lax.div(head, heads * dim // keys) * dim

    def inputs(positions: Array, at: Array) -> Array:
        new = x_ref[jnp.clip(start + positions - first_new, 0, last_row), at]
        old = history_ref[layer, slot, jax.lax.rem(jnp.maximum(positions, 0), ring), at]
        return jnp.where(positions >= first_new, new, jnp.where(positions >= 0, old, 0)).astype(jnp.float32)

    # Chunks are counted from `settles`, so that one ends there.
    def visit(chunk: Array, matrix: Array) -> Array:
        positions = settles + chunk * _CHUNK + jnp.arange(_CHUNK)
        real = (positions >= settled) & (positions < length)

        def convolve(first: Array, size: int) -> Array:
            def add(tap: Array, total: Array) -> Array:
                x = inputs((positions + 1 - taps + tap)[:, None], (first + jnp.arange(size))[None, :])
                return total + x * taps_ref[tap, pl.ds(first, size)][None, :]

            total = jax.lax.fori_loop(0, taps, add, jnp.zeros((_CHUNK, size), jnp.float32))
            return jnp.where(real[:, None], total * jax.nn.sigmoid(total), 0)

        q, k = unit(convolve(first_key, dim)) * dim**-0.5, unit(convolve(keys + first_key, dim))
        v = convolve(2 * keys + head * value_dim + columns, width)
        strength = jax.nn.sigmoid(inputs(positions, channels + head))
        step = inputs(positions, channels + heads + head) + biases_ref[head]
        fade = rates_ref[head] * (jnp.maximum(step, 0) + jnp.log1p(jnp.exp(-jnp.abs(step))))
        matrix, out = _run_chunk(matrix, q, k, v, jnp.where(real, strength, 0), jnp.where(real, fade, 0))
        rows = jnp.where(real & (positions >= first_new), start + positions - first_new, last_row + 1)
        out_ref[rows[:, None], head, (columns + jnp.arange(width))[None, :]] = out.astype(out_ref.dtype)

        @pl.when(chunk == -1)
        def settle() -> None:
            after_ref[layer, slot, head, :, pl.ds(columns, width)] = matrix

        return matrix

    @pl.when(count > 0)
    def run() -> None:
        matrix = jnp.where(settled > 0, before_ref[layer, slot, head, :, pl.ds(columns, width)], 0)
        jax.lax.fori_loop(
            -pl.cdiv(settles - settled, _CHUNK), pl.cdiv(length - settles, _CHUNK), visit, matrix
        )


def delta_net(
    target: Target, x: Array, params: DeltaParams, state: DeltaState, layer: Array, steps: Steps
) -> tuple[Array, DeltaState]:
    """The history passes through too, so that XLA updates it afterwards and in place."""
    _, _, heads, _, value_dim = state.matrices.shape
    busy, width, runs = min(len(x), len(steps.counts)), min(value_dim, _COLUMNS), steps.counts > 0
    [slots] = jnp.nonzero(runs, size=busy, fill_value=runs.argmin())
    *arrays, out = target.launch(
        "delta_net",
        functools.partial(_kernel, width=width),
        (busy, heads, value_dim // width),
        # The output's last row takes the positions that have none.
        [
            *(Shape(array.shape, array.dtype) for array in state),
            Shape((len(x) + 1, heads, value_dim), x.dtype),
        ],
        [*state, x, *params, jnp.stack([slots, *(field[slots] for field in steps)]), layer.reshape(1)],
        aliases=2,
    )
    return out[:-1], DeltaState(*arrays)
