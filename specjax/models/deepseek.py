"""DeepSeek-V3 and Kimi-K2.5: latent attention, and experts that a biased sigmoid chooses."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from specjax.layers.basic import Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import DecoderLayer
from specjax.layers.experts import ExpertsConfig, MixtureMLP
from specjax.layers.latent import LatentAttention, LatentConfig
from specjax.layers.mlp import GatedMLP
from specjax.models.base import MtpNames, Target


class DeepseekConfig(LatentConfig, ExpertsConfig):
    implemented = DecoderConfig.implemented | {
        "scoring_func": ["sigmoid"],
        "topk_method": ["noaux_tc"],
        "moe_layer_freq": [1],
        "index_topk": [None],  # Sparse attention belongs to the type deepseek_v32.
    }

    moe_intermediate_size: PositiveInt = 2048
    routed_scaling_factor: float = 2.5
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    n_shared_experts: NonNegativeInt = 1
    first_k_dense_replace: NonNegativeInt = 3
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()  # This overrides first_k_dense_replace.
    num_nextn_predict_layers: NonNegativeInt | None = None

    def has_experts(self, layer: int) -> bool:
        kinds = self.mlp_layer_types[: self.num_hidden_layers]
        return kinds[layer] == "sparse" if layer < len(kinds) else layer >= self.first_k_dense_replace

    @property
    def divided(self) -> dict[str, int]:
        return super().divided | {
            "rows in its shared experts": self.n_shared_experts * self.moe_intermediate_size
        }


class Deepseek(Target):
    config_class = DeepseekConfig

    def attention(self, scope: Scope, claims: CacheClaims, index: int) -> LatentAttention:
        return LatentAttention(scope, self.config, claims)

    def layer(self, scope: Scope, claims: CacheClaims, index: int) -> DecoderLayer:
        config = self.config
        attention = self.attention(scope / "self_attn", claims, index)
        if not (config.num_experts and config.has_experts(index)):
            return DecoderLayer(scope, config, attention, GatedMLP(scope / "mlp", config))
        width = config.n_shared_experts * config.moe_intermediate_size
        shared = GatedMLP(scope / "mlp" / "shared_experts", config, width) if width else None
        return DecoderLayer(scope, config, attention, MixtureMLP(scope / "mlp", config, shared, biased=True))

    def mtp_names(self) -> MtpNames:
        """The MTP layer is stored as if it were one more layer of the model."""
        prefix, count_key = f"model.layers.{self.config.num_hidden_layers}.", "num_nextn_predict_layers"
        # vLLM blanks the first token's embedding for this family, although transformers does not.
        names = MtpNames(prefix, block="", count_key=count_key, blanks_first_token=True)
        return names._replace(token_norm="enorm", state_norm="hnorm", fc="eh_proj", norm="shared_head.norm")

    @property
    def spare_tensors(self) -> str:
        """The layers past the model's last one are MTP layers."""
        first, count = self.config.num_hidden_layers, self.config.num_nextn_predict_layers or 1
        further = "|".join(map(str, range(first, first + count)))
        return rf"{super().spare_tensors}|model\.layers\.({further})\..*"
