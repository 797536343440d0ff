"""A model's cache on the device: a pass adds rows, and the round commits the accepted ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from specjax.layers.cache_spec import CacheSpec, Place, pages_for
from specjax.layers.ragged import Ragged
from specjax_kernels import (
    CAUSAL,
    PAGE_SIZE,
    Backend,
    DeltaParams,
    DeltaState,
    Heads,
    KVPages,
    Mask,
    Sequences,
    Steps,
)


class Cache(NamedTuple):
    pages: tuple[KVPages, ...]  # These two have an entry for each group.
    tables: tuple[Int[Array, "S table_width"], ...]
    length: Int[Array, " S"]  # Positions that are committed.
    recurrent: DeltaState | None
    settled: Int[Array, " S"]  # Those of them that the recurrent layers' matrices have taken in.

    @classmethod
    def empty(
        cls,
        ops: Backend,
        spec: CacheSpec,
        slots: int,
        pages: Sequence[int],
        max_drafts: int = 0,
        snapshots: int = 0,
    ) -> Cache:
        """Page 0 is extra: table entries that were never set point to it."""
        arrays = tuple(
            ops.new_cache(group.shapes(count + 1), spec.dtype)
            for group, count in zip(spec.groups, pages, strict=True)
        )
        table, zeros = jnp.zeros((slots, pages_for(spec.max_len)), jnp.int32), jnp.zeros(slots, jnp.int32)
        shapes = spec.recurrence.shapes(slots + snapshots, max_drafts) if spec.recurrence else None
        recurrent = DeltaState(*(jnp.zeros(x.shape, x.dtype) for x in shapes)) if shapes else None
        return cls(arrays, (table,) * len(arrays), zeros, recurrent, zeros)

    @classmethod
    def for_one(cls, ops: Backend, spec: CacheSpec, length: int, max_drafts: int = 0) -> Cache:
        """A single slot, which has the pages for `length` positions."""
        pages = pages_for(length)
        cache = cls.empty(ops, spec, 1, [pages] * len(spec.groups), max_drafts)
        return cache._replace(tables=(jnp.arange(1, pages + 1)[None],) * len(spec.groups))


class CachePass:
    """One forward pass, whose rows follow what `cache` has committed. Lives only while tracing.

    `settles` is how many positions of each slot are sure to stand; by default, all.
    """

    def __init__(self, ops: Backend, cache: Cache, rows: Ragged, settles: Array | None = None) -> None:
        self._ops, self._cache, self.rows, self.live = ops, cache, rows, rows.live
        self.positions = jnp.where(rows.mask, cache.length[rows.slots] + rows.offsets, 0)
        pages = [table[rows.slots, self.positions // PAGE_SIZE] for table in cache.tables]
        self._places = [
            jnp.where(rows.mask, page * PAGE_SIZE + self.positions % PAGE_SIZE, -1) for page in pages
        ]
        lengths = cache.length + rows.counts
        settles = jnp.where(rows.counts > 0, lengths if settles is None else settles, cache.settled)
        self._steps = Steps(rows.starts, rows.counts, lengths, cache.settled, settles)

    def view(self, place: Place) -> tuple[KVPages, Array, Sequences]:
        """What an attention op takes besides its queries."""
        sequences = Sequences(self._cache.tables[place.group], *self._steps[:3])
        return self._cache.pages[place.group], jnp.int32(place.layer), sequences

    def store(self, place: Place, k: Array, v: Array) -> None:
        self._replace_pages(
            place, self._ops.write_cache(*self.view(place)[:2], k, v, self._places[place.group])
        )

    def store_heads(self, place: Place, fused: Array, heads: Heads) -> Array:
        if not heads.kv_heads:  # The pages may be another model's.
            return self._ops.heads_of(fused, self.positions, heads, live=self.live)[0]
        places = self._places[place.group]
        q, pages = self._ops.store_heads(
            *self.view(place)[:2], places, fused, self.positions, heads, live=self.live
        )
        self._replace_pages(place, pages)
        return q

    def read(self, place: Place, q: Array, scale: float, mask: Mask = CAUSAL) -> Array:
        """Attend to rows that are there already."""
        return self._ops.paged_attention(q, *self.view(place), scale=scale, mask=mask)

    def recur(self, layer: int, x: Array, params: DeltaParams) -> Array:
        assert self._cache.recurrent is not None
        out, state = self._ops.delta_net(x, params, self._cache.recurrent, jnp.int32(layer), self._steps)
        # The next pass starts at `settles`, and its convolution looks back from there.
        rows, (_, count, ring, _) = self.rows, state.history.shape
        needed = rows.mask & (self.positions > self._steps.settles[rows.slots] - len(params.taps))
        at = layer, jnp.where(needed, rows.slots, count), self.positions % ring
        self._cache = self._cache._replace(
            recurrent=state._replace(history=state.history.at[at].set(x, mode="drop"))
        )
        return out

    def commit(self, kept: Int[Array, " S"]) -> Cache:
        """Keep each slot's first `kept` rows. The rest lie past its length, and get overwritten."""
        return self._cache._replace(length=self._cache.length + kept, settled=self._steps.settles)

    def _replace_pages(self, place: Place, new: KVPages) -> None:
        pages = self._cache.pages
        self._cache = self._cache._replace(pages=(*pages[: place.group], new, *pages[place.group + 1 :]))
