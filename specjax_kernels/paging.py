"""The layout of the paged KV cache, and of a ragged batch of queries over it.

A page is what vLLM calls a KV cache block. A batch is ragged because its sequences have different numbers of
rows, where a row is one token position in a forward pass.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

PAGE_SIZE = 16  # The positions in a page.
# An FP8 cache holds its e4m3fn codes as bytes, so that XLA never widens the cache to update it.
FP8 = jnp.dtype("uint8")


class KVPages(NamedTuple):
    """The KV cache of a group of layers.

    The keys are stored transposed, so that neither of attention's two products has to sum across the lanes of
    a vector. In a latent cache (MLA) a position's value also serves as the rest of its key, so a query is as
    wide as the key and the value together.
    """

    keys: Float[Array, "layers pages kv_heads dim page_size"]
    values: Float[Array, "layers pages kv_heads page_size value_dim"]

    @staticmethod
    def shapes(
        layers: int, pages: int, kv_heads: int, dim: int, value_dim: int | None = None
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes of the keys and of the values."""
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
    """The sequences of a ragged batch: their pages, and the rows that belong to each.

    The `counts[s]` rows from `starts[s]` on are the last positions of sequence `s`. The sequences are in
    order. Attention allows rows between them, and treats those as padding.
    """

    table: Int[Array, "S table_width"]  # Each sequence's pages, in order (vLLM's block table).
    starts: Int[Array, " S"]
    counts: Int[Array, " S"]
    lengths: Int[Array, " S"]  # Each sequence's length, including its rows in this batch.


class Mask(NamedTuple):
    """An attention mask: the positions of its own sequence that a query sees."""

    causal: bool = True
    window: int | None = None  # A query sees only positions that are nearer than this, on either side.
    lone: bool = False  # A promise that no sequence has two queries, which allows smaller tiles.

    def bounds(self, position: Array, length: Array | int) -> tuple[Array, Array]:
        """Return the first position that a query sees, and the position after the last one that it sees."""
        end = position + 1 if self.causal else jnp.broadcast_to(length, position.shape)
        if self.window is None:
            return jnp.zeros_like(position), end
        return jnp.maximum(position - self.window + 1, 0), jnp.minimum(end, position + self.window)


CAUSAL = Mask()


class Runs(NamedTuple):
    """A division of runs of consecutive items into tiles, such that no tile holds items of two runs.

    The number of tiles is fixed, so the tiles after the last run are idle.
    """

    owners: Int[Array, " tiles"]  # The run that each tile belongs to.
    offsets: Int[Array, " tiles"]  # The index of each tile's first row within its run.
    origin: Int[Array, " items"]  # Where each item's first row went, as tile * rows + row.


def tile_runs(starts: Array, counts: Array, items: int, width: int, rows: int) -> Runs:
    """Cut runs into tiles of `rows` rows. There are at most `items` items, and each takes `width` rows."""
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
    """The queries of a batch, in tiles whose rows are (token, query head) pairs.

    All rows of a tile read the same KV head of the same sequence. `group` is the number of query heads that
    share a KV head.
    """

    pairs: Int[Array, "tiles rows"]  # Each row's pair, as token * group + the head's index in the group.
    slots: Int[Array, " tiles"]  # The sequence that each tile reads.
    begin: Int[Array, "tiles rows"]  # The first position that a row sees. It never decreases within a tile.
    end: Int[Array, "tiles rows"]  # The position after the last that a row sees, or 0 for padding.
    origin: Int[Array, "T group"]  # Where each pair went, as tile * rows + row.


def tile_queries(tokens: int, group: int, seqs: Sequences, rows: int, mask: Mask) -> QueryTiles:
    """Cut the queries of `tokens` tokens into tiles of `rows` rows."""
    slots, offsets, origin = tile_runs(seqs.starts, seqs.counts, tokens, group, rows)
    pair = offsets[:, None] + jnp.arange(rows)
    counts, lengths = seqs.counts[slots, None], seqs.lengths[slots, None]
    begin, end = mask.bounds(lengths - counts + pair // group, lengths)
    pairs = jnp.minimum(seqs.starts[slots, None] * group + pair, tokens * group - 1)
    return QueryTiles(
        pairs, slots, begin, jnp.where(pair // group < counts, end, 0), origin[:, None] + jnp.arange(group)
    )
