"""The set of ops that a model calls."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import psutil

from specjax_kernels.reference import attention, rows, sampling


@dataclass(frozen=True)
class Backend:
    """Every op as its reference. A subclass replaces those for which it has a kernel."""

    description: str = "XLA reference"
    on_host: bool = True  # Whether the device is the CPU.
    skips_padding: bool = False  # Whether rows past `live` cost nothing.
    notice: str | None = None  # Why this is not the fastest path, and the remedy.

    load_weight = staticmethod(rows.load_weight)
    embed = staticmethod(rows.embed)
    rms_norm = staticmethod(rows.rms_norm)
    linear = staticmethod(rows.linear)
    split_heads = staticmethod(rows.split_heads)
    new_cache = staticmethod(attention.new_cache)
    write_cache = staticmethod(attention.write_cache)
    paged_attention = staticmethod(attention.paged_attention)
    sample = staticmethod(sampling.sample)
    top_logprobs = staticmethod(sampling.top_logprobs)

    def activation_dtype(self, dtype: str) -> jnp.dtype:
        return jnp.dtype("float32" if self.on_host else dtype)

    def cache_dtype(self, dtype: str) -> jnp.dtype:
        # XLA's CPU backend copies a bfloat16 array to update it; float16 is also the more precise.
        return jnp.dtype("float16" if self.on_host and dtype == "bfloat16" else dtype)

    def free_memory(self) -> int:
        """The bytes that the device can still give."""
        if self.on_host:
            return psutil.virtual_memory().available
        stats = jax.local_devices()[0].memory_stats()
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
