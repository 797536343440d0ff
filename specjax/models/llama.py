"""Llama 2 and 3, and SmolLM2."""

from __future__ import annotations

from typing import Any, ClassVar

from flax import nnx
from jax import Array

from specjax.checkpoint import Checkpoint
from specjax.layers.basic import RMSNorm, Scope, Vocabulary
from specjax.layers.cache import CacheSpec
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import DecoderLayer, Pass
from specjax.models.base import Hidden, Tables


class Llama(nnx.Module):
    config_class: ClassVar[type[DecoderConfig]] = DecoderConfig
    qk_norm: ClassVar[bool] = False
    spare_tensors = r".*rotary_emb\.inv_freq|lm_head\.weight"  # Some tied models store the head as well.

    def __init__(self, checkpoint: Checkpoint, scope: Scope) -> None:
        self.config = config = self.config_class.read(checkpoint)
        config.check_split(checkpoint.name, scope.split.count)
        self.ops, self.activation_dtype = scope.ops, scope.ops.activation_dtype(scope.dtype)
        body, vocab, width, depth = (
            scope / "model",
            config.vocab_size,
            config.hidden_size,
            config.num_hidden_layers,
        )
        self.embed_tokens = Vocabulary(body / "embed_tokens", vocab, width)
        self.layers = nnx.List(
            [DecoderLayer(body / "layers" / i, config, self.qk_norm) for i in range(depth)]
        )
        self.norm = RMSNorm(body / "norm", width, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Vocabulary(scope / "lm_head", vocab, width)
        self.frequencies = nnx.Variable[Any](config.rope.frequencies(config.head_size))
        self.cache_spec = CacheSpec(
            depth,
            config.kv_heads_on(scope.split.count),
            config.head_size,
            scope.cache_dtype,
            config.context_length,
        )

    def __call__(self, tokens: Array, step: Pass, taps: tuple[int, ...] = ()) -> Hidden:
        stream = [self.embed_tokens.embed(tokens, step.live)]
        for index, layer in enumerate(self.layers):
            stream.append(layer(stream[-1], step, index, self.frequencies.get_value()))
        final = self.ops.rms_norm(stream[-1], self.norm.params, live=step.live)
        return Hidden(final, tuple(stream[tap] for tap in taps))

    @property
    def tables(self) -> Tables:
        return Tables(self.embed_tokens, self.lm_head or self.embed_tokens)

    @property
    def read_each_pass(self) -> object:
        return self.layers, self.tables.head

    def logits(self, final: Array, live: Array) -> Array:
        return self.tables.head.logits(final, live)
