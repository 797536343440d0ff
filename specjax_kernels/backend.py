"""`Backend`, the object through which a model calls its ops and learns about its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import psutil
from jax import Array

from specjax_kernels.environment import pool_fraction
from specjax_kernels.paging import FP8, KVPages, Sequences
from specjax_kernels.reference import attention, delta, latent, lookup, routing, rows, sampling
from specjax_kernels.reference.latent import Chosen, LatentSizes
from specjax_kernels.reference.rows import Heads

Result = TypeVar("Result")

_ROWS_TOGETHER = 64  # For the references in `latent`, on a GPU.


@dataclass(frozen=True)
class Backend:
    """The ops that a model calls, each implemented by its plain-XLA reference.

    A subclass replaces the ops for which it has a kernel. The ops are documented in `reference/`.
    """

    description: str = "XLA reference"
    on_host: bool = True  # Whether the device is the CPU.
    skips_padding: bool = False  # Whether the padding rows, those from `live` on, cost no time.
    tiles_weights: bool = False  # Whether loading rearranges every matrix, in the host's memory.
    notice: str | None = None  # A warning that says why this is not the fastest backend, and what to do.
    summary: str | None = None  # One line that says what the trial of the GPU's kernels chose.
    # Whether a compiled call may contain conditionals and loops of unknown length. It may not on a GPU, which
    # would wait for the host at each of them.
    branches: bool = True
    # The names of the kernels that are turned off, so that their references run instead.
    dropped: set[str] = field(default_factory=set, compare=False)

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
    expanded_attention = staticmethod(latent.expanded_attention)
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
        """Split a fused projection into heads, cache its keys and values, and return its queries.

        The updated cache is the second result. `places` is as for `write_cache`.
        """
        q, k, v = self.heads_of(qkv, positions, heads, live=live)
        if heads.cache_scales is not None:
            k, v = jnp.stack([k, v]) * (1 / heads.cache_scales[:, None, :, None])
        return q, self.write_cache(cache, layer, k, v, places)

    def heads_of(
        self, qkv: Array, positions: Array, heads: Heads, *, live: Array
    ) -> tuple[Array, Array, Array]:
        """Split a fused projection into queries, keys and values, with the norms and RoPE of `heads`."""
        options: Any = {"kv_heads": heads.kv_heads, "dim": heads.dim, "norms": heads.norms}
        q, k, v = self.split_heads(qkv, positions, heads.frequencies, live=live, **options)
        if heads.value_norm is not None and heads.kv_heads:
            v = self.rms_norm(v.reshape(-1, heads.dim), heads.value_norm, live=live * heads.kv_heads).reshape(
                v.shape
            )
        return q, k, v

    def choose_positions(
        self, q: Array, weights: Array, cache: KVPages, layer: Array, seqs: Sequences, *, count: int
    ) -> Array:
        together = None if self.on_host else _ROWS_TOGETHER
        return latent.choose_positions(q, weights, cache, layer, seqs, count=count, together=together)

    def chosen_attention(
        self,
        q: Array,
        cache: KVPages,
        layer: Array,
        seqs: Sequences,
        chosen: Chosen,
        *,
        scale: float,
        rank: int,
    ) -> Array:
        together = None if self.on_host else _ROWS_TOGETHER
        return latent.chosen_attention(
            q, cache, layer, seqs, chosen, scale=scale, rank=rank, together=together
        )

    def worth_expanding(self, sizes: LatentSizes, seqs: Sequences, tokens: int) -> Array | None:
        """Return whether each sequence should go to `expanded_attention`, or None if none ever does.

        On a CPU none does, because a row's bits would then depend on how its prompt was cut into chunks.
        """
        return None

    def expansion_bytes(self, sizes: LatentSizes, tokens: int, max_len: int, itemsize: int) -> int:
        """Return the temporary memory of `expanded_attention` in a pass of `tokens` rows."""
        return 0

    def choice_bytes(self, tokens: int, max_len: int, count: int) -> int:
        """Return the temporary memory of `choose_positions` for `tokens` rows."""
        return 0

    def when(self, needed: Array, work: Callable[[], Result], shortcut: Callable[[], Result]) -> Result:
        """Return `work()`, or the cheaper `shortcut()` if `needed` is false.

        A backend without branches always runs `work`, so `work` must be right in both cases.
        """
        return jax.lax.cond(needed, work, shortcut) if self.branches else work()

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The XLA options with which the calls of a round are compiled."""
        return {}

    @property
    def bandwidth(self) -> float | None:
        """The vendor's figure for the device's memory bandwidth in bytes a second, if it is known."""
        return None

    @property
    def wants_trial(self) -> bool:
        """Whether the kernels should be checked and their tile sizes timed on the device before use."""
        return False

    def new_scratch(self, shape: tuple[int, ...]) -> tuple[Array, ...]:
        """Return two float32 arrays, whose content means nothing until it is written."""
        return jnp.zeros(shape), jnp.zeros(shape)

    def for_dtype(self, dtype: str) -> Backend:
        """Return the backend for a target of this dtype, whose ops may round as coarsely as that dtype."""
        return self

    def activation_dtype(self, dtype: str) -> jnp.dtype:
        """Return the dtype of the activations for a model of this dtype. On a CPU it is always float32."""
        return jnp.dtype("float32" if self.on_host else dtype)

    def cache_dtype(self, dtype: str) -> jnp.dtype:
        """Return the dtype in which a KV cache of this dtype is stored."""
        if dtype == "fp8":
            return FP8
        # XLA's CPU backend copies a whole bfloat16 array to update it. float16 is also more precise.
        return jnp.dtype("float16" if self.on_host and dtype == "bfloat16" else dtype)

    def has_kernel(
        self, op: Literal["attention", "linear", "grouped_linear", "delta_net"], format: str
    ) -> bool:
        """Return whether `op` has a kernel for a cache or for weights of this format."""
        return False

    def usable_pages(self, pages: int, page_elements: int, itemsize: int) -> int:
        """Return the largest number of pages, up to `pages`, that the kernels can address in one array."""
        return pages

    def drop_broken_kernels(self) -> list[str]:
        """Turn off the kernels that made a program fail to compile, and return a notice for each."""
        return []

    def memory_budget(self, share: float, devices: Sequence[jax.Device]) -> int:
        """Return the bytes still available on each of `devices`, if specjax may use `share` of its memory.

        The host's memory has other users, so on a CPU `share` applies to the free memory, and the CPU devices
        divide the result between them.
        """
        if self.on_host:
            return int(psutil.virtual_memory().available * share / len(devices))
        of_pool = min(share / pool_fraction(), 1)
        return min(
            int(stats["bytes_limit"] * of_pool - stats["bytes_in_use"])
            for stats in (device.memory_stats() for device in devices)
        )
