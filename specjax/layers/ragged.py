"""Packing a different number of rows for each request into one flat axis."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int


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
