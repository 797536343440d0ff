"""The pre-norm decoder layer: grouped-query attention, then a gated MLP."""

from __future__ import annotations

from typing import Protocol

from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.config import DecoderConfig
from specjax_kernels import CAUSAL, Mask, Norm


class Pass(Protocol):
    """What a forward pass's rows are, and what they attend to: a paged cache, or a training batch."""

    positions: Int[Array, " T"]
    live: Int[Array, ""]

    def store(self, layer: int, k: Array, v: Array) -> None:
        """Keep the rows as context, without attending."""

    def attend(
        self, layer: int, q: Array, k: Array, v: Array, scale: float, mask: Mask = CAUSAL
    ) -> Array: ...


class Attention(nnx.Module):
    def __init__(self, scope: Scope, config: DecoderConfig, qk_norm: bool) -> None:
        dim, width, bias = config.head_size, config.hidden_size, config.attention_bias
        queries, keys = config.num_attention_heads * dim, config.kv_heads * dim
        self.ops, self.kv_heads, self.scale = scope.ops, config.kv_heads, config.rope.score_factor * dim**-0.5
        self.qkv_proj = Linear(scope, width, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, bias)
        self.o_proj = Linear(scope, queries, {"o_proj": width}, bias)
        self.q_norm = RMSNorm(scope / "q_norm", dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(scope / "k_norm", dim, config.rms_norm_eps) if qk_norm else None

    def __call__(self, x: Array, norm: Norm, step: Pass, layer: int, frequencies: Array) -> Array:
        """`x + attention(norm(x))`."""
        norms = (self.q_norm.params, self.k_norm.params) if self.q_norm and self.k_norm else None
        qkv = self.qkv_proj(x, step.live, norm=norm)
        q, k, v = self.ops.split_heads(
            qkv, step.positions, frequencies, live=step.live, kv_heads=self.kv_heads, norms=norms
        )
        mixed = step.attend(layer, q, k, v, self.scale)
        return self.o_proj(mixed.reshape(len(x), -1), step.live, residual=x)


class GatedMLP(nnx.Module):
    def __init__(self, scope: Scope, config: DecoderConfig) -> None:
        width, hidden = config.hidden_size, config.intermediate_size
        self.gate_up_proj = Linear(scope, width, {"gate_proj": hidden, "up_proj": hidden}, config.mlp_bias)
        self.down_proj = Linear(scope, hidden, {"down_proj": width}, config.mlp_bias)

    def __call__(self, x: Array, norm: Norm, live: Array) -> Array:
        """`x + mlp(norm(x))`."""
        return self.down_proj(self.gate_up_proj(x, live, norm=norm), live, gated=True, residual=x)


class DecoderLayer(nnx.Module):
    def __init__(self, scope: Scope, config: DecoderConfig, qk_norm: bool) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, eps)
        self.self_attn = Attention(scope / "self_attn", config, qk_norm)
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(scope / "mlp", config)

    def __call__(
        self, x: Float[Array, "T D"], step: Pass, layer: int, frequencies: Array
    ) -> Float[Array, "T D"]:
        x = self.self_attn(x, self.input_layernorm.params, step, layer, frequencies)
        return self.mlp(x, self.post_attention_layernorm.params, step.live)
