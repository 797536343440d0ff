"""The training losses that several methods share. Each returns one loss for every anchor."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from specjax.drafters.tapped import Guess


class Truth(NamedTuple):
    """What the target did at one draft position: the token that it chose, and its likeliest tokens.

    The ids are rows of the drafter's head, or -1 for a token that a reduced head lacks.
    """

    label: Int[Array, " A"]
    top_ids: Int[Array, "A top"]
    top_probs: Float[Array, "A top"]


def log_probs(logits: Array, ids: Array) -> Array:
    return jnp.take_along_axis(logits, ids.clip(0), axis=1) - jax.nn.logsumexp(logits, axis=1, keepdims=True)


def cross_entropy(guess: Guess, truth: Truth) -> Array:
    """Cross-entropy with the target's distribution. Tokens that the head lacks carry no weight."""
    return -(truth.top_probs * (truth.top_ids >= 0) * log_probs(guess.logits, truth.top_ids)).sum(axis=1)


def hard_cross_entropy(guess: Guess, truth: Truth) -> Array:
    """Cross-entropy with the token that the target chose."""
    return -log_probs(guess.logits, truth.label[:, None])[:, 0] * (truth.label >= 0)
