"""Packing a different number of rows for each request into one flat axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from specjax_kernels import Backend

Result = TypeVar("Result")


class Ragged(NamedTuple):
    """Slot `s` owns `counts[s]` rows from `starts[s]` on. Rows from `live` on are padding."""

    counts: Int[Array, " S"]
    starts: Int[Array, " S"]
    slots: Int[Array, " T"]  # Each row's owner; for padding, the last slot.
    offsets: Int[Array, " T"]  # Each row's index among its owner's rows.
    live: Int[Array, ""]

    @classmethod
    def pack(cls, wanted: Array, width: int) -> Ragged:
        """Give each slot, in order, the rows it wants, as long as `width` lasts."""
        earlier = jnp.tri(len(wanted), k=-1, dtype=bool)  # One fused kernel, where cumsum makes several.
        before = jnp.where(earlier, wanted.astype(jnp.int32), 0).sum(axis=1)
        starts, ends = jnp.minimum(before, width), jnp.minimum(before + wanted, width)
        row = jnp.arange(width)
        slots = (row[:, None] >= ends[:-1]).sum(axis=1)
        return cls(ends - starts, starts, slots, row - starts[slots], ends[-1])

    @property
    def mask(self) -> Bool[Array, " T"]:
        return jnp.arange(len(self.slots)) < self.live

    @property
    def owners(self) -> Int[Array, " T"]:
        """`slots`, but out of range for padding, so that a scatter drops those rows."""
        return jnp.where(self.mask, self.slots, len(self.counts))

    def last_of(self, x: Array, kept: Int[Array, " S"], otherwise: Array) -> Array:
        """Each slot's last row of `x` among its first `kept`."""
        return jnp.where((kept > 0)[:, None], x[self.starts + kept - 1], otherwise)


def for_live_rows(ops: Backend, rows: Ragged, work: Callable[..., Result], *arrays: Array) -> Result:
    """`work(*arrays)`, which treats each row alone. Where buckets are mostly padding, that is left at 0."""
    if not ops.skips_padding or len(rows.slots) == 1:
        return work(*arrays)

    def one(index: Array, results: Result) -> Result:
        row = work(*(jax.lax.dynamic_slice_in_dim(array, index, 1) for array in arrays))
        return jax.tree.map(
            lambda whole, x: jax.lax.dynamic_update_slice_in_dim(whole, x, index, 0), results, row
        )

    return jax.lax.fori_loop(0, rows.live, one, jax.tree.map(jnp.zeros_like, jax.eval_shape(work, *arrays)))
