"""The set of ops that a model calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import psutil
from jax import Array

from specjax_kernels.environment import pool_fraction
from specjax_kernels.paging import FP8, KVPages
from specjax_kernels.reference import attention, delta, lookup, routing, rows, sampling
from specjax_kernels.reference.rows import Heads

Result = TypeVar("Result")


@dataclass(frozen=True)
class Backend:
    """Every op as its reference. A subclass replaces those for which it has a kernel."""

    description: str = "XLA reference"
    on_host: bool = True  # Whether the device is the CPU.
    skips_padding: bool = False  # Whether rows past `live` cost nothing.
    notice: str | None = None  # Why this is not the fastest path, and the remedy.
    summary: str | None = None  # Of what the trial of its card chose.
    # Whether a call may hold conditionals and loops of unknown length. A GPU waits for the host at each.
    branches: bool = True
    dropped: set[str] = field(default_factory=set, compare=False)  # Kernels whose reference runs instead.

    load_weight = staticmethod(rows.load_weight)
    embed = staticmethod(rows.embed)
    rms_norm = staticmethod(rows.rms_norm)
    linear = staticmethod(rows.linear)
    grouped_linear = staticmethod(rows.grouped_linear)
    split_heads = staticmethod(rows.split_heads)
    new_cache = staticmethod(attention.new_cache)
    write_cache = staticmethod(attention.write_cache)
    paged_attention = staticmethod(attention.paged_attention)
    block_scores = staticmethod(attention.block_scores)
    delta_net = staticmethod(delta.delta_net)
    sample = staticmethod(sampling.sample)
    top_logprobs = staticmethod(sampling.top_logprobs)
    longest_match = staticmethod(lookup.longest_match)
    best_few = staticmethod(routing.best_few)
    sort_by_group = staticmethod(routing.sort_by_group)

    def store_heads(
        self,
        cache: KVPages,
        layer: Array,
        places: Array,
        qkv: Array,
        positions: Array,
        heads: Heads,
        *,
        live: Array,
    ) -> tuple[Array, KVPages]:
        """Split a fused projection into heads, write its keys and values, and return its queries."""
        q, k, v = self.heads_of(qkv, positions, heads, live=live)
        return q, self.write_cache(cache, layer, k, v, places)

    def heads_of(
        self, qkv: Array, positions: Array, heads: Heads, *, live: Array
    ) -> tuple[Array, Array, Array]:
        options: Any = {"kv_heads": heads.kv_heads, "dim": heads.dim, "norms": heads.norms}
        q, k, v = self.split_heads(qkv, positions, heads.frequencies, live=live, **options)
        if heads.value_norm is not None and heads.kv_heads:
            v = self.rms_norm(v.reshape(-1, heads.dim), heads.value_norm, live=live * heads.kv_heads).reshape(
                v.shape
            )
        return q, k, v

    def when(self, needed: Array, work: Callable[[], Result], shortcut: Callable[[], Result]) -> Result:
        """`work()`, for which `shortcut()` may stand in unless it is `needed`."""
        return jax.lax.cond(needed, work, shortcut) if self.branches else work()

    @property
    def compiler_options(self) -> dict[str, Any]:
        """XLA's settings for the round's calls."""
        return {}

    @property
    def bandwidth(self) -> float | None:
        """The vendor's figure for the device's memory, in bytes a second."""
        return None

    @property
    def wants_trial(self) -> bool:
        """Whether its kernels and tilings are to be tried on the device before they are used."""
        return False

    def activation_dtype(self, dtype: str) -> jnp.dtype:
        return jnp.dtype("float32" if self.on_host else dtype)

    def cache_dtype(self, dtype: str) -> jnp.dtype:
        if dtype == "fp8":
            return FP8
        # XLA's CPU backend copies a bfloat16 array to update it; float16 is also the more precise.
        return jnp.dtype("float16" if self.on_host and dtype == "bfloat16" else dtype)

    def has_kernel(
        self, op: Literal["attention", "linear", "grouped_linear", "delta_net"], format: str
    ) -> bool:
        """Whether `op` on a cache or weights of this format runs as something other than its reference."""
        return False

    def usable_pages(self, pages: int, page_elements: int, itemsize: int) -> int:
        """At most `pages`: the most that the kernels can address in a cache's array."""
        return pages

    def drop_broken_kernels(self) -> list[str]:
        """After a program failed to compile: stop using the kernels that are to blame, with a notice each."""
        return []

    def memory_budget(self, share: float, devices: Sequence[jax.Device]) -> int:
        """The bytes that each of `devices` can still give, if it may use `share` of its memory.

        The host has other users, so there it is a share of what is free, and its devices divide that.
        """
        if self.on_host:
            return int(psutil.virtual_memory().available * share / len(devices))
        of_pool = min(share / pool_fraction(), 1)
        return min(
            int(stats["bytes_limit"] * of_pool - stats["bytes_in_use"])
            for stats in (device.memory_stats() for device in devices)
        )
