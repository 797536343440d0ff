"""Gated DeltaNet: a short convolution, then a matrix for each head that every position decays and corrects.

A matrix cannot be rolled back, so it takes in only positions that are certain. The inputs of those after
them wait in a short history. The next pass runs the accepted ones again, which costs no further read or write
of the matrix.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int


class DeltaParams(NamedTuple):
    taps: Float[Array, "taps channels"]  # The convolution's, oldest first.
    rates: Float[Array, " heads"]  # Negative: the log of the decay for a step of 1.
    biases: Float[Array, " heads"]  # Of the step.


class DeltaState(NamedTuple):
    """Neither needs clearing for a new sequence. There may be more rows than sequences."""

    matrices: Float[Array, "layers rows heads dim value_dim"]
    history: Float[
        Array, "layers rows ring width"
    ]  # Position p's inputs are at p % ring. The caller writes it.


class Steps(NamedTuple):
    """As `Sequences`. A sequence without rows is left alone."""

    starts: Int[Array, " S"]
    counts: Int[Array, " S"]
    lengths: Int[Array, " S"]
    settled: Int[Array, " S"]  # The positions that the matrices hold.
    settles: Int[Array, " S"]  # Those that they are to hold afterwards.


def prepare(
    x: Array,
    params: DeltaParams,
    state: DeltaState,
    layer: Array,
    steps: Steps,
    slots: Array,
    positions: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Queries and keys of length 1, values, write strengths and log decays, at these places."""
    (taps, channels), (heads, dim, value_dim) = params.taps.shape, state.matrices.shape[2:]
    first_new, keys = (steps.lengths - steps.counts)[slots], (channels - heads * value_dim) // 2

    def inputs(at: Array) -> Array:
        old = jnp.where(at[:, None] >= 0, state.history[layer, slots, at % state.history.shape[2]], 0)
        return jnp.where((at >= first_new)[:, None], x[steps.starts[slots] + at - first_new], old).astype(
            jnp.float32
        )

    def unit(y: Array) -> Array:
        y = y.reshape(len(slots), -1, dim)
        return y * jax.lax.rsqrt((y * y).sum(axis=2, keepdims=True) + 1e-6)

    mixed = sum(inputs(positions + 1 - taps + tap)[:, :channels] * params.taps[tap] for tap in range(taps))
    q, k, v = jnp.split(jax.nn.silu(mixed), [keys, 2 * keys], axis=1)
    strength, step = jnp.split(inputs(positions)[:, channels:], 2, axis=1)
    fade = params.rates * jax.nn.softplus(step + params.biases)
    return unit(q), unit(k), v.reshape(len(slots), heads, value_dim), jax.nn.sigmoid(strength), fade


def delta_net(
    x: Float[Array, "T width"], params: DeltaParams, state: DeltaState, layer: Int[Array, ""], steps: Steps
) -> tuple[Float[Array, "T heads value_dim"], DeltaState]:
    """A row of `x` is the channels (queries, keys, values), the heads' write strengths, and their steps."""
    slots, (heads, dim, value_dim) = len(steps.counts), state.matrices.shape[2:]
    first_new = steps.lengths - steps.counts

    def visit(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (matrix, kept, out), position = carry, steps.settled + index
        q, k, v, strength, fade = prepare(x, params, state, layer, steps, jnp.arange(slots), position)
        q, k = (y.repeat(heads // y.shape[1], axis=1)[..., None] for y in (q, k))
        matrix *= jnp.exp(fade)[..., None, None]
        matrix += k * (strength[..., None] * (v - (k * matrix).sum(axis=2)))[:, :, None]
        is_new = (position >= first_new) & (position < steps.lengths)
        row = jnp.where(is_new, steps.starts + position - first_new, len(x))
        out = out.at[row].set((q * matrix).sum(axis=2) * dim**-0.5, mode="drop")
        settles = (steps.counts > 0) & (position + 1 == steps.settles)
        return matrix, jnp.where(settles[:, None, None, None], matrix, kept), out

    stored = state.matrices[layer, :slots]
    start = (
        jnp.where(steps.settled[:, None, None, None] > 0, stored, 0),
        stored,
        jnp.zeros((len(x), heads, value_dim)),
    )
    longest = jnp.where(steps.counts > 0, steps.lengths - steps.settled, 0).max()
    _, kept, out = jax.lax.fori_loop(0, longest, visit, start)
    return out.astype(x.dtype), state._replace(matrices=state.matrices.at[layer, :slots].set(kept))
