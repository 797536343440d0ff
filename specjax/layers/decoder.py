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


class Heads(nnx.Module):
    """One device's heads: the projections that make them, their norms and rotation, and the way out."""

    def __init__(self, scope: Scope, config: DecoderConfig, qk_norm: bool) -> None:
        dim, devices, bias = config.head_size, scope.split.count, config.attention_bias
        self._scope, self._config = scope, config
        self.kv_heads, self.scale = config.kv_heads_on(devices), config.rope.score_factor * dim**-0.5
        self.o_proj = Linear(
            scope, config.num_attention_heads * dim, {"o_proj": config.hidden_size}, bias, sums=True
        )
        self.q_norm = RMSNorm(scope / "q_norm", dim, config.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(scope / "k_norm", dim, config.rms_norm_eps) if qk_norm else None

    def projection(self, kinds: str, inputs: int) -> Linear:
        """`kinds` is some of "qkv"."""
        scope, config = self._scope, self._config
        heads = {
            f"{kind}_proj": config.num_attention_heads if kind == "q" else config.kv_heads for kind in kinds
        }
        widths = {name: count * config.head_size for name, count in heads.items()}
        pieces = tuple(min(count, scope.split.count) for count in heads.values())
        return Linear(scope, inputs, widths, config.attention_bias, pieces=pieces)

    def split(self, fused: Array, step: Pass, frequencies: Array) -> tuple[Array, Array, Array]:
        norms = (self.q_norm.params, self.k_norm.params) if self.q_norm and self.k_norm else None
        return self._scope.ops.split_heads(
            fused, step.positions, frequencies, live=step.live, kv_heads=self.kv_heads, norms=norms
        )

    def attend(
        self, qkv: Array, residual: Array, step: Pass, layer: int, frequencies: Array, mask: Mask = CAUSAL
    ) -> Array:
        mixed = step.attend(layer, *self.split(qkv, step, frequencies), self.scale, mask)
        return self.o_proj(mixed.reshape(len(qkv), -1), step.live, residual=residual)


class GatedMLP(nnx.Module):
    def __init__(self, scope: Scope, config: DecoderConfig) -> None:
        width, hidden, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        pieces = (scope.split.count,) * 2
        self.gate_up_proj = Linear(
            scope, width, {"gate_proj": hidden, "up_proj": hidden}, bias, pieces=pieces
        )
        self.down_proj = Linear(scope, hidden, {"down_proj": width}, bias, sums=True)

    def __call__(self, x: Array, norm: Norm, live: Array) -> Array:
        """`x + mlp(norm(x))`."""
        return self.down_proj(self.gate_up_proj(x, live, norm=norm), live, gated=True, residual=x)


class DecoderLayer(nnx.Module):
    def __init__(self, scope: Scope, config: DecoderConfig, qk_norm: bool) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(scope / "input_layernorm", width, eps)
        self.heads = Heads(scope / "self_attn", config, qk_norm)
        self.qkv_proj = self.heads.projection("qkv", width)
        self.post_attention_layernorm = RMSNorm(scope / "post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(scope / "mlp", config)

    def __call__(
        self, x: Float[Array, "T D"], step: Pass, layer: int, frequencies: Array
    ) -> Float[Array, "T D"]:
        qkv = self.qkv_proj(x, step.live, norm=self.input_layernorm.params)
        x = self.heads.attend(qkv, x, step, layer, frequencies)
        return self.mlp(x, self.post_attention_layernorm.params, step.live)
