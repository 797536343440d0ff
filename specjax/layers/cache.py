"""A model's cache on the device, and the forward pass that reads and extends it.

A pass writes all its rows to the cache. The round then commits the accepted rows, which only means advancing
each slot's length. A slot is a request's place in the batch.
"""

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
    Chosen,
    DeltaParams,
    DeltaState,
    Heads,
    KVPages,
    Mask,
    Sequences,
    Steps,
)


class Cache(NamedTuple):
    """The KV pages, the page tables and the recurrent state of one model, for all slots."""

    pages: tuple[KVPages, ...]  # `pages` and `tables` have an entry for each group of the `CacheSpec`.
    tables: tuple[Int[Array, "S table_width"], ...]
    length: Int[Array, " S"]  # The number of committed positions in each slot.
    recurrent: DeltaState | None
    # How many of those positions the recurrent layers' state matrices have taken in.
    settled: Int[Array, " S"]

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
        """Allocate a cache with `pages[g]` usable pages in group g.

        Each group also has a page 0, to which the unset entries of its table point. The recurrent state has a
        row for each slot, and `snapshots` further rows for the states that the prefix cache keeps.
        """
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
        """Allocate a cache with a single slot, whose table already has the pages for `length` positions."""
        pages = pages_for(length)
        cache = cls.empty(ops, spec, 1, [pages] * len(spec.groups), max_drafts)
        return cache._replace(tables=(jnp.arange(1, pages + 1)[None],) * len(spec.groups))


class CachePass:
    """One forward pass over a cache. It implements `Pass`, and exists only during tracing.

    Each slot's rows follow the positions that `cache` has committed. `settles` is the number of positions in
    each slot that are certain to be kept, which leaves out drafts. Only those positions enter the recurrent
    layers' stored state. By default all positions are certain.

    `scales` holds the scales with which layers have stored their keys and values, for whichever layer reads
    them.
    """

    def __init__(self, ops: Backend, cache: Cache, rows: Ragged, settles: Array | None = None) -> None:
        self._ops, self._cache, self.rows, self.live = ops, cache, rows, rows.live
        self.scales: dict[Place, Array | None] = {}
        self.positions = jnp.where(rows.mask, cache.length[rows.slots] + rows.offsets, 0)
        pages = [table[rows.slots, self.positions // PAGE_SIZE] for table in cache.tables]
        self._places = [
            jnp.where(rows.mask, page * PAGE_SIZE + self.positions % PAGE_SIZE, -1) for page in pages
        ]
        lengths = cache.length + rows.counts
        settles = jnp.where(rows.counts > 0, lengths if settles is None else settles, cache.settled)
        self._steps = Steps(rows.starts, rows.counts, lengths, cache.settled, settles)
        self.chosen: Chosen | None = None  # The latest choice of an indexer, which later layers may share.

    def view(self, place: Place) -> tuple[KVPages, Array, Sequences]:
        """Return the pages, the layer index and the sequences that an attention op takes for this layer."""
        sequences = Sequences(self._cache.tables[place.group], *self._steps[:3])
        return self._cache.pages[place.group], jnp.int32(place.layer), sequences

    def store(self, place: Place, k: Array, v: Array) -> None:
        self._replace_pages(
            place, self._ops.write_cache(*self.view(place)[:2], k, v, self._places[place.group])
        )

    def store_heads(self, place: Place, fused: Array, heads: Heads) -> Array:
        # A layer with only queries writes nothing, and may read another model's pages.
        if not heads.kv_heads:
            return self._ops.heads_of(fused, self.positions, heads, live=self.live)[0]
        places, self.scales[place] = self._places[place.group], heads.cache_scales
        q, pages = self._ops.store_heads(
            *self.view(place)[:2], places, fused, self.positions, heads, live=self.live
        )
        self._replace_pages(place, pages)
        return q

    def read(
        self, place: Place, q: Array, scale: float, mask: Mask = CAUSAL, sinks: Array | None = None
    ) -> Array:
        """Attend from the queries to the keys and values that are in the cache, and to any `sinks`."""
        scales = self.scales.get(place)
        return self._ops.paged_attention(q, *self.view(place), sinks, scales, scale=scale, mask=mask)

    def recur(self, layer: int, x: Array, params: DeltaParams) -> Array:
        """Run a DeltaNet layer over the rows, and keep the inputs that the next pass will need."""
        assert self._cache.recurrent is not None
        out, state = self._ops.delta_net(x, params, self._cache.recurrent, jnp.int32(layer), self._steps)
        # The next pass resumes at `settles`, and its convolution also reads the positions just before that.
        rows, (_, count, ring, _) = self.rows, state.history.shape
        needed = rows.mask & (self.positions > self._steps.settles[rows.slots] - len(params.taps))
        at = layer, jnp.where(needed, rows.slots, count), self.positions % ring
        self._cache = self._cache._replace(
            recurrent=state._replace(history=state.history.at[at].set(x, mode="drop"))
        )
        return out

    def commit(self, kept: Int[Array, " S"]) -> Cache:
        """Return the cache with each slot's first `kept` rows committed.

        The other rows lie past the slot's new length, where a later pass overwrites them.
        """
        return self._cache._replace(length=self._cache.length + kept, settled=self._steps.settles)

    def _replace_pages(self, place: Place, new: KVPages) -> None:
        pages = self._cache.pages
        self._cache = self._cache._replace(pages=(*pages[: place.group], new, *pages[place.group + 1 :]))
