"""The reference for Gated DeltaNet, the linear attention of Qwen3.5.

The inputs go through a short causal convolution. Each head then keeps a state matrix, which every position
decays and corrects.

A state matrix cannot be rolled back when a draft is rejected, so the stored matrix takes in only the
positions that are certain to stay. Those positions are called settled. The inputs of later positions wait in
a short history. The next pass replays the ones that were accepted, which costs no further read or write of
the matrix.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int


class DeltaParams(NamedTuple):
    """The weights that the DeltaNet op needs besides its projected inputs."""

    taps: Float[Array, "taps channels"]  # The convolution's weights, oldest position first.
    rates: Float[Array, " heads"]  # The logarithm of the decay for a time step of 1, so it is negative.
    biases: Float[Array, " heads"]  # The bias of the time step.


class DeltaState(NamedTuple):
    """The recurrent state of all DeltaNet layers, with one row for each sequence.

    There may be more rows than sequences. Neither array has to be cleared for a new sequence.
    """

    matrices: Float[Array, "layers rows heads dim value_dim"]
    # A ring buffer that holds the inputs of position p at p % ring. The caller writes it.
    history: Float[Array, "layers rows ring width"]


class Steps(NamedTuple):
    """The rows of each sequence in a pass, and how far its state matrices advance.

    The first three fields are as in `Sequences`. The state of a sequence without rows is left unchanged.
    """

    starts: Int[Array, " S"]
    counts: Int[Array, " S"]
    lengths: Int[Array, " S"]
    settled: Int[Array, " S"]  # The number of positions that the matrices hold before the pass.
    settles: Int[Array, " S"]  # The number of positions that the matrices are to hold after the pass.


def prepare(
    x: Array,
    params: DeltaParams,
    state: DeltaState,
    layer: Array,
    steps: Steps,
    slots: Array,
    positions: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """Compute the inputs of the recurrence at one position of each of `slots`.

    The results are the queries and the keys, both of unit length, the values, the write strengths (beta) and
    the logarithms of the decays.
    """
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
    log_decay = params.rates * jax.nn.softplus(step + params.biases)
    return unit(q), unit(k), v.reshape(len(slots), heads, value_dim), jax.nn.sigmoid(strength), log_decay


def delta_net(
    x: Float[Array, "T width"], params: DeltaParams, state: DeltaState, layer: Int[Array, ""], steps: Steps
) -> tuple[Float[Array, "T heads value_dim"], DeltaState]:
    """Run a DeltaNet layer over the rows of a pass, and return their outputs and the new state.

    A row of `x` holds the convolution's channels (queries, keys and values), then each head's write strength,
    then each head's time step.
    """
    slots, (heads, dim, value_dim) = len(steps.counts), state.matrices.shape[2:]
    first_new = steps.lengths - steps.counts

    def visit(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (matrix, kept, out), position = carry, steps.settled + index
        q, k, v, strength, log_decay = prepare(x, params, state, layer, steps, jnp.arange(slots), position)
        q, k = (y.repeat(heads // y.shape[1], axis=1)[..., None] for y in (q, k))
        matrix *= jnp.exp(log_decay)[..., None, None]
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
