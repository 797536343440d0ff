"""The custom calls of src/ffi.cc, under the references' signatures. Activations are float32.

What they do not cover goes to the reference.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.typing import DTypeLike

from specjax_kernels.cpu.tiling import NATIVE_FORMATS
from specjax_kernels.mesh import WHOLE, Split
from specjax_kernels.paging import CAUSAL, FP8, KVPages, Mask, Sequences
from specjax_kernels.reference import attention as reference
from specjax_kernels.reference import rows, sampling
from specjax_kernels.reference.rows import Norm
from specjax_kernels.reference.sampling import Filters, TopLogprobs
from specjax_kernels.weights import Weight

_HEAD_MULTIPLE = 16  # Attention reads a head in whole vectors.
_NO_WINDOW = 2**30


def _call(name: str, results: Any, *operands: Array | None, aliases: int = 0, **attributes: Any) -> Any:
    """The first `aliases` operands are updated in place."""
    call = jax.ffi.ffi_call(f"specjax_{name}", results, input_output_aliases={i: i for i in range(aliases)})
    return call(
        *(np.empty(0, np.float32) if operand is None else operand for operand in operands), **attributes
    )


def _floats(*shape: int) -> Shape:
    return Shape(shape, jnp.float32)


def _ints(*shape: int) -> Shape:
    return Shape(shape, jnp.int32)


def _format(weight: Weight) -> np.int32:
    return np.int32(NATIVE_FORMATS.index(weight.format))


def embed(tokens: Array, table: Weight, dtype: DTypeLike, *, live: Array) -> Array:
    if table.format not in NATIVE_FORMATS:
        return rows.embed(tokens, table, dtype, live=live)
    vocab, width = table.shape
    operands = tokens, table.data, table.scales, live
    return _call(
        "embed", _floats(len(tokens), width), *operands, format=_format(table), vocab=np.int32(vocab)
    )


def rms_norm(x: Array, norm: Norm, *, live: Array) -> Array:
    return _call("rms_norm", _floats(*x.shape), x, norm.weight, live, eps=np.float32(norm.eps))


def linear(
    x: Array,
    weight: Weight,
    *,
    live: Array,
    gated: bool = False,
    norm: Norm | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """With int8 and mxfp4 weights, activations are rounded to int8 too, with a scale for every 32."""
    if weight.format not in NATIVE_FORMATS:
        return rows.linear(
            x, weight, live=live, gated=gated, norm=norm, bias=bias, residual=residual, dtype=dtype
        )
    outputs, inputs = weight.shape
    if x.shape[1] != inputs * (1 + gated):
        raise TypeError(f"rows of width {x.shape[1]} do not fit a weight of shape {weight.shape}")
    scale, eps = norm or (None, 0.0)
    operands = x, weight.data, weight.scales, scale, bias, residual, live
    return _call(
        "linear",
        _floats(len(x), outputs),
        *operands,
        format=_format(weight),
        eps=np.float32(eps),
        gated=gated,
    )


def grouped_linear(x: Array, weight: Weight, counts: Array) -> Array:
    if weight.format in NATIVE_FORMATS:  # Looking up its rows undoes the tiles.
        matrix = embed(jnp.arange(weight.shape[0]), weight, jnp.float32, live=jnp.int32(weight.shape[0]))
        weight = Weight(matrix, None, "float32", weight.shape)
    return rows.grouped_linear(x, weight, counts)


def split_heads(
    qkv: Array,
    positions: Array,
    frequencies: Array,
    *,
    live: Array,
    kv_heads: int,
    norms: tuple[Norm, Norm] | None = None,
) -> tuple[Array, Array, Array]:
    dim = 2 * len(frequencies)
    results = [_floats(len(qkv), n, dim) for n in (qkv.shape[1] // dim - 2 * kv_heads, kv_heads, kv_heads)]
    (q_norm, eps), (k_norm, _) = norms or ((None, 0.0), (None, 0.0))
    q, k, v = _call(
        "split_heads", results, qkv, positions, frequencies, q_norm, k_norm, live, eps=np.float32(eps)
    )
    return q, k, v


@functools.partial(jax.jit, static_argnums=(0, 1))
def _allocate(shapes: tuple[tuple[int, ...], ...], dtype: DTypeLike) -> KVPages:
    return KVPages(*_call("allocate", [Shape(shape, dtype) for shape in shapes]))


def new_cache(layers: int, pages: int, kv_heads: int, dim: int, dtype: DTypeLike) -> KVPages:
    if dim % _HEAD_MULTIPLE or dtype == FP8:
        return reference.new_cache(layers, pages, kv_heads, dim, dtype)
    return _allocate(KVPages.shapes(layers, pages, kv_heads, dim), dtype)


def write_cache(cache: KVPages, layer: Array, k: Array, v: Array, places: Array) -> KVPages:
    if cache.keys.dtype == FP8:
        return reference.write_cache(cache, layer, k, v, places)
    results = [Shape(array.shape, array.dtype) for array in cache]
    return KVPages(*_call("write_cache", results, *cache, layer, k, v, places, aliases=2))


def paged_attention(
    q: Array, cache: KVPages, layer: Array, seqs: Sequences, *, scale: float, mask: Mask = CAUSAL
) -> Array:
    if q.shape[2] % _HEAD_MULTIPLE or cache.keys.dtype == FP8:
        return reference.paged_attention(q, cache, layer, seqs, scale=scale, mask=mask)
    window = np.int32(min(mask.window or _NO_WINDOW, _NO_WINDOW))
    return _call(
        "attention",
        _floats(*q.shape),
        q,
        *cache,
        layer,
        *seqs,
        scale=np.float32(scale),
        causal=mask.causal,
        window=window,
    )


def sample(
    logits: Array, filters: Filters, keys: Array, *, live: Array, split: Split = WHOLE
) -> tuple[Array, Array]:
    if split.count > 1:
        return sampling.sample(logits, filters, keys, live=live, split=split)
    tokens, cutoffs = _call(
        "sample", [_ints(len(logits)), _floats(len(logits))], logits, *filters, keys, live
    )
    return tokens, cutoffs


def top_logprobs(logits: Array, tokens: Array, *, top: int, split: Split = WHOLE) -> TopLogprobs:
    if split.count > 1:
        return sampling.top_logprobs(logits, tokens, top=top, split=split)
    count = len(logits)
    return TopLogprobs(
        *_call("logprobs", [_ints(count, top + 1), _floats(count, top + 1), _ints(count)], logits, tokens)
    )
