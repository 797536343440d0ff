"""The Llama family: Llama 2, Llama 3 and SmolLM2."""

from __future__ import annotations

from specjax.layers.attention import Attention, pages_of
from specjax.layers.basic import Scope
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.decoder import DecoderLayer
from specjax.layers.mlp import GatedMLP
from specjax.models.base import Target
from specjax_kernels import Mask


class Llama(Target):
    def layer(self, scope: Scope, claims: CacheClaims, index: int) -> DecoderLayer:
        config, window = self.config, self.config.window(index)
        place = claims.claim(pages_of(scope, config, window))
        attention = Attention(scope / "self_attn", config, place, Mask(window=window), qk_norm=False)
        return DecoderLayer(scope, config, attention, GatedMLP(scope / "mlp", config))
