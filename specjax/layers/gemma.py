"""Gemma 4's config and decoder layer, which both the target and its assistant drafter use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Linear, RMSNorm, Scope
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims, Group, Place
from specjax.layers.config import DecoderConfig
from specjax.layers.experts import Experts, ExpertsConfig, route_by_softmax
from specjax.layers.mlp import GatedMLP
from specjax.layers.rope import RopeConfig
from specjax_kernels import Heads, Mask, Norm

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


class GemmaConfig(ExpertsConfig):
    """The config fields of Gemma 4.

    The inherited head sizes and RoPE settings are those of the sliding-window layers. The fields with
    `global` in their names are those of the full-attention layers.
    """

    implemented = DecoderConfig.implemented | {
        "hidden_activation": ["gelu_pytorch_tanh"],
        "use_bidirectional_attention": ["vision", False],
        "attn_logit_softcapping": [None],
    }
    layer_kinds = _FULL, _SLIDING

    head_dim: PositiveInt = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    sliding_window: PositiveInt = 512
    global_rope: RopeConfig
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False
    final_logit_softcapping: PositiveFloat | None = None
    # Only the small models use the remaining fields.
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt = 256
    vocab_size_per_layer_input: NonNegativeInt = 262144

    @classmethod
    def normalise_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        ropes, length = given.get("rope_parameters", _ROPES), given.get("max_position_embeddings", 131072)
        kinds = given.get("layer_types") or [
            _SLIDING if (i + 1) % 6 else _FULL for i in range(given["num_hidden_layers"])
        ]
        kinds = [*kinds[:-1], _FULL]
        wide = {
            "head_dim": given.get("global_head_dim", 512),
            "num_key_value_heads": given.get("num_global_key_value_heads")
            if given.get("attention_k_eq_v")
            else None,
        }
        if "per_layer_config" in given:  # This is how transformers writes the full layers' heads.
            changes = {int(index): change for index, change in given["per_layer_config"].items()}
            wide = changes.get(len(kinds) - 1, {})
            expected: list[dict[str, Any]] = [wide if kind == _FULL else {} for kind in kinds]
            if (
                wide.keys() - {"head_dim", "num_key_value_heads"}
                or [changes.get(i, {}) for i in range(len(kinds))] != expected
            ):
                raise ValueError(
                    "a per_layer_config that changes more than the full layers' heads is not implemented."
                )
        return given | {
            "layer_types": kinds,
            "rope_parameters": ropes[_SLIDING],
            "global_rope": {"original_max_position_embeddings": length} | ropes[_FULL],
            "global_head_dim": wide.get("head_dim") or given.get("head_dim", 256),
            "num_global_key_value_heads": wide.get("num_key_value_heads"),
            "num_experts": given.get("num_experts") if given.get("enable_moe_block") else 0,
        }

    @property
    def kv_head_counts(self) -> set[int]:
        return {self.kv_heads, self.num_global_key_value_heads or self.kv_heads}

    @property
    def first_shared_layer(self) -> int:
        """The index from which layers read an earlier layer's keys and values, and have none of their own."""
        return self.num_hidden_layers - self.num_kv_shared_layers

    def window(self, index: int) -> int | None:
        """Return the sliding window of layer `index`, or None if it has full attention."""
        return self.sliding_window if self.layer_types[index] == _SLIDING else None

    def of_layer(self, index: int) -> Self:
        """Return a config whose inherited head sizes and RoPE settings are those of layer `index`."""
        if self.window(index):
            return self
        heads = {
            "head_dim": self.global_head_dim,
            "num_key_value_heads": self.num_global_key_value_heads or self.kv_heads,
        }
        return self.model_copy(update=heads | {"rope": self.global_rope})

    def pages(self, scope: Scope, index: int) -> Group:
        """Return the cache group of layer `index`."""
        return pages_of(scope, self.of_layer(index), self.window(index))


def gelu_gate(both: Array) -> Array:
    gate, up = jnp.split(both, 2, axis=1)
    return jax.nn.gelu(gate) * up


class GemmaAttention(Attention):
    """Gemma's attention. A layer that `shares` another layer's keys and values projects only queries."""

    def __init__(self, scope: Scope, config: GemmaConfig, index: int, place: Place, shares: bool) -> None:
        window = config.window(index)
        self.kinds = "q" if shares else "qk" if config.attention_k_eq_v and not window else "qkv"
        own, mask = config.of_layer(index), Mask(window=window)
        super().__init__(scope, own, place, mask, qk_norm=True, projections=(self.kinds,), scale=1.0)
        self.eps = config.rms_norm_eps

    def mix(self, fused: Array, step: CachePass) -> Array:
        if self.kinds == "qk":  # The values are the keys' projection, taken before the keys' norm and RoPE.
            fused = jnp.concatenate([fused, fused[:, self.heads * self.dim :]], axis=1)
        return super().mix(fused, step)

    @property
    def head_layout(self) -> Heads:
        return super().head_layout._replace(value_norm=Norm(jnp.ones(self.dim), self.eps))


class GemmaExperts(nnx.Module):
    """Gemma's routed experts, which run beside the dense MLP. Each of the two results has its own norm."""

    def __init__(self, scope: Scope, config: GemmaConfig) -> None:
        width, eps, router = config.hidden_size, config.rms_norm_eps, scope / "router"
        self.ops, self.split, self.config = scope.ops, scope.split, config
        self.router = Linear(router, width, {"proj": config.num_experts}, role="sensitive")
        self.router_scale = router.param(
            "vector", {"scale": (width,)}, arrange=lambda scale: scale * width**-0.5
        )
        self.expert_scale = router.param("vector", {"per_expert_scale": (config.num_experts,)})
        self.experts = Experts(scope / "experts", config, gelu_gate)
        self.before = RMSNorm(scope / "pre_feedforward_layernorm_2", width, eps)
        self.after = nnx.List(RMSNorm(scope / f"post_feedforward_layernorm_{i}", width, eps) for i in (1, 2))

    def __call__(self, x: Array, dense: Array, live: Array) -> Array:
        """Return the sum of both results. `dense` is this device's partial result of the dense MLP."""
        norm = Norm(self.router_scale.get_value(), self.config.rms_norm_eps)
        ids, weights = route_by_softmax(
            self.ops, self.router.share(x, live, norm=norm, dtype=jnp.float32), self.config
        )
        routed = self.experts(self.before(x, live), ids, weights * self.expert_scale.get_value()[ids], live)
        dense, routed = self.split.sum(jnp.stack([dense, routed]))
        return self.after[0](dense, live) + self.after[1](routed, live)


class GemmaLayer(nnx.Module):
    """One decoder layer of Gemma 4.

    A layer from `first_shared_layer` on has no cache of its own. It reads the cache of the last layer in
    `claims` that has the same kind of attention.
    """

    def __init__(self, scope: Scope, config: GemmaConfig, claims: CacheClaims, index: int) -> None:
        width, eps, extra = config.hidden_size, config.rms_norm_eps, config.hidden_size_per_layer_input
        shares, pages = index >= config.first_shared_layer, config.pages(scope, index)
        place = claims.latest(pages) if shares else claims.claim(pages)
        assert place is not None
        self.split, self.attention = (
            scope.split,
            GemmaAttention(scope / "self_attn", config, index, place, shares),
        )
        hidden = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        self.mlp = GatedMLP(scope / "mlp", config, hidden, gelu_gate)
        self.experts = GemmaExperts(scope, config) if config.num_experts else None
        names = "input", "post_attention", "pre_feedforward", "post_feedforward"
        self.norms = nnx.List(RMSNorm(scope / f"{name}_layernorm", width, eps) for name in names)
        self.scalar = scope.param("vector", {"layer_scalar": (1,)})
        if extra:
            self.extra_gate = Linear(scope, width, {"per_layer_input_gate": extra})
            self.extra_projection = Linear(scope, extra, {"per_layer_projection": width})
            self.extra_norm = RMSNorm(scope / "post_per_layer_input_norm", width, eps)

    def __call__(self, x: Array, step: CachePass, extra: Array | None = None) -> Array:
        """Run the layer. `extra` is this layer's own embedding of the tokens, which the small models have."""
        (before_attention, after_attention, before_mlp, after_mlp), live = self.norms, step.live
        x += after_attention(self.attention(x, step, before_attention.params), live)
        dense = self.mlp.share(x, live, before_mlp.params)
        x += after_mlp(self.experts(x, dense, live) if self.experts else self.split.sum(dense), live)
        if extra is not None:
            x += self.extra_norm(
                self.extra_projection(jax.nn.gelu(self.extra_gate(x, live)) * extra, live), live
            )
        return (x * self.scalar.get_value()).astype(x.dtype)


def scales_by_place(layers: Iterable[GemmaLayer]) -> dict[Place, Array | None]:
    """Return the FP8 cache scales of these layers, for another model's pass over their cache."""
    attentions = (layer.attention for layer in layers)
    return {each.place: each.head_layout.cache_scales for each in attentions if each.kv_heads}
