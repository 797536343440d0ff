"""DSpark: DFlash, with a Markov head that ties each draft to the one before, and a confidence head."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from pydantic import NonNegativeInt

from specjax.checkpoint import Checkpoint
from specjax.drafters.base import Context, Draft, Pick, each_step
from specjax.drafters.dflash import BlockConfig, DFlash
from specjax.drafters.formats.reading import Arrays, architecture_of, as_object
from specjax.drafters.initial_weights import principal_components
from specjax.drafters.losses import Truth, hard_cross_entropy, log_probs
from specjax.drafters.method import Recipe
from specjax.drafters.published import PublishedFormat
from specjax.drafters.tapped import Extras, Guess
from specjax.layers.basic import Linear, Scope, Vocabulary
from specjax.layers.ragged import Ragged
from specjax.models import Tables
from specjax_kernels import WHOLE, top_k

_USUAL_HEADS = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True}


class DSparkConfig(BlockConfig):
    method = "dspark"
    architecture = "DSparkDraftModel"

    markov_rank: NonNegativeInt = 0  # 0 means that there is no Markov head.
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False  # Whether the confidence head sees the previous token too.

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        keys = checkpoint.config | as_object(checkpoint.config.get("dflash_config"))
        has_head = bool(keys.get("markov_rank") or keys.get("enable_confidence_head"))
        return has_head and "DSpark" in architecture_of(checkpoint.config)

    @classmethod
    def complete(cls, name: str, raw: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
        keys = super().complete(name, raw, keys)
        # vLLM and speculators differ on this default, but only anchor-first fills a whole block with drafts.
        anchor_first = {"sample_from_anchor": keys.get("speculative_tokens") == keys.get("block_size")}
        return _USUAL_HEADS | anchor_first | keys if raw.get("speculators_model_type") else keys

    @classmethod
    def training_keys(cls, layout: str, unused_token: int) -> dict[str, Any]:
        return super().training_keys(layout, unused_token) | _USUAL_HEADS | {"markov_head_type": "vanilla"}


class MarkovHead(nnx.Module):
    """A low-rank bias on the logits, computed from the previous token."""

    def __init__(self, config: DSparkConfig, scope: Scope) -> None:
        rank, width, kind = config.markov_rank, config.body.hidden_size, config.markov_head_type
        whole = replace(scope, vocab_split=WHOLE)  # Splitting this table would cost an exchange each draft.
        self.markov_w1 = Vocabulary(whole / "markov_w1", config.body.vocab_size, rank)
        self.markov_w2 = Vocabulary(scope / "markov_w2", config.head_rows, rank)
        self.gate_proj = (
            Linear(scope, width + rank, {"gate_proj": rank}, bias=True) if kind == "gated" else None
        )
        self.joint_proj = (
            Linear(scope, 2 * rank + width, {"joint_proj": 3 * rank}, bias=True) if kind == "rnn" else None
        )

    def __call__(self, token: Array, final: Array, state: Array, live: Array) -> tuple[Array, Array]:
        """The bias and the next recurrent state. `token` is the previous token's row of `markov_w1`."""
        latent = token
        if self.gate_proj:
            latent = token * jax.nn.sigmoid(self.gate_proj(jnp.concatenate([final, token], axis=1), live))
        if self.joint_proj:
            joint = self.joint_proj(jnp.concatenate([state, token, final], axis=1), live)
            gate, update, out = jnp.split(joint, 3, axis=1)
            keep = jax.nn.sigmoid(gate)
            latent, state = jnp.tanh(out), keep * state + (1 - keep) * jnp.tanh(update)
        return self.markov_w2.logits(latent, live), state


class ConfidenceHead(nnx.Module):
    """Predicts the logit of a draft's chance to be accepted, given that the drafts before it were.

    Its weights are never quantised.
    """

    def __init__(self, scope: Scope, inputs: int) -> None:
        self.weight = scope.param("vector", {"proj.weight": (1, inputs)})
        self.bias = scope.param("vector", {"proj.bias": (1,)})

    def __call__(self, x: Array) -> Array:
        return (x * self.weight.get_value()).sum(axis=1) + self.bias.get_value()


class DSpark(DFlash):
    """DFlash's module with the two heads, either of which may be absent."""

    starts_at_zero = *DFlash.starts_at_zero, "markov_w2.weight", "confidence_head.proj.weight"
    by_head_row = ("markov_head.markov_w2.weight",)

    def __init__(self, config: DSparkConfig, scope: Scope, extras: Extras) -> None:
        super().__init__(config, scope, extras)
        inputs = config.body.hidden_size + config.markov_rank * config.confidence_head_with_markov
        self.top_k = min(extras.settings.dspark_draft_topk or 0, config.head_rows)
        self.markov_head = MarkovHead(config, scope / "markov_head") if config.markov_rank else None
        self.confidence_head = (
            ConfidenceHead(scope / "confidence_head", inputs) if config.enable_confidence_head else None
        )

    def reads(self, tables: Tables, num_drafts: int) -> list[object]:
        bias = self.markov_head and self.markov_head.markov_w2
        return super().reads(tables, num_drafts) + [bias] * num_drafts

    def adjust_initial_weights(self, params: Arrays, scales: Arrays, embedding: np.ndarray) -> None:
        """The Markov table starts as the embedding's principal components, so similar tokens start alike."""
        super().adjust_initial_weights(params, scales, embedding)
        if rank := self.config.markov_rank:
            leading = principal_components(embedding, rank)
            params["markov_head.markov_w1.weight"][:, : leading.shape[1]] = leading
            scales["markov_head.markov_w2.weight"] = np.array(2 / rank**0.5)
        if self.confidence_head:
            scales["confidence_head.proj.weight"] = np.array(self.config.body.hidden_size**-0.5)

    def choose(
        self, context: Context, draft: Draft, pick: Pick, final: Array, outs: Ragged, width: int
    ) -> Draft:
        """Pick the drafts one by one. A backend without branches runs every position of the block."""
        logits = self.head(context.target.tables, final, outs.live)
        counts, state, rows = draft.counts, self.new_state(width), Ragged.pack(draft.counts > 0, width)

        def extend(index: Array | int, draft: Draft, state: Any) -> tuple[Draft, Any]:
            at = (outs.starts + jnp.minimum(index, counts - 1))[rows.slots]
            previous = context.newest(draft, index)[rows.slots]
            guess, state = self.refine(logits[at], final[at], previous, state, rows.live)
            confidence = None if guess.confidence is None else jax.nn.sigmoid(guess.confidence)
            return pick(draft, index, self.widen(guess.logits, rows), rows, confidence), state

        if self.ops.branches:
            return each_step(extend, draft, state)[0]
        for index in range(draft.tokens.shape[1]):
            draft, state = extend(index, draft, state)
        return draft

    def new_state(self, rows: int) -> Array:
        return jnp.zeros((rows, self.config.markov_rank), self.dtype)

    def refine(
        self, logits: Array, final: Array, previous: Array, state: Any, live: Array
    ) -> tuple[Guess, Any]:
        if self.top_k:
            lowest = top_k(logits, self.top_k, self.vocab_split)[0][:, -1:]
            logits = jnp.where(logits >= lowest, logits, -jnp.inf)
        if self.markov_head:
            token = self.markov_head.markov_w1.embed(previous, live)
            bias, state = self.markov_head(token, final, state, live)
            logits += bias
            if self.config.confidence_head_with_markov:
                final = jnp.concatenate([final, token], axis=1)
        return Guess(logits, self.confidence_head(final) if self.confidence_head else None), state


def acceptance_loss(guess: Guess, truth: Truth) -> Array:
    """DSpark's loss: 0.1 cross-entropy plus 0.9 times the L1 distance from the target's distribution.

    A confidence head is also trained to predict the overlap of the two distributions, which is the chance of
    acceptance.
    """
    q = jnp.exp(log_probs(guess.logits, truth.top_ids)) * (truth.top_ids >= 0)
    overlap = jnp.minimum(q, truth.top_probs).sum(axis=1)  # This is 1 - L1 / 2.
    loss = 0.1 * hard_cross_entropy(guess, truth) + 0.9 * 2 * (1 - overlap)
    if guess.confidence is None:
        return loss
    return loss + optax.sigmoid_binary_cross_entropy(guess.confidence, jax.lax.stop_gradient(overlap))


_FORMAT = PublishedFormat(DSparkConfig, DSpark)
_RECIPE = Recipe(_FORMAT.initial_drafter, num_drafts=7, decay=math.exp(-1 / 4), loss=acceptance_loss)
METHOD = _FORMAT.method(recipe=_RECIPE, own_setting="dspark_draft_topk")
