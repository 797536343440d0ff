"""The layout of the paged KV cache, and of a ragged batch of queries over it."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

PAGE_SIZE = 16


class KVPages(NamedTuple):
    """Every layer's cache. Keys are transposed, so that neither product sums across a vector."""

    keys: Float[Array, "layers pages kv_heads dim page_size"]
    values: Float[Array, "layers pages kv_heads page_size dim"]

    @staticmethod
    def shapes(layers: int, pages: int, kv_heads: int, dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (layers, pages, kv_heads, dim, PAGE_SIZE), (layers, pages, kv_heads, PAGE_SIZE, dim)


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

    def bounds(self, position: Array, length: Array | int) -> tuple[Array, Array]:
        """The first position that a query sees, and the one after the last."""
        end = position + 1 if self.causal else jnp.broadcast_to(length, position.shape)
        if self.window is None:
            return jnp.zeros_like(position), end
        return jnp.maximum(position - self.window + 1, 0), jnp.minimum(end, position + self.window)


CAUSAL = Mask()


class QueryTiles(NamedTuple):
    """Queries regrouped so that each tile of (token, head) pairs reads one KV head of one sequence."""

    q: Float[Array, "tiles kv_heads rows dim"]
    slots: Int[Array, " tiles"]
    begin: Int[Array, "tiles rows"]  # A row sees from here up to `end`. It never falls within a tile.
    end: Int[Array, "tiles rows"]  # 0 for padding.
    origin: Int[Array, "T group"]  # Where each query went, as tile * rows + row.

    def restore(self, out: Float[Array, "tiles kv_heads rows dim"]) -> Float[Array, "T heads dim"]:
        _, kv_heads, _, dim = out.shape
        pairs = out.swapaxes(1, 2).reshape(-1, kv_heads, dim)[self.origin]
        return pairs.swapaxes(1, 2).reshape(len(pairs), -1, dim)


def tile_queries(
    q: Float[Array, "T heads dim"], kv_heads: int, seqs: Sequences, rows: int, mask: Mask
) -> QueryTiles:
    tokens, heads, dim = q.shape
    group, num_slots = heads // kv_heads, len(seqs.counts)
    busy = min(tokens, num_slots)  # Each sequence with a query may leave one tile partly empty.
    tile = jnp.arange(busy + (tokens * group - busy) // rows)
    needed = -(-seqs.counts * group // rows)
    first_tile = jnp.cumsum(needed) - needed

    def owner(index: Array, ends: Array) -> Array:
        return jnp.minimum(jnp.searchsorted(ends, index, side="right", method="compare_all"), num_slots - 1)

    slots = owner(tile, first_tile + needed)
    pair = ((tile - first_tile[slots]) * rows)[:, None] + jnp.arange(rows)
    counts, lengths = seqs.counts[slots, None], seqs.lengths[slots, None]
    begin, end = mask.bounds(lengths - counts + pair // group, lengths)
    end = jnp.where(pair // group < counts, end, 0)
    by_pair = q.reshape(tokens, kv_heads, group, dim).swapaxes(1, 2).reshape(-1, kv_heads, dim)
    tiled = by_pair[seqs.starts[slots, None] * group + pair].swapaxes(1, 2)

    token = jnp.arange(tokens)
    token_slots = owner(token, seqs.starts + seqs.counts)
    origin = first_tile[token_slots] * rows + (token - seqs.starts[token_slots]) * group
    return QueryTiles(tiled, slots, begin, end, origin[:, None] + jnp.arange(group))
