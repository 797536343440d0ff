"""The references for the ops that treat each row by itself: embedding, norm, matmul and RoPE."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from specjax_kernels.weights import Format, Matrix, Weight, convert_in_chunks, decode, encode, on_device


class Norm(NamedTuple):
    """The parameters of an RMS norm."""

    weight: Float[Array, " D"]
    eps: float


class Heads(NamedTuple):
    """How a fused QKV projection is split into heads, normalised and rotated.

    The projection may lack the queries, or it may lack both the keys and the values.
    """

    dim: int
    kv_heads: int
    frequencies: Float[np.ndarray, " pairs"]
    norms: tuple[Norm, Norm] | None = None  # The norm of the queries and the norm of the keys.
    value_norm: Norm | None = None
    # What each head's keys and values are divided by as `store_heads` writes them to an FP8 cache.
    cache_scales: Float[Array, "2 kv_heads"] | None = None


def load_weight(matrix: Matrix, format: Format, groups: int = 1) -> Weight:
    """Convert an `[outputs, inputs]` matrix to `format` and put it on the device.

    For `grouped_linear`, `groups` is the number of matrices that are stacked in `matrix`.
    """
    return on_device(convert_in_chunks(matrix, lambda rows: encode(rows, format), np.empty), format, matrix)


def _values(weight: Weight) -> Array:
    return decode(weight.data, weight.scales, weight.format, weight.shape[1], weight.row_scales)


def in_column_order(x: Float[Array, "T D"], weight: Weight, counts: Array | None = None) -> Array:
    """Return the inputs that the weight's columns multiply. `counts` is as for `grouped_linear`."""
    if weight.order is None:
        return x
    if counts is None:
        return x.at[:, weight.order[0]].get(mode="promise_in_bounds")
    groups = (jnp.arange(len(x))[:, None] >= jnp.cumsum(counts)[:-1]).sum(axis=1)
    return jnp.take_along_axis(x, weight.order[groups], axis=1, mode="promise_in_bounds")


def embed(tokens: Int[Array, " T"], table: Weight, dtype: DTypeLike, *, live: Array) -> Float[Array, "T D"]:
    return _values(jax.tree.map(lambda array: array[tokens], table)).astype(dtype)


def rms_norm(x: Float[Array, "T D"], norm: Norm, *, live: Array) -> Float[Array, "T D"]:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
    return (wide * scale * norm.weight).astype(x.dtype)


def _product(x: Array, matrix: Array, dtype: DTypeLike = jnp.float32) -> Array:
    if x.dtype == jnp.float32 and matrix.dtype == jnp.bfloat16:
        # A float32 row is split into two bfloat16 rows, whose sum keeps 16 bits of precision. On a CPU that
        # is several times faster than widening the matrix, and also faster than a product with a single row.
        high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
        both = _product(jnp.concatenate([high, x - high]).astype(matrix.dtype), matrix)
        return both[: len(x)] + both[len(x) :]
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum(
        "td,od->to", x, matrix.astype(x.dtype), precision=precision, preferred_element_type=dtype
    )


def product(
    x: Float[Array, "T D"], weight: Weight, live: Array, dtype: DTypeLike = jnp.float32
) -> Float[Array, "T O"]:
    """Return `x @ weight.T`, accumulated in float32."""
    return _product(in_column_order(x, weight), _values(weight), dtype)


def grouped_linear(x: Float[Array, "T D"], weight: Weight, counts: Int[Array, " G"]) -> Float[Array, "T O"]:
    """Multiply each group of rows by its own matrix, as a mixture of experts does.

    `weight` is G matrices stacked along the outputs. The first `counts[0]` rows are multiplied by the first
    matrix, the next `counts[1]` by the second, and so on. Rows past the sum of the counts are padding.
    """
    x = in_column_order(x, weight, counts)
    matrices = _values(weight).astype(x.dtype).reshape(len(counts), -1, x.shape[1]).swapaxes(1, 2)
    precision = "highest" if x.dtype == jnp.float32 else None
    return jax.lax.ragged_dot(x, matrices, counts, precision, jnp.float32).astype(x.dtype)


def around_product(
    multiply: Callable[[Array, Weight, Array], Array],
    x: Float[Array, "T D"],
    weight: Weight,
    *,
    live: Array,
    gated: bool = False,
    norm: Norm | None = None,
    bias: Float[Array, " O"] | None = None,
    residual: Float[Array, "T O"] | None = None,
    dtype: DTypeLike | None = None,
) -> Float[Array, "T O"]:
    """Return `norm(gate(x)) @ weight.T + bias + residual`, in `dtype` or else in the dtype of `x`.

    This is the `linear` op, with the matrix product left to `multiply`. If `gated` is set, `x` is twice as
    wide, and `gate(x)` is `silu` of its first half times its second half.
    """
    if gated:
        gate, up = jnp.split(x, 2, axis=-1)
        x = jax.nn.silu(gate) * up
    if norm is not None:
        x = rms_norm(x, norm, live=live)
    y = multiply(x, weight, live)
    for term in (bias, residual):
        y = y if term is None else y + term
    return y.astype(dtype or x.dtype)


linear: Callable[..., Array] = functools.partial(around_product, product)


def split_heads(
    qkv: Float[Array, "T width"],
    positions: Int[Array, " T"],
    frequencies: Float[np.ndarray, " pairs"],
    *,
    live: Array,
    kv_heads: int,
    dim: int,
    norms: tuple[Norm, Norm] | None = None,
) -> tuple[Array, Array, Array]:
    """Split a fused projection into heads, then normalise the queries and keys and apply RoPE to them.

    Element `i` of a head is rotated together with element `pairs + i`. The elements from `2 * pairs` on are
    not rotated.
    """
    heads, pairs = qkv.reshape(len(qkv), -1, dim), len(frequencies)
    q, k, v = jnp.split(heads, [heads.shape[1] - 2 * kv_heads, heads.shape[1] - kv_heads], axis=1)
    if norms is not None:
        q, k = rms_norm(q, norms[0], live=live), rms_norm(k, norms[1], live=live)
    angles = positions[:, None, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: Array) -> Array:
        low, high, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1).astype(
            x.dtype
        )

    return rotate(q), rotate(k), v
