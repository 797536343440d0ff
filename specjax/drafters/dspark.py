"""DSpark: DFlash, with a Markov head that ties each draft to the one before, and a confidence head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from specjax.drafters.base import Context, Draft, Pick, each_step
from specjax.drafters.dflash import DFlash
from specjax.drafters.formats.reading import DrafterConfig
from specjax.drafters.tapped import Extras, Guess
from specjax.layers.basic import Linear, Scope, Vocabulary
from specjax.layers.ragged import Ragged
from specjax.models import Tables
from specjax_kernels import WHOLE, top_k


class MarkovHead(nnx.Module):
    """A low-rank bias on the logits, from the previous token."""

    def __init__(self, config: DrafterConfig, scope: Scope) -> None:
        rank, width, kind = config.markov_rank, config.body.hidden_size, config.markov_head_type
        # Split, this small table would cost an exchange for every draft.
        self.markov_w1 = Vocabulary(
            replace(scope, vocab_split=WHOLE) / "markov_w1", config.body.vocab_size, rank
        )
        self.markov_w2 = Vocabulary(scope / "markov_w2", config.head_rows, rank)
        self.gate_proj = (
            Linear(scope, width + rank, {"gate_proj": rank}, bias=True) if kind == "gated" else None
        )
        self.joint_proj = (
            Linear(scope, 2 * rank + width, {"joint_proj": 3 * rank}, bias=True) if kind == "rnn" else None
        )

    def __call__(self, token: Array, final: Array, state: Array, live: Array) -> tuple[Array, Array]:
        """`token` is the previous token's row of `markov_w1`."""
        latent = token
        if self.gate_proj:
            latent = token * jax.nn.sigmoid(self.gate_proj(jnp.concatenate([final, token], axis=1), live))
        if self.joint_proj:
            gate, update, out = jnp.split(
                self.joint_proj(jnp.concatenate([state, token, final], axis=1), live), 3, axis=1
            )
            keep = jax.nn.sigmoid(gate)
            latent, state = jnp.tanh(out), keep * state + (1 - keep) * jnp.tanh(update)
        return self.markov_w2.logits(latent, live), state


class ConfidenceHead(nnx.Module):
    """The logit of a draft's chance to be accepted, given that those before it were. Never quantised."""

    def __init__(self, scope: Scope, inputs: int) -> None:
        self.weight = scope.param("vector", {"proj.weight": (1, inputs)})
        self.bias = scope.param("vector", {"proj.bias": (1,)})

    def __call__(self, x: Array) -> Array:
        return (x * self.weight.get_value()).sum(axis=1) + self.bias.get_value()


class DSpark(DFlash):
    def __init__(self, config: DrafterConfig, scope: Scope, extras: Extras) -> None:
        super().__init__(config, scope, extras)
        inputs = config.body.hidden_size + config.markov_rank * config.confidence_head_with_markov
        self.top_k = extras.top_k and min(extras.top_k, config.head_rows)
        self.markov_head = MarkovHead(config, scope / "markov_head") if config.markov_rank else None
        self.confidence_head = (
            ConfidenceHead(scope / "confidence_head", inputs) if config.enable_confidence_head else None
        )

    def reads(self, tables: Tables, num_drafts: int) -> list[object]:
        return [
            *super().reads(tables, num_drafts),
            *[self.markov_head and self.markov_head.markov_w2] * num_drafts,
        ]

    def choose(
        self,
        context: Context,
        draft: Draft,
        pick: Pick,
        logits: Array,
        final: Array,
        outs: Ragged,
        width: int,
    ) -> Draft:
        """One by one. Without branches, every position of the block takes its turn."""
        counts, state = draft.counts, self.new_state(width)
        rows = Ragged.pack(counts > 0, width)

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
            logits = jnp.where(
                logits >= top_k(logits, self.top_k, self.vocab_split)[0][:, -1:], logits, -jnp.inf
            )
        if self.markov_head:
            token = self.markov_head.markov_w1.embed(previous, live)
            bias, state = self.markov_head(token, final, state, live)
            logits += bias
            if self.config.confidence_head_with_markov:
                final = jnp.concatenate([final, token], axis=1)
        return Guess(logits, self.confidence_head(final) if self.confidence_head else None), state
