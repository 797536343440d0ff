"""MiniMax-M3: block-sparse attention, and experts with a clamped SwiGLU."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import PositiveInt

from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import DecoderLayer
from specjax.layers.experts import ExpertsConfig, MixtureMLP
from specjax.layers.mlp import ClampedSwiglu, GatedMLP
from specjax.layers.sparse import SparseAttention, SparseConfig
from specjax.models.base import Target

# The release's keys within sparse_attention_config, and the names that transformers gives them.
_RELEASE_NAMES = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}


class MinimaxConfig(SparseConfig, ExpertsConfig):
    implemented = DecoderConfig.implemented | {
        "hidden_act": ["swigluoai", "silu"],  # transformers writes "silu" for "swigluoai".
        "partial_rotary_factor": [],
        "qk_norm_type": ["per_head"],
        "scoring_func": ["sigmoid"],
        "sparse_score_type": ["max"],
        **{key: [1] for key in ("use_gemma_norm", "use_qk_norm", "use_routing_bias", "use_sparse_attention")},
        "n_shared_experts": [1],
        **{key: [0] for key in ("attention_output_gate", "sparse_init_block")},
    }
    layer_kinds = "full_attention", "indexed_attention"

    head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 524288
    shared_intermediate_size: PositiveInt = 3072
    routed_scaling_factor: float = 2.0
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()

    @classmethod
    def normalise_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        sparse = given.get("sparse_attention_config", {})
        indexed = sparse.get("sparse_attention_freq", [])
        without_values = sparse.get("sparse_disable_index_value", indexed)
        if any(on and not off for on, off in zip(indexed, without_values, strict=False)):
            raise ValueError("sparse_disable_index_value=0 in a sparse layer is not implemented.")
        return {
            "rope_theta": 5e6,
            "num_experts_per_tok": 4,
            "layer_types": ["indexed_attention" if on else "full_attention" for on in indexed],
            "mlp_layer_types": ["sparse" if on else "dense" for on in given.get("moe_layer_freq", [])],
            **given,
            **{_RELEASE_NAMES.get(key, key): value for key, value in sparse.items()},
            "moe_intermediate_size": given.get("intermediate_size", 3072),
            "intermediate_size": given.get("dense_intermediate_size", 12288),
        }

    @property
    def divided(self) -> dict[str, int]:
        return super().divided | {"rows in its shared expert": self.shared_intermediate_size}

    def problems(self) -> dict[str, bool]:
        uneven = len(self.mlp_layer_types) not in (0, self.num_hidden_layers)
        return super().problems() | {"mlp_layer_types (moe_layer_freq) needs an entry for each layer": uneven}


class Minimax(Target):
    config_class = MinimaxConfig
    centred_norms = True

    def layer(self, scope: Scope, claims: CacheClaims, index: int) -> DecoderLayer:
        config, gate = self.config, ClampedSwiglu(self.config.swiglu_alpha, self.config.swiglu_limit)
        attention: Attention
        if config.layer_types and config.layer_types[index] == "indexed_attention":
            attention = SparseAttention(scope / "self_attn", config, claims)
        else:
            place = claims.claim(pages_of(scope, config))
            attention = Attention(scope / "self_attn", config, place, qk_norm=True)
        if config.mlp_layer_types and config.mlp_layer_types[index] == "dense":
            return DecoderLayer(scope, config, attention, GatedMLP(scope / "mlp", config, gate=gate))
        shared = GatedMLP(scope / "mlp" / "shared_experts", config, config.shared_intermediate_size, gate)
        mixture = MixtureMLP(scope / "mlp", config, shared, biased=True, gate=gate, float32_router=True)
        return DecoderLayer(scope, config, attention, mixture)

    def mtp_names(self) -> None:
        return None
