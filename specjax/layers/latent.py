"""DeepSeek's multi-head latent attention (MLA).

The cache holds only a low-rank latent and one rotated key for each position. The matrix that would expand a
latent into each head's key and value is applied to the queries and to the results instead, which is known as
weight absorption.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveInt

from specjax.checkpoint import Cut
from specjax.layers.attention import Pass
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache_spec import CacheClaims, Group
from specjax.layers.config import DecoderConfig
from specjax_kernels import CAUSAL, Mask, Norm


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


class LatentAttention(nnx.Module):
    """Latent attention over the heads that one device holds. Every device caches the whole latent."""

    def __init__(
        self,
        scope: Scope,
        config: LatentConfig,
        claims: CacheClaims,
        mask: Mask = CAUSAL,
        inputs: int | None = None,
    ) -> None:
        total, rank, q_rank = config.num_attention_heads, config.kv_lora_rank, config.q_lora_rank
        nope_dim, rope_dim, value_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        inputs, by_head, bias = inputs or config.hidden_size, (scope.split.count,), config.attention_bias
        self.ops, self.config, self.mask = scope.ops, config, mask
        self.heads = heads = total // scope.split.count
        self.place = claims.claim(Group(1, rope_dim, rank))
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
        if self.q_a_proj and self.q_a_layernorm:
            q = self.q_proj(self.q_a_proj(x, step.live, norm=norm), step.live, norm=self.q_a_layernorm.params)
        else:
            q = self.q_proj(x, step.live, norm=norm)
        q_nope, q_rope = jnp.split(q.reshape(len(x), self.heads, -1), [self.config.qk_nope_head_dim], axis=2)
        q_rope, key, latent = self._compress(x, step, norm, q_rope)
        q = jnp.concatenate(
            [q_rope * self.config.rope.score_factor, self._by_head(q_nope, self.into_latent)], axis=2
        )
        step.store(self.place, key, latent)
        mixed = self._by_head(step.read(self.place, q, self.scale, self.mask), self.from_latent)
        return self.o_proj(mixed.reshape(len(x), -1), step.live, residual=residual)

    def store_kv(self, x: Array, step: Pass, norm: Norm | None = None) -> None:
        """Store the keys and latents of `x` as context, without attending."""
        no_queries = jnp.zeros((len(x), 0, self.config.qk_rope_head_dim), x.dtype)
        step.store(self.place, *self._compress(x, step, norm, no_queries)[1:])

    def _compress(self, x: Array, step: Pass, norm: Norm | None, q: Array) -> tuple[Array, Array, Array]:
        """Return `q` with RoPE applied, and the rotated key and the normalised latent of `x`."""
        config, dim = self.config, self.config.qk_rope_head_dim
        latent, key = jnp.split(
            self.kv_a_proj(x, step.live, norm=norm)[:, None], [config.kv_lora_rank], axis=2
        )
        # The op needs a value head too, so the key is repeated.
        heads = jnp.concatenate([q, key, key], axis=1)
        if config.rope_interleave:
            heads = heads.reshape(len(x), -1, dim // 2, 2).swapaxes(2, 3)
        q, key, _ = self.ops.split_heads(
            heads.reshape(len(x), -1),
            step.positions,
            config.rope.frequencies(dim),
            live=step.live,
            kv_heads=1,
            dim=dim,
        )
        return q, key, self.kv_a_layernorm(latent, step.live)

    def _by_head(self, x: Array, weight: nnx.Param[Any]) -> Array:
        """Multiply each head of `x` by that head's own matrix in `weight`."""
        rows = x.swapaxes(0, 1).reshape(-1, x.shape[2])
        products = self.ops.grouped_linear(rows, weight.get_value(), jnp.full(self.heads, len(x), jnp.int32))
        return products.reshape(self.heads, len(x), -1).swapaxes(0, 1)
