"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveFloat, PositiveInt

from specjax.checkpoint import Cut
from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Linear, Scope
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.decoder import DecoderLayer
from specjax.layers.experts import Experts, ExpertsConfig, route_by_softmax
from specjax.layers.mlp import ClampedSwiglu
from specjax.models.base import Target
from specjax_kernels import Mask, Norm

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(ExpertsConfig):
    layer_kinds = "full_attention", "sliding_attention"

    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 64
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt = 128
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    @classmethod
    def normalise_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {
            "max_position_embeddings": 131072,
            "rope_theta": 150_000,
            **({} if given.get("rope_scaling") else {"rope_parameters": _YARN}),
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            **given,
            "moe_intermediate_size": given.get("intermediate_size", 2880),
            "norm_topk_prob": True,
        }

    @property
    def divided(self) -> dict[str, int]:
        return {"heads": self.num_attention_heads, "experts": self.num_experts}

    def window(self, index: int) -> int | None:
        """Return the sliding window of layer `index`, or None if it has full attention."""
        slides = self.layer_types[index] == "sliding_attention" if self.layer_types else index % 2 == 0
        return self.sliding_window if slides else None

    def problems(self) -> dict[str, bool]:
        return super().problems() | {"num_local_experts must be at least 1": not self.num_experts}


class SinkAttention(Attention):
    """Attention in which each head has a sink: a learnt score that takes weight from the real positions."""

    def __init__(self, scope: Scope, config: GptOssConfig, claims: CacheClaims, window: int | None) -> None:
        place = claims.claim(pages_of(scope, config, window))
        super().__init__(scope, config, place, Mask(window=window), qk_norm=False)
        by_head = Cut(0, (scope.split.count,))
        self.sinks = scope.param("vector", {"sinks": (config.num_attention_heads,)}, by_head)

    def mix(self, fused: Array, step: CachePass) -> Array:
        return step.read(self.place, self.queries(fused, step), self.scale, self.mask, self.sinks.get_value())


class GptOssMLP(nnx.Module):
    """The router and its experts.

    The rows of an expert's first matrix alternate between the gate and the up projection. The plain layout
    halves that matrix and `Experts` joins the halves again, so the rows keep their order.
    """

    def __init__(self, scope: Scope, config: GptOssConfig) -> None:
        self.ops, self.split, self.config = scope.ops, scope.split, config
        self.router = Linear(scope, config.hidden_size, {"router": config.num_experts}, role="sensitive")
        self.router_bias = scope.param("vector", {"router.bias": (config.num_experts,)})
        gate = ClampedSwiglu(config.swiglu_alpha, config.swiglu_limit, interleaved=True)
        self.experts = Experts(scope / "experts", config, gate, bias=True)

    def __call__(self, x: Array, norm: Norm, live: Array) -> Array:
        """Return `x + mlp(norm(x))`."""
        normed = self.ops.rms_norm(x, norm, live=live)
        logits = self.router.share(normed, live, bias=self.router_bias.get_value(), dtype=jnp.float32)
        return x + self.split.sum(
            self.experts(normed, *route_by_softmax(self.ops, logits, self.config), live)
        )


class GptOss(Target):
    config_class = GptOssConfig

    def layer(self, scope: Scope, claims: CacheClaims, index: int) -> DecoderLayer:
        attention = SinkAttention(scope / "self_attn", self.config, claims, self.config.window(index))
        return DecoderLayer(scope, self.config, attention, GptOssMLP(scope / "mlp", self.config))

    def mtp_names(self) -> None:
        return None
