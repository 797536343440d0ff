"""From a fused projection to queries and the cache in one launch: head norms, RoPE and the write."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.experimental import pallas as pl

from specjax_kernels.gpu.launch import Target, load, padded
from specjax_kernels.gpu.numbers import to_fp8
from specjax_kernels.paging import FP8, PAGE_SIZE, KVPages

_TILE = 2048  # Elements.


def _tile_rows(tokens: int, dim: int) -> int:
    return max(min(pl.next_power_of_2(tokens), _TILE // padded(dim)), 1)


def _own_rows(places_ref: Any, rows: int) -> tuple[Array, Array, Array]:
    """A program's tokens, whether each is there, and its place in the cache, as columns."""
    tokens = pl.program_id(0) * rows + jnp.arange(rows)[:, None]
    there = tokens < places_ref.shape[0]
    return tokens, there, load(places_ref, (tokens,), there, -1)


def _write(
    target: Target, ref: Any, layer: Array, places: Array, head: Array, x: Array, is_key: bool
) -> None:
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
    (tokens, there, places), head = _own_rows(places_ref, rows), pl.program_id(1)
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
    *refs: Any, target: Target, rows: int, pairs: int, epsilons: tuple[float | None, ...]
) -> None:
    _, _, layer_ref, places_ref, qkv_ref, turns_ref, *norm_refs, keys_ref, values_ref, q_ref = refs
    (kv_heads, dim), head = keys_ref.shape[2:4], pl.program_id(1)
    queries, weights = qkv_ref.shape[1] - 2 * kv_heads, iter(norm_refs)
    norms = [None if eps is None else (next(weights), eps) for eps in epsilons]
    (tokens, there, places), columns = _own_rows(places_ref, rows), jnp.arange(padded(dim))[None, :]
    inside = there & (columns < dim)
    partners = jnp.where(
        columns < pairs, columns + pairs, jnp.where(columns < 2 * pairs, columns - pairs, columns)
    )

    def prepare(norm: tuple[Any, float] | None, rotates: bool) -> Array:
        order = [columns, partners][: 1 + rotates]
        terms = [load(qkv_ref, (tokens, head, at), inside, 0).astype(jnp.float32) for at in order]
        if norm:
            scale = jax.lax.rsqrt((terms[0] * terms[0]).sum(axis=1, keepdims=True) / dim + norm[1])
            terms = [
                x * scale * load(norm[0], (at,), at < dim, 0) for x, at in zip(terms, order, strict=True)
            ]
        if rotates:
            terms = [x * load(turns_ref, (tokens, i, columns), inside, 0) for i, x in enumerate(terms)]
        return sum(terms[1:], terms[0]).astype(qkv_ref.dtype)

    @pl.when(head < queries)
    def query() -> None:
        target.store(q_ref, (tokens, head, columns), prepare(norms[0], True), inside)

    @pl.when((head >= queries) & (head < queries + kv_heads))
    def key() -> None:
        _write(target, keys_ref, layer_ref[0], places, head - queries, prepare(norms[1], True), True)

    @pl.when(head >= queries + kv_heads)
    def value() -> None:
        _write(
            target,
            values_ref,
            layer_ref[0],
            places,
            head - queries - kv_heads,
            prepare(norms[2], False),
            False,
        )


def store_heads(
    target: Target,
    cache: KVPages,
    layer: Array,
    places: Array,
    qkv: Array,
    positions: Array,
    frequencies: Array,
    norm_weights: list[Array],
    *,
    epsilons: tuple[float | None, ...],
) -> tuple[Array, KVPages]:
    """`epsilons` are those of the queries', keys' and values' norms, with None for one that is absent."""
    (kv_heads, dim), tokens, pairs = cache.keys.shape[2:4], len(qkv), len(frequencies)
    heads, rows = qkv.reshape(tokens, -1, dim), _tile_rows(tokens, dim)
    queries = heads.shape[1] - 2 * kv_heads
    # What an element and its partner are multiplied by. XLA computes this once for all the layers.
    angles = positions[:, None] * jnp.concatenate([-frequencies, frequencies, jnp.zeros(dim - 2 * pairs)])
    turns = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
    *written, q = target.launch(
        "store_heads",
        functools.partial(_heads_kernel, target=target, rows=rows, pairs=pairs, epsilons=epsilons),
        (pl.cdiv(tokens, rows), heads.shape[1]),
        [
            *(Shape(array.shape, array.dtype) for array in cache),
            Shape((tokens, max(queries, 1), dim), qkv.dtype),
        ],
        [*cache, layer.reshape(1), places, heads, turns, *norm_weights],
        aliases=2,
        warps=4,
    )
    return q[:, :queries], KVPages(*written)
