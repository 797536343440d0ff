"""Qwen3, dense and MoE: Llama with a norm on each query and key head."""

from __future__ import annotations

from pydantic import PositiveInt

from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import DecoderLayer
from specjax.layers.experts import ExpertsConfig, MixtureMLP
from specjax.layers.mlp import GatedMLP
from specjax.models.base import Target


class Qwen3Config(DecoderConfig):
    head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 32768


class Qwen3(Target):
    config_class = Qwen3Config

    def layer(self, scope: Scope, claims: CacheClaims, index: int) -> DecoderLayer:
        config, place = self.config, claims.claim(pages_of(scope, self.config))
        attention = Attention(scope / "self_attn", config, place, qk_norm=True)
        return DecoderLayer(scope, config, attention, self.mlp(scope / "mlp", index))

    def mlp(self, scope: Scope, index: int) -> GatedMLP | MixtureMLP:
        return GatedMLP(scope, self.config)


class Qwen3MoeConfig(ExpertsConfig):
    max_position_embeddings: PositiveInt = 32768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()


class Qwen3Moe(Qwen3):
    config_class = Qwen3MoeConfig  # type: ignore[assignment]

    def mlp(self, scope: Scope, index: int) -> GatedMLP | MixtureMLP:
        config = self.config
        is_skipped = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        return GatedMLP(scope, config) if is_skipped or not config.num_experts else MixtureMLP(scope, config)
