"""Wrappers that give the custom calls of src/ffi.cc the signatures of their references.

Activations are float32. A case that a kernel does not cover, such as an FP8 cache, goes to the reference.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.typing import DTypeLike

from specjax_kernels.mesh import WHOLE, Split
from specjax_kernels.paging import CAUSAL, FP8, KVPages, Mask, Sequences
from specjax_kernels.reference import attention as reference
from specjax_kernels.reference import delta, sampling
from specjax_kernels.reference.delta import DeltaParams, DeltaState, Steps
from specjax_kernels.reference.rows import Norm, in_column_order
from specjax_kernels.reference.sampling import Filters, TopLogprobs
from specjax_kernels.weights import FORMATS, Weight

_HEAD_MULTIPLE = 16  # The kernels read a head in whole vectors, so its size must be a multiple of this.
_NO_WINDOW = 2**30


def _call(
    name: str, results: Any, *operands: Array | np.ndarray | None, aliases: int = 0, **attributes: Any
) -> Any:
    """Run a custom call. Its first `aliases` operands are updated in place, and None is an empty buffer."""
    call = jax.ffi.ffi_call(f"specjax_{name}", results, input_output_aliases={i: i for i in range(aliases)})
    return call(
        *(np.empty(0, np.float32) if operand is None else operand for operand in operands), **attributes
    )


def _floats(*shape: int) -> Shape:
    return Shape(shape, jnp.float32)


def _ints(*shape: int) -> Shape:
    return Shape(shape, jnp.int32)


def _format(weight: Weight) -> np.int32:
    return np.int32(FORMATS.index(weight.format))


def embed(tokens: Array, table: Weight, dtype: DTypeLike, *, live: Array) -> Array:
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
    """Compute the reference's `linear`.

    With int8 and 4-bit weights the activations are rounded to int8 too, with a scale for every 32 inputs.
    With bfloat16 weights they are rounded to bfloat16 by the kernels for avx512bf16, and by no others.
    """
    outputs, inputs = weight.shape
    if weight.order is not None:
        x = in_column_order(x.reshape(len(x) * (1 + gated), -1), weight).reshape(len(x), -1)
        norm = norm and Norm(jnp.asarray(norm.weight)[weight.order[0]], norm.eps)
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
    result, x = _floats(len(x), weight.shape[0] // len(counts)), in_column_order(x, weight, counts)
    return _call("grouped_linear", result, x, weight.data, weight.scales, counts, format=_format(weight))


def split_heads(
    qkv: Array,
    positions: Array,
    frequencies: np.ndarray,
    *,
    live: Array,
    kv_heads: int,
    dim: int,
    norms: tuple[Norm, Norm] | None = None,
) -> tuple[Array, Array, Array]:
    results = [_floats(len(qkv), n, dim) for n in (qkv.shape[1] // dim - 2 * kv_heads, kv_heads, kv_heads)]
    (q_norm, eps), (k_norm, _) = norms or ((None, 0.0), (None, 0.0))
    q, k, v = _call(
        "split_heads", results, qkv, positions, frequencies, q_norm, k_norm, live, eps=np.float32(eps)
    )
    return q, k, v


@functools.partial(jax.jit, static_argnums=(0, 1))
def _allocate(shapes: tuple[tuple[int, ...], ...], dtype: DTypeLike) -> KVPages:
    return KVPages(*_call("allocate", [Shape(shape, dtype) for shape in shapes]))


def _is_native(shapes: Iterable[tuple[int, ...]], dtype: DTypeLike) -> bool:
    """Return whether the kernels can read a cache or a state of these shapes and this dtype."""
    return dtype != FP8 and all(
        shape[-1] % _HEAD_MULTIPLE == shape[-2] % _HEAD_MULTIPLE == 0 for shape in shapes
    )


def new_cache(shapes: tuple[tuple[int, ...], ...], dtype: DTypeLike) -> KVPages:
    """Allocate a cache. If the kernels can read it, it is uninitialised and takes no memory until used."""
    return _allocate(shapes, dtype) if _is_native(shapes, dtype) else reference.new_cache(shapes, dtype)


def new_scratch(shape: tuple[int, ...]) -> tuple[Array, ...]:
    return tuple(_allocate((shape, shape), jnp.float32))


def write_cache(cache: KVPages, layer: Array, k: Array, v: Array, places: Array) -> KVPages:
    if cache.keys.dtype == FP8:
        return reference.write_cache(cache, layer, k, v, places)
    results = [Shape(array.shape, array.dtype) for array in cache]
    return KVPages(*_call("write_cache", results, *cache, layer, k, v, places, aliases=2))


def paged_attention(
    q: Array,
    cache: KVPages,
    layer: Array,
    seqs: Sequences,
    sinks: Array | None = None,
    scales: Array | None = None,
    *,
    scale: float,
    mask: Mask = CAUSAL,
    may_round: bool = False,
) -> Array:
    """Compute the reference's attention. With `may_round`, a CPU that multiplies bfloat16 faster does so."""
    if scales is not None or not _is_native((array.shape for array in cache), cache.keys.dtype):
        return reference.paged_attention(q, cache, layer, seqs, sinks, scales, scale=scale, mask=mask)
    window = np.int32(min(mask.window or _NO_WINDOW, _NO_WINDOW))
    return _call(
        "attention",
        _floats(*q.shape[:2], cache.values.shape[4]),
        q,
        *cache,
        layer,
        *seqs,
        sinks,
        scale=np.float32(scale),
        causal=mask.causal,
        window=window,
        may_round=may_round,
    )


def delta_net(
    x: Array, params: DeltaParams, state: DeltaState, layer: Array, steps: Steps
) -> tuple[Array, DeltaState]:
    """Run DeltaNet row by row, so that no bit of the result depends on how a text is cut into passes."""
    if not _is_native([state.matrices.shape], x.dtype):
        return delta.delta_net(x, params, state, layer, steps)
    _, _, heads, _, value_dim = state.matrices.shape
    results = [*(_floats(*array.shape) for array in state), _floats(len(x), heads, value_dim)]
    *arrays, out = _call("delta_net", results, *state, layer, x, *params, *steps, aliases=2)
    return out, DeltaState(*arrays)


def sample(
    logits: Array, filters: Filters, keys: Array, *, live: Array, split: Split = WHOLE, cutoffs: bool = True
) -> tuple[Array, Array]:
    if split.count > 1:
        return sampling.sample(logits, filters, keys, live=live, split=split)
    tokens, lowest = _call("sample", [_ints(len(logits)), _floats(len(logits))], logits, *filters, keys, live)
    return tokens, lowest


def top_logprobs(
    logits: Array, tokens: Array, *, top: int, split: Split = WHOLE, ranks: bool = True
) -> TopLogprobs:
    if split.count > 1:
        return sampling.top_logprobs(logits, tokens, top=top, split=split)
    count = len(logits)
    return TopLogprobs(
        *_call("logprobs", [_ints(count, top + 1), _floats(count, top + 1), _ints(count)], logits, tokens)
    )
