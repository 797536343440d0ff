"""Drafters whose row i pairs the target's state at i with token i + 1, and then feed on their own."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from specjax.drafters.base import Context, Draft, Memory, Observed, Pick
from specjax.drafters.tapped import Guess, Tapped
from specjax.layers.attention import Pass
from specjax.layers.cache import Cache, CachePass
from specjax.layers.dense import BlockPass, TextPass, Texts
from specjax.layers.ragged import Ragged
from specjax.models import Tables


class Chain(Tapped):
    """Its carry is the residual stream of the last row, the one that holds the anchor."""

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
        """Rows that `propose` wrote came from guessed states, so those of accepted drafts are redone too."""
        step, features = self.kept_rows(memory, context, seen)
        rows, tables = step.rows, context.target.tables
        x = self.forward(
            tables, context.tokens[rows.slots, step.positions + 1], self.fuse(features, step.live), step
        )
        last = x[rows.starts + rows.counts - 1]
        return Memory(step.commit(rows.counts), jnp.where((rows.counts > 0)[:, None], last, memory.carry))

    def propose(
        self, memory: Memory, context: Context, draft: Draft, pick: Pick, width: int
    ) -> tuple[Draft, Memory]:
        assert memory.cache is not None
        draft, tables = self.within_context(context, draft), context.target.tables

        def choose(
            draft: Draft, index: Array | int, x: Array, rows: Ragged, states: Array
        ) -> tuple[Draft, Array]:
            logits, state = self.predict(tables, x, rows.live)
            return pick(draft, index, self.widen(logits), rows), states.at[rows.owners].set(
                state, mode="drop"
            )

        def extend(index: Array, loop: tuple[Draft, Array, Cache]) -> tuple[Draft, Array, Cache]:
            draft, states, cache = loop
            rows = Ragged.pack(draft.counts > index, width)
            step = CachePass(self.ops, cache, rows)
            x = self.forward(tables, draft.tokens[rows.slots, index - 1], states[rows.slots], step)
            return *choose(draft, index, x, rows, states), step.commit(rows.counts)

        rows = Ragged.pack(draft.counts > 0, width)
        start = *choose(draft, 0, memory.carry[rows.slots], rows, memory.carry), memory.cache
        draft, _, cache = jax.lax.fori_loop(1, draft.tokens.shape[1], extend, start)
        return draft, memory._replace(cache=cache._replace(length=memory.cache.length))

    def unroll(self, tables: Tables, texts: Texts, depth: int) -> list[Guess]:
        """The training-time test: each step takes the true token, but the state that the last one made."""
        text = TextPass(texts.positions)
        fused = self.fuse(texts.features.astype(self.dtype), text.live)
        self.forward(tables, jnp.roll(texts.tokens, -1), fused, text, as_context=True)
        blocks, state, guesses = BlockPass(text, texts.anchors - 1), fused[texts.anchors - 1], []
        for index in range(depth):
            x = self.forward(tables, texts.tokens[texts.anchors + index], state, blocks.advance(1))
            logits, state = self.predict(tables, x, blocks.live)
            guesses.append(Guess(logits))
        return guesses
