"""The native CPU kernels, which are written in C++ (see src/) and called through `jax.ffi`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from jax import Array

from specjax_kernels.backend import Backend
from specjax_kernels.cpu import library, ops, tiling

__all__ = ["CpuBackend", "library"]


@dataclass(frozen=True)
class CpuBackend(Backend):
    """The backend for a CPU. The ops that are not listed here run as their references."""

    tiles_weights: bool = True
    rounds_attention: bool = False  # Whether attention may multiply in bfloat16.

    load_weight = staticmethod(tiling.load_weight)
    embed = staticmethod(ops.embed)
    rms_norm = staticmethod(ops.rms_norm)
    linear = staticmethod(ops.linear)
    grouped_linear = staticmethod(ops.grouped_linear)
    split_heads = staticmethod(ops.split_heads)
    new_cache = staticmethod(ops.new_cache)
    new_scratch = staticmethod(ops.new_scratch)
    write_cache = staticmethod(ops.write_cache)
    delta_net = staticmethod(ops.delta_net)
    sample = staticmethod(ops.sample)
    top_logprobs = staticmethod(ops.top_logprobs)

    def paged_attention(self, *arrays: Any, **options: Any) -> Array:
        return ops.paged_attention(*arrays, **options, may_round=self.rounds_attention)

    def for_dtype(self, dtype: str) -> Backend:
        return replace(self, rounds_attention=dtype == "bfloat16")

    def has_kernel(self, op: str, format: str) -> bool:
        return (op, format) != ("attention", "fp8")
