"""Conversions between number formats inside kernels, from bits where a card has no instruction for them."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import bitcast_convert_type as bitcast

from specjax_kernels.cards import Card


def power_of_two(exponents: Array) -> Array:
    """`2 ** (exponents - 127)`, as float32."""
    return bitcast(exponents.astype(jnp.int32) << 23, jnp.float32)


def from_fp8(card: Card, codes: Array) -> tuple[Array, float]:
    """e4m3fn bytes as float32, and a power of two that those lack.

    Their fields only have to be moved to where float16 has them.
    """
    if card.widens_fp8:
        return bitcast(codes, jnp.float8_e4m3fn).astype(jnp.float32), 1.0
    fields = bitcast(codes, jnp.int8).astype(jnp.int16) << 7 & jnp.int16(0x3F80 - 0x8000)
    return bitcast(fields, jnp.float16).astype(jnp.float32), 2.0**8


def to_fp8(x: Array) -> Array:
    """Float32 as e4m3fn bytes. It rounds to even, and saturates."""
    size = jnp.minimum(jnp.abs(x), 448.0)
    bits = bitcast(size, jnp.int32)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) - (120 << 23)) >> 20
    subnormal = bitcast(size + 2.0**14, jnp.int32) & 15  # The sum's last place is the smallest code's.
    return (jnp.where(size < 2.0**-6, subnormal, normal) | bitcast(x, jnp.int32) >> 24 & 0x80).astype(
        jnp.uint8
    )


def narrow(card: Card, x: Array, dtype: Any, exact: bool = False) -> Array:
    """Finite float32 values in `dtype`. `exact` promises that they need no rounding.

    Without an instruction for bfloat16, Triton spends five on each value, for ties and NaNs.
    """
    if dtype != jnp.bfloat16 or card.rounds_bfloat16:
        return x.astype(dtype)
    bits = bitcast(x, jnp.uint32)
    return bitcast(((bits if exact else bits + 0x8000) >> 16).astype(jnp.uint16), jnp.bfloat16)


def to_order(x: Array) -> Array:
    """Integers that are ordered as these float32 values are, and next to each other where those are."""
    bits = bitcast(x, jnp.int32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def from_order(order: Array) -> Array:
    return bitcast(order ^ (order >> 31 & 0x7FFFFFFF), jnp.float32)
