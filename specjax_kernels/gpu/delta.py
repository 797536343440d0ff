"""The kernels for Gated DeltaNet, which serve prefill, decoding and verifying alike.

The first kernel computes the convolution and the gates. The second runs the recurrence in chunks of 16
positions. Each of its programs keeps some columns of one head's state matrix in registers, so a pass reads
and writes the matrix once. Within a chunk, the corrections are the solution of one triangular system (Yang et
al., 2024). `reference/delta.py` explains the state and the term settled.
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

from specjax_kernels.gpu.launch import MIN_SIDE, Target, dot, load, padded
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps

Dot = Callable[[Array, Array], Array]

_CHUNK = MIN_SIDE


def fits(state: DeltaState) -> bool:
    """Return whether the kernels can handle this state: each side must be a power of two, from 16 up."""
    return all(size >= MIN_SIDE and size == pl.next_power_of_2(size) for size in state.matrices.shape[3:])


def _dot_in_halves(a: Array, b: Array) -> Array:
    """Multiply to 16 bits of precision on the bfloat16 matrix units, by splitting each float32 input in two.

    RDNA has no matrix units for float32, and CDNA's are far slower than those for bfloat16.
    """

    def halves(x: Array) -> list[Array]:
        high = x.astype(jnp.bfloat16)
        return [high, (x - high).astype(jnp.bfloat16)] if x.dtype == jnp.float32 else [x]

    first, *rest = [dot(x, y) for i, x in enumerate(halves(a)) for j, y in enumerate(halves(b)) if i + j < 2]
    return sum(rest, first)


def _invert(dot: Dot, lower: Array) -> Array:
    """Invert the identity plus the strictly lower-triangular `lower`.

    The inverse is built from diagonal blocks that double in size. A power series would lose too much
    precision to cancellation.
    """
    i, j = jnp.arange(_CHUNK)[:, None], jnp.arange(_CHUNK)[None, :]

    def double(level: Array, inverse: Array) -> Array:
        return inverse - dot(dot(inverse, jnp.where((i ^ j) >> level == 1, lower, 0)), inverse)

    return jax.lax.fori_loop(1, 4, double, jnp.where(i == j, 1.0, jnp.where(i ^ j == 1, -lower, 0)))


def _run_chunk(
    dot: Dot, matrix: Array, q: Array, k: Array, v: Array, strength: Array, log_decay: Array
) -> tuple[Array, Array]:
    """Advance a state matrix over one chunk, and return the new matrix and the chunk's outputs.

    A row whose `strength` and `log_decay` are both 0 leaves the matrix unchanged.
    """
    i, j = jnp.arange(_CHUNK)[:, None], jnp.arange(_CHUNK)[None, :]
    cumulative = jnp.where(j <= i, log_decay[None, :], 0).sum(axis=1)
    between = jnp.where(j <= i, jnp.exp(jnp.minimum(cumulative[:, None] - cumulative[None, :], 0)), 0)
    left, total = jnp.exp(cumulative)[:, None], log_decay.sum()
    overlaps, matches, rounded = dot(k, k.T), dot(q, k.T), matrix.astype(k.dtype)
    recalled, asked = dot(k, rounded), dot(q, rounded)
    solve = _invert(dot, jnp.where(j < i, strength[:, None] * between * overlaps, 0))
    corrections = dot(solve, strength[:, None] * (v - left * recalled))
    out = left * asked + dot(between * matches, corrections)
    return jnp.exp(total) * matrix + dot(
        k.T, (jnp.exp(total - cumulative)[:, None] * corrections).astype(k.dtype)
    ), out


def _prepare_kernel(*refs: Any, target: Target) -> None:
    """Compute the reference's `prepare`. A program takes 16 rows of one head's channels, or of the gates."""
    (
        x_ref,
        history_ref,
        layer_ref,
        sources_ref,
        (taps_ref, rates_ref, biases_ref),
        qk_ref,
        v_ref,
        gates_ref,
    ) = refs
    (taps, channels), (count, key_heads, dim), heads = taps_ref.shape, qk_ref.shape, rates_ref.shape[0]
    rows, block, layer = (
        pl.program_id(0) * _CHUNK + jnp.arange(_CHUNK)[:, None],
        pl.program_id(1),
        layer_ref[0],
    )

    def inputs(tap: int, columns: Array, inside: Array) -> tuple[Array, Array]:
        new, slot, old = (load(sources_ref, (field, tap, rows), rows < count, -1) for field in range(3))
        x = load(x_ref, (new, columns), (new >= 0) & inside, 0)
        kept = load(history_ref, (layer, slot, old, columns), (old >= 0) & inside, 0)
        return jnp.where(new >= 0, x, kept).astype(jnp.float32), (new >= 0) | (old >= 0)

    @pl.when(block * dim < channels)
    def convolve() -> None:
        columns = block * dim + jnp.arange(dim)[None, :]
        inside = columns < channels
        terms = [
            inputs(tap, columns, inside)[0] * load(taps_ref, (tap, columns), inside, 0) for tap in range(taps)
        ]
        mixed = sum(terms[1:], terms[0])
        mixed *= jax.nn.sigmoid(mixed)
        unit = mixed * jax.lax.rsqrt((mixed * mixed).sum(axis=1, keepdims=True) + 1e-6)
        target.store(qk_ref, (rows, block, columns - block * dim), unit, (rows < count) & (block < key_heads))
        target.store(
            v_ref, (rows, columns - key_heads * dim), mixed, (rows < count) & (block >= key_heads) & inside
        )

    @pl.when(block * dim >= channels)
    def gate() -> None:
        head = jnp.arange(padded(heads))[None, :]
        (strength, there), (step, _) = (
            inputs(taps - 1, channels + i * heads + head, head < heads) for i in range(2)
        )
        step += load(biases_ref, (head,), head < heads, 0)
        log_decay = load(rates_ref, (head,), head < heads, 0) * (
            jnp.maximum(step, 0) + jnp.log1p(jnp.exp(-jnp.abs(step)))
        )
        for index, value in enumerate((jax.nn.sigmoid(strength), log_decay)):
            target.store(
                gates_ref, (index, rows, head), jnp.where(there, value, 0), (rows < count) & (head < heads)
            )


def _kernel(*refs: Any, target: Target, width: int) -> None:
    """Run the recurrence for `width` columns of the state matrix of one head of one sequence."""
    before_ref, _, qk_ref, v_ref, gates_ref, steps_ref, layer_ref, after_ref, _, out_ref = refs
    head, first_column, layer = pl.program_id(1), pl.program_id(2) * width, layer_ref[0]
    slot, start, certain, count, settled, replayed, out_start = (
        steps_ref[field, pl.program_id(0)] for field in range(7)
    )
    key_heads, columns = qk_ref.shape[1] // 2, pl.ds(first_column, width)
    key_head = jax.lax.div(head, v_ref.shape[1] // key_heads)
    multiply = dot if qk_ref.dtype == jnp.float32 else _dot_in_halves

    # The first `certain` rows are to be settled. Chunks are numbered from there, so that chunk -1 ends
    # exactly where the matrix has to be stored.
    def visit(chunk: Array, matrix: Array) -> Array:
        index = certain + chunk * _CHUNK + jnp.arange(_CHUNK)
        rows = jnp.where((index >= 0) & (index < count), start + index, qk_ref.shape[0] - 1)
        heads = qk_ref[rows, key_head, :], qk_ref[rows, key_heads + key_head, :], v_ref[rows, head, columns]
        matrix, out = _run_chunk(multiply, matrix, *heads, gates_ref[0, rows, head], gates_ref[1, rows, head])
        at = (out_start + index - replayed)[:, None], head, first_column + jnp.arange(width)[None, :]
        target.store(out_ref, at, out * len(matrix) ** -0.5, ((index >= replayed) & (index < count))[:, None])

        @pl.when(chunk == -1)
        def settle() -> None:
            after_ref[layer, slot, head, :, columns] = matrix

        return matrix

    @pl.when(count > 0)
    def run() -> None:
        matrix = jnp.where(settled > 0, before_ref[layer, slot, head, :, columns], 0)
        jax.lax.fori_loop(-pl.cdiv(certain, _CHUNK), pl.cdiv(count - certain, _CHUNK), visit, matrix)


def _sources(steps: Steps, ends: Array, rows: int, taps: int, ring: int) -> Array:
    """Locate the input of each tap of the convolution, for each prepared row.

    The result stacks the input's row in `x`, its slot and its index in the history. The row or the index is
    -1 if the input is not there.
    """
    row = jnp.arange(rows)
    slots = (row[:, None] >= ends[:-1]).sum(axis=1)
    at = row + (steps.lengths - ends)[slots] + jnp.arange(1 - taps, 1)[:, None]
    new, there = at - (steps.lengths - steps.counts)[slots], (row < ends[-1]) & (at >= 0)
    in_x, in_history = (
        jnp.where(there & (new >= 0), steps.starts[slots] + new, -1),
        jnp.where(there & (new < 0), at % ring, -1),
    )
    return jnp.stack([in_x, jnp.broadcast_to(slots, at.shape), in_history])


def delta_net(
    target: Target, x: Array, params: DeltaParams, state: DeltaState, layer: Array, steps: Steps
) -> tuple[Array, DeltaState]:
    """Launch the two DeltaNet kernels.

    The first prepares a row for every position after the settled ones, and a last row of zeros for padding.
    """
    (heads, dim, value_dim), slots, ring = state.matrices.shape[2:], len(steps.counts), state.history.shape[2]
    (taps, channels), busy, runs = params.taps.shape, min(len(x), slots), steps.counts > 0
    counts = jnp.where(runs, steps.lengths - steps.settled, 0)
    ends, rows = jnp.cumsum(counts), len(x) + busy * (ring + 1 - taps) + 1
    qk, v, gates = target.launch(
        "delta_prepare",
        functools.partial(_prepare_kernel, target=target),
        (pl.cdiv(rows, _CHUNK), pl.cdiv(channels, dim) + 1),
        [
            Shape((rows, (channels - heads * value_dim) // dim, dim), x.dtype),
            Shape((rows, heads * value_dim), jnp.float32),
            Shape((2, rows, heads), jnp.float32),
        ],
        [x, state.history, layer.reshape(1), _sources(steps, ends, rows, taps, ring), params],
        warps=4,
    )

    [active] = jnp.nonzero(runs, size=busy, fill_value=runs.argmin())
    certain, replayed = steps.settles - steps.settled, counts - steps.counts
    fields = jnp.stack(
        [jnp.arange(slots), ends - counts, certain, counts, steps.settled, replayed, steps.starts]
    )
    width = min(value_dim, target.card.tiles.state_columns)
    *arrays, out = target.launch(
        "delta_net",
        functools.partial(_kernel, target=target, width=width),
        (busy, heads, value_dim // width),
        [*(Shape(array.shape, array.dtype) for array in state), Shape((len(x), heads, value_dim), x.dtype)],
        # The kernel passes the history through unchanged, so that XLA updates it afterwards and in place.
        [*state, qk, v.reshape(rows, heads, value_dim), gates, fields[:, active], layer.reshape(1)],
        aliases=2,
    )
    return out, DeltaState(*arrays)
