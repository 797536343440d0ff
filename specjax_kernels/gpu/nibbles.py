"""The parts of the matmul that are specific to 4-bit weights.

Such weights must be widened in very few instructions to keep up with the memory. With 16-bit activations they
are widened to float16, because the cards have instructions that work on two float16 values at once. Each row
of activations is scaled into float16's range by a power of two, and loses nothing above 2**-28 of its largest
value.

A row's even and odd inputs are stored apart. One dot multiplies the even inputs by the low nibbles and
another the odd inputs by the high nibbles, so the weights never have to be interleaved. The bits are moved in
32-bit words, which yield the nibbles of their bytes in the order 0, 2, 1, 3, so the inputs are stored in that
order too.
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
from jax.lax import bitcast_convert_type as bitcast

from specjax_kernels.gpu.launch import Target, load, padded
from specjax_kernels.gpu.numbers import fp8_as_half, power_of_two
from specjax_kernels.weights import BLOCK, Format, Weight, split_zero_points

# When the bits of an e2m1 code are moved into a float16, the value is too small by a factor of 2**14. The
# block's scale makes up 2**8 of that factor, and the result is multiplied by the rest. Scales from 2**-17 to
# 2**7 are therefore exact, and `fit_scales` brings a matrix's scales into that range.
# NVFP4's scales, which are at most 448, make up 2**7, and every product with them is exact.
_IN_SCALE = {"mxfp4": 2.0**8, "nvfp4": 2.0**7}


def _twice(bits: int, zero: Array) -> Array:
    """Return a 32-bit word with `bits` in each half."""
    return zero + jnp.uint32(bits * 0x10001)


def _as_halves(even: Array, odd: Array) -> Array:
    """Read each word as two float16 values, and put those of `odd` after those of `even`."""
    words = jnp.stack([even, odd], axis=-1)
    pairs = jnp.stack([words.astype(jnp.uint16), (words >> 16).astype(jnp.uint16)], axis=-1)
    return bitcast(pairs.reshape(*even.shape[:2], -1), jnp.float16)


def _floats(words: Array, scales: Array, format: Format, zero: Array) -> tuple[list[Array], Array]:
    """Return the values of the low and of the high e2m1 codes, and their scales."""
    planes = []
    for signs, sizes in ((words << 4, words << 1), (words, words >> 3)):
        # One instruction takes each byte's top bit from `signs`. Masked, it is a float16's upper byte.
        tops = sizes ^ (signs ^ sizes) & _twice(0x8080, zero)
        planes.append(_as_halves((tops & _twice(0x8E, zero)) << zero + 8, tops & _twice(0x8E00, zero)))
    if format == "mxfp4":
        return planes, power_of_two(scales) * _IN_SCALE[format]
    return planes, fp8_as_half(scales) * (2.0**8 * _IN_SCALE[format])


def _integers(words: Array, scales: Array, format: Format, zero: Array) -> tuple[list[Array], Array]:
    """Return the low and the high codes less their zero points, and their scales."""
    # One instruction can both mask and set bits, but only if one of its constants is in a vector register.
    zeros = zero & bitcast(scales, f"uint{8 * scales.dtype.itemsize}").astype(jnp.uint32)[:, :, None]
    zero_points: Any = 8
    if format != "int4":
        scales, zero_points = split_zero_points(scales)
        zero_points = zero_points.astype(jnp.float32).astype(jnp.float16)[:, :, None]
    planes = []
    # A float16's last bit is worth 1 from 1024 on, and 1/16 from 64 on.
    for mask, base, bits in ((0x0F, 1024, 0x6400), (0xF0, 64, 0x5400)):
        even, odd = (part & _twice(mask, zero) | _twice(bits, zeros) for part in (words, words >> 8))
        planes.append(_as_halves(even, odd) - (zero_points + base))
    return planes, scales


@jax.jit
def _split_exponents(scales: Array) -> tuple[Array, Array]:
    exponents = scales.astype(jnp.int32)
    shifts = (exponents.max(axis=1, keepdims=True) - (127 + 7)).clip(min=-126)
    return (exponents - shifts).clip(min=0).astype(jnp.uint8), power_of_two(127 + shifts)


def fit_scales(weight: Weight) -> Weight:
    """Return the same MXFP4 matrix with 2**7 as the largest scale of each row, and the rest in `row_scales`.

    Releases such as gpt-oss have larger scales, which would overflow in `widen`.
    """
    scales, row_scales = _split_exponents(weight.scales)
    return replace(weight, scales=scales, row_scales=row_scales)


def widen(data: Array, scales: Array, format: Format, dtype: Any, zero: Array) -> list[Array]:
    """Convert a tile of 4-bit weights to `dtype`, as one matrix for the low nibbles and one for the high.

    `zero` is a 0 whose value LLVM must not know at compile time, or LLVM would take the words apart again.
    """
    even, odd = jnp.unstack(data.astype(jnp.uint32).reshape(*scales.shape, -1, 2, 2), axis=-1)
    low, high = jnp.unstack(even | odd << 8, axis=-1)
    convert = _floats if format in _IN_SCALE else _integers
    planes, scales = convert(low | high << 16, scales, format, zero.astype(jnp.uint32))
    return [(plane.astype(dtype) * scales.astype(dtype)[:, :, None]).reshape(data.shape) for plane in planes]


def _rows_kernel(*refs: Any, target: Target, gated: bool, eps: float, factor: float) -> None:
    """Apply the gate and the norm to one row, scale it into float16's range, and store its two planes."""
    x_ref, norm_ref, order_ref, out_ref, row_scales_ref = refs
    row, width, pairs = pl.program_id(0), x_ref.shape[1] // (1 + gated), out_ref.shape[2]
    columns = jnp.arange(2 * padded(pairs))
    inside = columns < (width if order_ref is None else order_ref.shape[1])
    if order_ref is not None:
        columns = load(order_ref, (0, columns), inside, 0)
    x = load(x_ref, (row, columns), inside, 0).astype(jnp.float32)
    if gated:
        x = x * jax.nn.sigmoid(x) * load(x_ref, (row, width + columns), inside, 0).astype(jnp.float32)
    if norm_ref is not None:
        x *= jax.lax.rsqrt((x * x).sum() / width + eps) * load(norm_ref, (columns,), inside, 0)
    exponent = jnp.clip((bitcast(jnp.abs(x).max(), jnp.int32) >> 23) - 14, 1, 253)
    row_scales_ref[row], index = power_of_two(exponent) * factor, jnp.arange(padded(pairs))
    for parity, half in enumerate(jnp.unstack((x * power_of_two(254 - exponent)).reshape(-1, 2), axis=1)):
        plane = half.reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1)
        target.store(out_ref, (parity, row, index), plane, index < pairs)


def prepare_rows(
    target: Target,
    x: Array,
    weight: Weight,
    gated: bool = False,
    norm_weight: Array | None = None,
    eps: float = 0.0,
) -> tuple[Array, Array]:
    """Prepare activations for a product with 4-bit weights.

    The first result holds the inputs of the weight's even and odd columns, after the gate, the norm and the
    scaling. The second is the factor by which each row of the product must then be multiplied.
    """
    pairs = pl.cdiv(weight.shape[1], BLOCK) * BLOCK // 2
    threads = min(padded(pairs) // 32, 1024)  # A thread has registers for 32 pairs.
    factor = 2.0**14 / _IN_SCALE[weight.format] if weight.format in _IN_SCALE else 1.0
    return target.launch(
        "prepare_rows",
        functools.partial(_rows_kernel, target=target, gated=gated, eps=eps, factor=factor),
        (len(x),),
        (
            Shape((2, len(x), pairs), x.dtype if x.dtype == jnp.float32 else jnp.float16),
            Shape((len(x),), jnp.float32),
        ),
        [x, norm_weight, weight.order],
        warps=max(8, threads // target.card.wavefront),
    )
