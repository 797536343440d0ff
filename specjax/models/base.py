"""What the families share, which is also what the round and the drafters need of a language model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from specjax.checkpoint import Checkpoint
from specjax.layers.basic import RMSNorm, Scope, Vocabulary
from specjax.layers.cache import CachePass
from specjax.layers.cache_spec import CacheClaims
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import DecoderLayer

FINAL = -1  # The tap that is the state after the final norm.


class Hidden(NamedTuple):
    final: Float[Array, "T D"]  # After the final norm.
    taps: tuple[Float[Array, "T D"], ...]


class Tables(NamedTuple):
    """What a drafter may borrow."""

    embedding: Vocabulary
    head: Vocabulary


class Target(nnx.Module):
    """An embedding, layers, a norm and a head. A family gives its config and says what each layer is."""

    config_class: ClassVar[type[DecoderConfig]] = DecoderConfig
    centred_norms: ClassVar[bool] = False
    config: Any
    embedding_scale: float = 1.0  # These two are for drafters that borrow the tables.
    logit_cap: float | None = None

    def __init__(self, checkpoint: Checkpoint, scope: Scope) -> None:
        self.config = config = self.config_class.read(checkpoint)
        config.check_split(checkpoint.name, scope.split.count)
        self.activation_dtype = scope.ops.activation_dtype(scope.dtype)
        scope, claims = replace(scope, centred_norms=self.centred_norms), CacheClaims()
        body, vocab, width = scope / "model", config.vocab_size, config.hidden_size
        self.embed_tokens = Vocabulary(body / "embed_tokens", vocab, width)
        self.layers = nnx.List(
            self.layer(body / "layers" / i, claims, i) for i in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(body / "norm", width, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Vocabulary(scope / "lm_head", vocab, width)
        self.cache_spec = claims.spec(scope.cache_dtype, config.context_length)

    def layer(self, scope: Scope, claims: CacheClaims, index: int) -> Any:
        raise NotImplementedError

    def extra_layer(self, scope: Scope, claims: CacheClaims) -> DecoderLayer | None:
        """One more, with full attention, for a drafter that is built like its target. Or None."""
        return self.layer(scope, claims, self.config.num_hidden_layers)

    def stream(self, tokens: Array, step: CachePass) -> Iterator[Array]:
        """What enters each layer, and what leaves the last."""
        yield (x := self.embed_tokens.embed(tokens, step.live))
        for layer in self.layers:
            yield (x := layer(x, step))

    def __call__(self, tokens: Int[Array, " T"], step: CachePass, taps: tuple[int, ...] = ()) -> Hidden:
        """Tap `j` is the residual stream entering layer `j`, with no norm; the last layer's output counts."""
        states = list(self.stream(tokens, step))
        states.append(self.norm(states[-1], step.live))
        return Hidden(states[FINAL], tuple(states[tap] for tap in taps))

    def logits(self, final: Float[Array, "T D"], live: Array) -> Float[Array, "T V"]:
        """For this device's run of the vocabulary."""
        return self.tables.head.logits(final, live)

    @property
    def tables(self) -> Tables:
        return Tables(self.embed_tokens, self.lm_head or self.embed_tokens)

    @property
    def read_each_pass(self) -> object:
        """The modules whose weights a pass reads, but for the experts that it does not choose."""
        return self.layers, self.tables.head

    @property
    def spare_tensors(self) -> str:
        """A pattern for the tensors that a checkpoint may hold and the model not use.

        Some tied models store the head as well, and layers for predicting further tokens are the drafter's.
        """
        return r".*rotary_emb\.inv_freq|lm_head\.weight|(model\.)?mtp\..*"
