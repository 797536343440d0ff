"""Gemma 4, dense and MoE. In the E2B and E4B models, layers share caches and have embeddings of their own."""

from __future__ import annotations

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from specjax.checkpoint import Checkpoint
from specjax.layers.basic import Linear, RMSNorm, Scope, Vocabulary
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.gemma import GemmaConfig, GemmaLayer
from specjax.models.base import Target


class Gemma4Config(GemmaConfig):
    def problems(self) -> dict[str, bool]:
        owned = set(self.layer_types[: max(self.first_shared_layer, 0)])
        return super().problems() | {
            "num_kv_shared_layers leaves a kind of layer without a cache": owned != set(self.layer_types),
            "vocab_size_per_layer_input is below vocab_size": self.hidden_size_per_layer_input > 0
            and self.vocab_size_per_layer_input < self.vocab_size,
        }


class Gemma4(Target):
    config_class = Gemma4Config

    def __init__(self, checkpoint: Checkpoint, scope: Scope) -> None:
        super().__init__(checkpoint, scope)
        config, body = self.config, scope / "model"
        self.embedding_scale, self.logit_cap = config.hidden_size**0.5, config.final_logit_softcapping
        if extra := config.hidden_size_per_layer_input:
            total = extra * config.num_hidden_layers
            self.extra_tokens = Vocabulary(
                body / "embed_tokens_per_layer", config.vocab_size_per_layer_input, total
            )
            self.extra_projection = Linear(body, config.hidden_size, {"per_layer_model_projection": total})
            self.extra_norm = RMSNorm(body / "per_layer_projection_norm", extra, config.rms_norm_eps)

    def layer(self, scope: Scope, claims: CacheClaims, index: int) -> GemmaLayer:
        return GemmaLayer(scope, self.config, claims, index)

    def mtp_names(self) -> None:
        return None

    def stream(self, tokens: Array, step: CachePass) -> Iterator[Array]:
        yield (x := self.embed_tokens.embed(tokens, step.live) * self.embedding_scale)
        extras = None
        if size := self.config.hidden_size_per_layer_input:
            projected = (self.extra_projection(x, step.live) / self.embedding_scale).reshape(len(x), -1, size)
            looked_up = self.extra_tokens.embed(tokens, step.live).reshape(projected.shape) * size**0.5
            extras = (self.extra_norm(projected, step.live) + looked_up) * 0.5**0.5
        for index, layer in enumerate(self.layers):
            yield (x := layer(x, step, None if extras is None else extras[:, index]))

    def logits(self, final: Array, live: Array) -> Array:
        logits, cap = super().logits(final, live), self.logit_cap
        if cap:
            logits = self.tables.head.split.hide_padding(cap * jnp.tanh(logits / cap), self.config.vocab_size)
        return logits

    @property
    def spare_tensors(self) -> str:
        """Releases include key and value weights even for the layers that read another layer's cache."""
        shared = "|".join(map(str, range(self.config.first_shared_layer, self.config.num_hidden_layers)))
        return rf"{super().spare_tensors}|model\.layers\.({shared})\.self_attn\.[kv]_(proj|norm)\..*"
