"""A drafter's layer, whose context need not pass through it: keys and values can be made alone."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import GatedMLP, Pass
from specjax_kernels import Mask


class ContextLayer(nnx.Module):
    """A decoder layer's tensors. The caller normalises the attention's input, which is `inputs` wide."""

    def __init__(
        self, scope: Scope, config: DecoderConfig, qk_norm: bool, index: int, mask: Mask, inputs: int
    ) -> None:
        dim, width, bias, eps = (
            config.head_size,
            config.hidden_size,
            config.attention_bias,
            config.rms_norm_eps,
        )
        queries, keys, attention = (
            config.num_attention_heads * dim,
            config.kv_heads * dim,
            scope / "self_attn",
        )
        self.ops, self.index, self.mask = scope.ops, index, mask
        self.kv_heads, self.scale = config.kv_heads, config.rope.score_factor * dim**-0.5
        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, eps)
        self.q_proj = Linear(attention, inputs, {"q_proj": queries}, bias)
        self.kv_proj = Linear(attention, inputs, {"k_proj": keys, "v_proj": keys}, bias)
        self.o_proj = Linear(attention, queries, {"o_proj": width}, bias)
        self.q_norm = RMSNorm(attention / "q_norm", dim, eps) if qk_norm else None
        self.k_norm = RMSNorm(attention / "k_norm", dim, eps) if qk_norm else None
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(scope / "mlp", config)

    def normalise(self, x: Array, live: Array) -> Array:
        return self.ops.rms_norm(x, self.input_layernorm.params, live=live)

    def remember(self, inputs: Array, step: Pass, frequencies: Array) -> None:
        _, k, v = self._heads(self.kv_proj(inputs, step.live), step, frequencies)
        step.store(self.index, k, v)

    def __call__(self, inputs: Array, residual: Array, step: Pass, frequencies: Array) -> Array:
        qkv = jnp.concatenate([self.q_proj(inputs, step.live), self.kv_proj(inputs, step.live)], axis=1)
        mixed = step.attend(self.index, *self._heads(qkv, step, frequencies), self.scale, self.mask)
        x = self.o_proj(mixed.reshape(len(inputs), -1), step.live, residual=residual)
        return self.mlp(x, self.post_attention_layernorm.params, step.live)

    def _heads(self, fused: Array, step: Pass, frequencies: Array) -> tuple[Array, Array, Array]:
        norms = (self.q_norm.params, self.k_norm.params) if self.q_norm and self.k_norm else None
        return self.ops.split_heads(
            fused, step.positions, frequencies, live=step.live, kv_heads=self.kv_heads, norms=norms
        )
