"""DeepSeek's multi-head latent attention (MLA).

The cache holds only a low-rank latent and one rotated key for each position. A matrix expands a latent into
each head's key and value. Usually it is applied to the queries and to the results instead, which is known as
weight absorption. For a sequence with many new rows, expanding the context is cheaper, and a GPU does that.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveInt

from specjax.checkpoint import Cut
from specjax.layers.attention import Pass, cache_scales
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims, Group
from specjax.layers.config import DecoderConfig
from specjax.layers.ragged import Ragged
from specjax_kernels import CAUSAL, Backend, LatentSizes, Mask, Norm, Sequences, locate_rows


class LatentConfig(DecoderConfig):
    """The config fields of latent attention."""

    keeps_null = frozenset({"q_lora_rank"})

    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True

    @property
    def kv_heads(self) -> int:
        return self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The size of the part of a head that RoPE rotates."""
        return self.qk_rope_head_dim

    def sizes_on(self, devices: int) -> LatentSizes:
        dims = self.qk_rope_head_dim, self.qk_nope_head_dim, self.v_head_dim
        return LatentSizes(self.num_attention_heads // devices, self.kv_lora_rank, *dims)

    def attention_bytes(self, ops: Backend, devices: int, tokens: int, max_len: int, itemsize: int) -> int:
        """Estimate the temporary memory that attention takes on one device, in a pass of `tokens` rows."""
        sizes = self.sizes_on(devices)
        queries_and_results = 3 * tokens * sizes.heads * (sizes.rope_dim + sizes.rank) * itemsize
        return queries_and_results + ops.expansion_bytes(sizes, tokens, max_len, itemsize)


def rotate(ops: Backend, config: LatentConfig, heads: Array, step: Pass, interleaved: bool) -> Array:
    """Apply RoPE to the first `qk_rope_head_dim` elements of each head.

    If the pairs are `interleaved`, the result has their first elements before their second ones.
    """
    (tokens, count, dim), rotated = heads.shape, config.qk_rope_head_dim
    if interleaved:
        pairs = heads[:, :, :rotated].reshape(tokens, count, -1, 2).swapaxes(2, 3)
        heads = jnp.concatenate([pairs.reshape(tokens, count, -1), heads[:, :, rotated:]], axis=2)
    frequencies = config.rope.frequencies(rotated)
    return ops.split_heads(
        heads.reshape(tokens, -1), step.positions, frequencies, live=step.live, kv_heads=0, dim=dim
    )[0]


class LatentAttention(nnx.Module):
    """Latent attention over the heads that one device holds. Every device caches the whole latent.

    A subclass that lays out its cache in another way gives its `group`.
    """

    def __init__(
        self,
        scope: Scope,
        config: LatentConfig,
        claims: CacheClaims,
        mask: Mask = CAUSAL,
        inputs: int | None = None,
        group: Group | None = None,
    ) -> None:
        total, rank, q_rank = config.num_attention_heads, config.kv_lora_rank, config.q_lora_rank
        nope_dim, rope_dim, value_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        inputs, by_head, bias = inputs or config.hidden_size, (scope.split.count,), config.attention_bias
        self.ops, self.config, self.mask = scope.ops, config, mask
        self.sizes, heads = config.sizes_on(scope.split.count), total // scope.split.count
        self.place = claims.claim(group or Group(1, rope_dim, rank))
        self.cache_scales = cache_scales(scope, 1)
        stretch = (config.rope.mscale_all_dim or 0) * (config.rope.rope_type != "default")
        self.scale = (nope_dim + rope_dim) ** -0.5 * (
            1 + 0.1 * stretch * math.log(max(config.rope.factor, 1))
        ) ** 2

        self.q_a_proj = Linear(scope, inputs, {"q_a_proj": q_rank}, bias) if q_rank else None
        self.q_a_layernorm = RMSNorm(scope / "q_a_layernorm", q_rank, config.rms_norm_eps) if q_rank else None
        queries = {"q_b_proj" if q_rank else "q_proj": total * (nope_dim + rope_dim)}
        self.q_proj = Linear(scope, q_rank or inputs, queries, pieces=by_head)
        self.kv_a_proj = Linear(scope, inputs, {"kv_a_proj_with_mqa": rank + rope_dim}, bias)
        self.kv_a_layernorm = RMSNorm(scope / "kv_a_layernorm", rank, config.rms_norm_eps)
        self.o_proj = Linear(scope, total * value_dim, {"o_proj": config.hidden_size}, bias, sums=True)

        def for_keys(both: Any) -> Any:
            return both.reshape(heads, -1, rank)[:, :nope_dim].swapaxes(1, 2).reshape(-1, nope_dim)

        def for_values(both: Any) -> Any:
            return both.reshape(heads, -1, rank)[:, nope_dim:].reshape(-1, rank)

        expansion = {"kv_b_proj.weight": (total * (nope_dim + value_dim), rank)}
        self.into_latent = scope.param(
            "sensitive", expansion, Cut(0, by_head), arrange=for_keys, groups=heads
        )
        self.from_latent = scope.param(
            "sensitive", expansion, Cut(0, by_head), arrange=for_values, groups=heads
        )

    def __call__(
        self, x: Array, step: Pass, norm: Norm | None = None, residual: Array | None = None
    ) -> Array:
        compressed, q_norm = x, norm
        if self.q_a_proj and self.q_a_layernorm:
            compressed, q_norm = self.q_a_proj(x, step.live, norm=norm), self.q_a_layernorm.params
        q = self.q_proj(compressed, step.live, norm=q_norm).reshape(len(x), self.sizes.heads, -1)
        q_nope, q_rope = jnp.split(q, [self.sizes.key_dim], axis=2)
        q_rope = rotate(self.ops, self.config, q_rope, step, self.config.rope_interleave)
        self.prepare(x, step, norm, compressed, q_norm)
        # Attention is linear in the cached keys and values, so the queries and results make up their scale.
        q_rope, q_nope = self._scaled(q_rope * self.config.rope.score_factor), self._scaled(q_nope)
        mixed = self._scaled(self._mix(q_rope, q_nope, step))
        return self.o_proj(mixed.reshape(len(x), -1), step.live, residual=residual)

    def store_kv(self, x: Array, step: Pass, norm: Norm | None = None) -> None:
        """Store the keys and latents of `x` as context, without attending."""
        step.store(self.place, *self.compress(x, step, norm))

    def compress(self, x: Array, step: Pass, norm: Norm | None) -> tuple[Array, Array]:
        """Return the rotated key and the normalised latent of `x`, in the units of the cache."""
        latent, key = jnp.split(self.kv_a_proj(x, step.live, norm=norm)[:, None], [self.sizes.rank], axis=2)
        key = rotate(self.ops, self.config, self._scaled(key, -1), step, self.config.rope_interleave)
        weight, eps = self.kv_a_layernorm.params
        return key, self.ops.rms_norm(latent[:, 0], Norm(self._scaled(weight, -1), eps), live=step.live)[
            :, None
        ]

    def prepare(self, x: Array, step: Pass, norm: Norm | None, q: Array, q_norm: Norm | None) -> None:
        """Do what must come before `attend`. `q_norm(q)` is the input of the queries' projection."""
        self.store_kv(x, step, norm)

    def dense_rows(self, seqs: Sequences) -> Sequences:
        """Return the leading rows of each sequence that attend to all the positions before them."""
        return seqs

    def attend(self, q: Array, step: CachePass, seqs: Sequences) -> Array:
        """Attend from the absorbed queries of the rows of `seqs` to the latents."""
        return self.ops.paged_attention(q, *step.view(self.place)[:2], seqs, scale=self.scale, mask=self.mask)

    def _scaled(self, x: Array, power: int = 1) -> Array:
        """Multiply by a power of an FP8 cache's scale. As in vLLM, the keys' scale serves the latent too."""
        if self.cache_scales is None:
            return x
        return (x * self.cache_scales.get_value()[0, 0] ** power).astype(x.dtype)

    def _mix(self, q_rope: Array, q_nope: Array, step: Pass) -> Array:
        """Attend from each row in the form that suits its sequence, and return the heads' values."""

        def absorbed(attend: Callable[[Array], Array], only: Sequences | None = None) -> Array:
            q = jnp.concatenate([q_rope, self._by_head(q_nope, self.into_latent, only)], axis=2)
            return self._by_head(attend(q), self.from_latent, only)

        if not isinstance(step, CachePass):
            return absorbed(lambda q: step.read(self.place, q, self.scale, self.mask))
        cache, layer, seqs = step.view(self.place)
        dense = self.dense_rows(seqs)
        expands = self.ops.worth_expanding(self.sizes, dense, len(q_rope)) if self.mask == CAUSAL else None
        if expands is None:
            return absorbed(lambda q: self.attend(q, step, seqs))
        counts, q = dense.counts * expands, jnp.concatenate([q_rope, q_nope], axis=2)
        matrices = self.into_latent.get_value(), self.from_latent.get_value()
        expanded = self.ops.expanded_attention(
            q, cache, layer, dense._replace(counts=counts), *matrices, scale=self.scale, sizes=self.sizes
        )
        rest = seqs._replace(starts=seqs.starts + counts, counts=seqs.counts - counts)
        is_expanded = step.rows.offsets < counts[step.rows.slots]
        others = absorbed(lambda q: self.attend(q, step, rest), rest)
        return jnp.where(is_expanded[:, None, None], expanded, others)

    def _by_head(self, x: Array, weight: nnx.Param[Any], only: Sequences | None) -> Array:
        """Multiply each head of `x` by that head's own matrix in `weight`.

        With `only`, just the rows of those sequences are multiplied, and the others hold anything.
        """
        (tokens, heads, _), matrices = x.shape, weight.get_value()
        if only is None:
            rows = x.swapaxes(0, 1).reshape(-1, x.shape[2])
            products = self.ops.grouped_linear(rows, matrices, jnp.full(heads, tokens, jnp.int32))
            return products.reshape(heads, tokens, -1).swapaxes(0, 1)
        packed, (slots, _) = Ragged.pack(only.counts, tokens), locate_rows(only, tokens)
        head, index = jnp.divmod(jnp.arange(tokens * heads), jnp.maximum(packed.live, 1))
        rows = x[(only.starts[packed.slots] + packed.offsets)[index], head]
        products = self.ops.grouped_linear(rows, matrices, jnp.full(heads, packed.live))
        places = jnp.arange(tokens) + (packed.starts - only.starts)[slots]
        return products[places[:, None] + packed.live * jnp.arange(heads)]
