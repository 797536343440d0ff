"""The kernels that split a fused QKV projection into heads and write to the KV cache.

The norms of the heads, RoPE and the cache write take one launch together.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl
from jaxtyping import Float

from specjax_kernels.gpu.launch import Target, load, padded
from specjax_kernels.gpu.numbers import to_fp8
from specjax_kernels.paging import FP8, PAGE_SIZE, KVPages

_TILE = 2048  # The elements that one program handles.


def _tile_rows(tokens: int, dim: int) -> int:
    return max(min(pl.next_power_of_2(tokens), _TILE // padded(dim)), 1)


def _own_rows(rows: int, count: int) -> tuple[Array, Array]:
    """Return a program's token indices, and whether each is below `count`, as two column vectors."""
    tokens = pl.program_id(0) * rows + jnp.arange(rows)[:, None]
    return tokens, tokens < count


def _write(
    target: Target, ref: Any, layer: Array, places: Array, head: Array, x: Array, is_key: bool
) -> None:
    """Convert one head's keys or values to the cache's dtype, and store them at `places`."""
    columns, dim = jnp.arange(x.shape[1])[None, :], ref.shape[3 if is_key else 4]
    page, offset = jax.lax.div(places, PAGE_SIZE), jax.lax.rem(places, PAGE_SIZE)
    x = x.astype(jnp.float32)
    if ref.dtype == FP8:
        x = to_fp8(x)
    elif ref.dtype == jnp.float16:
        x = x.clip(-65504.0, 65504.0)
    index = (layer, page, head, columns, offset) if is_key else (layer, page, head, offset, columns)
    target.store(ref, index, x, (places >= 0) & (columns < dim))


def _write_kernel(*refs: Any, target: Target, rows: int) -> None:
    _, _, layer_ref, places_ref, k_ref, v_ref, keys_ref, values_ref = refs
    (tokens, there), head = _own_rows(rows, k_ref.shape[0]), pl.program_id(1)
    places = load(places_ref, (tokens,), there, -1)
    for source, ref in ((k_ref, keys_ref), (v_ref, values_ref)):
        columns = jnp.arange(padded(source.shape[2]))[None, :]
        x = load(source, (tokens, head, columns), there & (columns < source.shape[2]), 0)
        _write(target, ref, layer_ref[0], places, head, x, ref is keys_ref)


def write_cache(target: Target, cache: KVPages, layer: Array, k: Array, v: Array, places: Array) -> KVPages:
    rows = _tile_rows(len(k), max(k.shape[2], v.shape[2]))
    written = target.launch(
        "write_cache",
        functools.partial(_write_kernel, target=target, rows=rows),
        (pl.cdiv(len(k), rows), k.shape[1]),
        [Shape(array.shape, array.dtype) for array in cache],
        [*cache, layer.reshape(1), places, k, v],
        aliases=2,
        warps=4,
    )
    return KVPages(*written)


def _heads_kernel(
    *refs: Any, target: Target, rows: int, pairs: int, kv_heads: int, epsilons: Sequence[float]
) -> None:
    """Normalise, rotate and store one head of `rows` tokens."""
    _, destination, qkv_ref, rotation_ref, norm_refs, (*cache_refs, out_ref) = *refs[:5], refs[5:]
    (count, heads, dim), head = qkv_ref.shape, pl.program_id(1)
    (tokens, there), columns = _own_rows(rows, count), jnp.arange(padded(dim))[None, :]
    inside = there & (columns < dim)
    partners = jnp.where(
        columns < pairs, columns + pairs, jnp.where(columns < 2 * pairs, columns - pairs, columns)
    )

    def finish(kind: int, first: int) -> None:
        """Handle a head of queries (`kind` 0), keys (1) or values (2). Values are not rotated."""
        order = [columns, partners][: 1 + (kind < 2)]
        terms = [load(qkv_ref, (tokens, head, at), inside, 0).astype(jnp.float32) for at in order]
        if (norm_ref := norm_refs[kind]) is not None:
            scale = jax.lax.rsqrt((terms[0] * terms[0]).sum(axis=1, keepdims=True) / dim + epsilons[kind])
            terms = [
                x * scale * load(norm_ref, (at,), at < dim, 0) for x, at in zip(terms, order, strict=True)
            ]
        if kind < 2:
            terms = [x * load(rotation_ref, (tokens, i, columns), inside, 0) for i, x in enumerate(terms)]
        x = sum(terms[1:], terms[0]).astype(qkv_ref.dtype)
        if kind and cache_refs:
            layer_ref, places_ref, scales_ref = destination
            layer, places = layer_ref[0], load(places_ref, (tokens,), there, -1)
            if scales_ref is not None:
                x = x.astype(jnp.float32) * (1 / scales_ref[kind - 1, head - first])
            _write(target, cache_refs[kind - 1], layer, places, head - first, x, kind == 1)
        else:
            target.store(out_ref, (tokens, head, columns), x, inside)

    for kind, (first, last) in enumerate(
        itertools.pairwise([0, heads - 2 * kv_heads, heads - kv_heads, heads])
    ):
        if first < last:
            pl.when((head >= first) & (head < last))(functools.partial(finish, kind, first))


def split_heads(
    target: Target,
    cache: Sequence[Array],
    destination: Sequence[Array | None],
    qkv: Float[Array, "T heads dim"],
    positions: Array,
    frequencies: Array,
    norm_weights: Sequence[Array | None],
    *,
    kv_heads: int,
    epsilons: Sequence[float],
) -> list[Array]:
    """Normalise and rotate the heads of `qkv`. Return the updated arrays of `cache`, followed by the heads.

    With a `cache`, `destination` is a layer, places and scales. The keys and values are divided by any
    scales and written there, and only the query heads are returned. If `cache` is empty, all heads are
    returned. `norm_weights` and `epsilons` have an entry each for the queries, the keys and the values.
    """
    (tokens, heads, dim), pairs = qkv.shape, len(frequencies)
    rows, kept = _tile_rows(tokens, dim), heads - 2 * kv_heads * bool(cache)
    # RoPE multiplies an element by the cosine and its partner by the sine. XLA computes these factors once
    # for all layers.
    angles = positions[:, None] * jnp.concatenate([-frequencies, frequencies, jnp.zeros(dim - 2 * pairs)])
    rotation = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
    *written, out = target.launch(
        "store_heads" if cache else "split_heads",
        functools.partial(
            _heads_kernel, target=target, rows=rows, pairs=pairs, kv_heads=kv_heads, epsilons=epsilons
        ),
        (pl.cdiv(tokens, rows), heads),
        [
            *(Shape(array.shape, array.dtype) for array in cache),
            Shape((tokens, max(kept, 1), dim), qkv.dtype),
        ],
        [cache, destination, qkv, rotation, norm_weights],
        aliases=len(cache),
        warps=4,
    )
    return [*written, out[:, :kept]]
