"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention."""

from __future__ import annotations

from pydantic import PositiveFloat, PositiveInt

from specjax.layers.basic import Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.indexer import IndexedAttention, IndexerConfig
from specjax.models.deepseek import Deepseek, DeepseekConfig


class DeepseekV32Config(IndexerConfig, DeepseekConfig):
    implemented = DeepseekConfig.implemented | {"index_topk": [], "rope_interleave": [True]}

    max_position_embeddings: PositiveInt = 163840


class GlmConfig(DeepseekV32Config):
    """GLM-5 differs only in its defaults."""

    max_position_embeddings: PositiveInt = 202752
    rms_norm_eps: PositiveFloat = 1e-5
    q_lora_rank: PositiveInt | None = 2048
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: bool = True


class DeepseekV32(Deepseek):
    config_class = DeepseekV32Config

    def attention(self, scope: Scope, claims: CacheClaims, index: int) -> IndexedAttention:
        return IndexedAttention(scope, self.config, claims, index)

    @property
    def spare_tensors(self) -> str:
        """A checkpoint may have an indexer for a layer that its config tells to share another's."""
        return rf"{super().spare_tensors}|.*\.self_attn\.index_(wq_b|wk|k_norm|weights_proj)\..*"


class Glm(DeepseekV32):
    config_class = GlmConfig
