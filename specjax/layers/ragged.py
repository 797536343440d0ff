"""Ragged batches: a different number of rows for each request, packed into one flat axis."""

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
    """The assignment of a pass's rows to slots, where a slot is a request's place in the batch.

    Slot `s` owns `counts[s]` rows from `starts[s]` on. The rows from `live` on are padding.
    """

    counts: Int[Array, " S"]
    starts: Int[Array, " S"]
    slots: Int[Array, " T"]  # The slot that owns each row. Padding rows get the last slot.
    offsets: Int[Array, " T"]  # Each row's index among the rows of its slot.
    live: Int[Array, ""]

    @classmethod
    def pack(cls, wanted: Array, width: int) -> Ragged:
        """Give each slot in turn the rows that it wants, until all `width` rows are taken."""
        # A masked sum compiles to one fused kernel, where cumsum would make several.
        earlier = jnp.tri(len(wanted), k=-1, dtype=bool)
        before = jnp.where(earlier, wanted.astype(jnp.int32), 0).sum(axis=1)
        starts, ends = jnp.minimum(before, width), jnp.minimum(before + wanted, width)
        row = jnp.arange(width)
        slots = (row[:, None] >= ends[:-1]).sum(axis=1)
        return cls(ends - starts, starts, slots, row - starts[slots], ends[-1])

    @property
    def mask(self) -> Bool[Array, " T"]:
        """Whether each row is real and not padding."""
        return jnp.arange(len(self.slots)) < self.live

    @property
    def owners(self) -> Int[Array, " T"]:
        """Each row's slot, with an out-of-range index for padding so that a scatter drops those rows."""
        return jnp.where(self.mask, self.slots, len(self.counts))

    def last_of(self, x: Array, kept: Int[Array, " S"], otherwise: Array) -> Array:
        """Return the last of each slot's first `kept` rows of `x`, or `otherwise` where `kept` is 0."""
        return jnp.where((kept > 0)[:, None], x[self.starts + kept - 1], otherwise)


def for_live_rows(
    ops: Backend, rows: Ragged, work: Callable[..., Result], *arrays: Array, into: Result | None = None
) -> Result:
    """Return `work(*arrays)`, where `work` treats each row independently.

    On a backend whose kernels skip padding, most rows of a pass may be padding. There `work` runs on the live
    rows one by one, and the results of the other rows are 0, or stay as they are in `into`.
    """
    if not ops.skips_padding or len(rows.slots) == 1:
        return work(*arrays)

    def one(index: Array, results: Result) -> Result:
        row = work(*(jax.lax.dynamic_slice_in_dim(array, index, 1) for array in arrays))
        return jax.tree.map(
            lambda whole, x: jax.lax.dynamic_update_slice_in_dim(whole, x, index, 0), results, row
        )

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, *arrays)) if into is None else into
    return jax.lax.fori_loop(0, rows.live, one, blank)
