"""The layout of the paged KV cache, and of a ragged batch of queries over it."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

PAGE_SIZE = 16
FP8 = jnp.dtype("uint8")  # A cache of e4m3fn codes. As bytes, XLA never widens it to update it.


class KVPages(NamedTuple):
    """Every layer's cache. Keys are transposed, so that neither product sums across a vector.

    In a latent cache a position's value is also the rest of its key, so queries are as wide as both.
    """

    keys: Float[Array, "layers pages kv_heads dim page_size"]
    values: Float[Array, "layers pages kv_heads page_size value_dim"]

    @staticmethod
    def shapes(
        layers: int, pages: int, kv_heads: int, dim: int, value_dim: int | None = None
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (layers, pages, kv_heads, dim, PAGE_SIZE), (
            layers,
            pages,
            kv_heads,
            PAGE_SIZE,
            value_dim or dim,
        )

    def is_latent(self, q: Array) -> bool:
        return q.shape[-1] > self.keys.shape[3]


class Sequences(NamedTuple):
    """Rows `starts[s]` to `starts[s] + counts[s]` are the last positions of sequence `s`.

    Sequences are packed in order, without gaps.
    """

    table: Int[Array, "S table_width"]
    starts: Int[Array, " S"]
    counts: Int[Array, " S"]
    lengths: Int[Array, " S"]  # With those rows.


class Mask(NamedTuple):
    """What a query sees of its sequence."""

    causal: bool = True
    window: int | None = None  # Only positions that are nearer than this, on either side.
    lone: bool = False  # A promise that no sequence has two queries, which allows smaller tiles.

    def bounds(self, position: Array, length: Array | int) -> tuple[Array, Array]:
        """The first position that a query sees, and the one after the last."""
        end = position + 1 if self.causal else jnp.broadcast_to(length, position.shape)
        if self.window is None:
            return jnp.zeros_like(position), end
        return jnp.maximum(position - self.window + 1, 0), jnp.minimum(end, position + self.window)


CAUSAL = Mask()


class Runs(NamedTuple):
    """Runs of items, cut into tiles so that no tile holds two runs. Tiles past the last run are idle."""

    owners: Int[Array, " tiles"]
    offsets: Int[Array, " tiles"]  # Of each tile's first row, in its run.
    origin: Int[Array, " items"]  # Where each item's first row went, as tile * rows + row.


def tile_runs(starts: Array, counts: Array, items: int, width: int, rows: int) -> Runs:
    """Each item takes `width` of a tile's `rows`."""
    busy = min(items, len(counts))  # Each run with an item may leave one tile partly empty.
    tile, item = jnp.arange(busy + (items * width - busy) // rows), jnp.arange(items)
    needed = -(-counts * width // rows)
    first_tile = jnp.cumsum(needed) - needed

    def owner(index: Array, ends: Array) -> Array:
        method = "compare_all" if len(counts) <= 1024 else "scan_unrolled"
        return jnp.minimum(jnp.searchsorted(ends, index, side="right", method=method), len(counts) - 1)

    owners, runs = owner(tile, first_tile + needed), owner(item, starts + counts)
    return Runs(
        owners, (tile - first_tile[owners]) * rows, first_tile[runs] * rows + (item - starts[runs]) * width
    )


class QueryTiles(NamedTuple):
    """Tiles of (token, query head) pairs, each of which reads one KV head of one sequence."""

    pairs: Int[Array, "tiles rows"]  # As token * group + head of the group.
    slots: Int[Array, " tiles"]
    begin: Int[Array, "tiles rows"]  # A row sees from here up to `end`. It never falls within a tile.
    end: Int[Array, "tiles rows"]  # 0 for padding.
    origin: Int[Array, "T group"]  # Where each pair went, as tile * rows + row.


def tile_queries(tokens: int, group: int, seqs: Sequences, rows: int, mask: Mask) -> QueryTiles:
    slots, offsets, origin = tile_runs(seqs.starts, seqs.counts, tokens, group, rows)
    pair = offsets[:, None] + jnp.arange(rows)
    counts, lengths = seqs.counts[slots, None], seqs.lengths[slots, None]
    begin, end = mask.bounds(lengths - counts + pair // group, lengths)
    pairs = jnp.minimum(seqs.starts[slots, None] * group + pair, tokens * group - 1)
    return QueryTiles(
        pairs, slots, begin, jnp.where(pair // group < counts, end, 0), origin[:, None] + jnp.arange(group)
    )
