"""The paged KV cache on the device: a pass adds rows, and the round commits the accepted ones."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from specjax.layers.ragged import Ragged
from specjax_kernels import CAUSAL, PAGE_SIZE, Backend, KVPages, Mask, Sequences


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class CacheSpec(NamedTuple):
    """A group of layers that share a page table, as one device holds them."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: jnp.dtype
    max_len: int
    lookahead: int = 0  # How many of the tokens after a position its row depends on.

    @property
    def page_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * PAGE_SIZE * self.dtype.itemsize


class PagedCache(NamedTuple):
    pages: KVPages
    table: Int[Array, "S table_width"]
    length: Int[Array, " S"]  # Positions that are committed.

    @classmethod
    def empty(cls, ops: Backend, spec: CacheSpec, num_slots: int, num_pages: int) -> PagedCache:
        """Page 0 is extra: table entries that were never set point to it."""
        pages = ops.new_cache(spec.layers, num_pages + 1, spec.kv_heads, spec.head_dim, spec.dtype)
        return cls(
            pages, jnp.zeros((num_slots, pages_for(spec.max_len)), jnp.int32), jnp.zeros(num_slots, jnp.int32)
        )


class CachePass:
    """One forward pass, whose rows follow what `cache` has committed. Lives only while tracing."""

    def __init__(self, ops: Backend, cache: PagedCache, rows: Ragged) -> None:
        self._ops, self._cache, self.rows = ops, cache, rows
        self.live = rows.live
        self.positions = jnp.where(rows.mask, cache.length[rows.slots] + rows.offsets, 0)
        page = cache.table[rows.slots, self.positions // PAGE_SIZE]
        self._places = jnp.where(rows.mask, page * PAGE_SIZE + self.positions % PAGE_SIZE, -1)
        self._sequences = Sequences(cache.table, rows.starts, rows.counts, cache.length + rows.counts)

    def store(self, layer: int, k: Array, v: Array) -> None:
        pages = self._ops.write_cache(self._cache.pages, jnp.int32(layer), k, v, self._places)
        self._cache = self._cache._replace(pages=pages)

    def attend(self, layer: int, q: Array, k: Array, v: Array, scale: float, mask: Mask = CAUSAL) -> Array:
        self.store(layer, k, v)
        pages, index = self._cache.pages, jnp.int32(layer)
        return self._ops.paged_attention(q, pages, index, self._sequences, scale=scale, mask=mask)

    def commit(self, kept: Int[Array, " S"]) -> PagedCache:
        """Keep each slot's first `kept` rows. The rest lie past its length, and get overwritten."""
        return self._cache._replace(length=self._cache.length + kept)
