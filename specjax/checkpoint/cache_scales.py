"""The scales that a checkpoint gives for an FP8 KV cache, in which a key is its code times `k_scale`.

In the plain layout, they are an attention layer's `k_scale` and `v_scale`. Unlike other tensors, they are
optional on both sides: a checkpoint need not have them, and only a model with an FP8 cache asks for them.
"""

from __future__ import annotations

import re

import numpy as np

from specjax.checkpoint.tensors import TensorInfo, Tensors
from specjax.errors import CheckpointError

_PLAIN = re.compile(r"(.*\.self_attn\.)([kv])_scale")
# The spellings that vLLM reads. One group is the attention layer, and another says what is scaled.
_SPELLINGS = re.compile(
    r"(.*\.self_attn\.)(?:"
    r"(?:attn\.|(?:mla_attn\.)+|(?:k|v|qkv|qkqkv)_proj\.)?(k|v|kv|q|prob)_scale"
    r"|([kv])_proj\.output_scale"
    r"|([kv])_cache\.scale"
    r"|(q)\.scale)"
)


def is_cache_scale(plain_name: str) -> bool:
    return bool(_PLAIN.fullmatch(plain_name))


def split_off_cache_scales(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """Return the cache's scales under their plain names, and the other tensors.

    The scales of queries and of attention weights are left out, because those are never quantised.
    """
    scales: Tensors = {}
    others: Tensors = {}
    for name, info in tensors.items():
        if not (match := _SPELLINGS.fullmatch(name)):
            others[name] = info
            continue
        layer, kind = filter(None, match.groups())
        if kind == "kv":
            scales.setdefault(f"{layer}k_scale", info)
        elif kind in ("k", "v"):
            scales[f"{layer}{kind}_scale"] = info
    return scales, others


def fit_cache_scales(name: str, found: Tensors, wanted: dict[str, tuple[int, ...]]) -> Tensors:
    """Return the tensors of the checkpoint `name` with exactly the scales in `wanted`, in those shapes.

    As in vLLM, a layer's only scale serves both its keys and its values, and a layer without any gets 1.
    """
    tensors = {tensor: info for tensor, info in found.items() if not is_cache_scale(tensor)}
    for match in filter(None, map(_PLAIN.fullmatch, wanted)):
        (heads,), choices = wanted[match[0]], (match[0], f"{match[1]}k_scale", f"{match[1]}v_scale")
        source = next(filter(found.__contains__, choices), None)
        values = np.ravel(found[source].read() if source else 1).astype(np.float32)
        if len(values) not in (1, heads) or not (np.isfinite(values) & (values > 0)).all():
            raise CheckpointError(
                f"{source} of {name} is {np.array2string(values, threshold=8)}, but an FP8 cache needs one "
                f"positive scale, or one for each of the layer's {heads} KV heads. Remove kv_cache_dtype, or "
                "quantise the model again."
            )
        tensors[match[0]] = TensorInfo.of(np.resize(values, heads))
    return tensors
