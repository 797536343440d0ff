"""Drafters whose row i pairs the target's state at i with token i + 1, and then feed on their own."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from specjax.drafters.base import Context, Draft, Memory, Observed, Pick, Stepwise
from specjax.drafters.tapped import Guess, Tapped
from specjax.layers.attention import Pass
from specjax.layers.cache import CachePass
from specjax.layers.dense import BlockPass, TextPass, Texts
from specjax.layers.ragged import Ragged
from specjax.models import Tables


class Chain(Stepwise, Tapped):
    """Its carry is the state of the last row: the one that holds the anchor, then each step's guess."""

    lookahead = 1

    def fuse(self, features: Array, live: Array) -> Array:
        """From the taps to the state that a row takes."""
        return features

    def forward(
        self, tables: Tables, tokens: Array, state: Array, step: Pass, as_context: bool = False
    ) -> Array:
        """With `as_context`, only the keys and values matter."""
        raise NotImplementedError

    def predict(self, tables: Tables, x: Array, live: Array) -> tuple[Array, Array]:
        """The logits, and the state that stands in for the target's at the next step."""
        raise NotImplementedError

    def new_carry(self, num_slots: int) -> Array:
        return jnp.zeros((num_slots, self.config.body.hidden_size), self.dtype)

    def observe(self, memory: Memory, context: Context, seen: Observed) -> Memory:
        """Only keys and values are made, so a round without drafts costs next to nothing.

        Rows that `propose` wrote came from guessed states, so those of accepted drafts are redone too.
        """
        step, features, following = self.kept_rows(memory, context, seen)
        rows, states = step.rows, self.fuse(features, step.live)
        self.forward(context.target.tables, following, states, step, as_context=True)
        return Memory(step.commit(rows.counts), rows.last_of(states, rows.counts, memory.carry))

    def step(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int, index: Array
    ) -> tuple[Draft, Memory]:
        """The first step runs the last committed row again, now in full. None commits its row."""
        assert memory.cache is not None
        tables, length, draft = (
            context.target.tables,
            memory.cache.length,
            self.within_context(context, draft),
        )
        rows = Ragged.pack(draft.counts > index, width)
        step = CachePass(self.ops, memory.cache._replace(length=length - 1 + index), rows)
        x = self.forward(tables, context.newest(draft, index)[rows.slots], memory.carry[rows.slots], step)
        logits, state = self.predict(tables, x, rows.live)
        cache, carry = step.commit(rows.counts), memory.carry.at[rows.owners].set(state, mode="drop")
        return pick(draft, index, self.widen(logits, rows), rows), Memory(
            cache._replace(length=length), carry
        )

    def unroll(self, tables: Tables, texts: Texts, num_drafts: int) -> list[Guess]:
        """The training-time test: each step takes the true token, but the state that the last one made."""
        text = TextPass(texts.positions)
        fused = self.fuse(texts.features.astype(self.dtype), text.live)
        self.forward(tables, jnp.roll(texts.tokens, -1), fused, text, as_context=True)
        blocks, state, guesses = BlockPass(text, texts.anchors - 1), fused[texts.anchors - 1], []
        for index in range(num_drafts):
            x = self.forward(tables, texts.tokens[texts.anchors + index], state, blocks.advance(1))
            logits, state = self.predict(tables, x, blocks.live)
            guesses.append(Guess(logits))
        return guesses
