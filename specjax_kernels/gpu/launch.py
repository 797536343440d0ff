"""The one place that uses Pallas's Triton backend, which is deprecated but alone reaches AMD's GPUs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from specjax_kernels.cards import Card

MIN_SIDE = 16  # A dot with a shorter side loses AMD's matrix instructions.

warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


class Target(NamedTuple):
    card: Card
    interpret: bool = False

    def launch(
        self,
        name: str,
        kernel: Callable[..., None],
        grid: tuple[int, ...],
        outputs: Any,
        inputs: Sequence[Any],
        aliases: int = 0,
    ) -> Any:
        """Each program sees the whole of every array. The first `aliases` inputs are updated in place."""
        from jax.experimental.pallas import triton  # Here, so that its removal is a kernel that fails.

        params = triton.CompilerParams(num_warps=self.card.tiles.warps, num_stages=1)
        call = pl.pallas_call(
            kernel,
            outputs,
            grid=grid,
            compiler_params=params,
            interpret=self.interpret,
            name=name,
            input_output_aliases={i: i for i in range(aliases)},
        )
        return call(*inputs)

    def widen_fp8(self, codes: Array) -> Array:
        """e4m3fn bytes as float32."""
        if self.card.widens_fp8:
            return jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
        wide = codes.astype(jnp.uint16)
        return from_half_bits((wide & 0x80) << 8 | (wide & 0x7F) << 7) * 2.0**8


def from_half_bits(bits: Array) -> Array:
    """A small float's fields, put where float16 has them, give its value up to a power of two."""
    return jax.lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)


def dot(a: Array, b: Array) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def addressable(array: Any) -> bool:
    """Pallas indexes up to 4 GiB with signed 32-bit offsets, which a one-byte array can overflow."""
    return array.size < 2**31 or array.size * array.dtype.itemsize > 2**32
