"""What the round and the drafters need of a language model."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from specjax.layers.basic import Vocabulary
from specjax.layers.cache import CacheSpec
from specjax.layers.config import DecoderConfig
from specjax.layers.decoder import Pass


class Hidden(NamedTuple):
    final: Float[Array, "T D"]  # After the final norm.
    taps: tuple[Float[Array, "T D"], ...]


class Tables(NamedTuple):
    """What a drafter may borrow."""

    embedding: Vocabulary
    head: Vocabulary


class Target(Protocol):
    config: DecoderConfig
    cache_spec: CacheSpec
    activation_dtype: jnp.dtype
    spare_tensors: str  # A pattern for the tensors that a checkpoint may hold and the model not use.

    def __call__(self, tokens: Int[Array, " T"], step: Pass, taps: tuple[int, ...] = ()) -> Hidden:
        """Tap `j` is the residual stream entering layer `j`, with no norm; the last layer's output counts."""

    @property
    def tables(self) -> Tables: ...

    @property
    def read_each_pass(self) -> object:
        """The modules whose weights a pass reads whole."""

    def logits(self, final: Float[Array, "T D"], live: Array) -> Float[Array, "T V"]:
        """For this device's run of the vocabulary."""
