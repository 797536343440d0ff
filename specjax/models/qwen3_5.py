"""Qwen3.5, 3.6 and 3.8, dense and MoE: Gated DeltaNet, with gated attention in every fourth layer."""

from __future__ import annotations

from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import DecoderLayer
from specjax.layers.delta import DeltaConfig, GatedDeltaNet
from specjax.layers.experts import ExpertsConfig, MixtureMLP
from specjax.layers.mlp import GatedMLP
from specjax.models.base import Target


class Qwen35Config(DeltaConfig, ExpertsConfig):
    """The config of Qwen3.5's text model. For text alone, its multimodal RoPE equals ordinary RoPE."""

    implemented = DecoderConfig.implemented | {
        "partial_rotary_factor": [],
        "attn_output_gate": [True],
        "output_gate_type": ["swish", "silu"],
        "mlp_only_layers": [[]],
        "norm_topk_prob": [True],
        "is_causal": [True],
        "layer_scale": [False],
        "qkv_bias": [False],
    }
    layer_kinds = "full_attention", "linear_attention"

    head_dim: PositiveInt = 256
    max_position_embeddings: PositiveInt = 32768
    full_attention_interval: PositiveInt = 4
    mtp_num_hidden_layers: NonNegativeInt | None = None

    @classmethod
    def normalise_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        shared = {"intermediate_size": given.get("shared_expert_intermediate_size", 512)}
        return {"partial_rotary_factor": 0.25} | given | (shared if given.get("num_experts") else {})

    def attends(self, index: int) -> bool:
        """Whether layer `index` has full attention rather than Gated DeltaNet."""
        if self.layer_types:
            return self.layer_types[index] == "full_attention"
        return (index + 1) % self.full_attention_interval == 0

    def problems(self) -> dict[str, bool]:
        none = not any(map(self.attends, range(len(self.layer_types) or self.num_hidden_layers)))
        return super().problems() | {"layer_types without full_attention are not implemented": none}


class Qwen35(Target):
    config_class = Qwen35Config
    centred_norms = True

    def layer(self, scope: Scope, claims: CacheClaims, index: int) -> DecoderLayer:
        config = self.config
        mixer: Attention | GatedDeltaNet
        if index == config.num_hidden_layers or config.attends(index):  # The MTP layer always attends.
            place = claims.claim(pages_of(scope, config))
            mixer = Attention(scope / "self_attn", config, place, qk_norm=True, gated=True)
        else:
            mixer = GatedDeltaNet(scope / "linear_attn", config, claims)
        if not config.num_experts:
            return DecoderLayer(scope, config, mixer, GatedMLP(scope / "mlp", config))
        shared = GatedMLP(scope / "mlp" / "shared_expert", config)
        return DecoderLayer(scope, config, mixer, MixtureMLP(scope / "mlp", config, shared, shared_gate=True))
