"""Launching Pallas kernels, and the small helpers that the kernels share.

No other module uses Pallas's Triton backend. That backend is deprecated, but no other supports AMD's GPUs.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from specjax_kernels.cards import Card

MIN_SIDE = 16  # A dot with a side shorter than this cannot use AMD's matrix instructions.

warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")


def _triton() -> Any:
    # The import is here so that a JAX without this backend makes the kernels fail, and not the package.
    from jax.experimental.pallas import triton

    return triton


class Target(NamedTuple):
    """The compilation target of a kernel: a card, and whether Pallas interprets the kernel instead."""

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
        warps: int | None = None,
        stages: int = 1,
    ) -> Any:
        """Run `kernel` once for each point of `grid`, and return its outputs.

        Each program sees the whole of every array. The first `aliases` inputs are updated in place.
        """
        call = pl.pallas_call(
            kernel,
            outputs,
            grid=grid,
            compiler_params=_triton().CompilerParams(
                num_warps=warps or self.card.tiles.warps, num_stages=stages
            ),
            interpret=self.interpret,
            name=name,
            input_output_aliases={i: i for i in range(aliases)},
        )
        return call(*inputs)

    def store(self, ref: Any, index: tuple[Any, ...], value: Array, mask: Array) -> None:
        """Write `value` to `ref[index]` where `mask` is set.

        Each element of `index` is a scalar, or an array of the same rank as `value`.
        """
        mask = jnp.broadcast_to(mask, value.shape)
        # The interpreter writes masked elements back, perhaps over others, unless they are out of range.
        if self.interpret:
            index = *index[:-1], jnp.where(mask, index[-1], ref.shape[-1])
        _triton().store(ref.at[index], value.astype(ref.dtype), mask=mask)


def load(ref: Any, index: tuple[Any, ...], mask: Array, other: float) -> Array:
    """Read `ref[index]` where `mask` is set.

    Elsewhere the result is `other`, and `index` may be out of range.
    """
    view = ref.at[index]
    return _triton().load(view, mask=jnp.broadcast_to(mask, view.shape), other=other)


def constant(value: float) -> Array:
    """Return `value` as a computed scalar.

    The lowering can neither bitcast a literal nor return a literal from a branch.
    """
    return jax.lax.max(jnp.float32(value), jnp.float32(value))


def padded(size: int) -> int:
    """Round `size` up to a power of two, which Triton requires of a side, and to at least `MIN_SIDE`."""
    return max(pl.next_power_of_2(size), MIN_SIDE)


def dot(a: Array, b: Array) -> Array:
    """Multiply two matrices, accumulating in float32. Float32 inputs keep their full precision."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def addressable(array: Any) -> bool:
    """Return whether a kernel can index all of `array`.

    Pallas uses signed 32-bit offsets for arrays of up to 4 GiB. An array of one-byte elements overflows them
    from 2 GiB on.
    """
    return array.size < 2**31 or array.size * array.dtype.itemsize > 2**32
