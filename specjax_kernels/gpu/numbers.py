"""Conversions between number formats inside kernels. Bit operations stand in for missing instructions."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import bitcast_convert_type as bitcast

from specjax_kernels.cards import Card


def power_of_two(exponents: Array) -> Array:
    """Return `2 ** (exponents - 127)` as float32."""
    return bitcast(exponents.astype(jnp.int32) << 23, jnp.float32)


def from_fp8(card: Card, codes: Array) -> tuple[Array, float]:
    """Convert e4m3fn bytes to float32. Return the values, and a power of two by which to multiply them.

    On a card without an instruction for this, the sign, exponent and mantissa bits are moved to their places
    in a float16. The factor makes up for the different exponent bias.
    """
    if card.widens_fp8:
        return bitcast(codes, jnp.float8_e4m3fn).astype(jnp.float32), 1.0
    return fp8_as_half(codes).astype(jnp.float32), 2.0**8


def fp8_as_half(codes: Array) -> Array:
    """Move the bits of e4m3fn bytes into float16 values, which are too small by a factor of 2**8."""
    return bitcast(bitcast(codes, jnp.int8).astype(jnp.int16) << 7 & jnp.int16(0x3F80 - 0x8000), jnp.float16)


def to_fp8(x: Array) -> Array:
    """Convert float32 values to e4m3fn bytes, rounding ties to even and saturating at 448."""
    size = jnp.minimum(jnp.abs(x), 448.0)
    bits = bitcast(size, jnp.int32)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) - (120 << 23)) >> 20
    # The last bit of this sum is worth as much as the smallest subnormal code.
    subnormal = bitcast(size + 2.0**14, jnp.int32) & 15
    return (jnp.where(size < 2.0**-6, subnormal, normal) | bitcast(x, jnp.int32) >> 24 & 0x80).astype(
        jnp.uint8
    )


def narrow(card: Card, x: Array, dtype: Any, exact: bool = False) -> Array:
    """Convert finite float32 values to `dtype`. `exact` promises that they need no rounding.

    On a card that cannot round to bfloat16, Triton's own conversion takes five instructions for each value,
    because it handles ties and NaNs.
    """
    if dtype != jnp.bfloat16 or card.rounds_bfloat16:
        return x.astype(dtype)
    bits = bitcast(x, jnp.uint32)
    return bitcast(((bits if exact else bits + 0x8000) >> 16).astype(jnp.uint16), jnp.bfloat16)


def to_order(x: Array) -> Array:
    """Map float32 values to integers in the same order. Neighbouring floats become neighbouring integers."""
    bits = bitcast(x, jnp.int32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def from_order(order: Array) -> Array:
    """Invert `to_order`."""
    return bitcast(order ^ (order >> 31 & 0x7FFFFFFF), jnp.float32)
