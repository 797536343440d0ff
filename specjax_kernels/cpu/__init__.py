"""The native CPU kernels, which are written in C++ (see src/) and called through `jax.ffi`."""

from specjax_kernels.backend import Backend
from specjax_kernels.cpu import library, ops, tiling

__all__ = ["CpuBackend", "library"]


class CpuBackend(Backend):
    """The backend for a CPU. The ops that are not listed here run as their references."""

    load_weight = staticmethod(tiling.load_weight)
    embed = staticmethod(ops.embed)
    rms_norm = staticmethod(ops.rms_norm)
    linear = staticmethod(ops.linear)
    grouped_linear = staticmethod(ops.grouped_linear)
    split_heads = staticmethod(ops.split_heads)
    new_cache = staticmethod(ops.new_cache)
    write_cache = staticmethod(ops.write_cache)
    paged_attention = staticmethod(ops.paged_attention)
    delta_net = staticmethod(ops.delta_net)
    sample = staticmethod(ops.sample)
    top_logprobs = staticmethod(ops.top_logprobs)

    def has_kernel(self, op: str, format: str) -> bool:
        return (op, format) != ("attention", "fp8")
