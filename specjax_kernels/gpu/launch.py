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


def _triton() -> Any:
    from jax.experimental.pallas import triton  # Here, so that its removal is a kernel that fails.

    return triton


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
        warps: int | None = None,
        stages: int = 1,
    ) -> Any:
        """Each program sees the whole of every array. The first `aliases` inputs are updated in place."""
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
        """Write where `mask` is set. Each of `index` is a scalar, or an array of the value's rank."""
        mask = jnp.broadcast_to(mask, value.shape)
        if self.interpret:  # It would write masked elements back, perhaps over others, if they were in range.
            index = *index[:-1], jnp.where(mask, index[-1], ref.shape[-1])
        _triton().store(ref.at[index], value.astype(ref.dtype), mask=mask)


def load(ref: Any, index: tuple[Any, ...], mask: Array, other: float) -> Array:
    """`other` where `mask` is not set. There `index` may be out of range."""
    view = ref.at[index]
    return _triton().load(view, mask=jnp.broadcast_to(mask, view.shape), other=other)


def constant(value: float) -> Array:
    """A computed scalar, since the lowering can neither bitcast a literal nor yield it from a branch."""
    return jax.lax.max(jnp.float32(value), jnp.float32(value))


def padded(size: int) -> int:
    """A value's sides must be powers of two."""
    return max(pl.next_power_of_2(size), MIN_SIDE)


def dot(a: Array, b: Array) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def addressable(array: Any) -> bool:
    """Pallas indexes up to 4 GiB with signed 32-bit offsets, which a one-byte array can overflow."""
    return array.size < 2**31 or array.size * array.dtype.itemsize > 2**32
