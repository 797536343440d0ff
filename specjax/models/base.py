"""The base class of the target families, which is all that the round and the drafters know of a target."""

from __future__ import annotations

import re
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
    """The hidden states that a pass returns, for T rows of width D."""

    final: Float[Array, "T D"]  # The state after the final norm.
    taps: tuple[Float[Array, "T D"], ...]


class Tables(NamedTuple):
    """The target's embedding and head, which a drafter may borrow."""

    embedding: Vocabulary
    head: Vocabulary


class MtpNames(NamedTuple):
    """Where a family's checkpoints keep the layer for multi-token prediction. The defaults are Qwen's."""

    prefix: str = "mtp."  # The names below follow this prefix.
    block: str = "layers.0."  # The decoder layer.
    token_norm: str = "pre_fc_norm_embedding"
    state_norm: str = "pre_fc_norm_hidden"
    fc: str = "fc"
    norm: str = "norm"
    count_key: str = "mtp_num_hidden_layers"  # The config key that counts such layers.
    # A pattern for the tensors that drafting does not use: copies of the tables, and further layers.
    spare: str = r".*\.(embed_tokens|shared_head\.head)\.weight|mtp\.layers\.[1-9].*"
    blanks_first_token: bool = False  # Whether the embedding in the first row is replaced by zeros.


class Target(nnx.Module):
    """A language model made of an embedding, layers, a final norm and a head.

    A family is a subclass that names its `config_class` and implements `layer`.
    """

    config_class: ClassVar[type[DecoderConfig]] = DecoderConfig
    centred_norms: ClassVar[bool] = False  # Whether checkpoints store the weight of a norm less 1.
    config: Any
    embedding_scale: float = 1.0  # A drafter that borrows the tables may apply these two as well.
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
        """Build layer `index`, and claim the cache that it needs."""
        raise NotImplementedError

    def mtp_names(self) -> MtpNames | None:
        """The tensor names of the family's MTP layer, or None if specjax runs no such layer for it."""
        return MtpNames()

    def mtp_layer(self, scope: Scope, claims: CacheClaims) -> DecoderLayer:
        """Build the MTP drafter's decoder layer, with full attention. By default it is one more layer."""
        return self.layer(scope, claims, self.config.num_hidden_layers)

    def stream(self, tokens: Array, step: CachePass) -> Iterator[Array]:
        """Yield the residual stream as it enters each layer, and then as it leaves the last layer."""
        yield (x := self.embed_tokens.embed(tokens, step.live))
        for layer in self.layers:
            yield (x := layer(x, step))

    def __call__(self, tokens: Int[Array, " T"], step: CachePass, taps: tuple[int, ...] = ()) -> Hidden:
        """Run one pass, and return the final state and the taps that are asked for.

        Tap `j` is the residual stream entering layer `j`, without a norm. The tap numbered
        `num_hidden_layers` is the last layer's output.
        """
        states = list(self.stream(tokens, step))
        states.append(self.norm(states[-1], step.live))
        return Hidden(states[FINAL], tuple(states[tap] for tap in taps))

    def logits(self, final: Float[Array, "T D"], live: Array) -> Float[Array, "T V"]:
        """The logits for this device's share of the vocabulary."""
        return self.tables.head.logits(final, live)

    @property
    def tables(self) -> Tables:
        return Tables(self.embed_tokens, self.lm_head or self.embed_tokens)

    @property
    def read_each_pass(self) -> object:
        """The modules whose weights a pass reads. Of their experts it reads only those that it chooses."""
        return self.layers, self.tables.head

    @property
    def spare_tensors(self) -> str:
        """A pattern for the tensors that a checkpoint may hold and the model not use.

        Some models with tied tables store the head as well, and MTP layers belong to the drafter.
        """
        prefix = re.escape((self.mtp_names() or MtpNames()).prefix)
        return rf".*rotary_emb\.inv_freq|lm_head\.weight|(model\.)?mtp\..*|{prefix}.*"
