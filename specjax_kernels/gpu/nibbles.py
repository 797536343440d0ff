"""The parts of the matmul that are specific to 4-bit weights.

Such weights must be widened in very few instructions to keep up with the memory. With 16-bit activations they
are widened to float16, because the cards have instructions that work on two float16 values at once. Each row
of activations is scaled into float16's range by a power of two, and loses nothing above 2**-28 of its largest
value.

A row's even and odd inputs are stored apart. One dot multiplies the even inputs by the low nibbles and
another the odd inputs by the high nibbles, so the weights never have to be interleaved.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl
from jax.lax import bitcast_convert_type as bitcast

from specjax_kernels.gpu.launch import Target, load, padded
from specjax_kernels.gpu.numbers import power_of_two
from specjax_kernels.weights import BLOCK, Format

# When the bits of an e2m1 code are moved into a float16, the value is too small by a factor of 2**14. The
# block's scale makes up 2**8 of that factor, and the result is multiplied by the rest. Scales from 2**-17 to
# 2**7 are therefore exact, which allows weights of up to 768.
_IN_SCALE, _IN_RESULT = 2.0**8, 2.0**6


def widen(data: Array, scales: Array, format: Format, dtype: Any, zero: Array) -> list[Array]:
    """Convert a tile of 4-bit weights to `dtype`, as one matrix for the even inputs and one for the odd.

    The bits are moved in 32-bit words that hold two weights each. `zero` is a 0 whose value LLVM must not
    know at compile time, or LLVM would take the words apart again.
    """
    first, second = jnp.unstack(data.astype(jnp.uint32).reshape(*scales.shape, -1, 2), axis=-1)
    words = first | second << 16

    def twice(bits: int) -> Array:
        return zero.astype(jnp.uint32) + jnp.uint32(bits * 0x10001)

    def as_halves(words: Array) -> Array:
        pairs = jnp.stack([words.astype(jnp.uint16), (words >> 16).astype(jnp.uint16)], axis=-1)
        return bitcast(pairs.reshape(*scales.shape, -1), jnp.float16)

    if format == "int4":  # A float16's last bit is worth 1 from 1024 on, and 1/16 from 64 on.
        halves = [
            as_halves(words & twice(15) | twice(0x6400)) - 1032,
            as_halves(words & twice(0xF0) | twice(0x5400)) - 72,
        ]
    else:
        halves = [
            as_halves(words << shift & twice(0x8000) | words << shift - 3 & twice(0x0E00))
            for shift in (12, 8)
        ]
        scales = power_of_two(scales) * _IN_SCALE
    return [(half.astype(dtype) * scales.astype(dtype)[:, :, None]).reshape(data.shape) for half in halves]


def _rows_kernel(*refs: Any, target: Target, gated: bool, eps: float, factor: float) -> None:
    """Apply the gate and the norm to one row, scale it into float16's range, and store its two planes."""
    x_ref, norm_ref, out_ref, row_scales_ref = refs
    row, width, pairs = pl.program_id(0), x_ref.shape[1] // (1 + gated), out_ref.shape[2]
    columns = jnp.arange(2 * padded(pairs))
    x = load(x_ref, (row, columns), columns < width, 0).astype(jnp.float32)
    if gated:
        x = (
            x
            * jax.nn.sigmoid(x)
            * load(x_ref, (row, width + columns), columns < width, 0).astype(jnp.float32)
        )
    if norm_ref is not None:
        x *= jax.lax.rsqrt((x * x).sum() / width + eps) * load(norm_ref, (columns,), columns < width, 0)
    exponent = jnp.clip((bitcast(jnp.abs(x).max(), jnp.int32) >> 23) - 14, 1, 253)
    row_scales_ref[row], index = power_of_two(exponent) * factor, jnp.arange(padded(pairs))
    for parity, half in enumerate(jnp.unstack((x * power_of_two(254 - exponent)).reshape(-1, 2), axis=1)):
        target.store(out_ref, (parity, row, index), half, index < pairs)


def prepare_rows(
    target: Target,
    x: Array,
    format: Format,
    gated: bool = False,
    norm_weight: Array | None = None,
    eps: float = 0.0,
) -> tuple[Array, Array]:
    """Prepare activations for a product with 4-bit weights.

    The first result holds the even and the odd inputs, after the gate, the norm and the scaling. The second
    is the factor by which each row of the product must then be multiplied.
    """
    pairs = pl.cdiv(x.shape[1] // (1 + gated), BLOCK) * BLOCK // 2
    factor = _IN_RESULT if format == "mxfp4" else 1.0
    return target.launch(
        "prepare_rows",
        functools.partial(_rows_kernel, target=target, gated=gated, eps=eps, factor=factor),
        (len(x),),
        (
            Shape((2, len(x), pairs), x.dtype if x.dtype == jnp.float32 else jnp.float16),
            Shape((len(x),), jnp.float32),
        ),
        [x, norm_weight],
        warps=8,
    )
