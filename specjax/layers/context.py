"""A drafter's layer, whose context need not pass through it: keys and values can be made alone."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.layers.basic import RMSNorm, Scope
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import GatedMLP, Heads, Pass
from specjax_kernels import Mask


class ContextLayer(nnx.Module):
    """A decoder layer's tensors. The caller normalises the attention's input, which is `inputs` wide."""

    def __init__(
        self, scope: Scope, config: DecoderConfig, qk_norm: bool, index: int, mask: Mask, inputs: int
    ) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.ops, self.index, self.mask = scope.ops, index, mask
        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, eps)
        self.heads = Heads(scope / "self_attn", config, qk_norm)
        self.q_proj, self.kv_proj = self.heads.projection("q", inputs), self.heads.projection("kv", inputs)
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(scope / "mlp", config)

    def normalise(self, x: Array, live: Array) -> Array:
        return self.ops.rms_norm(x, self.input_layernorm.params, live=live)

    def remember(self, inputs: Array, step: Pass, frequencies: Array) -> None:
        _, k, v = self.heads.split(self.kv_proj(inputs, step.live), step, frequencies)
        step.store(self.index, k, v)

    def __call__(self, inputs: Array, residual: Array, step: Pass, frequencies: Array) -> Array:
        qkv = jnp.concatenate([self.q_proj(inputs, step.live), self.kv_proj(inputs, step.live)], axis=1)
        x = self.heads.attend(qkv, residual, step, self.index, frequencies, self.mask)
        return self.mlp(x, self.post_attention_layernorm.params, step.live)
