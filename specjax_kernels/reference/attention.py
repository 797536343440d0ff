"""The references for writing to the paged KV cache and for attention over it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from specjax_kernels.paging import CAUSAL, FP8, PAGE_SIZE, KVPages, Mask, Sequences, tile_queries

MASKED = -1e30  # The score of a position that a query does not see.
_TILE_ROWS, _PAGES_PER_STEP = 32, 4

# The state of an online softmax: the highest score, the sum of the weights, and the weighted sum of values.
Softmax = tuple[Array, Array, Array]


def new_cache(shapes: tuple[tuple[int, ...], ...], dtype: DTypeLike) -> KVPages:
    """Allocate a cache with the `shapes` that `KVPages.shapes` gave."""
    return KVPages(*(jnp.zeros(shape, dtype) for shape in shapes))


def write_cache(
    cache: KVPages,
    layer: Int[Array, ""],
    k: Float[Array, "T kv_heads dim"],
    v: Float[Array, "T kv_heads dim"],
    places: Int[Array, " T"],
) -> KVPages:
    """Store row `t` of `k` and `v` at `places[t]`, which is `page * PAGE_SIZE + offset`.

    A row whose place is negative is skipped.
    """
    page, offset, zero = places // PAGE_SIZE, places % PAGE_SIZE, jnp.zeros_like(places)
    # Indexing all five axes in order keeps XLA from transposing, and so copying, the cache.
    axes = jax.lax.ScatterDimensionNumbers((1, 2, 3, 4, 5), (), (0, 1, 2, 3, 4))

    def put(pages: Array, index: list[Array], rows: Array) -> Array:
        dtype = jnp.float8_e4m3fn if pages.dtype == FP8 else pages.dtype
        most = float(jnp.finfo(dtype).max)
        rows = rows.clip(-most, most).astype(dtype).view(pages.dtype)[:, None, None]
        return jax.lax.scatter(
            pages, jnp.stack([zero + layer, page, zero, *index], 1), rows, axes, mode="drop"
        )

    return KVPages(
        put(cache.keys, [zero, offset], k[:, :, :, None]), put(cache.values, [offset, zero], v[:, :, None, :])
    )


def start_softmax(shape: tuple[int, ...]) -> Softmax:
    """Return the state of an online softmax that has seen no position. `shape` is that of its output."""
    return jnp.full(shape[:-1], MASKED, jnp.float32), jnp.zeros(shape[:-1]), jnp.zeros(shape)


def with_sinks(blank: Softmax, sinks: Array) -> Softmax:
    """Return the state of an online softmax that has seen only its sinks, one for each row of `blank`."""
    return sinks, blank[1] + 1, blank[2]


def _read_pages(cache: KVPages, layer: Array, pages: Array, q: Array) -> tuple[Array, Array]:
    """Gather the keys and values of `pages` in the dtype of `q`. A latent cache's keys include its values."""
    k, v = (array[layer, pages] for array in cache)
    k, v = ((x.view(jnp.float8_e4m3fn) if x.dtype == FP8 else x).astype(q.dtype) for x in (k, v))
    return jnp.concatenate([k, v.swapaxes(-1, -2)], axis=-2) if cache.is_latent(q) else k, v


def paged_attention(
    q: Float[Array, "T heads dim"],
    cache: KVPages,
    layer: Int[Array, ""],
    seqs: Sequences,
    sinks: Float[Array, " heads"] | None = None,
    scales: Float[Array, "2 columns"] | None = None,
    *,
    scale: float,
    mask: Mask = CAUSAL,
) -> Float[Array, "T heads value_dim"]:
    """Attend from each query to the cached positions of its sequence that `mask` lets it see.

    A head's entry in `sinks` is one more score in its softmax, for a value of 0.

    The two rows of `scales` are the factors by which the cached keys and values are too small. Head `h` of
    sequence `s` takes column `(s * kv_heads + h) % columns`, so a caller may make each head a sequence of its
    own. The two factors of a latent cache must be equal.
    """
    (tokens, heads, dim), kv_heads = q.shape, cache.keys.shape[2]
    tiles = tile_queries(tokens, heads // kv_heads, seqs, _TILE_ROWS, mask)
    by_pair = q.reshape(tokens, kv_heads, -1, dim).swapaxes(1, 2).reshape(-1, kv_heads, dim)
    tiled = by_pair[tiles.pairs].swapaxes(1, 2)
    span = _PAGES_PER_STEP * PAGE_SIZE
    first = tiles.begin[:, :1] // span  # Each tile starts at the first span that its sliding window reaches.
    factors = jnp.ones((2, 1)) if scales is None else scales
    own = (tiles.slots[:, None] * kv_heads + jnp.arange(kv_heads)) % factors.shape[1]
    key_scale, value_scale = factors[:, own, None, None]

    def visit(step: Array, state: Softmax) -> Softmax:
        peak, total, out = state
        columns = (first + step) * _PAGES_PER_STEP + jnp.arange(_PAGES_PER_STEP)
        k, v = _read_pages(cache, layer, seqs.table[tiles.slots[:, None], columns], q)
        options = {"precision": "highest", "preferred_element_type": jnp.float32}
        scores = jnp.einsum("nhrd,nphds->nhrps", tiled, k, **options).reshape(*peak.shape, span)
        positions = ((first + step) * span + jnp.arange(span))[:, None]
        seen = (positions >= tiles.begin[..., None]) & (positions < tiles.end[..., None])
        scores = jnp.where(seen[:, None], scores * (scale * key_scale), MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1))
        weights, decay = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
        by_page = weights.astype(q.dtype).reshape(*peak.shape, -1, PAGE_SIZE)
        # Values that no row sees may be NaN, which a weight of 0 would not cancel.
        v = jnp.where(seen.any(axis=1).reshape(len(v), -1, 1, PAGE_SIZE, 1), v, 0)
        update = jnp.einsum("nhrps,nphsd->nhrd", by_page, v, **options)
        return new_peak, total * decay + weights.sum(axis=-1), out * decay[..., None] + update

    steps, width = (-(-tiles.end // span) - first).max(), cache.values.shape[4]
    state = start_softmax((*tiled.shape[:-1], width))
    if sinks is not None:
        state = with_sinks(
            state, sinks.reshape(kv_heads, -1)[:, tiles.pairs % (heads // kv_heads)].swapaxes(0, 1)
        )
    _, total, out = jax.lax.fori_loop(0, steps, visit, state)
    by_row = (
        (out * value_scale / jnp.maximum(total, 1)[..., None]).swapaxes(1, 2).reshape(-1, kv_heads, width)
    )
    return by_row[tiles.origin].swapaxes(1, 2).reshape(tokens, heads, width).astype(q.dtype)


def block_scores(
    q: Float[Array, "T heads dim"], cache: KVPages, layer: Int[Array, ""], seqs: Sequences, *, block: int
) -> Float[Array, "T heads blocks"]:
    """Return each query's highest score within each run of `block` positions, for block-sparse attention.

    The cache is a latent cache with one head. A query scores only the positions up to its own, and its
    entries for later blocks may hold anything.
    """
    (tokens, heads, dim), pages = q.shape, block // PAGE_SIZE
    tiles = tile_queries(tokens, heads, seqs, _TILE_ROWS, CAUSAL)
    tiled = q.reshape(-1, dim)[tiles.pairs]

    def visit(index: Array, best: Array) -> Array:
        k, _ = _read_pages(
            cache, layer, seqs.table[tiles.slots[:, None], index * pages + jnp.arange(pages)], q
        )
        scores = jnp.einsum(
            "nrd,npds->nrps", tiled, k[:, :, 0], precision="highest", preferred_element_type=jnp.float32
        )
        seen = index * block + jnp.arange(block) < tiles.end[..., None]
        return best.at[index].set(jnp.where(seen, scores.reshape(seen.shape), MASKED).max(axis=-1).ravel())

    blank = jnp.zeros((-(-seqs.table.shape[1] // pages), tiles.end.size))
    return jax.lax.fori_loop(0, -(-tiles.end.max() // block), visit, blank).T[tiles.origin]
